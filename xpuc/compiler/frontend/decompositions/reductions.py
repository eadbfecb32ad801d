"""Reductions that torch-mlir or PyTorch decompose badly: sums, argmax, histograms and losses."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.nn.modules.linear_cross_entropy
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions.linear_algebra import wide_matmul
from xpuc.compiler.frontend.decompositions.rules import Rule, aten, composite_rule, is_integral, rule, widen
from xpuc.ir.shapes import LARGEST_INDEX

_NONE, _MEAN, _SUM = range(3)


# Sums and products that torch-mlir fails on: those of a scalar, and those in another dtype.


def _converting_first(operator: Any) -> Rule:
    def total(x: Tensor, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
        if x.ndim == 0:
            return x.to(dtype or (torch.int64 if is_integral(x.dtype) else x.dtype), copy=True)
        if dtype is None:
            return NotImplemented
        # Narrow integers wrap alike whether they are cut down at each step or at the end.
        terms = x.to(dtype).long() if is_integral(dtype) else x.to(dtype)
        return operator(terms, *args, **options).to(dtype)

    return total


for _operator in (aten.sum.dim_IntList, aten.prod.default, aten.prod.dim_int):
    rule(_operator)(_converting_first(_operator))


# The place of an extremum, as two reductions that many work-items can share.
#
# torch-mlir's single one must run in order, and passes over a NaN.


@rule(aten.max.dim)
def largest(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _find(x, x.amax(dim, keepdim=True), dim, keepdim)


@rule(aten.min.dim)
def smallest(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _find(x, x.amin(dim, keepdim=True), dim, keepdim)


def _place(search: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    place: Tensor = search(x.flatten(), 0)[1] if dim is None else search(x, dim, keepdim)[1]
    return place.reshape([1] * x.ndim) if dim is None and keepdim else place


rule(aten.argmax.default)(partial(_place, largest))
rule(aten.argmin.default)(partial(_place, smallest))


def _find(x: Tensor, extremum: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Of equal elements the first wins. If there is a NaN, it is the extremum."""
    if x.ndim == 0:
        return extremum, x.new_zeros((), dtype=torch.int64)
    extent = x.shape[dim]
    dtype = torch.int64 if statically_known_true(extent > LARGEST_INDEX) else torch.int32
    places = torch.arange(extent, dtype=dtype, device=x.device)
    places = places.reshape(extent, *[1] * (x.ndim - 1 - dim % x.ndim))
    found = (x == extremum) | x.isnan() if x.is_floating_point() else x == extremum
    first = torch.where(found, places, torch.iinfo(dtype).max).amin(dim, keepdim).long()
    return extremum if keepdim else extremum.squeeze(dim), first


# Counts of the elements in each bin.


@rule(aten.histc.default)
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Eager finds the bin in the dtype of `x`, a half type too."""
    values = x.flatten()
    low, high = _limits(values, None if min == max else (min, max), margin=1)
    places = ((values - low) * bins / (high - low)).long().clamp(max=bins - 1)
    return _count(places, (values >= low) & (values <= high), bins).to(x.dtype)


@rule(aten.histogram.bin_ct)
def histogram(
    x: Tensor, bins: int = 100, *, range: Sequence[float] | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    return histogram_between(x, _even_edges(x, bins, range), **options)


@rule(aten.histogram.bins_tensor)
def histogram_between(
    x: Tensor, edges: Tensor, *, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    values, bins = x.flatten(), edges.shape[0] - 1
    places = torch.bucketize(values, edges[1:-1], right=True)
    counts = _count(places, (values >= edges[0]) & (values <= edges[-1]), bins, weight).to(x.dtype)
    return counts / counts.sum() / (edges[1:] - edges[:-1]) if density else counts, edges.clone()


@composite_rule(aten.histogramdd.default, aten.histogramdd.int_bins, aten.histogramdd.TensorList_bins)
def histogram_of_points(
    x: Tensor,
    bins: Any,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    places, inside = x.new_zeros((), dtype=torch.int64), x.new_ones((), dtype=torch.bool)
    volumes, all_edges = x.new_ones(()), []
    for axis, values in enumerate(x.reshape(-1, x.shape[-1]).unbind(1)):
        edges = bins if isinstance(bins, int) else bins[axis]
        if not isinstance(edges, Tensor):
            edges = _even_edges(values, edges, range and range[2 * axis : 2 * axis + 2])
        places = places * (edges.shape[0] - 1) + torch.bucketize(values, edges[1:-1], right=True)
        inside = inside & (values >= edges[0]) & (values <= edges[-1])
        volumes = volumes[..., None] * edges.diff()
        all_edges.append(edges.clone())
    counts = _count(places, inside, volumes.numel(), weight).to(x.dtype).reshape(volumes.shape)
    return counts / counts.sum() / volumes if density else counts, all_edges


def _even_edges(x: Tensor, bins: int, range: Sequence[float] | None) -> Tensor:
    low, high = _limits(x, range, margin=0.5)
    steps, width = torch.arange(bins + 1, device=x.device), (high - low) / bins
    # Counting from the nearer end, as `linspace` does, makes both ends exact.
    return torch.where(steps < (bins + 1) // 2, low + width * steps, high - width * (bins - steps))


def _limits(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """Without a range, that of the data. One that has no width gets a margin on both sides."""
    if given is None and x.numel():
        low, high = x.amin(), x.amax()
    else:
        low, high = (x.new_full((), end) for end in given or (0, 1))
    extra = torch.where(low == high, margin, 0).to(x.dtype)
    return low - extra, high + extra


def _count(places: Tensor, inside: Tensor, bins: int, weight: Tensor | None = None) -> Tensor:
    amounts = inside.int() if weight is None else torch.where(inside, weight.flatten(), 0)
    return amounts.new_zeros(bins).scatter_add(0, torch.where(inside, places, 0), amounts)


# Losses that PyTorch does not decompose, or not as eager computes them.


@rule(aten.soft_margin_loss.default)
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """Eager takes each step in the dtype of `x`, and a half's exponential may overflow."""
    losses = (-x * target).to(x.dtype).exp().log1p()
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@composite_rule(torch.ops.torch_nn._linear_cross_entropy_batch_chunked.default)
def linear_cross_entropy(
    x: Tensor,
    matrix: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    *_: Any,
) -> tuple[Tensor, None, None, None]:
    """Its other results serve only gradients."""
    logits = wide_matmul(x, matrix.t())
    loss = F.cross_entropy(
        logits if bias is None else logits + bias,
        labels,
        None if weight is None else widen(weight),
        ignore_index=ignore_index,
        reduction=reduction,
    )
    return loss.to(x.dtype), None, None, None


@composite_rule(torch.ops.torch_nn._linear_cross_entropy_batch_chunked_no_reduction.default)
def linear_cross_entropies(
    x: Tensor, matrix: Tensor, labels: Tensor, bias: Any, weight: Any, ignore_index: int, *_: Any
) -> Tensor:
    return linear_cross_entropy(x, matrix, labels, bias, weight, "none", ignore_index)[0]
