"""Weights that keep their values, whatever later happens to the arrays or the files that they came from."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

import numpy as np

from xpuc.format.dtypes import Array, as_bytes
from xpuc.format.manifest import Buffer, Part
from xpuc.support.open_files import PIECE_BYTES, OpenFile, WatchedFile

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

    def read_part(self, part: Part) -> Array:
        """A run of bytes for each index of the outer axes. Runs that lie close are read together."""
        count = math.prod(self.shape[: part.axis])
        pitch = self.nbytes // count
        start, stop = (end * pitch // self.shape[part.axis] for end in (part.start, part.stop))
        if count == 1:
            runs = self._read(start, stop)
        else:
            runs, step = np.empty((count, stop - start), np.uint8), max(PIECE_BYTES // pitch, 1)
            for first in range(0, count, step):
                block = runs[first : first + step]
                read = self._read(first * pitch + start, (first + len(block) - 1) * pitch + stop)
                block[:] = np.ndarray(block.shape, np.uint8, read, strides=(pitch, 1))
        return runs.view(self.dtype).reshape(*self.shape[: part.axis], -1, *self.shape[part.axis + 1 :])

    def _read(self, start: int, stop: int) -> Array:
        """In the whole pieces whose CRCs a watched file keeps."""
        first = start - start % PIECE_BYTES
        return self.file.read(self.span[first : stop + -stop % PIECE_BYTES])[start - first : stop - first]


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

    @classmethod
    def collected(cls, arrays: Iterable[tuple[str, Array]], nbytes: int) -> "WeightStore":
        """As `of`, for arrays that are made one at a time and take `nbytes` together."""
        return cls(_copied_in_turn(arrays, nbytes <= MOST_IN_MEMORY))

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

    def held_by(self, buffer: Buffer) -> Array:
        """The buffer's weight, or its part of that, for which no more of a file is kept in memory."""
        if buffer.part and isinstance(tensor := self.tensors[buffer.name], FileTensor):
            return tensor.read_part(buffer.part)
        return self[buffer.name][buffer.index]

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
    return _copied_in_turn(tensors.items(), _fit_in_memory(tensors.values()))


def _copied_in_turn(tensors: Iterable[tuple[str, Tensor]], in_memory: bool) -> dict[str, Tensor]:
    copies: dict[str, Tensor] = {}
    waiting = iter(tensors)
    if not in_memory:
        import tempfile  # Few loads need it, and it is slow to import.

        # The runtime must also work where nothing can be written.
        with suppress(OSError), tempfile.TemporaryFile() as file:
            kept = OpenFile(file, "a temporary file")
            for name, each in waiting:
                try:
                    copies[name] = _in_memory(each) if _is_broadcast(each) else _appended(each, file, kept)
                except OSError:
                    copies[name] = _in_memory(each)
                    break
    return copies | {name: _in_memory(each) for name, each in waiting}


def _appended(tensor: Tensor, file: IO[bytes], kept: OpenFile) -> FileTensor:
    span = range(file.tell(), file.tell() + tensor.nbytes)
    file.write(as_bytes(np.asarray(tensor)).data)
    file.flush()
    return FileTensor(kept, span, tensor.dtype, tensor.shape)


def _in_memory(tensor: Tensor) -> Array:
    if isinstance(tensor, FileTensor):
        return np.asarray(tensor)
    return np.broadcast_to(tensor.flat[:1], tensor.shape) if _is_broadcast(tensor) else tensor.copy()


def _fit_in_memory(tensors: Iterable[Tensor]) -> bool:
    return sum(each.nbytes for each in tensors if not _is_broadcast(each)) <= MOST_IN_MEMORY


def _is_broadcast(tensor: Tensor) -> bool:
    """Whether one element stands for all, as in the state that an artifact lists as zeros."""
    return isinstance(tensor, np.ndarray) and math.prod(tensor.shape) > 1 and not any(tensor.strides)
