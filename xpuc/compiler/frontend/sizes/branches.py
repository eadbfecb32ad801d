"""Proving that a branch on a size of 1 makes no difference, as `is_causal = length > 1 and ...` often does.

The model is exported again, on the same symbolic tensors, while its comparisons come out as they would with
some sizes at 1. If it gives the same graph, that graph also serves all sizes that give those answers.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.exc import UserError
from torch._ops import HigherOrderOperator
from torch.export import ExportedProgram
from torch.types import py_sym_types

from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.frontend.graphs import ancestors, named_arguments
from xpuc.compiler.frontend.sizes.assumptions import (
    Assumptions,
    noted_assumptions,
    pretended_sizes,
    shape_env_of,
)
from xpuc.compiler.frontend.sizes.checks import guards_of, is_binding
from xpuc.compiler.frontend.sizes.symbols import Symbols, at_one, expression_of

_MOST_EXPORTS = 7
"""Enough for all combinations of three symbols. Branches that are left untried stay refused."""

aten = torch.ops.aten

_VIEWS = {
    aten.alias.default,
    aten.expand.default,
    aten.expand_as.default,
    aten.reshape.default,
    aten.slice.Tensor,
    aten.view.default,
}
"""Each of these does nothing if it keeps the shape."""


def compare_branches(
    program: ExportedProgram, symbols: Symbols, export: Callable[[], ExportedProgram]
) -> None:
    """Widens the program's noted branches by the other paths through the model that give the same graph."""
    noted = noted_assumptions(program)
    assert noted is not None
    noted.branches = {each: why for each, why in noted.branches.items() if is_binding(each, symbols)}
    paths = []
    for ones in itertools.islice(_cases(noted, symbols), _MOST_EXPORTS):
        token = pretended_sizes.set(_sizes(program, ones))
        try:
            other = export()
            if are_same_graphs(program, other, ones):
                paths.append(_path(other, program, ones, symbols))
        except Exception as error:  # The model is the user's code, and may fail in any way.
            _note_failure(noted, ones, error.__cause__ or error)
        finally:
            pretended_sizes.reset(token)
    noted.branches = {
        sympy.Or(condition, *paths): reason
        for condition, reason in noted.branches.items()
        if condition not in noted.requirements
    }


def _note_failure(noted: Assumptions, ones: Sequence[sympy.Symbol], error: BaseException) -> None:
    """Sizes at which the model raises an error need no graph, and so are no reason to refuse a range."""
    if not isinstance(error, UserError):  # That is export's own, about the declared ranges.
        for condition, reason in noted.branches.items():
            if at_one(condition, ones) is sympy.false:
                noted.requirements[condition] = f"{reason}: {summary_of(error)}"


def _cases(noted: Assumptions, symbols: Symbols) -> Iterator[Sequence[sympy.Symbol]]:
    """The sets of symbols that change a branch by being 1."""
    candidates = symbols.may_be_one(sympy.Tuple(*noted.branches))
    for count in range(1, len(candidates) + 1):
        for ones in itertools.combinations(candidates, count):
            if any(at_one(condition, ones) is sympy.false for condition in noted.branches):
                yield ones


def _sizes(program: ExportedProgram, ones: Sequence[sympy.Symbol]) -> dict[sympy.Symbol, sympy.Integer]:
    """Also for the symbols that tracing will find to be equal to others. Each export names them alike."""
    shape_env = shape_env_of(program)
    assert shape_env is not None
    example = shape_env.backed_var_to_val
    sizes = example | dict.fromkeys(ones, sympy.S.One)
    return {symbol: shape_env.replace(symbol).xreplace(sizes) for symbol in example}


def _path(
    other: ExportedProgram, program: ExportedProgram, ones: Sequence[sympy.Symbol], symbols: Symbols
) -> sympy.Basic:
    """The condition under which the model runs as it did for `other`."""
    noted = noted_assumptions(other)
    assert noted is not None
    # A guard of both exports is checked for all sizes.
    guards = set(guards_of(other)) - set(guards_of(program))
    conditions = [
        at_one(each, ones) for each in (*noted.branches, *noted.squeezes, *noted.requirements, *guards)
    ]
    binding = [each for each in conditions if is_binding(each, symbols)]
    return sympy.And(*(sympy.Eq(symbol, 1) for symbol in ones), *binding)


# Whether two exports of a model compute the same where some of their symbols are 1.


def are_same_graphs(a: ExportedProgram, b: ExportedProgram, ones: Sequence[sympy.Symbol] = ()) -> bool:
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
            if isinstance(example, py_sym_types) and example.node.hint is not None:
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
            return [value for name, value in named_arguments(node).items() if name != "is_causal"]
        return node.args, node.kwargs

    def _shape(self, node: Any) -> list[sympy.Basic]:
        return [self._size(extent) for extent in node.meta["val"].shape]

    def _size(self, size: Any) -> sympy.Basic:
        return expression_of(size).xreplace(self._ones)


def _live_nodes(graph: fx.Graph) -> list[fx.Node]:
    # A graph of its own, such as the body of `torch.no_grad()`, may write to its operands.
    live = ancestors(n for n in graph.nodes if n.is_impure() or isinstance(n.target, HigherOrderOperator))
    return [node for node in graph.nodes if node in live]
