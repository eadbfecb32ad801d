"""A convolution's gradients, each as one contraction that multiplies hardly any zeros."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions.phases import pad_axes, phase_filters, phases_behind_places
from xpuc.compiler.frontend.decompositions.rules import aten, rule, widen
from xpuc.compiler.frontend.per_axis import for_each_axis
from xpuc.compiler.frontend.primitives import correlate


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
    image = pad_axes(x, [(amount, amount) for amount in padding])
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
    ones, zeros, filters = [1] * rank, [0] * rank, phase_filters(weight, taps, phases, groups)
    result: Tensor = aten.convolution(
        pad_axes(grad, margins), filters, None, ones, zeros, dilation, False, zeros, groups
    )

    result = phases_behind_places(result, phases, groups)
    for axis, (extent, step, pad) in enumerate(zip(extents, stride, padding, strict=True), 2):
        result = _interleave(result, axis, step).narrow(axis, pad % step, extent)
    return result


def _interleave(x: Tensor, axis: int, step: int) -> Tensor:
    """Joins an axis with the next, which zeros first fill up to `step`."""
    margins = [(0, step - x.shape[axis + 1])] + [(0, 0)] * (x.ndim - axis - 2)
    return pad_axes(x, margins).flatten(axis, axis + 1)
