"""Sorting, top-k, searching, quantiles and the scans that need an order."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions.rules import (
    Unsupported,
    aten,
    composite_rule,
    largest_value,
    rule,
    widen,
)
from xpuc.compiler.frontend.primitives import checked, count_below, count_true, merge_runs, running_max

_FEW_CANDIDATES = 256

_WINDOW = 16

_BLOCK = 64
_LONGEST_COUNTED = 256
"""Up to this length, the launches that one block saves are worth its quadratic cost."""
_FEW = 8
"""So many keys are found sooner one after another."""


# Sorting, selection and searching. Of equal elements the earlier comes first, and NaN is the largest.


@rule(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> tuple[Tensor, Tensor]:
    return _taken(x, order_of(_keys_of(_rows_of(x, dim), descending)), dim)


@rule(aten.topk.default)
def topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    return _taken(x, order_of(_keys_of(_rows_of(x, dim), largest), k if x.ndim else None), dim)


@rule(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    keys = _keys_of(_rows_of(x, dim))
    if isinstance(k, int) and k <= _FEW:
        return _taken(x, order_of(keys, k)[..., -1:], dim, keepdim)
    return _taken(
        x, _select(keys, keys.new_full((*keys.shape[:-1], 1), k - 1, dtype=torch.int32)), dim, keepdim
    )


@rule(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The lower of two middle elements, or the first NaN if there is one."""
    rows = _rows_of(x, dim)
    numbers, length = _count_numbers(rows), rows.shape[-1]
    rank = torch.where(numbers < length, numbers, (length - 1) // 2)
    return _taken(x, _select(_keys_of(rows), rank), dim, keepdim)


@rule(aten.nanmedian.dim)
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    rows = _rows_of(x, dim)
    rank = (_count_numbers(rows) - 1).clamp(min=0) >> 1
    return _taken(x, _select(_keys_of(rows), rank), dim, keepdim)


@rule(aten.median.default)
def median_of_all(x: Tensor) -> Tensor:
    return median(_at_least_one(x), 0)[0]


@rule(aten.nanmedian.default)
def nanmedian_of_all(x: Tensor) -> Tensor:
    return nanmedian(_at_least_one(x), 0)[0]


def _at_least_one(x: Tensor) -> Tensor:
    """Its elements in a row or, if it has none, what eager gives as their median."""
    if statically_known_true(x.numel() > 0):
        return x.flatten()
    filler = math.nan if x.is_floating_point() else torch.iinfo(torch.int64).min * (x.itemsize > 4)
    return torch.cat([x.flatten(), x.new_full((torch.sym_max(1 - x.numel(), 0),), filler)])


def _count_numbers(rows: Tensor) -> Tensor:
    return count_true(rows == rows)


@rule(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The smallest of the most frequent elements, at its last place. No NaN equals another."""
    rows = _rows_of(x, dim)
    order = order_of(_keys_of(rows))
    ordered = rows.gather(-1, order)
    keys = _keys_of(ordered)
    repeats = torch.where(ordered == ordered, places_along(keys) - count_below(keys, keys, False), 0)
    return _taken(x, order.gather(-1, repeats.argmax(-1, keepdim=True)), dim, keepdim)


def _rows_of(x: Tensor, dim: int) -> Tensor:
    """With the axis last. PyTorch lets a tensor with no axes stand for one with a single element."""
    return x.movedim(dim, -1) if x.ndim else x.unsqueeze(0)


def _taken(x: Tensor, places: Tensor, dim: int, keepdim: bool = True) -> tuple[Tensor, Tensor]:
    """The elements at `places` of `_rows_of(x, dim)`, and those places, with the axis back where it was."""

    def restore(rows: Tensor) -> Tensor:
        result = rows.movedim(-1, dim) if keepdim and x.ndim else rows.squeeze(-1)
        return result.clone(memory_format=torch.contiguous_format)

    return restore(_rows_of(x, dim).gather(-1, places)), restore(places)


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    sequence: Tensor,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    sequence, x = _in_common_dtype(sequence if sorter is None else sequence.gather(-1, sorter), x)
    places = count_below(_keys_of(sequence), _keys_of(x), right or side == "right")
    return torch.where(x == x, places, sequence.shape[-1]).to(torch.int32 if out_int32 else torch.int64)


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)


@rule(aten.isin.Tensor_Tensor)
def isin(x: Tensor, candidates: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    candidates = candidates.flatten()
    if min(largest_value(x.numel()), largest_value(candidates.numel())) <= _FEW_CANDIDATES:
        found = (x.unsqueeze(-1) == candidates).any(-1)
    else:
        ordered, x = _in_common_dtype(sort(candidates)[0], x)
        found = ordered[searchsorted(ordered, x).clamp(max=ordered.shape[0] - 1)] == x
    return ~found if invert else found


def _in_common_dtype(sequence: Tensor, x: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.result_type(sequence, x)
    return sequence.to(dtype), x.to(dtype) if isinstance(x, Tensor) else sequence.new_full((), x, dtype=dtype)


# Quantiles, read from the sorted rows.


def _quantile(
    skips_nan: bool,
    x: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    interpolation: str = "linear",
) -> Tensor:
    q = q if isinstance(q, Tensor) else x.new_full((), q)
    rows = x.flatten() if dim is None else _rows_of(x, dim)
    ordered, numbers, length = rows.sort()[0], _count_numbers(rows), rows.shape[-1]
    q = checked(q, (q >= 0) & (q <= 1), "q must be between 0 and 1")
    ranks = q.flatten() * (numbers - 1).clamp(min=0)
    if not skips_nan:
        ranks = torch.where(numbers < length, length - 1, ranks)

    def at(rank: Tensor) -> Tensor:
        return ordered.gather(-1, rank.long().clamp(0, length - 1))

    if rounding := {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}.get(interpolation):
        result = at(rounding(ranks))
    else:
        weights = torch.full_like(ranks, 0.5) if interpolation == "midpoint" else ranks - ranks.floor()
        result = at(ranks).lerp(at(ranks.ceil()), weights)
    reduced = [dim is None or axis == dim % x.ndim for axis in range(x.ndim)]
    shape = [1 if gone else size for size, gone in zip(x.shape, reduced, strict=True) if keepdim or not gone]
    return result.movedim(-1, 0).reshape((*q.shape, *shape)).contiguous()


composite_rule(aten.quantile.default, aten.quantile.scalar)(partial(_quantile, False))
composite_rule(aten.nanquantile.default, aten.nanquantile.scalar)(partial(_quantile, True))


# Running results that need more than the scan of a single combining instruction.


def scan_rounds(x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each round of a scan along the first axis, the places that each place combines, and which exist.

    They are itself and some before it, as far apart as the rounds so far have covered. The first place stands
    in for those that do not exist.
    """
    longest, spacing = largest_value(x.shape[0]), 1
    places = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
    while spacing < longest:
        earlier = places - torch.arange(0, min(spacing * _WINDOW, longest), spacing, device=x.device)
        yield earlier.clamp(min=0), (earlier >= 0).reshape(*earlier.shape, *[1] * (x.ndim - 1))
        spacing *= _WINDOW


def _running_extremum(x: Tensor, dim: int, smallest: bool) -> tuple[Tensor, Tensor]:
    """Of equal elements the latest wins, and a NaN wins over any number."""
    values = torch.atleast_1d(x)
    dim %= values.ndim
    keys, places = _keys_of(values, descending=smallest), places_along(values, dim)
    if smallest:
        keys = torch.where(values == values, keys, torch.iinfo(keys.dtype).max)
    if keys.dtype == torch.int32:
        # One scan serves, since the place fits beside the key.
        found = running_max(keys.long() << 32 | places, dim) & torch.iinfo(torch.int32).max
    else:
        found = running_max(torch.where(keys == running_max(keys, dim), places, 0), dim).long()
    return values.gather(dim, found).reshape(x.shape), found.reshape(x.shape)


rule(aten.cummax.default)(partial(_running_extremum, smallest=False))
rule(aten.cummin.default)(partial(_running_extremum, smallest=True))


@rule(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Each partial sum is relative to the largest element up to its place, so it cannot leave the range."""

    def relative(exponent: Tensor, peak: Tensor) -> Tensor:
        return torch.where(exponent == peak, 0, exponent - peak).exp()

    columns = torch.atleast_1d(widen(x)).movedim(dim, 0)
    peaks = running_max(columns, 0)
    sums = relative(columns, peaks)
    for earlier, exists in scan_rounds(columns):
        sums = torch.where(exists, sums[earlier] * relative(peaks[earlier], peaks.unsqueeze(1)), 0).sum(1)
    return _restore((peaks + sums.log()).to(x.dtype), x, dim)


@composite_rule(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """Factors that follow a zero may overflow among themselves, since they are not taken in order."""
    x = x.to(dtype or x.dtype)
    if not x.is_floating_point() or not x.ndim or not largest_value(x.numel()):
        return NotImplemented
    products, places = x.cumprod(dim), places_along(x, dim)
    first_zero, first_endless = (
        torch.where(found, places, x.shape[dim]).amin(dim, keepdim=True) for found in (x == 0, ~x.isfinite())
    )
    return torch.where(products.isnan() & (places >= first_zero) & (places < first_endless), 0, products)


def _restore(columns: Tensor, x: Tensor, dim: int) -> Tensor:
    return columns.movedim(0, dim).reshape(x.shape).clone(memory_format=torch.contiguous_format)


# Stable sorting and searching of integer keys along the last axis, for the rules that need an order.
#
# Every step is a reduction or a gather, so no two work-items write one element. Blocks are sorted by counting
# ranks, and then merged in pairs, a kernel for each round. That costs about n log² n.


def _keys_of(x: Tensor, descending: bool = False) -> Tensor:
    """Signed integers in the order of `x`. Both zeros are equal, and so are all NaNs, which are largest.

    Unlike floats, they cost nothing to emulate, and no device flushes them to zero.
    """
    if x.is_complex():
        raise Unsupported("complex numbers have no order")
    if x.is_floating_point():
        x = widen(x)
        bits = x.view(torch.int64 if x.itemsize == 8 else torch.int32)
        largest = torch.iinfo(bits.dtype).max
        infinity = largest - round(1 / torch.finfo(x.dtype).eps) + 1
        size = bits & largest
        keys = torch.where(size > infinity, largest, torch.where(bits < 0, 0 - size, size))
    elif x.dtype == torch.uint64:
        keys = x.long() ^ torch.iinfo(torch.int64).min
    else:
        keys = x.long() if x.dtype in (torch.int64, torch.uint32) else x.int()
    return keys ^ -1 if descending else keys


def places_along(x: Tensor, dim: int = -1) -> Tensor:
    """Each element's place along an axis, as int32, in a shape that broadcasts against `x`."""
    places = torch.arange(x.shape[dim], dtype=torch.int32, device=x.device)
    return places.reshape(x.shape[dim], *[1] * (x.ndim - 1 - dim % x.ndim))


def order_of(keys: Tensor, count: int | None = None) -> Tensor:
    """The places of the keys from the smallest up, or of the first `count` of them, as int64."""
    length = keys.shape[-1]
    longest = largest_value(length)
    wanted = longest if count is None else min(largest_value(count), longest)
    if longest <= 1 or wanted == 0:
        order = torch.zeros_like(keys, dtype=torch.int32)
    elif isinstance(count, int) and count <= _FEW:
        return _one_by_one(keys, count).long()
    elif longest <= _LONGEST_COUNTED:
        return _by_counting(keys, length if count is None else count).long()
    elif isinstance(length, int):
        order = _by_blocks(keys, wanted)
    else:
        # Tracing would tie a number of blocks to its example, so the runs start from single keys.
        order = places_along(keys).expand(keys.shape)
        for level in range((longest - 1).bit_length()):
            keys, order = _merge(keys, order, 2**level)
    return order.narrow(-1, 0, length if count is None else count).long()


def _select(keys: Tensor, rank: Tensor) -> Tensor:
    """The place that `order_of` has at `rank`. Each round halves the range that the key there may lie in."""
    if largest_value(keys.shape[-1]) <= _LONGEST_COUNTED:
        return order_of(keys).gather(-1, rank.long())
    limits = torch.iinfo(keys.dtype)
    low, high = (torch.full_like(rank, end, dtype=keys.dtype) for end in (limits.min, limits.max))
    for _ in range(limits.bits):
        middle = (low & high) + ((low ^ high) >> 1)
        is_within = count_true(keys <= middle) > rank
        low, high = torch.where(is_within, low, middle + 1), torch.where(is_within, middle, high)
    equals = (keys == low).cumsum(-1, dtype=torch.int32)
    return count_true(equals <= rank - count_true(keys < low)).long()


def _one_by_one(keys: Tensor, count: int) -> Tensor:
    places, left = places_along(keys), torch.ones_like(keys, dtype=torch.bool)
    found = []
    for _ in range(count):
        least = torch.where(left, keys, torch.iinfo(keys.dtype).max).amin(-1, keepdim=True)
        ties = keys == least
        found.append(torch.where(left & ties, places, torch.iinfo(torch.int32).max).amin(-1, keepdim=True))
        left = (keys > least) | (ties & (places > found[-1]))
    return torch.cat(found, -1)


def _by_counting(keys: Tensor, count: int) -> Tensor:
    places = places_along(keys)
    own, other = keys.unsqueeze(-1), keys.unsqueeze(-2)
    precedes = (other < own) | ((other == own) & (places < places.unsqueeze(-1)))
    ranks = precedes.int().sum(-1, dtype=torch.int32)
    wanted = torch.arange(count, dtype=torch.int32, device=keys.device).unsqueeze(-1)
    return torch.where(ranks.unsqueeze(-2) == wanted, places, 0).amax(-1)


def _by_blocks(keys: Tensor, wanted: int) -> Tensor:
    """Only the first `wanted` of each run are kept, so the rounds of a top-k shrink."""
    keys, width = _in_runs(keys, _BLOCK), min(_BLOCK, wanted)
    order = _by_counting(keys, width)
    keys, order = (
        keys.gather(-1, order.long()).flatten(-2),
        (order + places_along(keys, -2) * _BLOCK).flatten(-2),
    )
    while width < keys.shape[-1]:
        keys, order = _merge(keys, order, width)
        width *= 2
        if wanted < width < keys.shape[-1]:
            keys, order = (_in_runs(each, width)[..., :wanted].flatten(-2) for each in (keys, order))
            width = wanted
    return order


def _in_runs(keys: Tensor, width: int) -> Tensor:
    """What fills the last run is the largest key, which a stable sort leaves at the end."""
    runs = math.ceil(keys.shape[-1] / width)
    lacking = runs * width - keys.shape[-1]
    filled: Tensor = (
        aten.constant_pad_nd(keys, [0, lacking], torch.iinfo(keys.dtype).max) if lacking else keys
    )
    return filled.reshape(*keys.shape[:-1], runs, width)


def _merge(keys: Tensor, order: Tensor, width: int) -> tuple[Tensor, Tensor]:
    sources = merge_runs(keys, width).long()
    return keys.gather(-1, sources), order.gather(-1, sources)
