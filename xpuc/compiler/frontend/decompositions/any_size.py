"""Operators whose own code branches on a size or fixes it, in forms that serve every size."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions.rules import aten, composite_rule, widen
from xpuc.compiler.frontend.tracing.host import depends_on_data

_FEW_POINTS = 25
"""Of more, eager takes Euclidean distances from a GEMM, which is faster but cancels digits."""
_BY_COUNT = (None, 0, "use_mm_for_euclid_dist_if_necessary")
_BY_GEMM = (1, "use_mm_for_euclid_dist")
_BY_DIFFERENCES = (2, "donot_use_mm_for_euclid_dist")


def has_dynamic_size(*tensors: Tensor) -> bool:
    return any(isinstance(extent, torch.SymInt) for each in tensors for extent in each.shape)


@composite_rule(aten.cdist.default)
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Any:
    if not has_dynamic_size(x1, x2) or min(x1.ndim, x2.ndim) < 2:
        return NotImplemented
    if compute_mode not in (*_BY_COUNT, *_BY_GEMM, *_BY_DIFFERENCES):
        return NotImplemented
    a, b, most = widen(x1), widen(x2), torch.sym_max(x1.shape[-2], x2.shape[-2])
    if p != 2 or compute_mode in _BY_DIFFERENCES:
        distances = aten._cdist_forward(a, b, p, _BY_DIFFERENCES[0])
    elif compute_mode in _BY_GEMM or any(statically_known_true(x.shape[-2] > _FEW_POINTS) for x in (a, b)):
        distances = aten._euclidean_dist(a, b)
    else:
        is_few = torch.full((), most, dtype=torch.int64) <= _FEW_POINTS
        distances = torch.where(is_few, _of_first_points(a, b), aten._euclidean_dist(a, b))
    return distances if torch.is_autocast_enabled("cpu") else distances.to(x1.dtype)


def _of_first_points(a: Tensor, b: Tensor) -> Tensor:
    """Their distances from differences, with the last row and column repeated for any further points."""
    firsts = (x.index_select(-2, torch.arange(torch.sym_min(x.shape[-2], _FEW_POINTS))) for x in (a, b))
    rows, columns = (torch.arange(x.shape[-2]).clamp(max=_FEW_POINTS - 1) for x in (a, b))
    distances: Tensor = aten._cdist_forward(*firsts, 2.0, _BY_DIFFERENCES[0])
    return distances.index_select(-2, rows).index_select(-1, columns)


@composite_rule(aten.pad_sequence.default)
def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Any:
    """One gather from all the sequences in a row, which follow a step of padding."""
    if not has_dynamic_size(*sequences) or padding_side not in ("left", "right"):
        return NotImplemented
    padding = sequences[0].new_full((1, *sequences[0].shape[1:]), padding_value)
    lengths = [each.shape[0] for each in sequences]
    longest = functools.reduce(torch.sym_max, lengths)
    start, places = 1, []
    for length in lengths:
        steps = torch.arange(longest) - (longest - length if padding_side == "left" else 0)
        places.append(torch.where((steps >= 0) & (steps < length), steps + start, 0))
        start = start + length
    joined = torch.cat([padding, *(each.to(padding.dtype) for each in sequences)])
    return joined[torch.stack(places, 0 if batch_first else 1)]


@composite_rule(aten.diff.default)
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Any:
    parts = [each for each in (prepend, input, append) if each is not None]
    if n < 1 or not any(each.ndim and depends_on_data(each.shape[dim]) for each in parts):
        return NotImplemented
    x = torch.cat(parts, dim)
    for _ in range(n):
        places = torch.arange(torch.sym_max(x.shape[dim] - 1, 0))
        later, earlier = x.index_select(dim, places + 1), x.index_select(dim, places)
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


@composite_rule(aten.fill_diagonal_.default)
def fill_diagonal_(x: Tensor, fill_value: Any, wrap: bool = False) -> Any:
    """PyTorch's own also writes through `as_strided`."""
    if x.ndim < 2:
        return NotImplemented
    for extent in x.shape[1:] if x.ndim > 2 else ():
        torch._check(extent == x.shape[0], lambda: "all dimensions of input must be of equal length")
    rows, *others = torch.meshgrid(
        *(torch.arange(extent, device=x.device) for extent in x.shape), indexing="ij"
    )
    rows = rows % (x.shape[1] + 1) if wrap else rows
    return x.masked_fill_(torch.stack([rows == other for other in others]).all(0), fill_value)
