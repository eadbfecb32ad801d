"""Pooling whose windows differ in length, one axis at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import decompose

from xpuc.compiler.frontend.decompositions.rules import (
    HALVES,
    Unsupported,
    aten,
    for_each_axis,
    rule,
    rule_by_rank,
    widen,
)


def _windows(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """For each of `count` windows along an axis, its positions and which of them are real.

    A window that is shorter than the longest repeats its last position.
    """
    extent = x.shape[axis]
    if isinstance(count, torch.SymInt):
        raise Unsupported("its output size is dynamic")
    window = torch.arange(count, device=x.device)[:, None]
    start, last = window * extent // count, ((window + 1) * extent - 1) // count
    if isinstance(extent, int):
        longest = max(((i + 1) * extent - 1) // count - i * extent // count + 1 for i in range(count))
    else:
        longest = extent if count == 1 else extent // count + 2
    positions = start + torch.arange(longest, device=x.device)
    return torch.minimum(positions, last), positions <= last


def _take(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """Adaptive windows that hold no more places than the axis are a plain view of it."""
    if isinstance(positions.shape[1], int) and str(positions.numel()) == str(x.shape[axis]):
        return torch.unflatten(x, axis, positions.shape)
    return _gather(x, axis, positions)


def _gather(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """The axis becomes two: the windows, and the places in each."""
    taken: Tensor = aten.index.Tensor(x, [None] * axis + [positions])
    return taken


@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average(x: Tensor, size: Sequence[int]) -> Tensor:
    result = widen(x)
    for axis, count in enumerate(size, x.ndim - len(size)):
        positions, real = _windows(result, axis, count)
        taken = _take(result, axis, positions)
        if isinstance(x.shape[axis], int) and x.shape[axis] % count == 0:
            result = taken.mean(axis + 1)
        else:
            real = real.reshape(*real.shape, *[1] * (x.ndim - axis - 1))
            result = torch.where(real, taken, 0).sum(axis + 1) / real.sum(1)
    return result.to(x.dtype)


@rule(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_maximum(x: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    windows = [_windows(x, axis, count)[0] for axis, count in enumerate(size, x.ndim - len(size))]
    return _largest_in(x, windows, _take)


def _largest_in(
    x: Tensor, windows: Sequence[Tensor], take: Callable[[Tensor, int, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    largest = x
    for axis, positions in reversed(list(enumerate(windows, x.ndim - len(windows)))):
        largest = take(largest, axis, positions).amax(axis + 1)
    return largest, _offsets_of(largest, x, windows)


def _offsets_of(largest: Tensor, x: Tensor, windows: Sequence[Tensor]) -> Tensor:
    """Where in its plane each window has its maximum: the first of equal ones, but the last NaN."""
    rank, indices, offsets = len(windows), [], x.new_zeros((), dtype=torch.int32)
    for axis, positions in enumerate(windows):
        shape = [1] * (2 * rank)
        shape[axis], shape[rank + axis] = positions.shape
        indices.append(positions.reshape(shape))
        offsets = offsets * x.shape[axis - rank] + indices[-1].int()
    taken = aten.index.Tensor(x, [None] * (x.ndim - rank) + indices)
    keys = torch.where(taken == largest[(..., *[None] * rank)], offsets, torch.iinfo(torch.int32).max)
    least = torch.where(taken.isnan(), -1 - offsets, keys).amin(list(range(-rank, 0)))
    return least.maximum(-1 - least).long()


@rule_by_rank("avg_pool{}d")
def average(
    rank: int,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """torch-mlir keeps the plain case. Its own pads out to any window, and fails on some dynamic sizes."""
    operator = aten.avg_pool2d if rank == 2 else aten.avg_pool3d
    settings = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    if x.ndim == rank + 1:
        return operator(x.unsqueeze(0), *settings).squeeze(0)
    if x.dtype in HALVES:
        return operator(x.float(), *settings).to(x.dtype)
    if x.is_floating_point() and not ceil_mode and (rank == 2 or _is_static(x)):
        return NotImplemented
    total, divisor = x, x.new_ones((), dtype=torch.int64)
    by_axis = (for_each_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding))
    for axis, length, step, pad in zip(range(x.ndim - rank, x.ndim), *by_axis, strict=True):
        extent = x.shape[axis]
        count = _count(extent, length, step, pad, ceil_mode)
        starts = torch.arange(count, device=x.device)[:, None] * step - pad
        positions = starts + torch.arange(torch.sym_min(length, extent + 2 * pad), device=x.device)
        taken = _gather(total, axis, positions.clamp(0, extent - 1))
        after = [1] * (x.ndim - axis - 1)
        real = ((positions >= 0) & (positions < extent)).reshape(*positions.shape, *after)
        total = torch.where(real, taken, 0).sum(axis + 1)
        margin = pad if count_include_pad else 0
        counted = (starts + length).clamp(max=extent + margin) - starts.clamp(min=-margin)
        divisor = divisor * counted.reshape(count, *after)
    rounding = None if x.is_floating_point() else "trunc"
    return total.div(divisor_override or divisor, rounding_mode=rounding).to(x.dtype)


@rule_by_rank("max_pool{}d_with_indices")
def maximum(
    rank: int,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    windows = []
    by_axis = (for_each_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding, dilation))
    for extent, size, step, pad, spacing in zip(x.shape[-rank:], *by_axis, strict=True):
        count = _count(extent, (size - 1) * spacing + 1, step, pad, ceil_mode)
        starts = torch.arange(count, device=x.device)[:, None] * step - pad
        positions = starts + torch.arange(size, device=x.device) * spacing
        # A place in the padding repeats the window's first real one.
        first = torch.where(starts < 0, starts % spacing, starts).clamp(max=extent - 1)
        windows.append(torch.where((positions >= 0) & (positions < extent), positions, first))
    # torch-mlir's own fails on some integers and in rounding a dynamic size up, and has no index for a NaN.
    if not x.is_floating_point() or (ceil_mode and not _is_static(x)):
        return _largest_in(x, windows, _gather)
    operator = aten.max_pool2d_with_indices if rank == 2 else aten.max_pool3d_with_indices
    batch = x if x.ndim == rank + 2 else x.unsqueeze(0)
    with decompose({}):
        largest = operator.default(batch, kernel_size, stride, padding, dilation, ceil_mode)[0]
    largest = largest if batch is x else largest.squeeze(0)
    return largest, _offsets_of(largest, x, windows)


def _count(extent: int, length: int, step: int, pad: int, ceil_mode: bool) -> int:
    """The number of windows. With `ceil_mode` the last may overhang, but not start in the padding."""
    if not ceil_mode:
        return (extent + 2 * pad - length) // step + 1
    count = (extent + 2 * pad - length + step - 1) // step + 1
    return count - 1 if (count - 1) * step >= extent + pad else count


def _is_static(x: Tensor) -> bool:
    return all(isinstance(extent, int) for extent in x.shape)


@rule(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_maximum(
    x: Tensor, kernel_size: Sequence[int], output_size: Sequence[int], random_samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Each plane has windows of its own, whose starts follow from one sample for each axis."""
    rank = len(output_size)
    planes = x.reshape(-1, math.prod(x.shape[-rank:]))
    samples = random_samples.reshape(-1, rank)[: planes.shape[0]]
    samples = samples.flip(1) if rank == 2 else samples
    corners, within = planes.new_zeros(planes.shape[0], dtype=torch.int64), x.new_zeros(1, dtype=torch.int64)
    for axis, (extent, length, count) in enumerate(
        zip(x.shape[-rank:], kernel_size, output_size, strict=True)
    ):
        sample, steps = samples[:, axis, None], torch.arange(count, device=x.device)
        spacing = x.new_full((), extent - length) / max(count - 1, 1)
        starts = ((steps + sample) * spacing).long() - (sample * spacing).long()
        starts = torch.where(steps == count - 1, extent - length, starts)
        corners = corners[..., None] * extent + starts.reshape(-1, *[1] * axis, count)
        within = (within[:, None] * extent + torch.arange(length, device=x.device)).flatten()
    offsets = corners[..., None] + within
    largest, place = planes.gather(1, offsets.flatten(1)).reshape(offsets.shape).max(-1, keepdim=True)
    shape = (*x.shape[:-rank], *output_size)
    return largest.reshape(shape), offsets.gather(-1, place).reshape(shape)


@rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def unpool(x: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any) -> Tensor:
    """PyTorch's own lets an index that is too large write to the next plane."""
    rank = len(output_size)
    planes = x.new_zeros(*x.shape[:-rank], math.prod(output_size))
    return planes.scatter(-1, indices.flatten(-rank), x.flatten(-rank)).reshape(
        *x.shape[:-rank], *output_size
    )
