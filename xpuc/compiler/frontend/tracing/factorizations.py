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
