"""The host's side of inputs and results that lie in parts on the device: the caller has each as one array."""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from xpuc.format.dtypes import Array, count_bytes
from xpuc.format.manifest import Cut, TensorSpec
from xpuc.format.symbols import Shape
from xpuc.support.errors import XpucError


class Transfer(NamedTuple):
    """What goes into a buffer or comes out of it: a tensor, or one of its parts."""

    buffer: int
    shape: Shape
    dtype: str
    stays: bool = False
    """Whether it is on the device before and after, and only needs its room."""

    @property
    def nbytes(self) -> int:
        return count_bytes(self.dtype, self.shape)


def transfers_of(
    specs: Sequence[TensorSpec], cuts: Sequence[Cut], shapes: Sequence[Shape], staying: Collection[int]
) -> Iterator[Transfer]:
    """`staying` has the places of the tensors that are to be `DeviceTensor`s."""
    for place, (spec, cut, whole) in enumerate(zip(specs, cuts, shapes, strict=True)):
        if cut.bounds and place in staying:
            raise XpucError(
                f"{spec.name!r} is in parts in this call, and so cannot be a DeviceTensor",
                "pass it as an array, or leave it out of on_device",
            )
        for buffer, shape in zip(cut.buffers, cut.shapes(whole), strict=True):
            yield Transfer(buffer, shape, spec.dtype, place in staying)


def on_host(cuts: Sequence[Cut], staying: Collection[int]) -> list[Cut]:
    return [cut for place, cut in enumerate(cuts) if place not in staying]


def take_apart(arrays: Sequence[Array], cuts: Sequence[Cut]) -> list[Array]:
    """Views of the parts of each in turn."""
    return [array[index] for array, cut in zip(arrays, cuts, strict=True) for index in _indices(cut)]


def put_together(parts: list[Array], cuts: Sequence[Cut]) -> list[Array]:
    """It empties `parts` as it goes, so that the host does not hold a tensor twice."""
    arrays = []
    for cut in cuts:
        if not cut.bounds:
            arrays.append(parts.pop(0))
            continue
        shape = list(parts[0].shape)
        shape[cut.axis] = cut.bounds[-1]
        arrays.append(whole := np.empty(shape, parts[0].dtype))
        for index in _indices(cut):
            whole[index] = parts.pop(0)
    return arrays


def _indices(cut: Cut) -> list[tuple[slice, ...] | EllipsisType]:
    if not cut.bounds:
        return [...]
    return [(*[slice(None)] * cut.axis, slice(start, stop)) for start, stop in pairwise(cut.bounds)]
