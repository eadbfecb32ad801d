"""The fused operators that a trace of PyTorch's transformer layers has, if it was made under `no_grad`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_KEY_PADDING = 1
"""The `mask_type` of a mask with a row for each sequence. The others broadcast to the scores as they are."""


def multi_head_attention(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    """`aten::_native_multi_head_attention`"""
    *inputs, _, heads, weight, bias, out_weight, out_bias, mask, need_weights, average, mask_type = arguments
    query, key, value = (
        F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip(inputs, weight.chunk(3), bias.chunk(3), strict=True)
    )
    kept = None if mask is None else (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    attended = F.scaled_dot_product_attention(query, key, value, kept)
    result = F.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    scores = query @ key.mT * query.shape[-1] ** -0.5
    weights = (scores if kept is None else torch.where(kept, scores, -torch.inf)).softmax(-1)
    return result, weights.mean(1) if average else weights


def encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    """`aten::_transformer_encoder_layer_fwd`"""
    projections, (gelu, norm_first, eps) = arguments[:4], arguments[4:7]
    first_norm, second_norm, widening, narrowing, (mask, mask_type) = (
        arguments[start : start + 2] for start in range(7, 17, 2)
    )

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *widening)
        return F.linear(F.gelu(hidden) if gelu else F.relu(hidden), *narrowing)

    for block, (gain, bias) in (attend, first_norm), (feed_forward, second_norm):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, bias, eps)
    return x
