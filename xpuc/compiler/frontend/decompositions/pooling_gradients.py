"""The gradients of pooling, as reads. PyTorch's own decompositions scatter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions.convolution import spread
from xpuc.compiler.frontend.decompositions.rules import aten, for_each_axis, rule, rule_by_rank, widen
from xpuc.compiler.frontend.primitives import route


@rule_by_rank("max_pool{}d_with_indices_backward")
def maximum(
    rank: int,
    grad: Tensor,
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    window, stride, padding, dilation = (
        for_each_axis(each, rank) for each in (window, stride or window, padding, dilation)
    )
    taps = [(size - 1) * gap // step + 1 for size, gap, step in zip(window, dilation, stride, strict=True)]
    margins = []
    for axis in range(-1, -rank - 1, -1):
        lacking = (x.shape[axis] - 1 + padding[axis]) // stride[axis] + 1 - grad.shape[axis]
        margins += [taps[axis] - 1, torch.sym_max(lacking, 0)]
    grad, indices = aten.constant_pad_nd(widen(grad), margins), aten.constant_pad_nd(indices, margins)
    return route(grad, indices, list(x.shape[-rank:]), taps, stride, padding).to(x.dtype)


@rule(aten.fractional_max_pool2d_backward.default, aten.fractional_max_pool3d_backward.default)
def fractional_maximum(grad: Tensor, x: Tensor, window: Any, size: Sequence[int], indices: Tensor) -> Tensor:
    return _scattered(len(size), grad, x, indices)


@rule_by_rank("adaptive_max_pool{}d_backward")
def _scattered(rank: int, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    zeros = torch.zeros_like(x).flatten(-rank)
    return zeros.scatter_add(-1, indices.flatten(-rank), grad.flatten(-rank)).reshape(x.shape)


@rule_by_rank("avg_pool{}d_backward")
def average(
    rank: int,
    grad: Tensor,
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    """A convolution of each plane with a window of ones."""
    window, stride, padding = (for_each_axis(each, rank) for each in (window, stride or window, padding))
    divisor = x.new_ones((), dtype=torch.int64)
    for axis in range(-rank, 0):
        starts = torch.arange(grad.shape[axis], device=x.device) * stride[axis] - padding[axis]
        margin = padding[axis] if count_include_pad else 0
        counted = (starts + window[axis]).clamp(max=x.shape[axis] + margin) - starts.clamp(min=-margin)
        divisor = divisor.unsqueeze(-1) * counted
    shares = widen(grad) / (divisor_override or divisor)
    channels = x.shape[-rank - 1]
    images = shares if x.ndim == rank + 2 else shares.unsqueeze(0)
    ones = shares.new_ones(channels, 1, *window)
    sums = spread(images, ones, x.shape[-rank:], stride, padding, [1] * rank, channels)
    return sums.reshape(x.shape).to(x.dtype)


@rule_by_rank("_adaptive_avg_pool{}d_backward")
def adaptive_average(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    result = widen(grad)
    for axis in range(-rank, 0):
        count, extent = grad.shape[axis], x.shape[axis]
        if statically_known_true(extent % count == 0):
            result = result.repeat_interleave(extent // count, axis) / (extent // count)
            continue
        windows = torch.arange(count, device=x.device)[:, None]
        start, last = windows * extent // count, ((windows + 1) * extent - 1) // count
        places = torch.arange(extent, device=x.device)
        shares = ((start <= places) & (places <= last)).to(result.dtype) / (last - start + 1)
        result = (result.movedim(axis, -1) @ shares).movedim(-1, axis)
    return result.to(x.dtype)
