"""From a graph that dynamo has captured to the forward and backward graphs that AOTAutograd makes of it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext

from xpuc.compiler.loading.torchscript.transformers import encoder_layer, multi_head_attention
from xpuc.compiler.training.resampling import interpolate
from xpuc.torch.backend.breaks import watch_for_breaks
from xpuc.torch.backend.graph import Graph
from xpuc.torch.backend.saved import partition

watch_for_breaks()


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

    watch_for_breaks()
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
