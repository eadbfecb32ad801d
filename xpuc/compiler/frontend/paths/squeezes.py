"""`squeeze` of a size from data as a branch, since a rank is fixed on each path."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.graphs import calls_in
from xpuc.compiler.frontend.sizes.assumptions import Assumptions, noted_assumptions
from xpuc.compiler.frontend.sizes.squeezes import SQUEEZES, rank_matters
from xpuc.compiler.frontend.tracing.aliases import is_index, views_of, written_nodes
from xpuc.support.errors import XpucError

_Export: TypeAlias = Callable[[], ExportedProgram]

_MOST_SQUEEZES = 3
"""Each doubles the paths."""


def with_right_ranks(explore: Callable[[_Export], ExportedProgram], export: _Export) -> ExportedProgram:
    """`explore(export)`, with a path for a size of 1 if that matters and can be joined, and else a check."""
    program = explore(export)
    nodes = [node for node in calls_in(program.graph_module) if _may_squeeze_data(node)]
    is_rank_read = any(map(free_unbacked_symbols, (noted_assumptions(program) or Assumptions()).squeezes))
    if len(nodes) <= _MOST_SQUEEZES and (is_rank_read or any(map(rank_matters, nodes))):
        with contextlib.suppress(XpucError):
            if not _writes_chosen_view(forked := explore(partial(_export_with, export, may_fork=True))):
                return forked
    # Tracing adds the check wherever the graph shows that the rank matters.
    return explore(partial(_export_with, export, may_fork=False)) if is_rank_read else program


def _may_squeeze_data(node: fx.Node) -> bool:
    found = Assumptions()
    if node.target in SQUEEZES:
        found.add_squeeze(node.all_input_nodes[0].meta["val"], *node.args[1:], **node.kwargs)
    return any(map(free_unbacked_symbols, found.squeezes))


def _writes_chosen_view(program: ExportedProgram) -> bool:
    """As `y[i] += 1` does once `i` has lost its only axis. That would be refused."""
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            written = views_of(module.graph, written_nodes(module.graph))
            if any(user in written for node in filter(is_index, module.graph.nodes) for user in node.users):
                return True
    return False


def _export_with(export: _Export, may_fork: bool) -> ExportedProgram:
    with _Squeezes(may_fork):
        return export()


class _Squeezes(TorchFunctionMode):
    def __init__(self, may_fork: bool) -> None:
        super().__init__()
        self._may_fork = may_fork

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() or not (args and _is_on_data(func, args[0])):
            return func(*args, **(kwargs or {}))
        x, named = args[0], [*args[1:], *dict(kwargs or {}).values()]
        axes = [axis % x.ndim for axis in pytree.tree_leaves(named)] if named else range(x.ndim)
        for axis in sorted(axes, reverse=True):
            if not free_unbacked_symbols(x.shape[axis]):
                x = x.squeeze(axis)
            elif not self._may_fork:
                torch._assert(x.shape[axis] != 1, "squeeze would remove an axis")
            elif x.shape[axis] == 1:
                x = x.select(axis, 0)
        return x[...]


def _is_on_data(func: Any, x: Any) -> bool:
    is_squeeze = getattr(func, "overloadpacket", func) in (
        Tensor.squeeze,
        torch.squeeze,
        torch.ops.aten.squeeze,
    )
    return is_squeeze and bool(free_unbacked_symbols(x.shape))
