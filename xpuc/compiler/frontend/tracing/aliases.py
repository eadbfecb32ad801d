"""Keeping writes through views as eager has them.

Whether `reshape` or `contiguous` gives a view depends on strides, and a rule may give its result other
strides than the operator did. That matters only for a tensor that is written afterwards.
"""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from xpuc.compiler.frontend.decompositions import Unsupported
from xpuc.compiler.frontend.decompositions.strides import BY_LAYOUT
from xpuc.compiler.frontend.paths.operators import graphs_run_by
from xpuc.ir.origin import Origin, Refusal

aten = torch.ops.aten


def written_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those whose value is written in place, itself or through what may be a view of it."""
    written: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        for inner, operands in graphs_run_by(node):
            found = written_nodes(inner)
            written.update(outer for outer, each in zip(operands, inner.nodes, strict=False) if each in found)
        if node.target is operator.getitem and node in written:
            written.update(node.all_input_nodes)
        elif isinstance(node.target, torch._ops.OpOverload):
            for parameter, given in zip(node.target._schema.arguments, node.args, strict=False):
                if parameter.alias_info and (parameter.alias_info.is_write or node in written):
                    fx.map_arg(given, written.add)
    return written


def views_of(graph: fx.Graph, nodes: set[fx.Node]) -> set[fx.Node]:
    """These nodes, and what the schemas tell to be views of them."""
    found = set(nodes)
    for node in graph.nodes if nodes else ():
        if _viewed_by(node) in found and not _is_write(node):
            found.add(node)
    return found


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


# Views that become gathers: `as_strided`, and `x[i]` with a 0-d tensor `i`.
#
# Export writes the latter as `x.select(0, i.item())`.

_ITEMS = (aten.item.default, aten._local_scalar_dense.default)


def is_index(node: fx.Node) -> bool:
    """Whether it reads a number from a tensor only to select with it."""
    return node.target in _ITEMS and all(user.target is aten.select.int for user in node.users)


class ViewGathers:
    """PyTorch's selection is a view and a gather is a copy. They agree only while neither side is written."""

    def __init__(self) -> None:
        self._watched: list[tuple[FunctionalTensor, int, Refusal]] = []
        """Each with the number of writes that it has had."""

    def gather(self, x: Tensor, dim: int, index: Tensor, origin: Origin) -> Tensor:
        dim %= x.ndim
        taken: Tensor = aten.index.Tensor(x, [None] * dim + [index.reshape(1).long()]).squeeze(dim)
        reason = "a tensor chooses a view whose elements are written later; index with i[None] instead"
        self._watch((x, taken), Refusal(origin, reason))
        return taken

    def address(self, node: fx.Node, origin: Origin, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A call that depends on the layout of `x` in eager, which is known to the exported node."""
        result: Tensor = BY_LAYOUT[node.target](x, node.all_input_nodes[0].meta["val"], *args, **kwargs)
        if getattr(node.target, "is_view", False):
            reason = "the elements that it views are written later; use as_strided_copy or as_strided_scatter"
            self._watch((x, result), Refusal(origin, reason))
        return result

    def refusals(self) -> list[Refusal]:
        return [refusal for tensor, writes, refusal in self._watched if _writes(tensor) != writes]

    def _watch(self, tensors: tuple[Tensor, Tensor], refusal: Refusal) -> None:
        for tensor in tensors:
            if isinstance(tensor, FunctionalTensor):
                self._watched.append((tensor, _writes(tensor), refusal))


def _writes(tensor: FunctionalTensor) -> int:
    """Counts those through every view of the same elements."""
    return torch._functionalize_mutation_counter(tensor.elem)


# Copies that PyTorch leaves out where an extent is 1, such as that of `x.t().contiguous()`.
#
# The result is then a view, which makes a difference if one of the two tensors is written and the other read.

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
    return is_read and any(each > node and _is_write(each) for each in copies | originals)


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


def _is_write(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
