"""Attention and rotary embeddings, as ONNX has them and as ONNX Runtime's optimizers write them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xpuc.compiler.loading.onnx.operators.rules import MICROSOFT, Operand, rule, unsupported
from xpuc.compiler.loading.onnx.values import Size, is_same, require, sizes


def _heads(x: Tensor, count: int) -> Tensor:
    return x if x.ndim == 4 else x.unflatten(2, (count, x.shape[2] // count)).transpose(1, 2)


def _joined(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _after(past: Tensor | None, x: Tensor) -> Tensor:
    return x if past is None else torch.cat([past, x], 2)


def _only(is_seen: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return is_seen
    return mask & is_seen if mask.dtype == torch.bool else torch.where(is_seen, mask, -math.inf)


def _causal(queries: Size, keys: Size, earlier: Any) -> Tensor:
    seen: Tensor = torch.arange(keys) <= torch.arange(queries)[:, None] + earlier
    return seen


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, softcap: float = 0
) -> Tensor:
    if mask is not None:
        mask = mask if mask.dtype == torch.bool else mask.to(q.dtype)
    if not softcap:
        return F.scaled_dot_product_attention(
            q, k, v.to(q.dtype), mask, scale=scale, enable_gqa=not is_same(q.shape[1], k.shape[1])
        )
    assert mask is not None
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = (q @ k.mT * ((scale or q.shape[3] ** -0.5) / softcap)).tanh() * softcap
    return (_only(mask, scores) if mask.dtype == torch.bool else scores + mask).softmax(-1) @ v


@rule("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    outputs: int,
) -> Any:
    """The usual forms, whose scores need not be stored. ONNX's function has the others."""
    keys, values = _after(past_key, _heads(k, kv_num_heads)), _after(past_value, _heads(v, kv_num_heads))
    queries = _heads(q, q_num_heads)
    is_short = (
        mask is not None and isinstance(mask.shape[-1], int) and not is_same(mask.shape[-1], keys.shape[2])
    )
    if outputs > 3 or softcap or is_short:
        return NotImplemented
    if is_causal:
        mask = _only(
            _causal(queries.shape[2], keys.shape[2], 0 if past_key is None else past_key.shape[2]), mask
        )
    y = _attend(queries, keys, values, mask, scale)
    return _joined(y) if q.ndim == 3 else y, keys, values


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` has its heads apart, and the tables are by batch and place."""
    half, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]
    pairs = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half))
    axis = -1 if interleaved else -2
    a, b = pairs.unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return turned if is_same(2 * half, x.shape[-1]) else torch.cat([turned, x[..., 2 * half :]], -1)


@rule("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    places: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads(x, num_heads)
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    cos, sin = (
        (each if places is None else torch.embedding(each, places))[..., :half] for each in (cos, sin)
    )
    y = _rotated(heads, cos, sin, interleaved)
    return _joined(y) if x.ndim == 3 else y


@rule(f"{MICROSOFT}.RotaryEmbedding")
def rotary_embedding_from(
    x: Tensor,
    places: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if is_packed_batching or scale != 1:
        raise unsupported("RotaryEmbedding with a scale or with packed batches")
    if places.ndim < 2 or is_same(places.numel(), 1):
        places = places.reshape(1, 1) + torch.arange(x.shape[-2])
    count = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return rotary_embedding(
        x,
        cos,
        sin,
        places,
        interleaved=interleaved,
        num_heads=count,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _padding_bias(mask: Tensor, q: Tensor, keys: Size, filler: float) -> Tensor:
    """From a mask of the keys, or from where each sequence ends and perhaps starts."""
    batch = q.shape[0]
    if mask.ndim == 1:
        is_seen = torch.arange(keys) < mask[:batch, None]
        if is_same(mask.shape[0], 2 * batch):
            is_seen = is_seen & (torch.arange(keys) >= mask[batch:, None])
        else:
            require(mask.shape[0] == batch, "a mask of attention has no length for each sequence")
    elif mask.ndim > 3:
        raise unsupported("a mask of attention with four axes")
    else:
        is_seen = mask > 0
    return torch.where(is_seen[:, None, None] if is_seen.ndim == 2 else is_seen[:, None], 0, filler).to(
        q.dtype
    )


@rule(f"{MICROSOFT}.MultiHeadAttention")
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0,
    unidirectional: int = 0,
) -> Any:
    if k is None:
        q, k, v = (each.flatten(2) for each in q.unbind(3))
    elif v is None:
        k, v = (each.flatten(2) for each in k.unbind(3))
    if bias is not None:
        width = q.shape[2]
        q = q + bias[:width]
        # Keys that have their heads apart come from a cache, and have the bias already.
        k, v = (k, v) if k.ndim == 4 else (k + bias[width : 2 * width], v + bias[2 * width :])
    q, keys, values = (
        _heads(q, num_heads),
        _after(past_key, _heads(k, num_heads)),
        _after(past_value, _heads(v, num_heads)),
    )
    if padding is not None:
        hidden = _padding_bias(padding, q, keys.shape[2], mask_filter_value)
        mask = hidden if mask is None else mask + hidden
    if unidirectional:
        mask = _only(_causal(q.shape[2], keys.shape[2], 0 if past_key is None else past_key.shape[2]), mask)
    return _joined(_attend(q, keys, values, mask, scale or None)), keys, values


@rule(f"{MICROSOFT}.Attention")
def projected_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    past: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    unidirectional: int = 0,
    outputs: int,
) -> Any:
    if do_rotary or past_present_share_buffer:
        raise unsupported("Attention with do_rotary or past_present_share_buffer")
    q, k, v = F.linear(x, weight.T, bias).split(list(qkv_hidden_sizes) or weight.shape[1] // 3, 2)
    pasts = (None, None) if past is None else past.unbind()
    options: Any = {"mask_filter_value": mask_filter_value, "scale": scale, "unidirectional": unidirectional}
    y, *present = multi_head_attention(q, k, v, None, padding, mask, *pasts, num_heads=num_heads, **options)
    return (y, torch.stack(present)) if outputs > 1 else y


@rule(f"{MICROSOFT}.GroupQueryAttention")
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    lasts: Tensor,
    total: Operand,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    places: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
) -> Any:
    """Each sequence's new keys follow its own earlier ones. A first prompt is padded at its end."""
    if smooth_softmax == 1:
        raise unsupported("GroupQueryAttention with smooth_softmax")
    if k is None or v is None:
        q, k, v = _heads(q, num_heads + 2 * kv_num_heads).split([num_heads, kv_num_heads, kv_num_heads], 1)
    q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    new, held, (length,) = q.shape[2], 0 if past_key is None else past_key.shape[2], sizes(total)
    ends = lasts.long().reshape(-1, 1) + 1
    earlier = (ends - new).clamp(min=0)
    own = earlier + torch.arange(new)
    if do_rotary:
        assert cos is not None and sin is not None
        tables = [torch.embedding(each, own if places is None else places) for each in (cos, sin)]
        q, k = (_rotated(each, tables[0], tables[1], rotary_interleaved) for each in (q, k))
    slots = torch.arange(torch.sym_max(length, held))
    sources = torch.where(slots < earlier, slots, slots - earlier + held).clamp(max=held + new - 1)[
        :, None, :, None
    ]
    is_filled = (slots < earlier + new)[:, None, :, None]
    keys, values = (
        torch.where(is_filled, _after(past, x).gather(2, sources.expand(-1, kv_num_heads, -1, x.shape[3])), 0)
        for past, x in ((past_key, k), (past_value, v))
    )
    is_seen = slots <= own[..., None]
    if local_window_size >= 0:
        is_seen = is_seen & (slots > own[..., None] - local_window_size)
    if mask is not None:
        mask = F.pad(mask, (0, slots.shape[0] - mask.shape[-1]))
    return (
        _joined(_attend(q, keys, values, _only(is_seen[:, None], mask), scale or None, softcap)),
        keys,
        values,
    )
