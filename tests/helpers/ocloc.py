"""Looks into the binaries that ocloc builds."""

import re
import subprocess
import tempfile
from pathlib import Path

from tests.helpers.tools import require_program


def instructions(binary, device, entry):
    """A kernel's code, without the moves to nowhere in which the compiler notes a hash of its input."""
    lines = disassemble(binary, device)[entry].splitlines()
    return [line for line in lines if not re.search(r"\bmov \S+ +null", line)]


def disassemble(binary, device):
    """Each kernel's instructions, by its name."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "binary").write_bytes(binary)
        (folder / "dump").mkdir()
        command = [require_program("ocloc"), "disasm", "-file", "binary", "-device", device, "-dump", "dump"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return {
            path.stem.removeprefix(".text."): path.read_text() for path in folder.glob("dump/.text.*.asm")
        }
