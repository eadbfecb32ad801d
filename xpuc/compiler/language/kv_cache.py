"""The keys and values of past tokens: buffers of fixed size, and the view of them that transformers takes."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin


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
