"""Reductions, scans, softmax and the norms."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import widen
from xpuc.compiler.loading.onnx.operators.rules import (
    Operand,
    computable,
    from_ordered,
    ordered,
    rule,
    unsupported,
)
from xpuc.compiler.loading.onnx.operators.shapes import named_axes, reshaped, without_axes
from xpuc.compiler.loading.onnx.values import (
    along,
    as_vector,
    axis_of,
    is_data,
    is_same,
    numbers,
    require,
    sizes,
)

_Reduction: TypeAlias = Callable[[Tensor, list[int]], Tensor]


def _real(x: Tensor) -> Tensor:
    return widen(x) if x.is_floating_point() else x.double()


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return computable(x).sum(axes)


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes)
    return _sum(x, axes).div(math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _product(x: Tensor, axes: list[int]) -> Tensor:
    y = widen(computable(x))
    for axis in sorted(axes, reverse=True):
        y = y.prod(axis)
    return y


def _extremum(is_largest: bool, x: Tensor, axes: list[int]) -> Tensor:
    if x.dtype == torch.bool:
        return x.any(axes) if is_largest else x.all(axes)
    y = ordered(x)
    if not all(isinstance(x.shape[axis], int) and x.shape[axis] for axis in axes):
        # The extremum of no elements is the other end of the type's range.
        info = None if x.is_floating_point() else torch.iinfo(y.dtype if x.dtype == torch.uint64 else x.dtype)
        ends = (-math.inf, math.inf) if info is None else (info.min, info.max)
        for axis in (axis for axis in axes if not _has_elements(x.shape[axis])):
            y = torch.cat(
                [y, y.new_full([*y.shape[:axis], 1, *y.shape[axis + 1 :]], ends[not is_largest])], axis
            )
    return from_ordered(y.amax(axes) if is_largest else y.amin(axes), x.dtype)


def _has_elements(extent: Any) -> bool:
    return bool(extent) if isinstance(extent, int) else extent.node.hint is not None


_REDUCTIONS: dict[str, _Reduction] = {
    "Sum": _sum,
    "Mean": _mean,
    "Prod": _product,
    "Max": partial(_extremum, True),
    "Min": partial(_extremum, False),
    "L1": lambda x, axes: _sum(computable(x).abs(), axes),
    "L2": lambda x, axes: _real(x).square().sum(axes).sqrt(),
    "SumSquare": lambda x, axes: _sum(widen(computable(x)).square(), axes),
    "LogSum": lambda x, axes: _real(x).sum(axes).log(),
    "LogSumExp": lambda x, axes: _real(x).logsumexp(axes),
}


def _reduce(
    reduction: _Reduction,
    x: Tensor,
    axes: Operand = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if is_data(axes):
        return _reduce_by_data(reduction, x, axes, keepdims)
    named = sorted({axis_of(each, x.ndim) for each in ([] if axes is None else numbers(axes))})
    if not named and not noop_with_empty_axes:
        named = list(range(x.ndim))
    y = (reduction(x, named) if named else reduction(x[None], [0])).to(x.dtype)
    for axis in named if keepdims else ():
        y = y.unsqueeze(axis)
    return y


def _reduce_by_data(reduction: _Reduction, x: Tensor, axes: Tensor, keepdims: int) -> Tensor:
    """A call reduces each axis in turn that the data name. Their elements are gathered in one row first."""
    is_named, extents = named_axes(axes, x.ndim), as_vector(x.shape)
    kept, folded = torch.where(is_named, 1, extents), torch.where(is_named, extents, 1)
    shape, (length,) = sizes(kept), sizes(folded.prod())
    rows, columns = torch.arange(math.prod(shape))[:, None], torch.arange(length)
    places = torch.zeros((), dtype=torch.int64)
    for axis in reversed(range(x.ndim)):
        down, across = kept[axis].clamp(min=1), folded[axis].clamp(min=1)
        places = places + (rows % down + columns % across) * math.prod(x.shape[axis + 1 :])
        rows, columns = rows // down, columns // across
    table = x.new_zeros(places.shape) if is_same(x.numel(), 0) else x.reshape(-1)[places]
    y = reshaped(reduction(table, [1]).to(x.dtype), shape)
    return y if keepdims else without_axes(y, is_named, axes.numel())


for _name, _reduction in _REDUCTIONS.items():
    rule(f"Reduce{_name}")(partial(_reduce, _reduction))


def _place_of(
    find: Any, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    places: Tensor = find(ordered(x).flip(axis) if select_last_index else ordered(x), axis, bool(keepdims))
    return x.shape[axis] - 1 - places if select_last_index else places


rule("ArgMax")(partial(_place_of, torch.argmax))
rule("ArgMin")(partial(_place_of, torch.argmin))


def _scan(scan: Any, first: int, x: Tensor, axis: Operand, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis, y = axis_of(axis, x.ndim), computable(x)
    y = y.flip(axis) if reverse else y
    if exclusive:
        y = F.pad(y, [*[0, 0] * (x.ndim - 1 - axis), 1, 0], value=first).narrow(axis, 0, x.shape[axis])
    scanned: Tensor = scan(y, axis).to(x.dtype)
    return scanned.flip(axis) if reverse else scanned


rule("CumSum")(partial(_scan, torch.cumsum, 0))
rule("CumProd")(partial(_scan, torch.cumprod, 1))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return (x.argmax(axis, keepdim=True) == along(torch.arange(x.shape[axis]), axis, x.ndim)).to(x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """ONNX asks that a result near 0 keep its digits, which the logarithm of a sum near 1 would lose."""
    if is_same(x.numel(), 0):
        return x
    shifted = widen(x) - widen(x).amax(axis, keepdim=True)
    is_largest = shifted == 0
    others = torch.where(is_largest, 0, shifted.exp()).sum(axis, keepdim=True)
    ties = is_largest.to(others.dtype).sum(axis, keepdim=True) - 1
    return (shifted - (others + ties).log1p()).to(x.dtype)


def _over_axis(
    function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int | None = None, version: int
) -> Tensor:
    """Before opset 13, it is over all axes from that one on."""
    if version >= 13:
        return function(x, -1 if axis is None else axis)
    return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)


rule("Softmax")(partial(_over_axis, torch.softmax))
rule("LogSoftmax")(partial(_over_axis, _log_softmax))
rule("Hardmax")(partial(_over_axis, _hardmax))


# Norms.


def _affine(y: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return y * scale if bias is None else y * scale + bias


@rule("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    y, mean, inverse = torch.native_layer_norm(widen(x), x.shape[axis:], None, None, epsilon)
    return _affine(y, scale, bias).to(x.dtype), mean.float(), inverse.float()


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    axes = list(range(axis_of(axis, x.ndim), x.ndim))
    inverse = (widen(x).square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return (x * inverse * scale).to(scale.dtype), inverse.float()


@rule("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    version: int,
) -> Any:
    if version < 7 or not spatial:
        raise unsupported("BatchNormalization before opset 7, or with spatial=0,")
    wide, running = widen(x), []
    if training_mode:
        now = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)[::-1]
        running = [
            (old * momentum + new * (1 - momentum)).to(old.dtype)
            for old, new in zip((mean, variance), now, strict=True)
        ]
        mean, variance = now
    centre, factor, shift = (
        along(each.to(wide.dtype), min(1, x.ndim - 1), x.ndim)
        for each in (mean, widen(scale) * (widen(variance) + epsilon).rsqrt(), bias)
    )
    return ((wide - centre) * factor + shift).to(x.dtype), *running


@rule("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@rule("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    require(x.shape[1] % scale.shape[0] == 0, "GroupNormalization has no scale for each channel or group")
    # In opset 18 they are by group.
    scale, bias = (each.repeat_interleave(x.shape[1] // each.shape[0]) for each in (scale, bias))
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@rule("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(widen(x), p, axis, keepdim=True)
    return torch.where(norm == 0, 0, x / norm).to(x.dtype)


@rule("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = F.pad(widen(x).square(), [*[0, 0] * (x.ndim - 2), (size - 1) // 2, size // 2])
    y: Tensor = x / (bias + alpha / size * squares.unfold(1, size, 1).sum(-1)) ** beta
    return y.to(x.dtype)
