"""Views, joins, padding, and tensors that are made from a shape.

A shape or a list of axes may come from data. The result's sizes are then computed by a kernel and read back.
"""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions.rules import widen
from xpuc.compiler.loading.onnx.operators.rules import ALL, Operand, choose, computable, rule
from xpuc.compiler.loading.onnx.operators.sizes import whole
from xpuc.compiler.loading.onnx.values import (
    Known,
    Narrow,
    Size,
    Value,
    along,
    as_scalar,
    as_vector,
    axis_of,
    bounded,
    is_data,
    is_same,
    number,
    numbers,
    require,
    sizes,
    tensor,
    torch_dtype,
)

_BEYOND = 2**31 - 1
"""No axis is longer, and files write any number from here up for its end."""


@rule("Identity", folds=False, minds_types=True)
def identity(x: Operand = None) -> Value:
    return x


def reshaped(x: Tensor, shape: list[Size]) -> Tensor:
    """To sizes from data."""
    require(math.prod(shape) == x.numel(), "a shape does not have as many elements as its tensor")
    return x.reshape(-1).view(shape)


@rule("Reshape", moves=1)
def reshape(x: Tensor, shape: Operand, *, allowzero: int = 0) -> Tensor:
    if is_data(shape):
        if not allowzero:
            copied = as_vector([*x.shape, *[0] * len(shape)][: len(shape)])
            shape = torch.where(shape == 0, copied, shape)
        rest = as_scalar(x.numel()) // torch.where(shape == -1, 1, shape).prod().clamp(min=1)
        return reshaped(x, sizes(torch.where(shape == -1, rest, shape)))
    pairs = enumerate(numbers(shape))
    return x.reshape([x.shape[n] if isinstance(e, int) and e == 0 and not allowzero else e for n, e in pairs])


@rule("Flatten", moves=1)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def named_axes(axes: Tensor, rank: int) -> Tensor:
    """For axes from data, whether each of a tensor's is among them."""
    is_named = (axes.reshape(-1, 1) % max(rank, 1) == torch.arange(rank)).any(0)
    is_valid = ((axes >= -rank) & (axes < rank)).all() & (is_named.sum() == axes.numel())
    require(is_valid, "an axis is out of range, or is named twice")
    return is_named


def without_axes(x: Tensor, is_named: Tensor, count: int) -> Tensor:
    ranks = (~is_named).cumsum(0) - 1
    is_source = ~is_named & (ranks == torch.arange(x.ndim - count)[:, None])
    return reshaped(x, sizes((is_source * as_vector(x.shape)).sum(1)))


@rule("Squeeze", moves=1)
def squeeze(x: Tensor, axes: Operand = None) -> Tensor:
    if is_data(axes):
        return without_axes(x, named_axes(axes, x.ndim), axes.numel())
    if axes is None or not numbers(axes):
        return x.squeeze()
    named = {axis_of(each, x.ndim) for each in numbers(axes)}
    for axis in named:
        require(x.shape[axis] == 1, "an axis that is squeezed is longer than 1")
    return x.reshape([extent for axis, extent in enumerate(x.shape) if axis not in named])


@rule("Unsqueeze", moves=1)
def unsqueeze(x: Tensor, axes: Operand) -> Tensor:
    if is_data(axes):
        is_new = named_axes(axes, x.ndim + axes.numel())
        return reshaped(x, sizes(torch.where(is_new, 1, as_vector([1, *x.shape])[(~is_new).cumsum(0)])))
    listed = numbers(axes)
    for axis in sorted(axis_of(each, x.ndim + len(listed)) for each in listed):
        x = x.unsqueeze(axis)
    return x


@rule("Transpose", moves=1)
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@rule("Expand", moves=1)
def expand(x: Tensor, shape: Operand) -> Tensor:
    rank = max(x.ndim, shape.shape[0] if shape.shape else 1)
    own = [*[1] * (rank - x.ndim), *x.shape]
    if is_data(shape):
        wanted, has = F.pad(shape.reshape(-1), (rank - shape.numel(), 0), value=1), as_vector(own)
        require((wanted == has) | (wanted == 1) | (has == 1), "a tensor does not broadcast to a shape")
        extents: list[Size] = [
            sizes(wanted[n])[0] if is_same(e, 1) else e if isinstance(e, int) else None
            for n, e in enumerate(own)
        ]
        x = x.reshape(own)
        for axis in (axis for axis, each in enumerate(extents) if each is None):
            (extents[axis],) = sizes(torch.where(wanted[axis] == 1, has[axis], wanted[axis]))
            x = x.index_select(axis, torch.arange(extents[axis]) * (has[axis] != 1))
        return x.expand(extents)
    given = numbers(shape)
    extents = [
        mine if is_same(e, 1) else e
        for e, mine in zip([*[1] * (rank - len(given)), *given], own, strict=True)
    ]
    return x.expand(bounded(extents))


@rule("Tile", moves=1)
def tile(x: Tensor, repeats: Operand) -> Tensor:
    pairs = list(zip(sizes(repeats), x.shape, strict=True))
    spread = x.reshape([n for extent in x.shape for n in (1, extent)]).expand(
        [n for each in pairs for n in each]
    )
    return spread.reshape(bounded([count * extent for count, extent in pairs]))


@rule("Concat", moves=ALL)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@rule("Split", moves=1)
def split(x: Tensor, split: Operand = None, *, axis: int = 0, num_outputs: int = 0, slots: int) -> Any:
    extent = x.shape[axis]
    lengths = [] if split is None else sizes(split)
    if not lengths:
        most = (extent + slots - 1) // slots
        lengths = [*[most] * (slots - 1), extent - most * (slots - 1)]
    require(sum(lengths) == extent, "the parts of a split do not add up to the axis")
    starts = itertools.accumulate([0, *lengths])
    return tuple(x.narrow(axis, start, length) for start, length in zip(starts, lengths, strict=False))


def _by_axis(values: Tensor, axes: Tensor, rank: int, default: Any) -> Tensor:
    """Values for some axes, as one for each."""
    is_own = axes.reshape(-1, 1) % rank == torch.arange(rank)
    return torch.where(named_axes(axes, rank), (is_own * values.reshape(-1, 1)).sum(0), default)


@rule("Slice", moves=1)
def slice_(x: Tensor, starts: Operand, ends: Operand, axes: Operand = None, steps: Operand = None) -> Tensor:
    if any(map(is_data, (starts, ends, axes, steps))):
        return _slice_by_data(x, tensor(starts).long(), tensor(ends).long(), axes, steps)
    firsts = numbers(starts)
    named = range(len(firsts)) if axes is None else numbers(axes)
    strides = [1] * len(firsts) if steps is None else numbers(steps)
    for axis, start, end, step in zip(named, firsts, numbers(ends), strides, strict=True):
        require(step != 0, "the step of a slice is 0")
        if step < 0:
            # Unlike in Python, a start before the first element is that element.
            start = torch.sym_max(start, -x.shape[axis]) if isinstance(start, int) and start < -1 else start
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        start = 0 if statically_known_true(start <= -_BEYOND) else start
        end = None if statically_known_true(end >= _BEYOND) else end
        x = torch.ops.aten.slice(x, axis, start, end, torch.sym_min(step, _BEYOND))
    return x


def _slice_by_data(x: Tensor, starts: Tensor, ends: Tensor, axes: Value, steps: Value) -> Tensor:
    strides = torch.ones_like(starts) if steps is None else tensor(steps).long().clamp(-_BEYOND, _BEYOND)
    require(strides != 0, "the step of a slice is 0")
    if is_data(axes):
        triples = (starts, 0), (ends, _BEYOND), (strides, 1)
        starts, ends, strides = (_by_axis(each, axes, x.ndim, default) for each, default in triples)
    named = range(len(starts)) if axes is None or is_data(axes) else numbers(axes)
    extents, is_back = as_vector([x.shape[axis] for axis in named]), (strides < 0).long()
    starts, ends = (torch.where(each < 0, each + extents, each) for each in (starts, ends))
    starts, ends = (
        starts.clamp(min=0).minimum(extents - is_back),
        ends.maximum(-is_back).minimum(extents - is_back),
    )
    lengths = torch.where(extents > 0, -((starts - ends) // strides), 0).clamp(min=0)
    for place, (axis, length) in enumerate(zip(named, sizes(lengths), strict=True)):
        x = x.index_select(axis, torch.arange(length) * strides[place] + starts[place])
    return x


def _reflected(places: Tensor, extent: Size) -> Tensor:
    period = torch.sym_max(2 * extent - 2, 1)
    mirrored: Tensor = (places % period).minimum(-places % period)
    return mirrored


_PADDING = {
    "edge": lambda places, extent: places.clamp(0, extent - 1),
    "wrap": lambda places, extent: places % extent,
    "reflect": _reflected,
}


@rule("Pad")
def pad(
    x: Tensor, pads: Operand, value: Operand = None, axes: Operand = None, *, mode: str = "constant"
) -> Tensor:
    if is_data(axes):
        pads, axes = torch.cat([_by_axis(each, axes, x.ndim, 0) for each in tensor(pads).chunk(2)]), None
    named = range(x.ndim) if axes is None else [axis_of(each, x.ndim) for each in numbers(axes)]
    amounts = numbers(pads)
    sides = dict(zip(named, zip(amounts[: len(named)], amounts[len(named) :], strict=True), strict=True))
    bounded([extent + sum(sides.get(axis, ())) for axis, extent in enumerate(x.shape)])
    value = getattr(value, "wide", value)
    is_plain = not (is_data(value) or is_data(pads)) and getattr(value, "is_constant", True)
    if mode == "constant" and is_plain:
        spelled = [n for axis in reversed(range(x.ndim)) for n in sides.get(axis, (0, 0))]
        (filler,) = (value is not None and numbers(value)) or [0]
        if isinstance(filler, float) or abs(filler) < 2**53:
            return F.pad(x, spelled, value=filler)
    for axis, (before, after) in sides.items():
        if is_same(before, 0) and is_same(after, 0):
            continue
        require(x.shape[axis] + before + after >= 0, "a pad takes away more than there is")
        places = torch.arange(x.shape[axis] + before + after) - before
        if mode == "constant":
            shape = [1 if each == axis else extent for each, extent in enumerate(x.shape)]
            filler = x.new_zeros(()) if value is None else tensor(value).reshape(())
            places = torch.where((places >= 0) & (places < x.shape[axis]), places, x.shape[axis])
            x = torch.cat([x, filler.expand(shape)], axis).index_select(axis, places)
        else:
            # What a negative pad takes away is not there to be repeated.
            first, cut = torch.sym_max(-before, 0), torch.sym_max(-after, 0)
            sources = choose(_PADDING, mode, "mode")(places - first, x.shape[axis] - first - cut)
            x = x.index_select(axis, sources + first)
    return x


@rule("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    if choose({"DCR": True, "CRD": False}, mode, "mode"):
        blocks = x.reshape(batch, side, side, channels // side**2, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, channels // side**2, side, side, height, width).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, channels // side**2, height * side, width * side)


@rule("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    blocks = x.reshape(batch, channels, height // side, side, width // side, side)
    order = choose({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, mode, "mode")
    return blocks.permute(order).reshape(batch, channels * side**2, height // side, width // side)


@rule("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    above = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    diagonal = 0 if k is None else k.reshape(())
    is_kept = above >= diagonal if upper else above <= diagonal
    return torch.where(is_kept, computable(x), computable(x).new_zeros(())).to(x.dtype)


@rule("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    times, ends = (
        along(torch.arange(x.shape[time_axis]), time_axis, x.ndim),
        along(lengths, batch_axis, x.ndim),
    )
    return x.gather(time_axis, torch.where(times < ends, ends - 1 - times, times).expand(x.shape))


@rule("ConstantOfShape", minds_types=True)
def constant_of_shape(shape: Operand, *, value: Value = None) -> Value:
    filler = torch.zeros(()) if value is None else tensor(value).reshape(())
    filled = filler.expand(bounded(sizes(shape)))
    return Narrow(filled, value.type) if isinstance(value, Narrow) else filled


@rule("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    is_one = torch.arange(x.shape[1]) - torch.arange(x.shape[0])[:, None] == k
    return is_one.to(torch_dtype(dtype) if dtype else x.dtype)


@rule("Range")
def range_(start: Operand, limit: Operand, delta: Operand, *, stash_type: int = 1) -> Tensor:
    dtype, operands = start.dtype, (start, limit, delta)
    if all(isinstance(each, Known) for each in operands) and delta.is_constant:
        first, last, step = (whole(number(each)) for each in operands)
        require(step != 0, "the step of a range is 0")
        span, gap = last - first if step > 0 else first - last, abs(step)
        is_whole = isinstance(span, int | torch.SymInt) and isinstance(gap, int)
        count = (span + gap - 1) // gap if is_whole else math.ceil(span / gap)
        (count,) = bounded([count if statically_known_true(count >= 0) else torch.sym_max(count, 0)])
        if not dtype.is_floating_point:
            counted: Tensor = (torch.arange(count) * step + first).to(dtype)
            return counted
    else:
        first, last, step = (tensor(each).reshape(()) for each in operands)
        require(step != 0, "the step of a range is 0")
        if dtype.is_floating_point:
            (count,) = sizes(((widen(last) - widen(first)) / widen(step)).ceil().long().clamp(min=0))
        else:
            (count,) = sizes((-((first.long() - last) // step)).clamp(min=0))
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    first, step = (tensor(each).reshape(()).to(wide) for each in (start, delta))
    return (torch.arange(count).to(wide) * step + first).to(dtype)
