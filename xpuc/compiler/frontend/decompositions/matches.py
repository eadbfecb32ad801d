"""What the places of a scatter receive, along the first axis. An index of -1 names no place.

A small scatter compares every place with every index, which fuses into one kernel. A large one sorts its
indices and searches them. Either way the result does not depend on the order in which work-items run.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions.bounds import largest_value
from xpuc.compiler.frontend.decompositions.ordering import order_of, places_along
from xpuc.compiler.frontend.decompositions.scans import scan_rounds
from xpuc.compiler.frontend.primitives import count_below
from xpuc.ir.shapes import LARGEST_INDEX

_FEW_PLACES, _FEW_INDICES, _FEW_COMPARISONS = 64, 16, 2**22
"""Below any of these, comparing is as quick as sorting."""

_FOLDS: dict[str, Any] = {
    "sum": torch.sum,
    "mean": torch.sum,
    "prod": torch.prod,
    "amax": torch.amax,
    "amin": torch.amin,
}


def pays_to_sort(places: int, indices: int, width: int) -> bool:
    """Each comparison is repeated for `width` elements. Dynamic sizes are taken at their largest."""
    comparisons = places * indices * width
    return statically_known_true(comparisons > LARGEST_INDEX) or (
        largest_value(places) > _FEW_PLACES
        and largest_value(indices) > _FEW_INDICES
        and largest_value(comparisons) > _FEW_COMPARISONS
    )


def last_match(places: Tensor, indices: Tensor, by_sorting: bool) -> Tensor:
    """For each of `places`, the number of the last of `indices` that names it, or -1."""
    if not by_sorting:
        return torch.where(indices == places.unsqueeze(1), places_along(indices, 0), -1).amax(1)
    ordered, order = _sort(indices)
    last = (_count(ordered, places, inclusive=True) - 1).clamp(min=0).long()
    return torch.where(ordered.gather(0, last) == places, order.gather(0, last), -1)


def fold_matches(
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
