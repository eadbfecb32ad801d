"""What a graph that was traced below autograd says of a factorization outside the operator's arguments."""

import operator
from typing import Any

import torch
from torch import fx

from xpuc.compiler.frontend.tracing.templates import realized

aten = torch.ops.aten

_DETERMINANTS = (aten._linalg_det.default, aten._linalg_slogdet.default)


def is_check(node: fx.Node) -> bool:
    """Whether it raises for a factorization's `info`. A token may order it among other effects."""
    has_token = node.target is torch.ops.higher_order.with_effects
    return (node.args[1] if has_token else node.target) is aten._linalg_check_errors.default


def with_context(node: fx.Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The call's arguments, so changed that its rule does what the rest of the graph expects."""
    if node.target in _DETERMINANTS and not node.all_input_nodes[0].meta["val"].is_contiguous():
        # PyTorch factors the transpose only of a contiguous matrix, and the gradient was traced to suit that.
        return (realized(args[0]).mT,), kwargs
    parts = [user for user in node.users if user.target is operator.getitem]
    if any(is_check(user) for part in parts for user in part.users):
        return args, {**kwargs, "check_errors": True}
    return args, kwargs


def make_self_contained(graph: fx.Graph) -> None:
    """Readies one of AOTAutograd's graphs to be exported again, with no tokens and maybe other strides."""
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node.target in _DETERMINANTS:
                (matrix,) = node.all_input_nodes
                if not matrix.meta["val"].is_contiguous():
                    matrix = graph.call_function(aten.transpose.int, (matrix, -2, -1))
                node.update_arg(0, graph.call_function(aten.contiguous.default, (matrix,)))
            elif node.target is torch.ops.higher_order.with_effects and is_check(node):
                token, _, *args = node.args
                for user in list(node.users):
                    user.replace_all_uses_with(token)
                    graph.erase_node(user)
                node.target, node.args = aten._linalg_check_errors.default, tuple(args)
