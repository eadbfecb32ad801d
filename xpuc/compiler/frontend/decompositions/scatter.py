"""Writes through indices. Of equal indices the last wins, as on PyTorch's CPU.

Most become reads, which fuse: each place finds the indices that name it. A few writes to a large tensor, as
to a KV cache, are made directly.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend import primitives
from xpuc.compiler.frontend.decompositions.rules import aten, largest_value, rule, widen
from xpuc.compiler.frontend.decompositions.sorting import order_of, places_along, scan_rounds
from xpuc.compiler.frontend.primitives import count_below
from xpuc.ir.shapes import LARGEST_INDEX

_SMALL = 2**14
"""Up to this many elements, computing all of a tensor again costs less than one more kernel."""
_FEW_WRITES = 2**12
"""So many direct writes are compared with each other to find the last of equals, and more are sorted."""

_COMBINERS = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}
_OLD_REDUCTIONS = {None: None, "add": "sum", "multiply": "prod"}

_FEW_PLACES, _FEW_INDICES, _FEW_COMPARISONS = 64, 16, 2**22
"""Below any of these, comparing is as quick as sorting."""

_FOLDS: dict[str, Any] = {
    "sum": torch.sum,
    "mean": torch.sum,
    "prod": torch.prod,
    "amax": torch.amax,
    "amin": torch.amin,
}


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(x: Tensor, dim: int, index: Tensor, values: Any, *, reduce: str | None = None) -> Tensor:
    if not isinstance(values, Tensor):
        values = x.new_full(index.shape, values)
    return scatter_reduce(x, dim, index, values, _OLD_REDUCTIONS[reduce])


@rule(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return scatter_reduce(x, dim, index, values, "sum")


@rule(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str | None, *, include_self: bool = True
) -> Tensor:
    if statically_known_true(index.numel() == 0):
        return x.clone()
    extents = index.shape or [1]
    for axis in _expanded_axes(index):
        if axis != dim % index.ndim and statically_known_true(index.shape[axis] == x.shape[axis]):
            index = index.narrow(axis, 0, 1)
    target, index, values = (torch.atleast_1d(each) for each in (x, index, values))
    for axis, extent in enumerate(extents):
        values = values.narrow(axis, 0, extent)
    target, index, values = (each.movedim(dim, 0) for each in (target, index, values))
    # Looking the indices up checks them.
    places = _range(target.shape[0], x).index_select(0, index.flatten()).reshape(index.shape)
    lacking = [whole - part for whole, part in zip(target.shape[1:], values.shape[1:], strict=True)]
    if not all(statically_known_true(amount == 0) for amount in lacking):
        pads = [amount for after in reversed(lacking) for amount in (0, after)]
        places, values = aten.constant_pad_nd(places, pads, -1), aten.constant_pad_nd(values, pads)
    return _like(x, _write(target, places, values, reduce, include_self).movedim(0, dim))


def _expanded_axes(index: Tensor) -> list[int]:
    """Along these one match serves all. Strides would not tell, as an example's may differ from a call's."""
    mode = get_proxy_mode()
    traced = mode and get_proxy_slot(index, mode.tracer, None)
    if not traced or traced.proxy.node.target is not aten.expand.default:
        return []
    source = traced.proxy.node.all_input_nodes[0].meta["val"].shape
    extents = [1] * (index.ndim - len(source)) + list(source)
    return [axis for axis, extent in enumerate(extents) if statically_known_true(extent == 1)]


@rule(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if x.ndim:
        index = index.reshape(index.numel(), *[1] * (x.ndim - 1 - dim % x.ndim)).expand(values.shape)
    return scatter_reduce(x, dim, index, values, reduce, include_self=include_self)


def put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    """`x[indices] = values`, for indices that are not masks."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    front = list(range(len(given)))
    target = x.movedim(list(given), front)
    indexed, rest = target.shape[: len(given)], target.shape[len(given) :]
    # Reading the same places from a tensor of positions gives their offsets, and checks every index.
    places = aten.index.Tensor(_range(math.prod(indexed), x).reshape(indexed), list(given.values()))
    if statically_known_true(places.numel() == 0):
        return x.clone()

    # The indices' common shape takes the place of their axes if those are adjacent, and else goes first.
    start = min(given) if max(given) - min(given) < len(given) else 0
    shape = (*rest[:start], *places.shape, *rest[start:])
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).to(x.dtype).expand(shape)
    values = values.movedim(list(range(start, start + places.ndim)), list(range(places.ndim)))

    is_few = not statically_known_true(places.numel() > math.prod(indexed))
    if is_few and not accumulate and not statically_known_true(x.numel() <= _SMALL):
        return _write_directly(x, given, places, values.reshape(places.numel(), *rest))

    written = _write(
        target.reshape(math.prod(indexed), *rest),
        places.reshape(places.numel(), *[1] * len(rest)),
        values.reshape(places.numel(), *rest),
        "sum" if accumulate else None,
    )
    return _like(x, written.reshape(target.shape).movedim(front, list(given)))


def _write_directly(x: Tensor, given: dict[int, Tensor], places: Tensor, values: Tensor) -> Tensor:
    """`places` are the checked offsets within the indexed axes. A bad index has been made 0 there."""
    columns, offsets = [], places.new_zeros((), dtype=torch.int64)
    for axis, index in given.items():
        index = index.long().expand(places.shape).flatten()
        columns.append(torch.where(index < 0, index + x.shape[axis], index))
        offsets = offsets * x.shape[axis] + columns[-1]
    places = places.flatten()
    is_written = places == offsets
    if not statically_known_true(places.shape[0] == 1):
        room = math.prod(x.shape[axis] for axis in given)
        by_sorting = min(largest_value(places.shape[0]), largest_value(room)) > _FEW_WRITES
        is_written = is_written & (_last_match(places, places, by_sorting) == places_along(places))
    indices = torch.stack([torch.where(is_written, columns[0], -1), *columns[1:]], 1)
    written: Tensor = primitives.put(x, list(given), indices, values)
    return written


def _write(
    x: Tensor, places: Tensor, values: Tensor, reduce: str | None, include_self: bool = True
) -> Tensor:
    """Along the first axis. `places` broadcasts against `values`, and -1 in it names no place."""
    width = math.prod((places if reduce is None else values).shape[1:])
    own_places, by_sorting = places_along(x, 0), _pays_to_sort(x.shape[0], places.shape[0], width)
    if reduce is None:
        if statically_known_true(places.shape[0] == 1):
            return torch.where(places == own_places, values, x)
        last = _last_match(own_places, places, by_sorting)
        return torch.where(last >= 0, values.gather(0, last.clamp(min=0).long().expand(x.shape)), x)

    own, combine = widen(x), _COMBINERS.get(reduce, torch.add)
    total, count = _fold_matches(own_places, places, widen(values), reduce, by_sorting)
    total = combine(own, total) if include_self else torch.where(count > 0, total, own)
    if reduce == "mean":
        rounding = None if x.is_floating_point() else "floor"
        total = total.div((count + int(include_self)).clamp(min=1), rounding_mode=rounding)
    return total.to(x.dtype)


def _range(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=beside.device)


def _like(x: Tensor, result: Tensor) -> Tensor:
    return result.reshape(x.shape).clone(memory_format=torch.contiguous_format)


# What the places of a scatter receive, along the first axis. An index of -1 names no place.
#
# A small scatter compares every place with every index, which fuses into one kernel. A large one sorts its
# indices and searches them. Either way the result does not depend on the order in which work-items run.


def _pays_to_sort(places: int, indices: int, width: int) -> bool:
    """Each comparison is repeated for `width` elements. Dynamic sizes are taken at their largest."""
    comparisons = places * indices * width
    return statically_known_true(comparisons > LARGEST_INDEX) or (
        largest_value(places) > _FEW_PLACES
        and largest_value(indices) > _FEW_INDICES
        and largest_value(comparisons) > _FEW_COMPARISONS
    )


def _last_match(places: Tensor, indices: Tensor, by_sorting: bool) -> Tensor:
    """For each of `places`, the number of the last of `indices` that names it, or -1."""
    if not by_sorting:
        return torch.where(indices == places.unsqueeze(1), places_along(indices, 0), -1).amax(1)
    ordered, order = _sort(indices)
    last = (_count(ordered, places, inclusive=True) - 1).clamp(min=0).long()
    return torch.where(ordered.gather(0, last) == places, order.gather(0, last), -1)


def _fold_matches(
    places: Tensor, indices: Tensor, values: Tensor, reduce: str, by_sorting: bool
) -> tuple[Tensor, Tensor]:
    """For each of `places`, the reduction of the values whose indices name it, and how many those are."""
    neutral = values.new_full((), _neutral(reduce, values.dtype))

    def fold(chosen: Tensor, terms: Tensor) -> Tensor:
        total: Tensor = _FOLDS[reduce](torch.where(chosen, terms, neutral), 1)
        return total.to(values.dtype)

    if not by_sorting:
        hits = indices == places.unsqueeze(1)
        return fold(hits, values), hits.sum(1)

    # A scan that starts anew with each run of equal indices leaves the run's total at its end.
    ordered, order = _sort(indices)
    totals = values.gather(0, order.expand(values.shape))
    for earlier, exists in scan_rounds(totals):
        totals = fold(exists & (ordered[earlier] == ordered.unsqueeze(1)), totals[earlier])
    start, end = (_count(ordered, places, inclusive) for inclusive in (False, True))
    last = (end - 1).clamp(min=0).long().expand(places.shape[0], *values.shape[1:])
    return torch.where(end > start, totals.gather(0, last), neutral), end - start


def _sort(indices: Tensor) -> tuple[Tensor, Tensor]:
    order = order_of(indices.movedim(0, -1)).movedim(-1, 0)
    return indices.gather(0, order), order


def _count(ordered: Tensor, places: Tensor, inclusive: bool) -> Tensor:
    probes = places.expand(places.shape[0], *ordered.shape[1:])
    return count_below(ordered.movedim(0, -1), probes.movedim(0, -1), inclusive).movedim(-1, 0)


def _neutral(reduce: str, dtype: torch.dtype) -> float:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype == torch.bool:
        return reduce == "amin"
    if dtype.is_floating_point:
        return -math.inf if reduce == "amax" else math.inf
    return torch.iinfo(dtype).min if reduce == "amax" else torch.iinfo(dtype).max
