"""`--dump-ir`: the module after each stage, and each kernel in the `spirv` dialect."""

from collections.abc import Callable
from pathlib import Path

from torch_mlir import ir

from xpuc.support.errors import XpucError
from xpuc.targets.profiles import Target


class Dumps:
    """With no folder it writes nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._stages = 0

    def stage(self, name: str, module: ir.Module) -> None:
        if self._folder is not None:
            _write(
                self._folder / f"{self._stages:02}-{name}.mlir",
                module.operation.get_asm(enable_debug_info=True),
            )
            self._stages += 1

    def kernel_writer(self, target: Target) -> Callable[[str, str], None] | None:
        folder = self._folder
        return (
            None if folder is None else lambda name, text: _write(folder / target.name / f"{name}.mlir", text)
        )


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise XpucError(f"cannot write {path}: {error.strerror}", "dump the IR to another folder") from error
