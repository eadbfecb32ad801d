"""An encoder-decoder of transformers as entry points over two KV caches, made from its own `forward`."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from xpuc.compiler.fp16_range import fits_fp16
from xpuc.compiler.frontend import Source
from xpuc.compiler.frontend.capture.export import quiet
from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.frontend.eager.large_weights import LargeWeights
from xpuc.compiler.language.kv_cache import (
    FixedLayer,
    cache_parameter,
    gather_places,
    trial_tolerance,
    twin_of,
    windowed_buffer,
)
from xpuc.format.manifest import DECODE
from xpuc.format.pipelines import EncoderDecoder
from xpuc.pipelines.decoding.encoder_decoder import DECODE_BEAMS, ENCODE
from xpuc.pipelines.decoding.settings import MOST_BEAMS
from xpuc.support.errors import XpucError, explaining

_CACHE_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_TRIAL_TOKENS = [[5, 3, 7, 4], [5, 3, 6, 8]]
_TRIAL_PLACES = [[6, 2, 4, 1, 0, 0, 0], [6, 2, 3, 5, 0, 0, 0]]
_TRIAL_PADDING = 3


def entry_points(
    model: Any, example: Tensor, settings: EncoderDecoder, longest_source: int | None, precision: str | None
) -> dict[str, Source]:
    """`example` is a source. With `longest_source` it is any number of tokens, with a mask."""
    with (
        quiet(),
        LargeWeights(),  # type: ignore[no-untyped-call]
        torch.no_grad(),
        explaining(lambda error: _refusal(f"it fails on caches of fixed size: {summary_of(error)}")),
    ):
        steps = _Steps(model, example, settings.slots, longest_source, _CACHE_DTYPES.get(precision or ""))

    # The runtime rounds both sizes up, so neither is ever 1.
    window = {1: Dim("window", min=2, max=settings.context_length)}
    source = {1: Dim("source", min=2, max=longest_source)} if longest_source else None
    masks = (torch.ones_like(example),) if source else ()
    of_masks = (source,) * len(masks)

    def decoding(rows: int, varying: dict[int, Any]) -> Source:
        tokens, places = torch.full((rows, 1), settings.start_token), torch.arange(rows * 7).view(rows, 7)
        inputs = tokens, torch.tensor(0), places, *masks
        shapes = varying or None, None, varying | window, *of_masks
        return Source(steps.module(steps.decode), inputs, dynamic_shapes=shapes)

    shapes = (source, source) if source else None
    return {
        ENCODE: Source(steps.module(steps.encode), (example, *masks), dynamic_shapes=shapes),
        DECODE: decoding(1, {}),
        DECODE_BEAMS: decoding(3, {0: Dim("beams", min=2, max=MOST_BEAMS)}),
    }


class _LayerBuffers(torch.nn.Module):
    """Self-attention's are `[heads, places, depth]`, and cross-attention's `[1, heads, tokens, depth]`."""

    keys: Tensor
    values: Tensor
    source_keys: Tensor
    source_values: Tensor

    def __init__(
        self, own: Any, cross: Any, places: int, longest_source: int | None, dtype: torch.dtype
    ) -> None:
        """`own` and `cross` are layers of transformers' caches, as examples."""
        super().__init__()
        for name in ("keys", "values"):
            _, heads, _, depth = getattr(own, name).shape
            self.register_buffer(name, torch.zeros(heads, places, depth, dtype=dtype), persistent=False)
            example = getattr(cross, name)
            zeros = (
                windowed_buffer(example, longest_source, dtype)
                if longest_source
                else torch.zeros(example.shape, dtype=dtype)
            )
            self.register_buffer(f"source_{name}", zeros, persistent=False)


class _Steps:
    def __init__(
        self, model: Any, example: Tensor, places: int, longest_source: int | None, dtype: torch.dtype | None
    ) -> None:
        """Keys and values that fp16 may not hold keep the model's dtype."""
        self._model, self._dtype, self._cache_name = twin_of(model), model.dtype, cache_parameter(model)
        states, own = self._encoded(example, None), _empty_cache()
        self._state_shape = states.shape[1:]
        self._run(own, torch.tensor(_TRIAL_TOKENS[:1]), states, None)
        layers = list(zip(own.self_attention_cache.layers, own.cross_attention_cache.layers, strict=True))
        if not layers:
            raise _refusal("it does not keep its past in caches of keys and values")
        held = [each for pair in layers for layer in pair for each in (layer.keys, layer.values)]
        if dtype is None or (dtype == torch.float16 and not all(map(fits_fp16, held))):
            dtype = model.dtype
        self._layers: Any = torch.nn.ModuleList(
            _LayerBuffers(*pair, places, longest_source, dtype) for pair in layers
        )
        self._require_same_logits(example, states, has_mask=longest_source is not None)

    def module(self, forward: Callable[..., Any]) -> torch.nn.Module:
        """A twin of the model, so that its weights have the same names in every entry point."""
        twin: torch.nn.Module = copy.copy(self._model)
        modules = {**twin._modules, "kv_cache": self._layers}
        twin.__dict__.update(forward=forward, _modules=modules, _forward_hooks={}, _forward_pre_hooks={})
        return twin

    def encode(self, source: Tensor, attention_mask: Tensor | None = None) -> None:
        """Only the decoder knows its keys and values, so it runs on a token. The rest is dead code."""
        cache = _empty_cache()
        self._run(
            cache, torch.zeros(1, 1, dtype=torch.int64), self._encoded(source, attention_mask), attention_mask
        )
        for buffers, layer in zip(self._layers, cache.cross_attention_cache.layers, strict=True):
            for buffer, new in (buffers.source_keys, layer.keys), (buffers.source_values, layer.values):
                if attention_mask is None:
                    buffer.copy_(new)
                else:
                    buffer.index_copy_(2, torch.arange(new.shape[2]), new.to(buffer.dtype))

    def decode(
        self, input_ids: Tensor, position: Tensor, places: Tensor, attention_mask: Tensor | None = None
    ) -> Tensor:
        """One token of each sequence, all at `position`. A row of `places` says where its tokens lie."""
        rows, window = places.shape
        length, width = self._state_shape
        if attention_mask is not None:
            length, attention_mask = attention_mask.shape[1], attention_mask.expand(rows, -1)
        written = places.index_select(1, position[None])[:, 0]
        cache = EncoderDecoderCache(
            Cache(layers=[_SelfAttention(each, position, places, written) for each in self._layers]),
            Cache(layers=[_CrossAttention(each, rows, length, self._dtype) for each in self._layers]),
        )
        # With both caches filled, only the shape of the encoder's result matters.
        states = torch.zeros(rows, length, width, dtype=self._dtype)
        seen = (torch.arange(window) <= position).expand(rows, -1)
        return self._run(cache, input_ids, states, attention_mask, decoder_attention_mask=seen)

    def _encoded(self, source: Tensor, mask: Tensor | None) -> Tensor:
        source = source.to(self._dtype) if source.is_floating_point() else source
        states: Tensor = self._model.get_encoder()(source, attention_mask=mask)[0]
        return states

    def _run(
        self, cache: Cache | None, tokens: Tensor, states: Any, mask: Tensor | None, **more: Any
    ) -> Tensor:
        logits: Tensor = self._model.forward(
            encoder_outputs=BaseModelOutput(last_hidden_state=states),
            attention_mask=mask,
            decoder_input_ids=tokens,
            use_cache=cache is not None,
            return_dict=True,
            **{self._cache_name: cache, **more},
        ).logits
        return logits[:, -1].float()

    def _require_same_logits(self, source: Tensor, states: Tensor, has_mask: bool) -> None:
        """A model that takes a cache's size for a length, or reads padding, would compile and be wrong."""
        tokens, places = torch.tensor(_TRIAL_TOKENS), torch.tensor(_TRIAL_PLACES)
        mask = None
        if has_mask:
            mask = (torch.arange(source.shape[1]) < source.shape[1] - _TRIAL_PADDING).long()[None]
            states = self._encoded(source[:, :-_TRIAL_PADDING], None)
        expected = self._run(None, tokens, states.expand(len(tokens), -1, -1), None)
        self.encode(source, mask)
        for position in range(tokens.shape[1]):
            found = self.decode(tokens[:, position, None], torch.tensor(position), places, mask)
        buffers = list(self._layers.buffers())
        for buffer in buffers:
            buffer.zero_()
        if not (found - expected).norm() <= trial_tolerance(expected, self._dtype, buffers[0].dtype):
            raise _refusal("its results change when its caches have room to spare")


class _SelfAttention(FixedLayer):
    def __init__(self, buffers: _LayerBuffers, position: Tensor, places: Tensor, written: Tensor) -> None:
        super().__init__(places.shape[1])
        self._buffers, self._position, self._places, self._written = buffers, position, places, written

    def get_seq_length(self) -> Any:
        return self._position

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._write(self._buffers.keys, key_states), self._write(self._buffers.values, value_states)

    def _write(self, buffer: Tensor, states: Tensor) -> Tensor:
        buffer.index_copy_(1, self._written, states[:, :, 0].transpose(0, 1).to(buffer.dtype))
        return gather_places(buffer, self._places).to(states.dtype)


class _CrossAttention(FixedLayer):
    def __init__(self, buffers: _LayerBuffers, rows: int, length: int, dtype: torch.dtype) -> None:
        super().__init__(length)
        self.keys, self.values = (
            each.narrow(2, 0, length).to(dtype).expand(rows, -1, -1, -1)
            for each in (buffers.source_keys, buffers.source_values)
        )

    def get_seq_length(self) -> Any:
        return self._window

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        raise _refusal("it computes the source's keys and values again for each token")


def _empty_cache() -> Any:
    return EncoderDecoderCache(DynamicCache(), DynamicCache())


def _refusal(reason: str) -> XpucError:
    return XpucError(reason, "the manual lists the models that are supported")
