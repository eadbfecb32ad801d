"""Whether two exports of a model compute the same where some of their symbols are 1."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram

from xpuc.compiler.frontend.sizes.symbols import expression_of

aten = torch.ops.aten

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_VIEWS = {
    aten.alias.default,
    aten.expand.default,
    aten.expand_as.default,
    aten.reshape.default,
    aten.slice.Tensor,
    aten.view.default,
}
"""Each of these does nothing if it keeps the shape."""


def are_same_graphs(a: ExportedProgram, b: ExportedProgram, ones: Sequence[sympy.Symbol]) -> bool:
    def outline(program: ExportedProgram) -> Any:
        signature = program.graph_signature
        roles = [(spec.kind, spec.target) for spec in (*signature.input_specs, *signature.output_specs)]
        return roles, program.call_spec.out_spec, _Listing(ones).calls(program.graph_module)

    return outline(a) == outline(b) and all(
        _are_same_constants(constant, b.constants[name]) for name, constant in a.constants.items()
    )


def _are_same_constants(a: Any, b: Any) -> bool:
    return a is b or (a.dtype == b.dtype and torch.equal(a, b))


class _Listing:
    """Writes a graph out without what makes no difference: names, unused results and idle views."""

    def __init__(self, ones: Sequence[sympy.Symbol]) -> None:
        self._ones = dict.fromkeys(ones, sympy.S.One)

    def calls(self, module: fx.GraphModule) -> list[str]:
        values: dict[fx.Node, Any] = {}
        calls: list[str] = []
        for node in _live_nodes(module.graph):
            example = node.meta.get("val")
            if isinstance(example, _SYMBOLIC) and example.node.hint is not None:
                values[node] = self._size(example)
            elif node.target in _VIEWS and self._shape(node) == self._shape(node.args[0]):
                values[node] = values[node.all_input_nodes[0]]
            else:
                arguments = fx.map_arg(self._arguments(node), values.__getitem__)
                values[node] = sympy.Symbol(f"%{len(calls)}")
                calls.append(f"{self._target(node, module)} {arguments}")
        return calls

    def _target(self, node: fx.Node, module: fx.GraphModule) -> Any:
        if node.op == "get_attr" and isinstance(inner := getattr(module, str(node.target)), fx.GraphModule):
            return self.calls(inner)
        return node.op if node.op == "placeholder" else node.target

    def _arguments(self, node: Any) -> Any:
        # A causal mask hides nothing of a single key.
        if node.target is aten.scaled_dot_product_attention.default and self._shape(node.args[1])[-2] == 1:
            parameters = node.target._schema.arguments
            given = {
                each.name: value for each, value in zip(parameters, node.args, strict=False)
            } | node.kwargs
            return [
                given.get(each.name, each.default_value) for each in parameters if each.name != "is_causal"
            ]
        return node.args, node.kwargs

    def _shape(self, node: Any) -> list[sympy.Basic]:
        return [self._size(extent) for extent in node.meta["val"].shape]

    def _size(self, size: Any) -> sympy.Basic:
        return expression_of(size).xreplace(self._ones)


def _live_nodes(graph: fx.Graph) -> list[fx.Node]:
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        # A graph of its own, such as the body of `torch.no_grad()`, may write to its operands.
        if (
            node.is_impure()
            or isinstance(node.target, torch._ops.HigherOrderOperator)
            or not live.isdisjoint(node.users)
        ):
            live.add(node)
    return [node for node in graph.nodes if node in live]
