"""Operators that address a tensor's storage. Kernels know none, so an address is turned into indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import Unsupported, aten, composite_rule, rule


def read_strided(
    x: Tensor, layout: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """`x.as_strided(...)`, where `x` lies in its storage as `layout` does."""
    if any(extent == 0 for extent in size):
        return x.new_zeros(size)
    if storage_offset is None and _steps(size, stride) == _steps(x.shape, layout.stride()):
        return x.reshape(size).clone()
    return x.flatten()[_places(layout, size, stride, storage_offset).flatten()].reshape(size)


def write_strided(
    x: Tensor,
    layout: Tensor,
    values: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Tensor:
    if any(extent == 0 for extent in size):
        return x.clone()
    places = _places(layout, size, stride, storage_offset).flatten()
    return x.flatten().index_put((places,), values.flatten().to(x.dtype)).reshape(x.shape)


ADDRESSING: dict[Any, Callable[..., Tensor]] = {
    aten.as_strided.default: read_strided,
    aten.as_strided_.default: read_strided,
    aten.as_strided_copy.default: read_strided,
    aten.as_strided_scatter.default: write_strided,
}

BY_LAYOUT: dict[Any, Callable[..., Tensor]] = dict(ADDRESSING)
"""For the model's own calls, which count on eager's strides. A rule may give its result others."""


@rule(aten.as_strided.default, aten.as_strided_copy.default, torch.ops.prims.as_strided.default)
def as_strided(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return read_strided(x, x, *args, **kwargs)


@rule(aten.as_strided_scatter.default, torch.ops.prims.as_strided_scatter.default)
def as_strided_scatter(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return write_strided(x, x, *args, **kwargs)


def _steps(size: Sequence[int], stride: Sequence[int]) -> str:
    return str([(extent, step) for extent, step in zip(size, stride, strict=True) if str(extent) != "1"])


def _places(layout: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None) -> Tensor:
    """For each element of the view, its place in the flattened tensor."""
    first: Any = 0 if storage_offset is None else storage_offset - layout.storage_offset()
    axes = [
        axis for axis in range(layout.ndim) if str(layout.shape[axis]) != "1" and layout.stride(axis) != 0
    ]
    axes.sort(key=layout.stride, reverse=True)
    if not _stays_inside([(layout.shape[axis], layout.stride(axis)) for axis in axes], first, size, stride):
        raise Unsupported("it reaches memory outside its tensor")
    addresses = torch.full((), first, device=layout.device)
    for extent, step in zip(size, stride, strict=True):
        addresses = addresses[..., None] + torch.arange(extent, device=layout.device) * step
    if layout.is_contiguous():
        return addresses
    places = torch.zeros_like(addresses)
    for axis in axes:
        places = places + addresses // layout.stride(axis) * math.prod(layout.shape[axis + 1 :])
        addresses = addresses % layout.stride(axis)
    return places


def _stays_inside(own: list[tuple[int, int]], first: int, size: Sequence[int], stride: Sequence[int]) -> bool:
    """`own` has the tensor's extents and strides, the longest stride first."""
    extents = [extent for extent, _ in own]
    if all(step == math.prod(extents[axis + 1 :]) for axis, (_, step) in enumerate(own)):
        last = first + sum((extent - 1) * step for extent, step in zip(size, stride, strict=True))
        return bool(first >= 0 and last < math.prod(extents))
    if not all(isinstance(number, int) for number in (first, *size, *stride, *sum(own, ()))):
        raise Unsupported("its tensor has gaps and a dynamic size; call contiguous() first")
    addresses = np.array([first])
    for extent, step in zip(size, stride, strict=True):
        addresses = np.unique(np.add.outer(addresses, np.arange(extent) * step))
    for extent, step in own:
        addresses = addresses - np.clip(addresses // step, 0, extent - 1) * step
    return not addresses.any()


@rule(aten.empty_strided.default, aten.empty_permuted.default)
def empty_strided(size: Sequence[int], layout: Sequence[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


@rule(aten.new_empty_strided.default)
def new_empty_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    return x.new_zeros(size, **options)


@composite_rule(aten.resize_as_.default)
def resize_as(x: Tensor, template: Tensor, **options: Any) -> Tensor:
    return x.resize_(template.shape, **options)
