"""A transposed convolution as a plain one. torch-mlir's own fails on some groups and paddings."""

import math
from collections.abc import Sequence
from operator import le
from typing import Any

from torch import Tensor

from xpuc.compiler.frontend.decompositions.phases import phase_filters, phases_behind_places
from xpuc.compiler.frontend.decompositions.rules import aten, rule
from xpuc.compiler.frontend.per_axis import for_each_axis


@rule(aten.convolution.default)
def transposed_convolution(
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
    if not transposed:
        return NotImplemented
    steps, crops, spacings, extras = (
        for_each_axis(each, x.ndim - 2) for each in (stride, padding, dilation, output_padding)
    )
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
