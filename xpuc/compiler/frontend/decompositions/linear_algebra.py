"""Matmuls and attention."""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend import primitives
from xpuc.compiler.frontend.decompositions.rules import (
    HALVES,
    aten,
    composite_rule,
    is_integral,
    rule,
    widen,
)

_WIDEST_HEAD = 512


# Matmuls, as a plain `mm` or `bmm` with everything else around it.


@composite_rule(aten.linear.default)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = wide_matmul(x, weight.t())
    return (product if bias is None else product + widen(bias)).to(x.dtype)


@composite_rule(aten.matmul.default)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return wide_matmul(a, b).to(a.dtype)


def wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, in float32 for half operands. They are widened last, where the lowering sees through it."""
    if b.ndim == 1:
        return wide_matmul(a, b.unsqueeze(1)).squeeze(-1)
    if b.ndim == 2:
        # One matrix meets all the rows at once. PyTorch may copy it for each batch instead.
        *rows, depth = a.shape
        return torch.mm(widen(a.reshape(math.prod(rows), depth)), widen(b)).reshape(*rows, b.shape[1])
    if a.ndim == 1:
        return wide_matmul(a.unsqueeze(0), b).squeeze(-2)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, *x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return torch.bmm(widen(a), widen(b)).reshape(*batch, a.shape[1], b.shape[2])


def narrow_factors(product: fx.Node) -> list[fx.Node]:
    """The operands of a traced `mm` or `bmm`. One that accumulates in float32 reads halves as they are."""
    wide: Any = list(product.args)
    narrow = [each.args[0] if each.target is aten._to_copy.default else each for each in wide]
    first, second = (each.meta["val"].dtype for each in narrow)
    is_widened = first == second and first in HALVES and product.meta["val"].dtype == torch.float32
    return narrow if is_widened else list(wide)


@rule(aten.mm.default, aten.bmm.default)
def half_product(a: Tensor, b: Tensor) -> Any:
    return matmul(a, b) if a.dtype in HALVES else NotImplemented


@rule(aten.addmm.default, aten.baddbmm.default)
def add_product(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if is_integral(a.dtype):
        alpha, beta = int(alpha), int(beta)
    total = wide_matmul(a, b)
    if alpha != 1:
        total = total * alpha
    # With a beta of 0 the bias is not read, so a NaN in it does not spread.
    if beta != 0:
        total = total + (widen(bias) if beta == 1 else widen(bias) * beta)
    return total.to(a.dtype)


@rule(aten.addbmm.default)
def add_products(bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    """The batch becomes part of the K dimension of one GEMM."""
    return add_product(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


# Attention as one kernel, or else as two batched GEMMs around a softmax.


@composite_rule(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = _share_heads(key, query.shape[-3]), _share_heads(value, query.shape[-3])
    factor = torch.sym_max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    if not dropout_p and isinstance(factor, int | float) and _fits_kernel(key, value):
        return _fused(query, key, value, attn_mask, factor, is_causal)

    scores = wide_matmul(query, key.transpose(-2, -1))
    if isinstance(factor, torch.SymFloat) or factor != 1:
        scores = scores * factor

    if is_causal:
        rows, columns = (torch.arange(extent, device=query.device) for extent in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    if attn_mask is None:
        weights = torch.softmax(scores, -1)
    elif attn_mask.dtype == torch.bool:
        weights = masked_softmax(torch.where(attn_mask, scores, -math.inf), -1)
    else:
        weights = masked_softmax(scores + attn_mask.to(scores.dtype), -1)
    if dropout_p:
        weights = torch.dropout(weights, dropout_p, True)
    return matmul(weights.to(value.dtype), value)


def _fits_kernel(key: Tensor, value: Tensor) -> bool:
    """It computes in float32, and keeps a key and a value in arrays of a fixed size."""
    return (
        key.dtype in (torch.float32, *HALVES)
        and all(isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= _WIDEST_HEAD for x in (key, value))
        and not statically_known_true(key.numel() == 0)
    )


def _fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> Tensor:
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))
    if mask is not None:
        bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        mask = bias.float().expand(*batch, query.shape[-2], key.shape[-2])
    # MLIR may find one operand's extent to be static, and then insists that the others' is too.
    factors = [x.expand(*batch, *x.shape[-2:]) for x in (query, key, value)]
    *operands, mask = (x if x is None else x.expand(*map(_if_fixed, x.shape)) for x in (*factors, mask))
    result = primitives.attention(*operands, mask, float(scale), causal)
    return result.expand(*factors[0].shape[:-1], -1).to(query.dtype)


def _if_fixed(size: Any) -> Any:
    """As a number, if the model holds for only one value of it."""
    example = size.node.hint if isinstance(size, torch.SymInt) else None
    return example if example is not None and statically_known_true(size == example) else size


def _share_heads(x: Tensor, heads: int) -> Tensor:
    *batch, own, length, depth = x.shape
    return (
        x.unsqueeze(-3).expand(*batch, own, heads // own, length, depth).reshape(*batch, heads, length, depth)
    )


@rule(aten._safe_softmax.default)
def masked_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A softmax that gives zeros for a row of nothing but -inf.

    Any other row has a finite maximum and a sum of at least 1, so the two clamps leave it as it is.
    """
    wide = widen(x.to(dtype or x.dtype))
    powers = (wide - wide.amax(dim, keepdim=True).clamp(min=torch.finfo(wide.dtype).min)).exp()
    return (powers / powers.sum(dim, keepdim=True).clamp(min=1.0)).to(dtype or x.dtype)
