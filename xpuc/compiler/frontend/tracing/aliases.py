"""Keeping writes through views as eager has them.

Whether `reshape` or `contiguous` gives a view depends on strides, and a rule may give its result other
strides than the operator did. That matters only for a tensor that is written afterwards.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.decompositions import Unsupported


def written_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those whose value is written in place, itself or through what may be a view of it."""
    written: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.target is operator.getitem and node in written:
            written.update(node.all_input_nodes)
        elif isinstance(node.target, torch._ops.OpOverload):
            for parameter, given in zip(node.target._schema.arguments, node.args, strict=False):
                if parameter.alias_info and (parameter.alias_info.is_write or node in written):
                    fx.map_arg(given, written.add)
    return written


def ready_for_writes(node: fx.Node, value: Any) -> Any:
    """The value of one of the written nodes, with its axes in eager's order in memory."""
    # PyTorch writes such a view back with zeros between its windows.
    if node.target is torch.ops.aten.unfold.default and node.args[2] != node.args[3]:
        raise Unsupported("its windows are written later, and have gaps or overlaps")
    if not isinstance(node.target, torch._ops.OpOverload):
        return value
    if any(result.alias_info for result in node.target._schema.returns):
        return value
    examples = iter(pytree.tree_leaves(node.meta.get("val")))
    return pytree.tree_map(lambda result: _laid_out_like(result, next(examples, None)), value)


def _laid_out_like(x: Any, example: Any) -> Any:
    if not isinstance(x, Tensor) or not isinstance(example, Tensor) or _strides(x) == _strides(example):
        return x
    order = sorted(range(x.ndim), key=_strides(example).__getitem__, reverse=True)
    return x.permute(order).clone(memory_format=torch.contiguous_format).movedim(list(range(x.ndim)), order)


def _strides(x: Tensor) -> list[int]:
    return [optimization_hint(stride) for stride in x.stride()]
