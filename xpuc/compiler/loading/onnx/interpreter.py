"""Running a graph in Python, so that export can trace it."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xpuc.compiler.frontend.capture.interception import INTERPRETERS
from xpuc.compiler.loading.onnx.operators.rules import Rule
from xpuc.compiler.loading.onnx.values import Narrow, Value
from xpuc.support.errors import XpucError
from xpuc.support.sites import Site


@dataclass(eq=False)
class Node:
    operator: str
    site: Site
    inputs: list[str]
    outputs: list[str]
    rule: Rule | None = None
    function: "Callable[[Sequence[Value]], Graph] | None" = None
    """From its operands to the graph that computes it, where it has no rule or that declines."""
    attributes: dict[str, Any] = field(default_factory=dict)
    version: int = 0
    type_source: int | None = None
    """The operand whose type its results have."""
    reads: list[str] = field(init=False)
    """Its inputs, and what the graphs among its attributes take from around them."""

    def __post_init__(self) -> None:
        self.reads = [name for name in self.inputs if name]


@dataclass(eq=False)
class Graph:
    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: Sequence[Node]
    constants: dict[str, Value] = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)
    """Each with its place among those of the whole model."""
    all_weights: range = range(0)
    """Those places, with the ones of the graphs inside it."""

    def keeps_going(self) -> bool:
        """Whether, as a loop's body, it only passes on the condition that it is given."""
        copies = {node.outputs[0]: node.inputs[0] for node in self.nodes if node.operator == "Identity"}
        return copies.get(self.outputs[0], self.outputs[0]) == self.inputs[1]


@dataclass(frozen=True)
class Closure:
    """A graph with what it reads from outside, as a rule gets it. An int stands for a weight."""

    graph: Graph
    captured: Mapping[str | int, Value]

    def __call__(self, *operands: Value) -> list[Value]:
        graph, captured = self.graph, self.captured
        own: dict[Any, Value] = {"": None, **dict.fromkeys(graph.inputs), **graph.constants}
        own.update(zip(graph.inputs, operands, strict=False))
        own.update((name, captured[place]) for name, place in graph.weights.items())
        values = ChainMap(own, dict(captured))
        last_readers = {
            name: node for node in graph.nodes for name in node.reads if name not in graph.outputs
        }
        for node in graph.nodes:
            results = _run(node, values)
            own.update((name, each) for name, each in zip(node.outputs, results, strict=False) if name)
            for name in node.reads:
                if last_readers.get(name) is node:
                    own.pop(name, None)
        return [_look_up(name, values) for name in graph.outputs]


def _look_up(name: str, values: Mapping[str | int, Value]) -> Value:
    if name not in values:
        raise XpucError(f"nothing in the graph computes {name!r}", "export the model again")
    return values[name]


def _run(node: Node, values: Mapping[str | int, Value]) -> Sequence[Value]:
    operands = [_look_up(name, values) for name in node.inputs]
    results = _apply(node, node.rule, operands, values) if node.rule else NotImplemented
    if results is NotImplemented:
        assert node.function is not None
        body = node.function(operands)
        return Closure(body, {key: values[key] for key in (*node.reads, *body.all_weights)})(*operands)
    if any(node.outputs[len(results) :]):
        name = next(filter(None, node.outputs[len(results) :]))
        raise XpucError(
            f"the output {name!r} of {node.operator} cannot be compiled", "export the model without it"
        )
    return list(results)


def _apply(node: Node, rule: Rule, operands: list[Value], values: Mapping[str | int, Value]) -> Any:
    attributes = dict(node.attributes)
    for key, each in attributes.items():
        if isinstance(each, Graph):
            attributes[key] = Closure(each, {name: values[name] for name in (*node.reads, *each.all_weights)})
    wanted = max((place + 1 for place, name in enumerate(node.outputs) if name), default=0)
    results = rule(operands, attributes, version=node.version, outputs=wanted, slots=len(node.outputs))
    source = next((each for place, each in enumerate(operands) if place == node.type_source), None)
    if results is NotImplemented or not isinstance(source, Narrow) or rule.minds_types:
        return results
    return [Narrow(each, source.type) for each in results]


INTERPRETERS[_run.__code__] = lambda variables: variables["node"].site
