"""One step of a language model as a module: new tokens in, the next one's logits out, the past in buffers."""

import copy
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from xpuc.compiler.fp16_range import fits_fp16, random_tokens
from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.support.errors import XpucError


class LayerBuffers(torch.nn.Module):
    """One layer's keys and values, each `[1, heads, places, depth]`."""

    key_cache: Tensor
    value_cache: Tensor

    def __init__(self, keys: Tensor, values: Tensor, context_length: int, dtype: torch.dtype | None) -> None:
        """`keys` and `values` are examples, of any length."""
        super().__init__()
        for name, example in ("key_cache", keys), ("value_cache", values):
            # A spare place: export will not let a window be the whole buffer at some sizes and not at others.
            shape = (*example.shape[:2], context_length + 1, example.shape[3])
            self.register_buffer(name, torch.zeros(shape, dtype=dtype or example.dtype), persistent=False)


def cache_over(layers: torch.nn.ModuleList, positions: Tensor, window: int) -> Cache:
    """For one call, which writes at `positions` and attends to the first `window` places."""
    return Cache(layers=[_Layer(buffers, positions, window) for buffers in layers])


class _Layer(CacheLayerMixin):
    """A layer with a sliding window also keeps every token: the model's mask hides the old ones."""

    is_compileable = True
    """Or transformers would drop the mask of a single query, though the window has places not yet filled."""
    is_sliding = False

    def __init__(self, buffers: Any, positions: Tensor, window: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers, self._positions, self._window = buffers, positions, window
        self.is_initialized = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The buffers exist already."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys = self._write(self._buffers.key_cache, key_states)
        self.values = self._write(self._buffers.value_cache, value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return self._window, 0

    def get_seq_length(self) -> Any:
        return self._positions[0]

    def get_max_length(self) -> int:
        return self._window

    def _write(self, buffer: Tensor, states: Tensor) -> Tensor:
        buffer.index_copy_(2, self._positions, states.to(buffer.dtype))
        return buffer.narrow(2, 0, self._window).to(states.dtype)


EXAMPLE_TOKENS = 32
"""Enough to show how large a model's values get, which decides what may be fp16."""

_TRIAL_TOKENS = [5, 3, 7, 4]

_GROWING = ("dynamic", "longrope")
"""Rotary encodings that change their frequencies once a text outgrows the length they were trained for."""


def step_inputs(tokens: Sequence[int], end: int, window: int) -> tuple[Tensor, Tensor]:
    """For the last `tokens` of a text that has `end`, attending to `window` places of the cache."""
    return torch.tensor([tokens]), (torch.arange(window) < end).long()[None]


def with_cache(model: Any, context_length: int, cache_dtype: torch.dtype | None) -> torch.nn.Module:
    """A twin that shares the model's weights and their names, and whose `forward` takes `step_inputs`.

    Keys and values that fp16 may not hold are kept in float32.
    """
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    twin = copy.deepcopy(model, shared).eval()
    _fix_frequencies(twin)
    if getattr(twin.config, "_experts_implementation", None):
        # It takes any sizes and copies no weights. Export captures another in its place.
        twin.set_experts_implementation("eager")
    run = _Runner(twin)

    def forward(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        count = input_ids.shape[1]
        positions = attention_mask.sum() - count + torch.arange(count)
        cache = cache_over(twin.kv_cache, positions, attention_mask.shape[1])
        return run(cache, input_ids, attention_mask=attention_mask, position_ids=positions[None])

    twin.forward = forward
    try:
        with torch.no_grad():
            own = DynamicCache(config=twin.config)
            _require_keys_and_values(twin, own)
            expected = run(own, torch.tensor([_TRIAL_TOKENS]))
            if cache_dtype == torch.float16 and not _cache_fits_fp16(twin, run, context_length):
                cache_dtype = torch.float32
            twin.kv_cache = torch.nn.ModuleList(
                LayerBuffers(*_filled(twin, layer), context_length, cache_dtype) for layer in own.layers
            )
            _require_same_logits(twin, expected, context_length)
    except XpucError:
        raise
    except Exception as error:  # The model is the user's code, and may fail in any way.
        raise _refusal(twin, f"it fails on a cache of fixed size: {summary_of(error)}") from error
    step: torch.nn.Module = twin
    return step


class _Runner:
    """Calls the model's own `forward`, with the parameters that it has."""

    def __init__(self, model: Any) -> None:
        self._forward = model.forward
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in self._parameters else "past_key_values"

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


def _cache_fits_fp16(model: Any, run: _Runner, context_length: int) -> bool:
    cache, shape = DynamicCache(config=model.config), (1, min(EXAMPLE_TOKENS, context_length))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        run(cache, random_tokens(model.config.get_text_config().vocab_size, shape))
    return all(fits_fp16(each) for layer in cache.layers for each in _filled(model, layer))


def _require_same_logits(step: Any, expected: Tensor, context_length: int) -> None:
    """A model that takes the cache's size for the text's length would compile, and be wrong."""
    count = len(_TRIAL_TOKENS)
    step(*step_inputs(_TRIAL_TOKENS[:-1], count - 1, context_length))
    found = step(*step_inputs(_TRIAL_TOKENS[-1:], count, context_length))
    buffers = list(step.kv_cache.buffers())
    for buffer in buffers:
        buffer.zero_()
    rounding = max(torch.finfo(each.dtype).eps for each in (step, expected, *buffers))
    if (found - expected).norm() > rounding**0.5 * expected.norm():
        raise _refusal(step, "its results change when the cache has room to spare")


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
