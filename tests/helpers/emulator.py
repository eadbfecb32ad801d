"""Running Intel's machine code on the emulator, and looking into it or spoiling it first."""

import functools
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.helpers.tools import require_program
from xpuc.compiler.native.zebin import read_kernels

if sys.platform == "win32":
    GPUS = ()
else:
    from xpuc.tools.emulator import driver
    from xpuc.tools.emulator.decoder import GPUS, disassemble

EMULATED = {gpu.family: gpu for gpu in GPUS}


@functools.cache
def require_emulator():
    for name in ("ocloc", "iga64", "cc"):
        require_program(name)
    # To users a load out of bounds is a warning, unless a result depends on it. Our kernels must have none.
    driver.warn_once = _fail


def _fail(message):
    raise AssertionError(message)


def native_kernel(artifact, kernel):
    return read_kernels(bytes(artifact.modules[kernel.native.member]))[kernel.native.entry]


def machine_code(artifact, kernel):
    return native_kernel(artifact, kernel).code


def assembly(artifact, kernel):
    """The lines of a kernel's native binary."""
    return disassemble(machine_code(artifact, kernel), EMULATED[kernel.module.partition("/")[0]])


def assemble(lines, family):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.asm").write_text("\n".join(lines) + "\n")
        command = [
            "iga64",
            "-a",
            f"-p={EMULATED[family].platform}",
            "-Xldst-syntax",
            "kernel.asm",
            "-o",
            "code",
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return Path(folder, "code").read_bytes()


def with_assembly(artifact, kernel, edit):
    """The artifact with `edit(lines)` as that kernel's machine code, which must not be longer."""
    old = machine_code(artifact, kernel)
    lines = [line for line in assembly(artifact, kernel) if line != "illegal"]
    new = assemble(edit(lines), kernel.module.partition("/")[0])
    assert len(new) <= len(old)
    binary = bytes(artifact.modules[kernel.native.member]).replace(old, new.ljust(len(old), b"\0"))
    return replace(artifact, modules={**artifact.modules, kernel.native.member: binary})
