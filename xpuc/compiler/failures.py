"""A fault in the compiler itself: saving what it was working on, and the command that repeats the fault."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from torch_mlir import ir

from xpuc.compiler.opt import format_pass, run_passes
from xpuc.compiler.options import CompileOptions
from xpuc.ir.verifier import InvalidModule
from xpuc.passes.base import Pass
from xpuc.support.errors import XpucError
from xpuc.support.wording import command_line
from xpuc.targets.profiles import Target
from xpuc.targets.tuning import write_tuning

Reproducer: TypeAlias = Callable[[Path], list[str]]
"""Writes files to a folder, and gives the arguments with which `xpuc` fails on them."""


@contextmanager
def reporting(stage: str, reproducer: Reproducer) -> Iterator[None]:
    """An error that the user can do nothing about becomes an `internal_error`."""
    try:
        yield
    except InvalidModule as error:
        raise internal_error(stage, error.message, reproducer) from error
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
    line = command_line(command)
    return XpucError(
        message, f"this is a fault in xpuc: report it with the files in {folder}. This repeats it:\n  {line}"
    )


def save_ir(folder: Path, text: str) -> str:
    path = folder / "input.mlir"
    path.write_text(text, encoding="utf-8")
    return str(path)


@dataclass(frozen=True)
class PassHistory:
    """A module's first text and the passes that have run on it, from which a pass's failure is reproduced.

    Passes rewrite in place, and printing the module before each would slow every compile. So the input of a
    pass is made again after it has failed.
    """

    source: str
    options: CompileOptions
    passes: tuple[Pass, ...] = ()

    def run(self, next_pass: Pass, module: ir.Module, target: Target) -> "PassHistory":
        longer = replace(self, passes=(*self.passes, next_pass))
        with reporting(f"the pass {next_pass.name}", partial(longer.reproduce, target)):
            next_pass.run(module)
        return longer

    def reproduce(self, target: Target, folder: Path) -> list[str]:
        """A `Reproducer` with the last pass alone if that is enough to fail, and else with them all."""
        text, written = self.source, [format_pass(each) for each in self.passes]
        with suppress(Exception):  # Whatever goes wrong here, the whole history still reproduces it.
            before = run_passes(text, written[:-1], target)
            if _breaks(before, written[-1], target):
                text, written = before, written[-1:]
        passes = [word for each in written for word in ("--pass", each)]
        return [*_opt(folder, text, target, self.options), *passes]


def reproduce_generation(
    planned: ir.Module, target: Target, options: CompileOptions, folder: Path
) -> list[str]:
    arguments = [
        *_opt(folder, planned.operation.get_asm(enable_debug_info=True), target, options),
        "--generate",
    ]
    if options.tuning:
        write_tuning(folder / "tuning.json", options.tuning)
        arguments += ["--tuning", str(folder / "tuning.json")]
    return arguments + ["--tunable"] * options.tunable


def _opt(folder: Path, text: str, target: Target, options: CompileOptions) -> list[str]:
    fp64 = [] if options.fp64 == "auto" else ["--fp64", options.fp64]
    return ["opt", save_ir(folder, text), "--target", target.name, *fp64]


def _breaks(text: str, last: str, target: Target) -> bool:
    try:
        run_passes(text, [last], target)
    except Exception as error:
        return not isinstance(error, XpucError)
    return False
