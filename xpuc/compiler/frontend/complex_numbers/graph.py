"""Takes the complex dtypes out of a traced graph."""

from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.complex_numbers.rules import involves_complex, is_complex
from xpuc.compiler.frontend.primitives import join, part
from xpuc.ir.origin import Refusal

aten = torch.ops.aten


def make_real(graph: fx.Graph) -> list[Refusal]:
    """Afterwards each complex value is a real one with a last axis of 2. Gives the calls that had no rule."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    refusals = [Refusal(node.meta["origin"], reason) for node in calls if (reason := _obstacle(node))]
    for node in calls:
        if node.target is aten.view_as_real.default:
            node.target = aten.alias.default
        elif node.target is part:
            _take_part(node, *node.args)
    for node in graph.nodes:
        if involves_complex([node.meta.get("val")]):
            node.meta["val"] = pytree.tree_map_only(torch.Tensor, _as_real, node.meta["val"])
            node.meta.pop("tensor_meta", None)
    return refusals


def _obstacle(node: fx.Node) -> str | None:
    if isinstance(node.meta.get("val"), torch.SymInt | int):
        return None
    examples = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    dtypes = {each.dtype for each in examples if isinstance(each, torch.Tensor) and each.is_complex()}
    if dtypes - {torch.complex64, torch.complex128}:
        return "it needs complex32; use complex64"
    if dtypes and node.target not in (part, join, aten.view_as_real.default):
        return "it is not supported for complex numbers"
    return None


def _take_part(node: fx.Node, source: Any, which: Any) -> None:
    if source.target is join:
        node.replace_all_uses_with(source.args[which])
        node.graph.erase_node(node)
    else:
        node.target, node.args = aten.select.int, (source, -1, which)


def _as_real(example: torch.Tensor) -> torch.Tensor:
    if not is_complex(example):
        return example
    return example.new_empty((*example.shape, 2), dtype=example.dtype.to_real())
