"""Weights in a file from `torch.save`, which the runtime cannot read since that takes PyTorch."""

import os
from pathlib import Path
from typing import Any

from xpuc.format.arrays import starts_safetensors
from xpuc.format.weights import Checkpoint
from xpuc.support.extras import importing_compiler
from xpuc.support.files import reading


def as_checkpoint(path: Path) -> Checkpoint:
    """What `weights=` takes: a state dict's tensors, or else the path itself."""
    return _StateDict(path) if os.path.isfile(path) and _is_pickled(path) else path


class _StateDict(dict[str, Any]):
    """It stands for its file's path too."""

    def __init__(self, path: Path) -> None:
        with importing_compiler():
            from xpuc.compiler.loading.pickled.state_dicts import read_state_dict
        super().__init__(read_state_dict(path))
        self._path = path

    def __fspath__(self) -> str:
        return str(self._path)


def _is_pickled(path: Path) -> bool:
    with reading(path) as file:
        start = file.read(16)
    return start.startswith((b"PK", b"\x80")) and not starts_safetensors(start)
