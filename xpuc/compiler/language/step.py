"""One step of a language model as a module: new tokens in, the next one's logits out, the past in buffers."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from xpuc.compiler.fp16_range import fits_fp16, random_tokens
from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.language.kv_cache import (
    FixedLayer,
    cache_parameter,
    gather_places,
    trial_tolerance,
    twin_of,
    windowed_buffer,
)
from xpuc.support.errors import XpucError


class LayerBuffers(torch.nn.Module):
    """One layer's keys and values, each `[1, heads, places, depth]`."""

    key_cache: Tensor
    value_cache: Tensor

    def __init__(self, keys: Tensor, values: Tensor, length: int, dtype: torch.dtype | None) -> None:
        """`keys` and `values` are examples, of any length."""
        super().__init__()
        for name, example in ("key_cache", keys), ("value_cache", values):
            buffer = windowed_buffer(example, length, dtype or example.dtype)
            self.register_buffer(name, buffer, persistent=False)


class _Layer(FixedLayer):
    """For one call, which writes at `positions` and attends to the first `window` places.

    A layer with a sliding window also keeps every token: the model's mask hides the old ones.
    """

    def __init__(self, buffers: Any, positions: Tensor, window: int) -> None:
        super().__init__(window)
        self._buffers, self._positions = buffers, positions

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys = self._write(self._buffers.key_cache, key_states)
        self.values = self._write(self._buffers.value_cache, value_states)
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._positions[0]

    def _write(self, buffer: Tensor, states: Tensor) -> Tensor:
        buffer.index_copy_(2, self._positions, states.to(buffer.dtype))
        return buffer.narrow(2, 0, self._window).to(states.dtype)


class _PagedLayer(_Layer):
    """For one token each of several texts. It shows the model a batch that is padded on the left."""

    def __init__(self, buffers: Any, places: Tensor) -> None:
        super().__init__(buffers, places[:, -1], places.shape[1])
        self._places = places

    def get_seq_length(self) -> Any:
        return self._window - 1

    def _write(self, buffer: Tensor, states: Tensor) -> Tensor:
        """All rows write before any reads, so a row may follow on from another."""
        buffer.index_copy_(2, self._positions, states.transpose(0, 2).to(buffer.dtype))
        return gather_places(buffer[0], self._places).to(states.dtype)


_LONG_CONTEXT, _SHORT_CONTEXT = 8192, 4096
"""By default a model gets the first, unless its keys and values would then take over `_LARGE_CACHE` bytes."""
_LARGE_CACHE = 2**30
_SMALL_CACHE, _TEXTS = 2**28, 8
"""Within so many bytes, the cache has room for so many full texts."""

EXAMPLE_TOKENS = 32
"""Enough to show how large a model's values get, which decides what may be fp16."""

_TRIAL_TOKENS, _TRIAL_WINDOW = [5, 3, 7, 4], 256

_GROWING = ("dynamic", "longrope")
"""Rotary encodings that change their frequencies once a text outgrows the length they were trained for."""


def step_inputs(tokens: Sequence[int], end: int, window: int) -> tuple[Tensor, Tensor]:
    """For the last `tokens` of a text that has `end`, attending to `window` places of the cache."""
    return torch.tensor([tokens]), (torch.arange(window) < end).long()[None]


def batch_inputs(tokens: Sequence[int], texts: Sequence[Sequence[int]], window: int) -> tuple[Tensor, Tensor]:
    """For the last token of each text, which is given as the places of its tokens."""
    places = [[*[-1] * (window - len(text)), *text] for text in texts]
    return torch.tensor(tokens)[:, None], torch.tensor(places, dtype=torch.int32)


def with_cache(
    model: Any, context_length: int | None, cache_dtype: torch.dtype | None, cache_length: int | None = None
) -> Any:
    """A twin that shares the model's weights and their names, and whose `forward` takes `step_inputs`.

    Its `lengths` are those of the context and of the cache. If it `batches`, its `decode_batch` takes
    `batch_inputs`. Keys and values that fp16 may not hold are kept in float32.
    """
    twin = twin_of(model)
    _fix_frequencies(twin)
    if getattr(twin.config, "_experts_implementation", None):
        # It takes any sizes and copies no weights. Export captures another in its place.
        twin.set_experts_implementation("eager")
    run = _Runner(twin)

    def forward(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        count = input_ids.shape[1]
        positions = attention_mask.sum() - count + torch.arange(count)
        cache = Cache(layers=[_Layer(each, positions, attention_mask.shape[1]) for each in twin.kv_cache])
        return run(cache, input_ids, attention_mask=attention_mask, position_ids=positions[None])

    def decode_batch(input_ids: Tensor, places: Tensor) -> Tensor:
        mask = (places >= 0).long()
        # Padding reads the row's own token, so no text meets another's values.
        read = torch.where(places >= 0, places, places[:, -1:]).long()
        cache = Cache(layers=[_PagedLayer(each, read) for each in twin.kv_cache])
        return run(cache, input_ids, attention_mask=mask, position_ids=mask.sum(1, keepdim=True) - 1)

    def copy_cache(sources: Tensor, targets: Tensor) -> None:
        for buffer in twin.kv_cache.buffers():
            buffer.index_copy_(2, targets, buffer.index_select(2, sources))

    twin.forward, twin.decode_batch, twin.copy_cache = forward, decode_batch, copy_cache
    try:
        with torch.no_grad():
            own = DynamicCache(config=twin.config)
            _require_keys_and_values(twin, own)
            expected = run(own, torch.tensor([_TRIAL_TOKENS]))
            if cache_dtype == torch.float16 and not _cache_fits_fp16(twin, run):
                cache_dtype = torch.float32
            examples = [_filled(twin, layer) for layer in own.layers]
            token_bytes = sum(
                each[:, :, 0].numel() * (cache_dtype or each.dtype).itemsize
                for pair in examples
                for each in pair
            )
            twin.lengths = _lengths(twin.config.get_text_config(), token_bytes, context_length, cache_length)
            twin.kv_cache = torch.nn.ModuleList(
                LayerBuffers(*pair, twin.lengths[1], cache_dtype) for pair in examples
            )
            _try_out(twin, expected)
    except XpucError:
        raise
    except Exception as error:  # The model is the user's code, and may fail in any way.
        raise _refusal(twin, f"it fails on a cache of fixed size: {summary_of(error)}") from error
    return twin


def _lengths(config: Any, token_bytes: int, context: int | None, cache: int | None) -> tuple[int, int]:
    usual = _LONG_CONTEXT if _LONG_CONTEXT * token_bytes <= _LARGE_CACHE else _SHORT_CONTEXT
    context = context or min(usual, longest_context(config) or usual, cache or usual)
    return context, cache or max(context, min(_TEXTS * context, _SMALL_CACHE // token_bytes))


class _Runner:
    """Calls the model's own `forward`, with the parameters that it has."""

    def __init__(self, model: Any) -> None:
        self._forward = model.forward
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = cache_parameter(model)

    def __call__(self, cache: Any, input_ids: Tensor, **optional: Any) -> Tensor:
        optional["logits_to_keep"] = 1
        taken = {name: value for name, value in optional.items() if name in self._parameters}
        taken[self._cache_name] = cache
        logits: Tensor = self._forward(input_ids=input_ids, use_cache=True, return_dict=True, **taken).logits
        return logits[:, -1].float()


def _require_keys_and_values(model: Any, cache: DynamicCache) -> None:
    others = {type(layer) for layer in cache.layers} - {DynamicLayer, DynamicSlidingWindowLayer}
    if others:
        names = ", ".join(sorted(kind.__name__ for kind in others))
        raise _refusal(model, f"its cache holds more than keys and values ({names})")


def _filled(model: Any, layer: Any) -> tuple[Tensor, Tensor]:
    if layer.keys is None:
        raise _refusal(model, "it does not keep its past in a cache of keys and values")
    return layer.keys, layer.values


def _cache_fits_fp16(model: Any, run: _Runner) -> bool:
    count = min(EXAMPLE_TOKENS, longest_context(model.config.get_text_config()) or EXAMPLE_TOKENS)
    cache, shape = DynamicCache(config=model.config), (1, count)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        run(cache, random_tokens(model.config.get_text_config().vocab_size, shape))
    return all(fits_fp16(each) for layer in cache.layers for each in _filled(model, layer))


def _try_out(step: Any, expected: Tensor) -> None:
    """A model that takes the cache's size for the text's length would compile, and be wrong."""
    count, window = len(_TRIAL_TOKENS), step.lengths[0]
    buffers = list(step.kv_cache.buffers())
    tolerance = trial_tolerance(expected, *(each.dtype for each in (step, *buffers)))

    def is_expected(found: Tensor) -> bool:
        return not (found - expected).norm() > tolerance

    step(*step_inputs(_TRIAL_TOKENS[:-1], count - 1, window))
    if not is_expected(step(*step_inputs(_TRIAL_TOKENS[-1:], count, window))):
        raise _refusal(step, "its results change when the cache has room to spare")
    try:
        rows = batch_inputs(_TRIAL_TOKENS[-2:], [range(count - 1), range(count)], min(window, _TRIAL_WINDOW))
        step.batches = is_expected(step.decode_batch(*rows)[1:])
    except Exception:  # It takes no padded batch, and so generates one text at a time.
        step.batches = False
    for buffer in buffers:
        buffer[:, :, :count] = 0


def _refusal(model: Any, reason: str) -> XpucError:
    return XpucError(
        f"{type(model).__name__} cannot be compiled to generate text: {reason}",
        "give example inputs to compile it without a cache; the manual lists what is supported",
    )


# How far a model's position encoding reaches while it stays the same for every token.


def longest_context(config: Any) -> int | None:
    rotary = getattr(config, "rope_parameters", None) or {}
    if rotary.get("rope_type") == "longrope":
        return int(rotary["original_max_position_embeddings"])
    longest = getattr(config, "max_position_embeddings", None)
    return longest if isinstance(longest, int) and longest > 0 else None


def _fix_frequencies(model: torch.nn.Module) -> None:
    """Within `longest_context` they never change, and export cannot follow the test for it."""
    for module in model.modules():
        if getattr(module, "rope_type", None) in _GROWING:
            rotary: Any = module
            rotary.rope_type, rotary.inv_freq = "default", rotary.original_inv_freq
