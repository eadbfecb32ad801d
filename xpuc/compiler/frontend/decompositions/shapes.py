"""Views, copies, and factories such as `full` and `linspace`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions.rules import Rule, aten, composite_rule, is_integral, rule

_OVERLOADS = ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


@composite_rule(aten.view.default, aten._unsafe_view.default)
def view(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A rule may give its result other strides than the operator did, and then only a copy has this shape."""
    return x.reshape(shape)


def _converting_source(operator: Any) -> Rule:
    """PyTorch's own would promote the result instead."""

    def scatter(x: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Any:
        return operator(x, source.to(x.dtype), *args, **kwargs)

    return scatter


for _operator in (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default):
    composite_rule(_operator)(_converting_source(_operator))


@rule(aten.repeat.default)
def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    shape = [1] * (len(counts) - x.ndim) + list(x.shape)
    pairs = list(zip(counts, shape, strict=True))
    spaced = x.reshape([size for extent in shape for size in (1, extent)])
    copies = spaced.expand([size for pair in pairs for size in pair]).clone(
        memory_format=torch.contiguous_format
    )
    return copies.view([count * extent for count, extent in pairs])


@rule(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if statically_known_true(x.numel() == 0):
        return x.clone()
    if not dims:
        return roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        extent = x.shape[dim]
        x = x.index_select(dim, (torch.arange(extent, device=x.device) - shift) % extent)
    return x


@rule(aten.constant_pad_nd.default)
def constant_pad(x: Tensor, pad: Sequence[int], value: Any = 0) -> Any:
    """A negative amount crops, which `tensor.pad` does not do."""
    if all(amount >= 0 for amount in pad):
        return NotImplemented
    grown = aten.constant_pad_nd(x, [torch.sym_max(amount, 0) for amount in pad], value)
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        grown = grown.narrow(-axis, torch.sym_max(-before, 0), x.shape[-axis] + before + after)
    return grown.clone()


# PyTorch writes splits, windows and diagonals with `as_strided`, which would hide their structure.


@rule(aten.split_with_sizes.default)
def split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [aten.slice(x, dim, start, end) for start, end in bounds]


@composite_rule(aten.unfold.default)
def tiles(x: Tensor, dim: int, size: int, step: int) -> Any:
    """Windows that follow each other are a plain view, which can be written too."""
    if x.ndim == 0 or str(size) != str(step):
        return NotImplemented
    dim %= x.ndim
    count = x.shape[dim] // size
    return torch.unflatten(x.narrow(dim, 0, count * size), dim, (count, size)).movedim(dim + 1, -1)


@rule(aten.unfold.default)
def windows(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if x.ndim == 0:
        return x.reshape(1)[:size]
    dim %= x.ndim
    starts = torch.arange((x.shape[dim] - size) // step + 1, device=x.device) * step
    taken: Tensor = aten.index.Tensor(
        x, [None] * dim + [starts[:, None] + torch.arange(size, device=x.device)]
    )
    return taken.movedim(dim + 1, -1)


@rule(aten.diagonal.default)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    planes = x.movedim((dim1, dim2), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(planes.shape[-2] - row, planes.shape[-1] - column), 0)
    steps = torch.arange(length, device=x.device)
    return planes[..., steps + row, steps + column]


@rule(aten.tril_indices.default)
def lower_triangle(row: int, col: int, offset: int = 0, *, dtype: Any = None, **_: Any) -> Tensor:
    """PyTorch's own finds the rows with a square root, which float32 cannot tell apart."""
    ends = (torch.arange(row) + offset + 1).clamp(0, col)
    count = sum(min(max(each + offset + 1, 0), col) for each in range(row))
    return _runs(ends, ends, count).to(dtype or torch.int64)


@rule(aten.triu_indices.default)
def upper_triangle(row: int, col: int, offset: int = 0, *, dtype: Any = None, **_: Any) -> Tensor:
    lengths = (col - offset - torch.arange(row)).clamp(0, col)
    count = sum(min(max(col - offset - each, 0), col) for each in range(row))
    return _runs(torch.full_like(lengths, col), lengths, count).to(dtype or torch.int64)


def _runs(ends: Tensor, lengths: Tensor, count: int) -> Tensor:
    """The rows and columns of one run of elements in each row. There are `count` in all."""
    totals, numbers = lengths.cumsum(0), torch.arange(count)
    rows = torch.searchsorted(totals, numbers, right=True)
    return torch.stack([rows, numbers + (ends - totals)[rows]])


# Evenly spaced integers. PyTorch decomposes them through float32, although eager uses float64.


@composite_rule(*(getattr(aten.linspace, name) for name in _OVERLOADS))
def linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if dtype is None or not is_integral(dtype):
        return NotImplemented
    start, end = (each.to(dtype) if isinstance(each, Tensor) else int(each) for each in (start, end))
    return _spaced(start, end, steps).to(dtype)


@composite_rule(*(getattr(aten.logspace, name) for name in _OVERLOADS))
def logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: torch.dtype | None = None, **_: Any
) -> Any:
    if dtype is None or not is_integral(dtype):
        return NotImplemented
    start, end = (each.to(dtype) if isinstance(each, Tensor) else int(each) for each in (start, end))
    exponents = _spaced(start, end, steps)
    powers = torch.pow(base, exponents)
    # A power that is whole must not be cut down for falling short by a rounding error.
    is_whole = (exponents == exponents.round()) & (exponents >= 0) & (base == int(base))
    return torch.where(is_whole, powers.round(), powers).to(dtype)


def _spaced(start: Any, end: Any, steps: int) -> Tensor:
    """Each half counts from its own end."""
    start, end = (torch.zeros((), dtype=torch.float64) + each for each in (start, end))
    places = torch.arange(steps, dtype=torch.float64)
    step = (end - start) / max(steps - 1, 1)
    return torch.where(places < max(steps // 2, 1), start + step * places, end - step * (steps - 1 - places))
