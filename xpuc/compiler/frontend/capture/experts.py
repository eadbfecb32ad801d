"""Capturing a mixture of experts."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, _meta_registrations

from xpuc.compiler.frontend.capture.interception import replacing

_EQUIVALENT = (None, "auto", "eager", "batched_mm", "grouped_mm")
"""The ways in which transformers computes the same from the same weights."""


@contextlib.contextmanager
def capturing_experts() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # PyTorch runs `grouped_mm` in float32 and float16 too, but its shape function takes only bfloat16.
        stack.enter_context(replacing(_meta_registrations, "_meta_grouped_mm_common", _grouped_result))
        if moe := sys.modules.get("transformers.integrations.moe"):
            functions = moe.ALL_EXPERTS_FUNCTIONS
            choose = partial(_implementation, functions, functions.get_interface)
            stack.enter_context(replacing(functions, "get_interface", choose))
            # Its own operator then stands in, which takes rows of any length.
            stack.enter_context(replacing(moe, "_can_use_grouped_mm", lambda *_: False))
        yield


def _grouped_result(a: Tensor, b: Tensor, *_: Any, offs: Any = None, out_dtype: Any = None, **__: Any) -> Any:
    return _meta_registrations._create_grouped_mm_output_tensor(a, b, offs, out_dtype)


def _implementation(functions: Any, usual: Callable[..., Any], name: str | None, default: Any) -> Any:
    """Export cannot follow the eager loop over the experts that were hit."""

    def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        # `batched_mm` needs no sort. But PyTorch also runs the graph, and copies an expert for each choice.
        choices = top_k_index.numel()
        is_few = isinstance(choices, int) and choices <= experts.num_experts
        function = functions["batched_mm" if is_few else "grouped_mm"]
        return function(experts, hidden_states, top_k_index, top_k_weights)

    return forward if name in _EQUIVALENT else usual(name, default)
