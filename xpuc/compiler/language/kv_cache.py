"""A KV cache of fixed size in buffers, shown to a model of transformers as a cache of its own kind."""

import copy
import inspect
import itertools
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin


def twin_of(model: Any) -> Any:
    """A copy in eval mode that shares the model's weights and their names."""
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared).eval()


def cache_parameter(model: Any) -> str:
    """The name under which `forward` takes the cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def windowed_buffer(example: Tensor, places: int, dtype: torch.dtype) -> Tensor:
    """For keys or values like `example`, `[1, heads, tokens, depth]`, of which calls read the first so many.

    It has a spare place: export will not let a window be the whole buffer at some sizes and not at others.
    """
    return torch.zeros((*example.shape[:2], places + 1, example.shape[3]), dtype=dtype)


def gather_places(buffer: Tensor, places: Tensor) -> Tensor:
    """From `[heads, places, depth]`, the texts whose tokens lie at `places`, a row each."""
    gathered: Tensor = buffer.index_select(1, places.flatten()).unflatten(1, places.shape)
    return gathered.transpose(0, 1)


def trial_tolerance(expected: Tensor, *dtypes: torch.dtype) -> Tensor:
    """How far logits that went through `dtypes` may lie from those without the fixed cache, as a norm."""
    rounding = max(torch.finfo(each).eps for each in (expected.dtype, *dtypes))
    tolerance: Tensor = rounding**0.5 * expected.norm()
    return tolerance


class FixedLayer(CacheLayerMixin):
    """A layer of the cache for one call, which attends to `window` places."""

    is_compileable = True
    """Or transformers would drop the mask of a single query, though the window has places not yet filled."""
    is_sliding = False

    def __init__(self, window: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._window, self.is_initialized = window, True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The buffers exist already."""

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return self._window, 0

    def get_max_length(self) -> int:
        return self._window
