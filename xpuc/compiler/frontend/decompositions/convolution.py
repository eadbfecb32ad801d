"""Transposed and 3D depthwise convolutions, and the gradients of convolutions."""

import math
from collections.abc import Sequence
from operator import le
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions.rules import aten, for_each_axis, rule, widen
from xpuc.compiler.frontend.primitives import correlate

# Transposed convolutions, and depthwise ones of volumes, as those that torch-mlir can lower.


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
    filters = _phase_filters(weight, taps, steps, groups)
    ones, zeros = [1] * rank, [0] * rank
    if bias is not None:
        bias = bias.reshape(groups, 1, outputs).expand(-1, math.prod(steps), -1).flatten()
    y: Tensor = aten.convolution(x, filters, bias, ones, [n - 1 for n in taps], ones, False, zeros, groups)
    y = _phases_behind_places(y, steps, groups)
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


# A convolution's gradients, each as one contraction that multiplies hardly any zeros.


@rule(aten.convolution_backward.default)
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    rank, dtype = x.ndim - 2, x.dtype
    stride, padding, dilation = (for_each_axis(each, rank) for each in (stride, padding, dilation))
    grad, x, weight = widen(grad), widen(x), widen(weight)
    of_input = of_weight = None
    if wanted[0] and transposed:
        of_input = aten.convolution(grad, weight, None, stride, padding, dilation, False, [0] * rank, groups)
        for axis in range(2, x.ndim):
            of_input = of_input.narrow(axis, 0, x.shape[axis])
    elif wanted[0]:
        of_input = spread(grad, weight, x.shape[2:], stride, padding, dilation, groups)
    if wanted[1]:
        small, large = (x, grad) if transposed else (grad, x)
        of_weight = _weight_gradient(small, large, weight, stride, padding, dilation, groups)
    found = (of_input, of_weight, sum_per_channel(grad) if wanted[2] else None)
    return tuple(None if each is None else each.to(dtype).contiguous() for each in found)


def sum_per_channel(x: Tensor) -> Tensor:
    """Each sample first, since the channels alone are too few to fill a device."""
    return (x.sum(list(range(2, x.ndim))) if x.ndim > 2 else x).sum(0)


def _weight_gradient(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    image = _pad_axes(x, [(amount, amount) for amount in padding])
    # A small weight has few tiles and a very deep sum, which the samples then share out.
    per_sample = statically_known_true(weight.numel() <= 2 * math.prod(grad.shape[1:]))
    grad, image = (torch.unflatten(each, 1, (groups, each.shape[1] // groups)) for each in (grad, image))
    sums = correlate(grad, image, list(weight.shape[2:]), per_sample, stride, dilation)
    return (sums.sum(0) if per_sample else sums).flatten(0, 1).movedim(-1, 1)


def spread(
    grad: Tensor,
    weight: Tensor,
    extents: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """The gradient of a convolution's input, whose spatial axes have these extents."""
    rank, stride = len(extents), list(stride)
    for place in range(rank):
        if stride[place] > 1 and dilation[place] > 1:
            grad = _interleave(grad.unsqueeze(place + 3), place + 2, stride[place])
            stride[place] = 1
    phases = [min(step, size) for step, size in zip(stride, weight.shape[2:], strict=True)]
    taps = [-(-size // step) for step, size in zip(stride, weight.shape[2:], strict=True)]

    margins = []
    for place, (extent, step, pad) in enumerate(zip(extents, stride, padding, strict=True)):
        before = (taps[place] - 1) * dilation[place] - pad // step
        margins.append((before, (extent - 1 + pad) // step + 1 - grad.shape[place + 2]))
    ones, zeros, filters = [1] * rank, [0] * rank, _phase_filters(weight, taps, phases, groups)
    result: Tensor = aten.convolution(
        _pad_axes(grad, margins), filters, None, ones, zeros, dilation, False, zeros, groups
    )

    result = _phases_behind_places(result, phases, groups)
    for axis, (extent, step, pad) in enumerate(zip(extents, stride, padding, strict=True), 2):
        result = _interleave(result, axis, step).narrow(axis, pad % step, extent)
    return result


def _interleave(x: Tensor, axis: int, step: int) -> Tensor:
    """Joins an axis with the next, which zeros first fill up to `step`."""
    margins = [(0, step - x.shape[axis + 1])] + [(0, 0)] * (x.ndim - axis - 2)
    return _pad_axes(x, margins).flatten(axis, axis + 1)


# A strided convolution turned around, as its gradient and its transpose are, without multiplying zeros.
#
# With a stride of s, the places r, r + s, r + 2s ... meet only the taps r, r + s, r + 2s ... So each such
# phase is a convolution of stride 1 with a part of the window, and the phases are its output channels.


def _phase_filters(weight: Tensor, taps: list[int], phases: list[int], groups: int) -> Tensor:
    """`[(group, *phases, input channel), output channel, *taps]`, with the taps mirrored."""
    rank, (outputs, inputs, *window) = len(taps), weight.shape
    whole = _pad_axes(weight, [(0, t * p - size) for t, p, size in zip(taps, phases, window, strict=True)])
    pairs = [size for pair in zip(taps, phases, strict=True) for size in pair]
    cut = whole.reshape(groups, outputs // groups, inputs, *pairs)
    ordered = cut.permute(0, *range(4, cut.ndim, 2), 2, 1, *range(3, cut.ndim, 2)).flatten(0, rank + 1)
    mirrored = [axis for axis, count in enumerate(taps, 2) if count > 1]
    return ordered.flip(mirrored) if mirrored else ordered


def _phases_behind_places(y: Tensor, phases: list[int], groups: int) -> Tensor:
    """`[batch, (group, *phases, channel), *places]` as `[batch, (group, channel), place, phase, ...]`."""
    rank = len(phases)
    pairs = [axis for place in range(rank) for axis in (rank + 3 + place, 2 + place)]
    split = torch.unflatten(y, 1, (groups, *phases, y.shape[1] // (groups * math.prod(phases))))
    return split.permute(0, 1, rank + 2, *pairs).flatten(1, 2)


def _pad_axes(x: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    """Before and after each of the last axes. A negative margin crops."""
    amounts = [amount for pair in reversed(margins) for amount in pair]
    if all(statically_known_true(amount == 0) for amount in amounts):
        return x
    padded: Tensor = aten.constant_pad_nd(x, amounts)
    return padded
