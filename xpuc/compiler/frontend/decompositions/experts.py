"""Matmuls in which the data says which of several matrices a row meets, as in a mixture of experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.linear_algebra import matmul
from xpuc.compiler.frontend.decompositions.rules import HALVES, Rule, Unsupported, aten, largest_value, rule
from xpuc.compiler.frontend.decompositions.sorting import places_along
from xpuc.compiler.frontend.primitives import checked, chosen_mm, count_below, count_true, place_of, sorted_mm

EXPERT_DTYPES = (torch.float32, *HALVES)
_READS_OWN = ContextVar("reads_own", default=False)


@contextmanager
def reading_own_experts() -> Iterator[None]:
    """Rows are not sorted, however many: a batch that decodes takes the form that suits its lone text."""
    token = _READS_OWN.set(True)
    try:
        yield
    finally:
        _READS_OWN.reset(token)


def multiply_by_chosen(x: Tensor, weights: Tensor, choices: Tensor, from_end: bool) -> Tensor:
    """`torch.bmm(x, weights[choices])` in float32. Many single rows are sorted by expert, to make GEMMs."""
    (count, rows, _), experts = x.shape, len(weights)
    choices = place_of(choices, experts, from_end)
    if largest_value(rows) > 1 or _are_few(count, experts):
        return chosen_mm(x, weights, choices)
    # A counting sort. Counted expert by expert, the matches up to a row's own give its place in the order.
    numbers, own = places_along(weights, 0).flatten(1), places_along(choices)
    counts = (choices == numbers).flatten().cumsum(0, dtype=torch.int32)
    order, ends = count_below(counts, own, True) % count, count_true(choices <= numbers).flatten()
    products = sorted_mm(x.index_select(0, order).squeeze(1), weights, _starts(ends), ends)
    return products.index_select(0, counts.index_select(0, choices * count + own) - 1).unsqueeze(1)


def _are_few(rows: int, experts: int) -> bool:
    """Whether few rows would share an expert, so that each may as well read its own."""
    return _READS_OWN.get() or largest_value(rows) <= largest_value(experts)


def _starts(ends: Tensor) -> Tensor:
    starts: Tensor = aten.constant_pad_nd(ends, [1, 0])[:-1]
    return starts


@rule(aten._grouped_mm.default)
def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    """`offs` has the end of each group. What lies past the last, which PyTorch leaves unwritten, is zero."""
    if bias is not None or out_dtype not in (None, a.dtype):
        raise Unsupported("PyTorch itself takes no bias there, and no other out_dtype")
    if offs is None:
        return matmul(a, b)
    if a.ndim == 3:
        return grouped_mm(b.mT, a.mT, offs).mT.contiguous()
    length, ends = a.shape[b.ndim == 2], offs.int()
    ends = checked(
        ends, (_starts(ends) <= ends) & (ends <= length), "the offsets must rise within the tensor"
    )
    starts, places = _starts(ends), torch.arange(length, dtype=torch.int32, device=a.device)
    if b.ndim == 2:
        # The groups cut K, as in the gradient of the experts' weights.
        is_own = (starts[:, None] <= places) & (places < ends[:, None])
        return matmul(torch.where(is_own[:, None], a, 0), torch.where(is_own[..., None], b, 0))
    if a.dtype not in EXPERT_DTYPES:
        raise Unsupported("it takes float32, float16 and bfloat16")
    last = b.shape[0] - 1
    if _are_few(length, b.shape[0]):
        products = chosen_mm(a.unsqueeze(1), b, count_below(ends, places, True).clamp(max=last)).squeeze(1)
    else:
        products = sorted_mm(a, b, starts, torch.where(places_along(ends) == last, length, ends))
    return torch.where((places < ends[-1])[:, None], products, 0).to(a.dtype)


def transformers_rules() -> dict[Any, Rule]:
    """transformers has its own `grouped_mm`, an operator that exists only once its module is imported."""
    rules: dict[str, Rule] = {
        "grouped_mm_fallback": grouped_mm,
        "grouped_mm_fallback_backward": lambda x, weights, offs, grad: (
            grouped_mm(grad, weights.mT, offs),
            grouped_mm(x.mT, grad, offs),
        ),
    }
    known = torch.ops.transformers
    return {getattr(known, name).default: each for name, each in rules.items() if hasattr(known, name)}
