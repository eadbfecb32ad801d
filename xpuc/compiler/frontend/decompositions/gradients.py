"""Backward operators that PyTorch does not decompose, or only into a scatter."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import aten, rule, widen

_MEAN = 1
"""ATen's code for `reduction="mean"`."""


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    axis = min(x.ndim - 1, 1)
    shares = -(widen(grad) / widen(total_weight) if reduction == _MEAN else widen(grad))
    shares = shares.expand(target.shape)
    if x.ndim > 1:
        target, shares = target.unsqueeze(axis), shares.unsqueeze(axis)
    across = (x.shape[axis], *[1] * (x.ndim - axis - 1))
    if weight is not None:
        shares = shares * widen(weight).reshape(across)
    is_label = target == torch.arange(x.shape[axis], device=x.device).reshape(across)
    return torch.where(is_label & (target != ignore_index), shares, 0).to(x.dtype)


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """The weights are computed again, so that none need be kept. This operator never has dropout."""
    dtype, heads = query.dtype, key.shape[1]
    sharing = query.shape[1] // heads
    grad, query, out = widen(grad), widen(query), widen(out)
    key, value = (widen(each).repeat_interleave(sharing, 1) for each in (key, value))
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ key.mT * factor
    if is_causal:
        rows, columns = (torch.arange(extent, device=query.device) for extent in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    if attn_mask is not None:
        scores = scores + widen(attn_mask)
    weights = aten._safe_softmax(scores, -1)
    of_scores = weights * (grad @ value.mT - (grad * out).sum(-1, keepdim=True)) * factor
    shared = (of_scores.mT @ query, weights.mT @ grad)
    of_key, of_value = (torch.unflatten(each, 1, (heads, sharing)).sum(2) for each in shared)
    return (of_scores @ key).to(dtype), of_key.to(dtype), of_value.to(dtype)


@rule(aten.rrelu_with_noise_backward.default)
def rrelu_backward(
    grad: Tensor, x: Tensor, noise: Tensor, lower: float, upper: float, training: bool, is_result: bool
) -> Tensor:
    return grad * noise if training else torch.where(x > 0, grad, grad * ((lower + upper) / 2))


@rule(
    aten.replication_pad1d_backward.default,
    aten.replication_pad2d_backward.default,
    aten.replication_pad3d_backward.default,
)
def replication_backward(grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    result = widen(grad)
    for axis, before in zip(reversed(range(x.ndim)), padding[::2], strict=False):
        sources = (torch.arange(grad.shape[axis], device=x.device) - before).clamp(0, x.shape[axis] - 1)
        result = result.new_zeros(*grad.shape[:axis], *x.shape[axis:]).index_add(axis, sources, result)
    return result.to(x.dtype)


@rule(aten.masked_scatter_backward.default)
def masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    """The source's element `n` went to where the count of set places first exceeds `n`, if anywhere."""
    counts = mask.expand(grad.shape).flatten().cumsum(0)
    places = torch.searchsorted(counts, torch.arange(math.prod(shape), device=grad.device), right=True)
    taken: Tensor = aten.constant_pad_nd(grad.flatten(), [0, 1]).index_select(0, places)
    return taken.reshape(shape)


@rule(aten._cdist_backward.default)
def distances_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    return _through_norm(grad, a.unsqueeze(-2) - b.unsqueeze(-3), p, distances).sum(-2)


@rule(aten._pdist_backward.default)
def distances_of_pairs_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    shares = _through_norm(grad, x[first] - x[second], p, distances)
    return torch.zeros_like(x).index_add(0, first, shares).index_add(0, second, -shares)


def _through_norm(grad: Tensor, vectors: Tensor, p: float, norms: Tensor) -> Tensor:
    sizes, norms = vectors.abs(), norms.unsqueeze(-1)
    if p == 0:
        return torch.zeros_like(vectors)
    slopes = sizes == norms if p == math.inf else (sizes / norms) ** (p - 1)
    return torch.where((sizes == 0) | (norms == 0), 0, vectors.sign() * slopes * grad.unsqueeze(-1))


@rule(aten._weight_norm_interface_backward.default)
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    direction = widen(v) / norms
    of_g = (widen(grad) * direction).sum_to_size(g.shape)
    return ((widen(grad) - direction * of_g) * (widen(g) / norms)).to(v.dtype), of_g.to(g.dtype)


@rule(aten._efficientzerotensor.default)
def zero_gradient(size: Sequence[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)
