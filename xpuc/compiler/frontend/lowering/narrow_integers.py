"""torch-mlir reads an unsigned integer as signed, and an int8 can end the process, so it gets neither.

Each operator that is left to it takes such operands in a wider, signed dtype, and its results are cut down
again. Integers wrap alike whether they are cut down at each step or at the end.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.lowering.direct import LOWERINGS

aten = torch.ops.aten

_WIDER = {
    torch.int8: torch.int16,
    torch.uint8: torch.int16,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
}
_MOVES = (aten.cat, aten.clone, aten.constant_pad_nd, aten.flip, aten.select_scatter, aten.slice_scatter)
"""Like views, they do not look at the elements as long as all have one dtype."""


def widen_integers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        operands = [each for each in node.all_input_nodes if _dtype_of(each) in _WIDER]
        if operands and _is_left_to_torch_mlir(node):
            _widen(node, operands)


def _is_left_to_torch_mlir(node: fx.Node) -> bool:
    """And computes with the elements."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or target in LOWERINGS or target.is_view:
        return False
    if not any(isinstance(each, Tensor) for each in pytree.tree_leaves(node.meta.get("val"))):
        return False
    dtypes = {_dtype_of(each) for each in (node, *node.all_input_nodes)} - {None}
    return target.overloadpacket not in _MOVES or len(dtypes) > 1


def _widen(node: fx.Node, operands: list[fx.Node]) -> None:
    graph, origin = node.graph, node.meta["origin"]

    def convert(source: fx.Node, dtype: torch.dtype) -> fx.Node:
        converted = graph.call_function(aten._to_copy.default, (source,), {"dtype": dtype})
        converted.meta = {"val": source.meta["val"].to(dtype), "origin": origin}
        return converted

    with graph.inserting_before(node):
        for operand in operands:
            node.replace_input_with(operand, convert(operand, _WIDER[operand.meta["val"].dtype]))
    if isinstance(asked := node.kwargs.get("dtype"), torch.dtype):
        node.update_kwarg("dtype", _WIDER.get(asked, asked))
    for result in (node, *(user for user in node.users if user.target is operator.getitem)):
        dtype, users = _dtype_of(result), list(result.users)
        result.meta["val"] = pytree.tree_map_only(Tensor, _widened, result.meta["val"])
        result.meta.pop("tensor_meta", None)
        if dtype in _WIDER:
            with graph.inserting_after(result):
                result.replace_all_uses_with(convert(result, dtype), users.__contains__)


def _widened(example: Tensor) -> Tensor:
    return example.to(_WIDER.get(example.dtype, example.dtype))


def _dtype_of(node: fx.Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)
