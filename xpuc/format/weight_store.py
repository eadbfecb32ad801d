"""Weights that keep their values, whatever later happens to the arrays or the files that they came from."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from xpuc.format.dtypes import Array, as_bytes
from xpuc.support.open_files import OpenFile, WatchedFile

MOST_IN_MEMORY = 32 * 2**20
"""In bytes. Weights that take more together stay in their file, or are copied to a temporary one."""


@dataclass(frozen=True)
class FileTensor:
    """A dense tensor in a file. `np.asarray` reads it."""

    file: OpenFile
    span: range
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return len(self.span)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return self.file.read(self.span).view(self.dtype).reshape(self.shape)


Tensor: TypeAlias = Array | FileTensor


class WeightStore(Mapping[str, Array]):
    """Read-only arrays by name. One that is in a file is read each time that it is looked up."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        """The store takes ownership of `tensors`. Use `of` for arrays that their owner may still change."""
        self.tensors = tensors
        """They give their dtypes and shapes without being read."""

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "WeightStore":
        """A store of copies of the arrays. The tensors of a file are left there, unless they are small."""
        if isinstance(tensors, WeightStore):
            return tensors
        if _fit_in_memory(tensors.values()):
            return cls(_copies(tensors))
        arrays = {name: each for name, each in tensors.items() if isinstance(each, np.ndarray)}
        return cls({**tensors, **_copies(arrays)})

    def detached(self, names: Iterable[str]) -> "WeightStore":
        """The store with copies of the named weights, if they are in a file that someone may overwrite."""
        chosen = {name: self.tensors[name] for name in names}
        exposed = {
            name: each
            for name, each in chosen.items()
            if isinstance(each, FileTensor) and isinstance(each.file, WatchedFile)
        }
        return WeightStore({**self.tensors, **_copies(exposed)})

    def __or__(self, others: Mapping[str, Tensor]) -> "WeightStore":
        return WeightStore({**self.tensors, **WeightStore.of(others).tensors})

    def __getitem__(self, name: str) -> Array:
        array = np.asarray(self.tensors[name])
        array.flags.writeable = False
        return array

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file means nothing to the process that unpickles it."""
        return WeightStore, (dict(self),)


def _copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    dense = {name: each for name, each in tensors.items() if not _is_broadcast(each)}
    written: dict[str, Tensor] = {}
    if not _fit_in_memory(dense.values()):
        # The runtime must also work where nothing can be written.
        with suppress(OSError):
            written = _in_temporary_file(dense)
    return {name: written[name] if name in written else _in_memory(each) for name, each in tensors.items()}


def _in_temporary_file(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    import tempfile  # Few loads need it, and it is slow to import.

    written: dict[str, Tensor] = {}
    with tempfile.TemporaryFile() as file:
        kept = OpenFile(file, "a temporary file")
        for name, each in tensors.items():
            span = range(file.tell(), file.tell() + each.nbytes)
            file.write(as_bytes(np.asarray(each)).data)
            written[name] = FileTensor(kept, span, each.dtype, each.shape)
    return written


def _in_memory(tensor: Tensor) -> Array:
    if isinstance(tensor, FileTensor):
        return np.asarray(tensor)
    return np.broadcast_to(tensor.flat[:1], tensor.shape) if _is_broadcast(tensor) else tensor.copy()


def _fit_in_memory(tensors: Iterable[Tensor]) -> bool:
    return sum(each.nbytes for each in tensors if not _is_broadcast(each)) <= MOST_IN_MEMORY


def _is_broadcast(tensor: Tensor) -> bool:
    """Whether one element stands for all, as in the state that an artifact lists as zeros."""
    return isinstance(tensor, np.ndarray) and math.prod(tensor.shape) > 1 and not any(tensor.strides)
