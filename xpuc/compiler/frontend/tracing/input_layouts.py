"""Finds the inputs whose strides decide the model's result, so that a call can be held to them.

They decide what `as_strided` reads, and whether a write to the result of `reshape` reaches its operand.
"""

from collections.abc import Iterator

import torch
from torch import fx
from torch.export import ExportedProgram

from xpuc.compiler.frontend.decompositions.strides import ADDRESSING
from xpuc.compiler.frontend.graphs import ancestors
from xpuc.compiler.frontend.sizes.symbols import Symbols, expression_of
from xpuc.compiler.frontend.tracing.aliases import written_nodes
from xpuc.compiler.frontend.tracing.trace import user_inputs
from xpuc.format.manifest import Layout

aten = torch.ops.aten

_VIEW_OR_COPY = (aten.reshape, aten.reshape_as, aten.flatten, aten.ravel, aten.contiguous)
_ALWAYS_CONTIGUOUS = (aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.embedding)
"""Most other operators lay their results out as their operands are."""


def describe_layouts(program: ExportedProgram, symbols: Symbols) -> tuple[Layout, ...]:
    calls = [(node, call) for node in program.graph.nodes for call in _addressing_calls(node)]
    addressed = [each for node, _ in calls for each in _addressed(node)]
    strided = ancestors([*addressed, *_written_if_viewed(program.graph)], _passes_on_strides)
    with_offsets = (each for node, call in calls if _has_offset(call) for each in _addressed(node))
    placed = ancestors(with_offsets, _is_view)
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    inputs = {
        nodes[name]: each for name, each in user_inputs(program).items() if isinstance(each, torch.Tensor)
    }
    return tuple(
        Layout(
            number,
            tuple(symbols.size(expression_of(stride)) for stride in example.stride()),
            int(example.storage_offset()) if node in placed else None,
        )
        for number, (node, example) in enumerate(inputs.items())
        if node in strided
    )


def _addressing_calls(node: fx.Node) -> Iterator[fx.Node]:
    """The node itself, or those in the graphs that it runs, such as the body of `torch.no_grad()`."""
    if node.target in ADDRESSING:
        yield node
    for operand in node.all_input_nodes:
        body = operand.op == "get_attr" and getattr(node.graph.owning_module, str(operand.target), None)
        for inner in body.graph.nodes if isinstance(body, fx.GraphModule) else ():
            yield from _addressing_calls(inner)


def _addressed(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes[:1] if node.target in ADDRESSING else node.all_input_nodes


def _written_if_viewed(graph: fx.Graph) -> Iterator[fx.Node]:
    """Tensors that are seen again after a write to what may be a view of them."""
    for node in written_nodes(graph):
        if getattr(node.target, "overloadpacket", None) in _VIEW_OR_COPY:
            operand = node.all_input_nodes[0]
            aliases = ancestors([operand], _is_view)
            later = (user for each in aliases for user in each.users if user > node and not _is_size(user))
            if any(each.op == "placeholder" for each in aliases) or any(later):
                yield operand


def _is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


def _has_offset(call: fx.Node) -> bool:
    place = 4 if call.target is aten.as_strided_scatter.default else 3
    return any(each is not None for each in (*call.args[place:], call.kwargs.get("storage_offset")))


def _passes_on_strides(node: fx.Node) -> bool:
    is_fresh = getattr(node.target, "overloadpacket", None) in _ALWAYS_CONTIGUOUS or (
        node.target is aten.contiguous.default or node.kwargs.get("memory_format") == torch.contiguous_format
    )
    return not is_fresh and not _is_size(node)
