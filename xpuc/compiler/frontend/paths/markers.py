"""Writing what a path assumes into the graph that is being traced, at the place where it starts to hold.

Export would assert each fact where its symbols are first known, and simplify all sizes by it, even those
that were computed before the branch. So the pass that does this is left out of a graph with markers.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

aten = torch.ops.aten

FORK = "xpuc.fork"
"""In a marker's metadata, if the other answer is another path. The marker asserts the question as asked."""
CHECK = "xpuc.check"
"""There, if the other answer makes the model raise an error: the answer that it needs."""
SERIAL = "xpuc.serial"
"""A node's place in the trace. It is the same in all paths that have come the same way."""
LOOP = "xpuc.loop"
"""In that of a node which stands for `repeat`: its `Loop`."""
OPERANDS = "xpuc.operands"
"""In that of the node which gives a loop's body its operands."""
COLLECTED = "xpuc.collected"
"""In that of a node whose result stands for a list of its operands."""
AUTOCAST = "xpuc.autocast"
"""The arguments of the `torch.autocast` around a node."""


class Markers:
    def __init__(self, tracer: Any) -> None:
        self._tracer = tracer
        self._graph: fx.Graph = tracer.graph
        self._serials = itertools.count(1)
        self._facts: list[fx.Node] = []
        """The nodes that were added for `add_fact`."""

    def can_state(self, condition: SymNode) -> bool:
        """False if an operator has read a value for itself, or another graph is being traced."""
        known = self._tracer.sympy_expr_tracker
        return self._tracked(condition) is not None or all(s in known for s in condition.expr.free_symbols)

    def add(self, condition: SymNode, message: str, notes: dict[str, Any]) -> None:
        marker = self._assert(condition, message)[-1]
        marker.meta.update(notes)
        fresh = [marker]
        while fresh[-1].prev.op != "root" and SERIAL not in fresh[-1].prev.meta:
            fresh.append(fresh[-1].prev)
        for node in reversed(fresh):
            node.meta[SERIAL] = next(self._serials)

    def add_fact(self, condition: SymNode) -> None:
        """What an operator or `torch._check` requires."""
        self._facts += self._assert(condition, "")

    def drop_facts(self) -> None:
        for node in reversed(self._facts):
            if not node.users and not node._erased:
                self._graph.erase_node(node)

    def _tracked(self, condition: SymNode) -> Any:
        return self._tracer.symnode_tracker.get(torch.SymBool(condition))

    def _assert(self, condition: SymNode, message: str) -> list[fx.Node]:
        """Returns the new nodes."""
        with self._before_running_operator() as end:
            start = end.prev
            if thunk := self._tracked(condition):
                value = thunk.force()
            else:
                known = self._tracer.sympy_expr_tracker
                ordered = sorted(condition.expr.free_symbols, key=str)
                symbols = {s: fx.Proxy(known[s].proxy.force().node, self._tracer) for s in ordered}
                start = end.prev
                value = computed(condition.expr, symbols)
            self._tracer.create_proxy("call_function", aten._assert_scalar.default, (value, message), {})
        added = []
        while (start := start.next) is not end:
            start.meta.setdefault("val", None)
            added.append(start)
        return added

    @contextlib.contextmanager
    def _before_running_operator(self) -> Iterator[fx.Node]:
        """An operator's node is made before its shape function asks anything, and gets its value after."""
        last = itertools.takewhile(_may_follow_running_operator, reversed(self._graph.nodes))
        end = next((node for node in last if _is_running(node)), self._graph._root)
        with self._graph.inserting_before(end):
            yield end


def _is_running(node: fx.Node) -> bool:
    is_operator = isinstance(node.target, torch._ops.OpOverload) and bool(node.target._schema.returns)
    return is_operator and "val" not in node.meta


def _may_follow_running_operator(node: fx.Node) -> bool:
    return not isinstance(node.meta.get("val"), torch.Tensor | list | tuple)


def _applied(rounding: Any, x: Any) -> Any:
    return (
        x.tracer.create_proxy("call_function", rounding, (x,), {}) if isinstance(x, fx.Proxy) else rounding(x)
    )


class _Arithmetic(PythonReferenceAnalysis):
    """The module `math` takes no proxies."""

    @staticmethod
    def ceil_to_int(x: Any, dtype: Any) -> Any:
        return _applied(math.ceil, x)

    @staticmethod
    def floor_to_int(x: Any, dtype: Any) -> Any:
        return _applied(math.floor, x)

    @staticmethod
    def trunc_to_int(x: Any, dtype: Any) -> Any:
        return _applied(math.trunc, x)


def computed(expression: sympy.Basic, symbols: dict[sympy.Symbol, fx.Proxy]) -> Any:
    """Adds the nodes that compute it to the graph of the symbols."""
    return sympy_interp(_Arithmetic, symbols, expression)


def flatten_contexts(graph: fx.Graph) -> None:
    """Export would make a graph of each `with torch.no_grad()` or `autocast`, and a path may fork in one."""
    entered: list[fx.Node] = []
    for node in graph.nodes:
        if node.target is _enter_autocast:
            entered.append(node)
        elif node.target is _exit_autocast:
            entered.pop()
        elif settings := [each.args for each in entered if each.args[0] == "cpu"]:
            node.meta[AUTOCAST] = settings[-1]
    for node in reversed(graph.nodes):
        if node.target in (_enter_autocast, _exit_autocast, torch._C._set_grad_enabled):
            graph.erase_node(node)
