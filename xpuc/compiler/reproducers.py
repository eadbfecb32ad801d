"""The way that a module has come, from which `xpuc opt` can repeat a failure.

Passes rewrite in place, and printing the module before each would slow every compile. So what a pass was
given is made again after it has failed.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch_mlir import ir

from xpuc.compiler.failures import reporting, save_ir
from xpuc.compiler.options import CompileOptions
from xpuc.passes.base import Pass
from xpuc.passes.order import run_passes, spell
from xpuc.support.errors import XpucError
from xpuc.targets.profiles import Target
from xpuc.targets.tuning import write_tuning


@dataclass(frozen=True)
class Trail:
    source: str
    options: CompileOptions
    passes: tuple[Pass, ...] = ()
    """Those that have run on `source`."""

    def run(self, next_pass: Pass, module: ir.Module, target: Target) -> "Trail":
        longer = replace(self, passes=(*self.passes, next_pass))
        with reporting(f"the pass {next_pass.name}", partial(longer._reproduce, target)):
            next_pass.run(module)
        return longer

    def _reproduce(self, target: Target, folder: Path) -> list[str]:
        """With the last pass alone, if that is enough to make it fail."""
        text, spellings = self.source, [spell(each) for each in self.passes]
        with suppress(Exception):
            before = run_passes(text, spellings[:-1], target)
            if _breaks(before, spellings[-1], target):
                text, spellings = before, spellings[-1:]
        passes = [word for spelling in spellings for word in ("--pass", spelling)]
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


def _breaks(text: str, spelling: str, target: Target) -> bool:
    try:
        run_passes(text, [spelling], target)
    except Exception as error:
        return not isinstance(error, XpucError)
    return False
