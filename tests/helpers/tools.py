"""System tools that tests need."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import wine


def require(available: bool, what: str) -> None:
    """Skip when `what` is missing, except in CI, where a skip would hide that nothing was tested."""
    if available:
        return
    message = f"{what} is not installed; `make test` sets it up"
    if os.environ.get("CI"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message, allow_module_level=True)


def require_program(name: str) -> str:
    """The path of a program on PATH."""
    path = shutil.which(name)
    require(path is not None, name)
    return str(path)


def run_tool(name: str, *arguments, stdin: bytes = b"") -> bytes:
    """The output of a program that must succeed."""
    if sys.platform == "win32":
        return wine.run_on_linux([name, *arguments], stdin)
    command = [require_program(name), *arguments]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout
