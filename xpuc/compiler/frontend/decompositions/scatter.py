"""Writes through indices. Of equal indices the last wins, as on PyTorch's CPU.

Most become reads, which fuse: each place finds the indices that name it. A few writes to a large tensor, as
to a KV cache, are made directly. Where finding equal indices takes real work, the writes are also offered as
a loop that makes them in order, and the pass `choose-scatters` keeps the form that suits the target.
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
from xpuc.compiler.frontend.primitives import count_below, place_of
from xpuc.compiler.frontend.tracing.host import depends_on_data
from xpuc.ir.shapes import LARGEST_INDEX

_SMALL = 2**14
"""Up to this many elements, computing all of a tensor again costs less than one more kernel."""
_FEW_WRITES = 2**12
"""So many direct writes are compared with each other to find the last of equals, and more are sorted."""
_FUSED_COMPARISONS = 2**16
"""So many cost less than the kernels that writing in order adds."""

_COMBINERS: dict[str, Any] = {
    "sum": torch.add,
    "prod": torch.mul,
    "amax": torch.maximum,
    "amin": torch.minimum,
}
_OLD_REDUCTIONS = {None: None, "add": "sum", "multiply": "prod"}

_FEW_PLACES, _FEW_INDICES, _FEW_COMPARISONS = 64, 16, 2**22
"""Below any of these, comparing is as quick as sorting."""

_FOLDS: dict[str, Any] = {"sum": torch.sum, "prod": torch.prod, "amax": torch.amax, "amin": torch.amin}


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
    dim %= target.ndim
    places, values = place_of(index, target.shape[dim], False).movedim(dim, 0), values.movedim(dim, 0)
    wholes = target.movedim(dim, 0).shape[1:]
    lacking = [whole - part for whole, part in zip(wholes, values.shape[1:], strict=True)]
    if not all(statically_known_true(amount == 0) for amount in lacking):
        pads = [amount for after in reversed(lacking) for amount in (0, after)]
        places, values = aten.constant_pad_nd(places, pads, -1), aten.constant_pad_nd(values, pads)
    return _like(x, _write(target, dim, places, values, reduce, include_self))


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
    indexed = [x.shape[axis] for axis in given]
    rest = [extent for axis, extent in enumerate(x.shape) if axis not in given]
    columns = torch.broadcast_tensors(*(place_of(given[axis], x.shape[axis], True) for axis in given))
    places = columns[0]
    for column, extent in zip(columns[1:], indexed[1:], strict=True):
        places = torch.where((places | column) < 0, -1, places * extent + column)
    count, room = places.numel(), math.prod(indexed)
    if statically_known_true(count == 0):
        return x.clone()

    # The indices' common shape takes the place of their axes if those are adjacent, and else goes first.
    start = min(given) if max(given) - min(given) < len(given) else 0
    shape = (*rest[:start], *places.shape, *rest[start:])
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).to(x.dtype).expand(shape)
    values = values.movedim(list(range(start, start + places.ndim)), list(range(places.ndim)))
    values = values.reshape(count, *rest)

    is_few = not statically_known_true(count > room)
    if is_few and not accumulate and not statically_known_true(x.numel() <= _SMALL):
        return _write_directly(x, list(given), [each.flatten() for each in columns], places.flatten(), values)

    together = list(range(start, start + len(given)))
    target, places = x.movedim(list(given), together), places.reshape(count, *[1] * len(rest))
    flat = target.reshape(*rest[:start], room, *rest[start:])
    written = _write(flat, start, places, values, "sum" if accumulate else None)
    return _like(x, written.reshape(target.shape).movedim(together, list(given)))


def _write_directly(
    x: Tensor, dims: list[int], columns: list[Tensor], places: Tensor, values: Tensor
) -> Tensor:
    """`columns` has the writes' places along each of `dims`, and `places` their offsets within those axes."""
    first, count = columns[0], places.shape[0]
    by_sorting = (
        min(largest_value(count), largest_value(math.prod(x.shape[dim] for dim in dims))) > _FEW_WRITES
    )
    if not statically_known_true(count == 1):
        first = torch.where(_last_match(places, places, by_sorting) == places_along(places), first, -1)
    written = primitives.put(x, dims, torch.stack([first, *columns[1:]], 1), values)
    if by_sorting or statically_known_true(count * count > _FUSED_COMPARISONS):
        return primitives.put_in_order(x, dims, torch.stack(columns, 1), values, None, written)
    return written


def _write(
    x: Tensor, dim: int, places: Tensor, values: Tensor, reduce: str | None, include_self: bool = True
) -> Tensor:
    """The writes lie along the first axis of `values`. `places` broadcasts to it, and -1 names no place."""
    width = math.prod((places if reduce is None else values).shape[1:])
    own_places, count = places_along(x.movedim(dim, 0), 0), places.shape[0]
    by_sorting = _pays_to_sort(x.shape[dim], count, width)

    def either(start: Tensor, terms: Tensor, how: str | None, unordered: Tensor) -> Tensor:
        is_small = (
            largest_value(x.shape[dim] * count * width) <= _FUSED_COMPARISONS or largest_value(count) <= 2
        )
        return unordered if is_small else _write_in_order(start, dim, places, terms, how, unordered)

    if reduce is None:
        old = x.movedim(dim, 0)
        if statically_known_true(count == 1):
            return torch.where(places == own_places, values, old).movedim(0, dim)
        last = _last_match(own_places, places, by_sorting)
        new = torch.where(last >= 0, _pick(values, last.expand(old.shape)), old)
        return either(x, values, None, new.movedim(0, dim))

    own, values, how = widen(x), widen(values), "sum" if reduce == "mean" else reduce
    total, hits = (
        each.movedim(0, dim) for each in _fold_matches(own_places, places, values, how, by_sorting)
    )
    hits = either(torch.zeros_like(hits), torch.ones_like(places), "sum", hits)
    if include_self:
        total = either(own, values, how, _COMBINERS[how](own, total))
    else:
        total = either(torch.full_like(own, _neutral(how, own.dtype)), values, how, total)
        total = torch.where(hits > 0, total, own)
    if reduce == "mean":
        rounding = None if x.is_floating_point() else "floor"
        total = total.div((hits + int(include_self)).clamp(min=1), rounding_mode=rounding)
    return total.to(x.dtype)


def _write_in_order(
    x: Tensor, dim: int, places: Tensor, values: Tensor, reduce: str | None, unordered: Tensor
) -> Tensor:
    """Where `places` varies from slice to slice, each write's indices name its slice too."""
    axes = [dim, *(axis for axis in range(x.ndim) if axis != dim)]
    varying = [0, *(n for n in range(1, x.ndim) if not statically_known_true(places.shape[n] == 1))]
    places = places.reshape([places.shape[n] for n in varying])
    columns = {axes[n]: places_along(places, at).expand(places.shape) for at, n in enumerate(varying)}
    columns[dim] = places
    indices = torch.stack([columns[axis] for axis in sorted(columns)], -1)
    values = values.movedim(varying, list(range(len(varying))))
    return primitives.put_in_order(x, sorted(columns), indices, values, reduce, unordered)


def fold_runs(rows: Tensor, bounds: Tensor, reduce: str) -> Tensor:
    """The reduction of the rows from each of the rising `bounds` up to the next."""
    bounds, count = bounds.clamp(0, rows.shape[0]).int(), bounds.shape[0] - 1
    if statically_known_true(rows.shape[0] == 0):
        return rows.new_full((count, rows.shape[1]), _neutral(reduce, rows.dtype))
    runs = (count_below(bounds, places_along(rows, 0).flatten(), True) - 1)[:, None]
    places = torch.arange(count, dtype=torch.int32, device=rows.device)[:, None]
    by_sorting = _pays_to_sort(count, rows.shape[0], rows.shape[1])
    unordered, _ = _fold_matches(places, runs, rows, reduce, by_sorting, is_sorted=True)
    return primitives.fold_runs(unordered, rows, bounds[:-1], bounds[1:], reduce)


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
    last = _count(ordered, places, inclusive=True) - 1
    return torch.where(_pick(ordered, last, -2) == places, _pick(order, last), -1)


def _fold_matches(
    places: Tensor, indices: Tensor, values: Tensor, reduce: str, by_sorting: bool, is_sorted: bool = False
) -> tuple[Tensor, Tensor]:
    """For each of `places`, the reduction of the values whose indices name it, and how many those are."""
    neutral = values.new_full((), _neutral(reduce, values.dtype))

    def fold(chosen: Tensor, terms: Tensor) -> Tensor:
        total: Tensor = _FOLDS[reduce](torch.where(chosen, terms, neutral), 1)
        return total.to(values.dtype)

    if not by_sorting:
        hits = indices == places.unsqueeze(1)
        return fold(hits, values), hits.sum(1).int()

    # A scan that starts anew with each run of equal indices leaves the run's total at its end.
    ordered, totals = indices, values
    if not is_sorted:
        ordered, order = _sort(indices)
        totals = values.gather(0, order.expand(values.shape))
    for earlier, exists in scan_rounds(totals):
        totals = fold(exists & (ordered[earlier] == ordered.unsqueeze(1)), totals[earlier])
    start, end = (_count(ordered, places, inclusive) for inclusive in (False, True))
    last = (end - 1).expand(places.shape[0], *values.shape[1:])
    return torch.where(end > start, _pick(totals, last), neutral), end - start


def _pick(rows: Tensor, places: Tensor, filler: int = 0) -> Tensor:
    """Along the first axis. For -1 it gives the first row, or the filler if there is none."""
    if depends_on_data(rows.shape[0]):
        rows = aten.constant_pad_nd(rows, [0, 0] * (rows.ndim - 1) + [0, 1], filler)
    return rows.gather(0, places.clamp(min=0).long())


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
