"""From a graph that dynamo has captured to the forward and backward graphs that AOTAutograd makes of it."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from traceback import FrameSummary
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import external_utils
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.callback import callback_handler
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.utils import graph_break_reasons
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext

from xpuc.compiler.frontend.decompositions.resizing import interpolate
from xpuc.compiler.loading.torchscript.operators import encoder_layer, multi_head_attention
from xpuc.support.errors import warn_once
from xpuc.torch.backend.graph import Graph
from xpuc.torch.backend.saved import partition


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Kernels are built at the first call, where dynamo neither wraps an error nor hides it.

    `mode` tunes PyTorch's own compiler, and means nothing here.
    """

    def prepare(graph: fx.GraphModule, _: object) -> Any:
        # What was saved is never overwritten, so `retain_graph` works whenever it is asked for.
        if (context := TracingContext.try_get()) and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []
        return make_boxed_func(Graph(graph, options or {}))

    _watch_for_breaks()
    for original, replacement in _REPLACED.items():
        for node in module.graph.find_nodes(op="call_function", target=original):
            node.target = replacement
    module.recompile()
    return aot_autograd(fw_compiler=prepare, partition_fn=partition)(module, examples)


def _interpolate(*args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(nn.functional.interpolate).bind(*args, **kwargs)
    call.apply_defaults()
    return interpolate(call.arguments.pop("input"), **call.arguments)


_REPLACED: dict[Any, Callable[..., Any]] = {
    nn.functional.interpolate: _interpolate,
    # PyTorch's transformer layers call these in inference.
    torch._native_multi_head_attention: multi_head_attention,
    torch._transformer_encoder_layer_fwd: encoder_layer,
}


# Saying what dynamo leaves to PyTorch. It tells a backend nothing of code in which it finds no graph.

_SHARED = "this module, and until torch.compiler.reset() any other whose own class is from torch.nn,"
"""Dynamo calls all of those through one wrapper, and it is the wrapper that it gives up."""

_earlier_breaks = 0


def _watch_for_breaks() -> None:
    """`torch.compiler.reset()` ends the watch."""
    if _report not in callback_handler.end_callbacks:
        callback_handler.register_start_callback(_count)
        callback_handler.register_end_callback(_report)
        _count(None)


def _count(_: object) -> None:
    global _earlier_breaks
    _earlier_breaks = len(graph_break_reasons)


def _report(_: object) -> None:
    """Runs when dynamo is done with a function, or while the error passes for which it gives one up."""
    if not _compiles_for_xpuc():
        return
    error = sys.exc_info()[1]
    if stack := getattr(error, "real_stack", None):
        is_shared = stack[0].filename == external_utils.__file__
        subject = _SHARED if is_shared else f"all of {stack[0].name}(), except the functions that it calls,"
        _warn(subject, str(error), stack)
        return
    for each in graph_break_reasons[_earlier_breaks:]:
        _warn("one step of the compiled code", each.reason, each.user_stack)


def _warn(subject: str, reason: str, stack: list[FrameSummary]) -> None:
    site = f" at {PurePath(stack[-1].filename).name}:{stack[-1].lineno}" if stack else ""
    summary = reason.strip().partition("\n")[0]
    warn_once(f"xpuc: {subject} stays in PyTorch, since torch.compile cannot capture it{site}: {summary}")


def _compiles_for_xpuc() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_compile":
        frame = frame.f_back
    backend = frame and frame.f_locals.get("compiler_fn")
    return bool(backend and getattr(innermost_backend(backend), "compiler_name", None) == "xpuc")


_watch_for_breaks()
