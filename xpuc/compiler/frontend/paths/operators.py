"""The control flow in an exported graph, as it runs in PyTorch. The replay has its own form of each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._higher_order_ops.map import map_dense
from torch._higher_order_ops.scan import generic_scan
from torch._higher_order_ops.while_loop import while_loop_dense
from torch.fx.node import has_side_effect

_LIBRARY = torch.library.Library("xpuc", "FRAGMENT")
_LIBRARY.define("extent(Tensor x, int axis) -> SymInt")
_LIBRARY.impl("extent", torch.Tensor.size, "CompositeExplicitAutograd")
torch.library.register_fake(
    "xpuc::extent", lambda *_: torch.library.get_ctx().new_dynamic_size(), lib=_LIBRARY
)

extent = torch.ops.xpuc.extent.default
"""`x.shape[axis]`, as a number of which a trace knows nothing."""


@has_side_effect
def if_else(
    predicate: Any, then: Callable[..., Any], otherwise: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    """Unlike those of `torch.cond`, the sides may write to their operands and return them."""
    return (then if predicate else otherwise)(*operands)


@has_side_effect
def repeat(body: Callable[..., Any], limit: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    """The first two carried values are the iteration and whether to go on. The body may write to any."""
    while carried[1] and carried[0] < limit:
        carried = body(*carried, *others)
    return carried


@has_side_effect
def check(predicate: Any, answer: bool, message: str) -> None:
    if bool(predicate) != answer:
        raise RuntimeError(message)


IN_PYTHON: dict[Any, Callable[..., Any]] = {
    if_else: if_else,
    repeat: repeat,
    torch.ops.higher_order.cond: if_else,
    torch.ops.higher_order.while_loop: while_loop_dense,
    torch.ops.higher_order.scan: lambda step, carried, rows, others: generic_scan(
        step, carried, rows, 0, others
    ),
    torch.ops.higher_order.map_impl: map_dense,
}
"""Each calls its graphs as plain functions, so that an interpreter or a dispatch mode sees into them."""


def graphs_run_by(node: Any) -> list[tuple[Any, list[Any]]]:
    """If it is an `if_else` or a `repeat`: each of its graphs, with the nodes that it is given."""
    if node.target not in (if_else, repeat):
        return []
    graphs, operands = (
        (node.args[1:3], node.args[3])
        if node.target is if_else
        else (node.args[:1], [*node.args[2], *node.args[3]])
    )
    return [(getattr(node.graph.owning_module, each.target).graph, operands) for each in graphs]
