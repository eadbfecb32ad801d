"""Operators whose C++ reads a value from a tensor, where export can neither see nor ask for it."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, sym_eq

from xpuc.compiler.frontend.tracing.host import from_start


def equal(input: Tensor, other: Tensor) -> Any:
    return bool(sym_eq(input.shape, other.shape)) and (input == other).all().item()


def allclose(*args: Any, **options: Any) -> Any:
    return torch.isclose(*args, **options).all().item()


def narrow(input: Tensor, dim: int, start: Any, length: Any) -> Any:
    if not isinstance(start, Tensor):
        return NotImplemented
    extent = input.shape[dim]
    first = from_start(start.item(), extent)
    torch._assert((first >= 0) & (first + length <= extent), "narrow() is out of the tensor's range")
    return input.narrow(dim, first, length)


def tensor_split(input: Tensor, tensor_indices_or_sections: Any = None, dim: int = 0, **others: Any) -> Any:
    if not (isinstance(tensor_indices_or_sections, Tensor) and tensor_indices_or_sections.ndim == 1):
        return NotImplemented
    bounds = itertools.pairwise([None, *tensor_indices_or_sections.tolist(), None])
    return tuple(torch.ops.aten.slice.Tensor(input, dim, start, end) for start, end in bounds)


def unbind(input: Tensor, dim: int = 0) -> Any:
    """Its own views cannot be written to if a size comes from data."""
    if not free_unbacked_symbols(input.shape):
        return NotImplemented
    return tuple(input.select(dim, index) for index in range(input.shape[dim]))


def one_hot(input: Tensor, num_classes: Any = -1) -> Any:
    """Its own takes only a plain number of classes."""
    if input.dtype != torch.int64 or (isinstance(num_classes, int) and num_classes != -1):
        return NotImplemented
    count = input.max() + 1 if isinstance(num_classes, int) else num_classes
    torch._assert(((input >= 0) & (input < count)).all(), "one_hot(): a class label is out of range")
    return (input.unsqueeze(-1) == torch.arange(count.item() if isinstance(count, Tensor) else count)).long()


def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Any:
    if input.ndim != 1 or r < 1:
        return NotImplemented
    count = input.shape[0]
    places = torch.meshgrid([torch.arange(count)] * r, indexing="ij")
    is_rising = torch.ones_like(places[0], dtype=torch.bool)
    for earlier, later in itertools.pairwise(places):
        is_rising = is_rising & (earlier <= later if with_replacement else earlier < later)
    if not isinstance(count, int):
        return input[is_rising.nonzero()]
    return input[is_rising.nonzero_static(size=math.comb(count + (r - 1) * with_replacement, r))]


def cov(input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    given = {
        name: each for name, each in (("fweights", fweights), ("aweights", aweights)) if each is not None
    }
    if input.ndim > 2 or input.dtype == torch.bool:
        return NotImplemented
    x = input if input.ndim == 2 else input.reshape(1, -1)
    for name, each in given.items():
        torch._check(each.numel() == x.shape[1], lambda: "cov() needs a weight for each observation")
        torch._assert((each >= 0).all(), f"cov(): {name} cannot be negative")
    weights: Any = math.prod(given.values()) if given else x.new_ones(x.shape[1], dtype=torch.int64)
    total = weights.sum()
    if given:
        torch._assert(total != 0, "cov(): the weights sum to zero")
    lost = (
        correction * (weights * aweights).sum() / total if aweights is not None and correction else correction
    )
    centred = x - ((x * weights).sum(1) / total)[:, None]
    freedom = (total - lost).clamp(min=0)
    # One observation deviates by exactly nothing, whatever rounding makes of its weights.
    if given and isinstance(x.shape[1], int) and x.shape[1] == 1:
        centred = centred * 0
        freedom = freedom * 0 if fweights is None and correction == 1 else freedom
    return (centred @ (centred * weights).mH / freedom).squeeze()


def corrcoef(input: Tensor) -> Any:
    if (matrix := cov(input)) is NotImplemented:
        return NotImplemented
    if matrix.ndim == 0:
        return matrix / matrix
    deviations = matrix.diagonal().real.sqrt()
    matrix = matrix / deviations[:, None] / deviations
    if matrix.is_complex():
        return torch.complex(matrix.real.clamp(-1, 1), matrix.imag.clamp(-1, 1))
    return matrix.clamp(-1, 1)


COMPOSITES: dict[Any, Callable[..., Any]] = {
    getattr(owner, function.__name__): function
    for function in (equal, allclose, narrow, tensor_split, unbind, one_hot, combinations, cov, corrcoef)
    for owner in (torch, Tensor, torch._C._nn, torch.ops.aten)
    if hasattr(owner, function.__name__)
}
"""Each may decline by returning `NotImplemented`."""
