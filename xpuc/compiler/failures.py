"""A fault in the compiler itself: saving what it was working on, and the command that repeats the fault."""

import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from xpuc.support.errors import XpucError

Reproducer: TypeAlias = Callable[[Path], list[str]]
"""Writes files to a folder, and gives the arguments with which `xpuc` fails on them."""


@contextmanager
def reporting(stage: str, reproducer: Reproducer) -> Iterator[None]:
    """An error that the user can do nothing about becomes an `internal_error`."""
    try:
        yield
    except (XpucError, MemoryError):
        raise
    except Exception as error:
        raise internal_error(stage, f"{type(error).__name__}: {error}", reproducer) from error


def internal_error(stage: str, problem: str, reproducer: Reproducer) -> XpucError:
    message = f"internal error in {stage}: {problem}"
    try:
        folder = Path(tempfile.mkdtemp(prefix="xpuc-failure-")).absolute()
        command = ["xpuc", *reproducer(folder)]
    except Exception as error:
        return XpucError(
            f"{message}\nIts input could not be saved: {error}",
            "this is a fault in xpuc: report it with the output of --debug and --dump-ir",
        )
    line = subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)
    return XpucError(
        message, f"this is a fault in xpuc: report it with the files in {folder}. This repeats it:\n  {line}"
    )


def save_ir(folder: Path, text: str) -> str:
    path = folder / "input.mlir"
    path.write_text(text, encoding="utf-8")
    return str(path)
