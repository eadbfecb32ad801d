"""Operators whose result's size depends on the data. Each counts first, and the host reads the count."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend import primitives
from xpuc.compiler.frontend.decompositions.rules import Unsupported, aten, composite_rule, largest_value, rule
from xpuc.compiler.frontend.primitives import checked, count_below, count_true
from xpuc.compiler.frontend.tracing.host import depends_on_data, from_start, read, read_once, require
from xpuc.compiler.frontend.tracing.templates import is_constant


@rule(aten._local_scalar_dense.default)
def item(x: Tensor) -> Any:
    if x.is_complex():
        raise Unsupported("it reads a complex number into Python")
    return NotImplemented if is_constant(x) else read_once(x, read)


@composite_rule(aten.select.int)
def select(x: Tensor, dim: int, index: Any) -> Any:
    """A kernel trusts an index that is a size."""
    extent = x.shape[dim]
    if not depends_on_data(index, extent):
        return NotImplemented
    require((index < extent) & (index >= -extent), "")
    if statically_known_true(index >= 0) or statically_known_true(index < 0):
        return NotImplemented
    return x.select(dim, torch.sym_max(from_start(index, extent), 0))


@composite_rule(aten.max.default, aten.max.dim, aten.min.default, aten.min.dim, aten.aminmax.default)
@composite_rule(aten.amax.default, aten.amin.default, aten.argmax.default, aten.argmin.default)
def extremum(x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Any:
    """There is none of no elements."""
    axes = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    for extent in filter(depends_on_data, (x.shape[axis] for axis in axes if x.ndim)):
        require(extent > 0, "")
    return NotImplemented


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def count_nonzeros(x: Tensor) -> Any:
    return 0 if statically_known_true(x.numel() == 0) else read_once(x, _read_count)


def _read_count(x: Tensor) -> Any:
    return read(count_true(x.flatten() != 0), 0, largest_value(x.numel()))


def _owners(lengths: Tensor, total: Any) -> Tensor:
    """Where runs of these lengths follow each other, the run that each of the `total` places lies in."""
    ends = lengths.int().cumsum(0, dtype=torch.int32)
    return count_below(ends, torch.arange(total, dtype=torch.int32), True)


@rule(aten.nonzero.default)
def nonzero(x: Tensor) -> Tensor:
    count = count_nonzeros(x)
    if not x.ndim:
        return x.new_zeros((count, 0), dtype=torch.int64)
    return torch.stack(_places_of(x, count), 1)


def _places_of(x: Tensor, count: Any) -> list[Tensor]:
    """Of the nonzero elements, along each axis."""
    rest, places = _owners(x.flatten() != 0, count), list[Tensor]()
    for extent in reversed(x.shape[1:]):
        quotient = torch.div(rest, torch.sym_max(extent, 1), rounding_mode="trunc")
        rest, places = quotient, [rest - quotient * extent, *places]
    return [each.long() for each in (rest, *places)]


def without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Each mask becomes an index for each of its axes."""
    spelled: list[Tensor | None] = []
    for index in indices:
        if index is not None and is_mask(index):
            for extent, own in zip(x.shape[len(spelled) :], index.shape, strict=False):
                torch._check(extent == own)
            spelled += _places_of(index, count_nonzeros(index))
        else:
            spelled.append(index)
    return spelled


@rule(aten.index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index(x, without_masks(x, indices)) if any(map(is_mask, indices)) else NotImplemented


@rule(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Any:
    x, mask = torch.atleast_1d(*torch.broadcast_tensors(x, mask))
    return aten.index(x, [mask])


@rule(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: Any = None) -> Tensor:
    total = checked(repeats, repeats >= 0, "repeats cannot be negative").sum()
    if output_size is None:
        return _owners(repeats, read(total, 0)).to(repeats.dtype)
    owners = _owners(repeats, output_size).to(repeats.dtype)
    return checked(owners, total == output_size, "output_size is not the sum of the repeats")


@rule(aten.bincount.default)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    x = checked(x.long(), x >= 0, "the input cannot be negative")
    length = torch.sym_max(read(aten.constant_pad_nd(x + 1, [1, 0]).amax(), 0), minlength)
    if weights is None:
        weights = torch.ones_like(x)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(length).scatter_add(0, x, weights)


@rule(aten._unique2.default)
def unique(x: Tensor, sorted: bool = True, *wanted: bool) -> tuple[Tensor, Tensor, Tensor]:
    values, inverse, counts = _distinct_rows(x.flatten(), x.flatten().argsort(stable=True))
    return values, *_if_wanted([inverse.reshape(x.shape), counts], wanted)


@rule(aten._unique.default)
def unique_without_counts(*args: Any) -> tuple[Tensor, Tensor]:
    return unique(*args)[:2]


@rule(aten.unique_dim.default)
def unique_slices(x: Tensor, dim: int, *_: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Stable sorts from the last column to the first leave the slices in lexicographic order."""
    rows = x.movedim(dim, 0)
    if not isinstance(width := math.prod(rows.shape[1:]), int):
        raise Unsupported("only the axis `dim` may be dynamic")
    order = torch.arange(rows.shape[0])
    for column in reversed(rows.reshape(rows.shape[0], width).unbind(1)):
        order = order[column[order].argsort(stable=True)]
    values, inverse, counts = _distinct_rows(rows, order)
    return values.movedim(0, dim), inverse, counts


@rule(aten.unique_consecutive.default)
def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if dim is not None:
        values, inverse, counts = _distinct_rows(x.movedim(dim, 0))
        return values.movedim(0, dim), inverse, counts
    values, inverse, counts = _distinct_rows(x.flatten())
    return values, *_if_wanted([inverse.reshape(x.shape), counts], (return_inverse, return_counts))


def _if_wanted(results: list[Tensor], wanted: Sequence[bool]) -> tuple[Tensor, Tensor]:
    first, second = (
        x if asked else x.new_empty(0) for x, asked in zip(results, (*wanted, False, False), strict=False)
    )
    return first, second


def _distinct_rows(rows: Tensor, order: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """In that order: the first of each run of equal rows, the run of each row, and the runs' lengths."""
    places = torch.arange(rows.shape[0])
    ordered = rows if order is None else rows[order]
    differs = (ordered != ordered[(places - 1).clamp(min=0)])[..., None].flatten(1).any(1)
    is_first = differs | (places == 0)
    (starts,) = _places_of(is_first, count_nonzeros(is_first))
    runs = is_first.cumsum(0) - 1
    if order is not None:
        runs = primitives.put(torch.zeros_like(runs), [0], order.int()[:, None], runs)
    ends = torch.cat([starts, starts.new_full((1,), rows.shape[0])])[torch.arange(starts.shape[0]) + 1]
    return ordered[starts], runs, ends - starts


@composite_rule(aten._is_all_true.default)
def is_all_true(x: Tensor) -> Tensor:
    return x.all()


@composite_rule(aten._is_any_true.default)
def is_any_true(x: Tensor) -> Tensor:
    return x.any()
