"""Copies that PyTorch leaves out where an extent is 1, such as that of `x.t().contiguous()`.

The result is then a view, which makes a difference if one of the two tensors is written and the other read.
"""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten

COPYING_IF_NEEDED = {
    aten.contiguous.default,
    aten.reshape.default,
    aten.reshape_as.default,
    aten.flatten.using_ints,
    aten.ravel.default,
}


def conditions_for_copy(node: fx.Node) -> Iterator[sympy.Basic]:
    """What must hold for the node to be a copy, if it is one for the example and a write would tell."""
    x = node.all_input_nodes[0].meta["val"]
    extents = list(dict.fromkeys(n.node.expr for n in x.shape if isinstance(n, torch.SymInt)))
    if not extents or not _would_share_writes(node) or _is_view(node, ()):
        return
    for count in range(1, len(extents) + 1):
        for ones in itertools.combinations(extents, count):
            if _is_view(node, ones):
                yield sympy.Or(*(sympy.Ne(extent, 1) for extent in ones))


def _is_view(node: Any, ones: Sequence[sympy.Expr]) -> bool:
    """With these extents at 1, and the others as in the example."""

    def values(sizes: Sequence[Any]) -> list[int]:
        return [
            n if isinstance(n, int) else n.node.shape_env.optimization_hint(n.node.expr.subs(at_one))
            for n in sizes
        ]

    at_one, traced = dict.fromkeys(ones, 1), node.all_input_nodes[0].meta["val"]
    # A tensor on this device has a layout and no elements.
    with _disable_current_modes(), contextlib.suppress(RuntimeError, ValueError):
        x: Tensor = torch.empty_strided(values(traced.shape), values(traced.stride()), device="meta")
        if node.target in (aten.contiguous.default, aten.ravel.default):
            return x.is_contiguous(memory_format=node.kwargs.get("memory_format", torch.contiguous_format))
        return x.view(values(node.meta["val"].shape)) is not None
    return False


def _would_share_writes(node: fx.Node) -> bool:
    root = node
    while (source := _viewed_by(root)) is not None:
        root = source
    copies = set(_with_views(node))
    originals = set(_with_views(root)) - copies
    is_read = root.op == "placeholder" or any(user > node for each in originals for user in each.users)
    return is_read and any(each > node and _writes(each) for each in copies | originals)


def _with_views(node: fx.Node) -> Iterator[fx.Node]:
    yield node
    for user in node.users:
        if _viewed_by(user) is node:
            yield from _with_views(user)


def _viewed_by(node: fx.Node) -> fx.Node | None:
    """The tensor whose memory the node's result may share, as the result of a write in place does."""
    results = node.target._schema.returns if isinstance(node.target, torch._ops.OpOverload) else []
    is_view = any(result.alias_info for result in results) or node.target is operator.getitem
    return node.all_input_nodes[0] if is_view and node.all_input_nodes else None


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
