"""Transposed convolutions, and depthwise ones of volumes, as those that torch-mlir can lower."""

import math
from collections.abc import Sequence
from operator import le
from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.phases import phase_filters, phases_behind_places
from xpuc.compiler.frontend.decompositions.rules import aten, rule, widen
from xpuc.compiler.frontend.per_axis import for_each_axis


@rule(aten.convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    is_depthwise = groups > 1 and weight.shape[:2] == (groups, 1)
    if not transposed and not (x.ndim == 5 and is_depthwise):
        return NotImplemented
    steps, crops, spacings, extras = (
        for_each_axis(each, x.ndim - 2) for each in (stride, padding, dilation, output_padding)
    )
    if not transposed:
        return _plane_by_plane(x, weight, bias, steps, crops, spacings, groups)
    is_even = all(
        isinstance(size, int) and size % step == 0 for size, step in zip(weight.shape[2:], steps, strict=True)
    )
    if is_even and max(steps) > 1 and max(spacings) == 1 and all(map(le, extras, crops)):
        return _by_phases(x, weight, bias, steps, list(zip(crops, extras, strict=True)), groups)

    axes, pads = range(2, x.ndim), []
    for axis in reversed(axes):
        step, crop, spacing, extra = (each[axis - 2] for each in (steps, crops, spacings, extras))
        margin = spacing * (weight.shape[axis] - 1) - crop
        pads += [margin, margin + extra - (step - 1)]
        x = _space_out(x, axis, step)
    mirrored = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(axes))
    ones, zeros = [1] * len(axes), [0] * len(axes)
    return aten.convolution(
        aten.constant_pad_nd(x, pads), mirrored, bias, ones, zeros, dilation, False, zeros, groups
    )


def _plane_by_plane(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    steps: list[int],
    padding: list[int],
    spacings: list[int],
    groups: int,
) -> Tensor:
    """A sum of 2-D convolutions, one for each plane of the filter, with the depth in the batch."""
    padded = aten.constant_pad_nd(widen(x), [0, 0, 0, 0, padding[0], padding[0]]).transpose(1, 2)
    depth = (padded.shape[1] - spacings[0] * (weight.shape[2] - 1) - 1) // steps[0] + 1
    options = (steps[1:], padding[1:], spacings[1:], False, [0, 0], groups)
    total = padded.new_zeros(()) if bias is None else widen(bias).reshape(-1, 1, 1)
    for tap, plane in enumerate(widen(weight).unbind(2)):
        images = padded.index_select(1, torch.arange(depth) * steps[0] + tap * spacings[0]).flatten(0, 1)
        total = total + aten.convolution(images, plane, None, *options)
    result: Tensor = torch.unflatten(total, 0, (x.shape[0], depth)).transpose(1, 2)
    return result.to(x.dtype).contiguous()


def _by_phases(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    steps: list[int],
    margins: list[tuple[int, int]],
    groups: int,
) -> Tensor:
    rank, outputs = len(steps), weight.shape[1]
    taps = [size // step for size, step in zip(weight.shape[2:], steps, strict=True)]
    filters = phase_filters(weight, taps, steps, groups)
    ones, zeros = [1] * rank, [0] * rank
    if bias is not None:
        bias = bias.reshape(groups, 1, outputs).expand(-1, math.prod(steps), -1).flatten()
    y: Tensor = aten.convolution(x, filters, bias, ones, [n - 1 for n in taps], ones, False, zeros, groups)
    y = phases_behind_places(y, steps, groups)
    for axis, (crop, extra) in enumerate(margins, 2):
        y = y.flatten(axis, axis + 1)
        y = y.narrow(axis, crop, y.shape[axis] - 2 * crop + extra)
    return y


def _space_out(x: Tensor, axis: int, step: int) -> Tensor:
    """`step - 1` zeros follow each element along the axis."""
    if step == 1:
        return x
    spaced: Tensor = aten.constant_pad_nd(x.unsqueeze(axis + 1), [0, 0] * (x.ndim - axis - 1) + [0, step - 1])
    return spaced.flatten(axis, axis + 1)
