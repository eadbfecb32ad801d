"""Gathers, scatters, sorting, and selections whose size depends on the data."""

import math
from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import widen
from xpuc.compiler.loading.onnx.operators.rules import Operand, choose, from_ordered, ordered, rule
from xpuc.compiler.loading.onnx.values import (
    Known,
    Size,
    along,
    axis_of,
    bounded,
    is_data,
    number,
    require,
    sizes,
    tensor,
)

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_start(indices: Tensor, extent: Size) -> Tensor:
    return torch.where(indices < 0, indices.long() + extent, indices.long())


@rule("Gather", moves=1)
def gather(x: Tensor, indices: Operand, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    if isinstance(indices, Known) and not indices.shape:
        return x.select(axis, number(indices))
    places = _from_start(tensor(indices), x.shape[axis])
    if axis == 0 and x.ndim == 2 and x.is_floating_point():
        return torch.embedding(x, places)
    chosen = x.index_select(axis, places.reshape(-1))
    return chosen.reshape(*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])


@rule("GatherElements", moves=1)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@rule("GatherND", moves=1)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = (along(torch.arange(x.shape[axis]), axis, indices.ndim - 1) for axis in range(batch_dims))
    # An index without axes would be read into Python.
    return x[(*(each[None] for each in batches), *indices.long()[None].unbind(-1))][0]


@rule("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    places = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, places, updates)
    kind = choose(_REDUCTIONS, reduction, "reduction")
    return widen(x).scatter_reduce(axis, places, widen(updates), kind).to(x.dtype)


@rule("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    tuples, rest = indices.long().reshape(count, depth), x.shape[depth:]
    if depth and reduction in ("none", "add"):
        return x.index_put(tuples.unbind(1), updates.reshape(count, *rest), reduction == "add")
    rows = torch.zeros(count, dtype=torch.int64)
    for places, extent in zip(tuples.unbind(1), x.shape, strict=False):
        require((places >= -extent) & (places < extent), "an index of ScatterND is out of range")
        rows = rows * extent + _from_start(places, extent)
    table, new = (
        x.reshape(math.prod(x.shape[:depth]), math.prod(rest)),
        updates.reshape(count, math.prod(rest)),
    )
    return scatter_elements(table, rows[:, None].expand(new.shape), new, reduction=reduction).reshape(x.shape)


@rule("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    places = along(torch.arange(update.shape[axis]), axis, cache.ndim)
    places = places if starts is None else places + along(starts, 0, cache.ndim)
    if choose({"linear": False, "circular": True}, mode, "mode"):
        places = places % cache.shape[axis]
    return cache.scatter(axis, places.expand(update.shape), update)


@rule("OneHot")
def one_hot(indices: Tensor, depth: Operand, values: Tensor, *, axis: int = -1, version: int) -> Tensor:
    (count,) = sizes(depth.long()) if is_data(depth) else [torch.sym_int(number(depth))]
    bounded([count, *indices.shape])
    places = _from_start(indices.long(), count) if version >= 11 else indices.long()
    is_hot = places.unsqueeze(axis) == along(torch.arange(count), axis, indices.ndim + 1)
    return torch.where(is_hot, values[1], values[0])


@rule("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().T


@rule("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    places = condition.nonzero()[:, 0]
    return x.reshape(-1)[places] if axis is None else x.index_select(axis, places)


@rule("TopK")
def top_k(x: Tensor, k: Operand, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    (count,) = sizes(k)
    require(count <= x.shape[axis], "TopK asks for more elements than there are")
    # Of equal elements ONNX takes the first, which `topk` does not promise.
    values, places = ordered(x).sort(dim=axis, descending=bool(largest), stable=True)
    return from_ordered(values.narrow(axis, 0, count), x.dtype), places.narrow(axis, 0, count)


@rule("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Any:
    if axis is None:
        x = x.reshape(-1)
    _, inverse, counts = torch.unique(ordered(x), True, True, True, dim=axis)
    places = torch.arange(inverse.shape[0])
    firsts = torch.full_like(counts, inverse.shape[0]).scatter_reduce(0, inverse, places, "amin")
    if not sorted:
        firsts, order = firsts.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return x.index_select(axis or 0, firsts), firsts, inverse, counts
