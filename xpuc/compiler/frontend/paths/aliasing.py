"""Finding a write that PyTorch would show in two tensors, of which a compiled loop has made one a copy.

A loop carries its tensors by value, and a list whose length varies holds copies. In PyTorch either may
share memory with another tensor. That makes no difference until one is written and the other then read.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.graphs import named_arguments
from xpuc.compiler.frontend.paths.markers import COLLECTED, LOOP, OPERANDS

Flow: TypeAlias = tuple[frozenset[Hashable], ...]
"""One path through a loop's body. For each operand, the memory that it may have afterwards: the places
of operands, and names for new memory."""

_Pairs: TypeAlias = set[tuple[Any, Any]]

_STATISTICS = ("running_mean", "running_var")
"""The norms write these arguments, and their schemas do not say so."""


@dataclass(frozen=True)
class Effects:
    """What a loop's body does with memory, by the places of its operands."""

    changing: Sequence[int]
    """Those that it gives anew."""
    read: Collection[int]
    written: Collection[int]
    flows: Collection[Flow]


class Aliasing:
    """Of the graph of one path."""

    def __init__(self, graph: fx.Graph) -> None:
        self.culprits: list[fx.Node] = []
        """The nodes whose copies miss a write."""
        self._graph = graph
        self._twins: dict[int, dict[int, fx.Node]] = defaultdict(dict)
        """For each storage, those that may be the same in PyTorch, each with the node that parted them."""
        self._last_reads: dict[int, float] = {}
        for step, node in enumerate(graph.nodes):
            self._last_reads |= dict.fromkeys(_storages_in(node.all_input_nodes), step)
        given = (node for node in graph.nodes if node.op == "placeholder" or OPERANDS in node.meta)
        self._last_reads |= dict.fromkeys(_storages_in(given), math.inf)
        for step, node in enumerate(graph.nodes):
            if LOOP in node.meta:
                self._follow_loop(node, step)
            elif COLLECTED in node.meta:
                self._part(storages(node), self._with_twins(_storages_in(node.all_input_nodes)), node)
            else:
                self._write(_storages_in(written_operands(node)), step)

    def flow(self) -> Flow:
        """If the graph is a loop's body."""
        source = next(node for node in self._graph.nodes if OPERANDS in node.meta)
        before = [_storages_of(each) for each in source.meta["val"]]
        after = [_storages_in([each]) for each in pytree.tree_leaves(self._graph.output_node().args)]
        after += before[len(after) :]
        return tuple(
            frozenset(place for place, old in enumerate(before) if old & shared)
            | {frozenset((own, place)) for place, new in enumerate(after) if new & shared}
            for own, shared in enumerate(map(self._with_twins, after))
        )

    def _follow_loop(self, node: fx.Node, step: int) -> None:
        effects: Effects = node.meta[LOOP].body.effects
        given = pytree.tree_leaves(node.args[1:])
        order = in_order(effects.changing, len(next(iter(effects.flows))))
        operands = {place: _storages_in([each]) for place, each in zip(order, given, strict=False)}
        first = {place: self._with_twins(each) for place, each in operands.items()}
        results = dict(zip(effects.changing, map(_storages_of, node.meta["val"]), strict=True))
        pairs = _ever_sharing({(a, b) for a in first for b in first if first[a] & operands[b]}, effects.flows)
        entered = {a: set().union(*(first[b] for b in first if (a, ~b) in pairs)) for a in results}
        for place in effects.written:
            if any((place, other) in pairs for other in effects.read if other != place):
                self.culprits.append(node)
            elif place not in results:
                self._write(operands[place], step)
            elif any(self._last_reads.get(each, 0) > step for each in entered[place]):
                self.culprits.append(node)
        for a, result in results.items():
            self._part(result, entered[a].union(*(results[b] for b in results if (a, b) in pairs)), node)

    def _write(self, written: set[int], step: int) -> None:
        twins = (twin for each in written for twin in self._twins[each].items())
        self.culprits += [node for twin, node in twins if self._last_reads.get(twin, 0) > step]

    def _part(self, copies: set[int], originals: set[int], node: fx.Node) -> None:
        for a, b in itertools.product(copies, originals - copies):
            self._twins[a][b] = self._twins[b][a] = node

    def _with_twins(self, own: set[int]) -> set[int]:
        return own.union(*(self._twins[each] for each in own))


def _ever_sharing(first: _Pairs, flows: Collection[Flow]) -> _Pairs:
    """The places that may share memory after any number of iterations. `~place` is what entered there."""
    pairs = first | {(a, ~b) for a, b in first}
    while True:
        found = set(pairs)
        for flow in flows:
            sources = {
                **dict(enumerate(flow)),
                **{~place: frozenset([~place]) for place in range(len(flow))},
            }
            found |= {
                (a, b)
                for (a, own), (b, other) in itertools.product(enumerate(flow), sources.items())
                if own & other or not pairs.isdisjoint(itertools.product(own, other))
            }
        if found == pairs:
            return pairs
        pairs = found


def in_order(changing: Sequence[int], count: int) -> list[int]:
    """The places of a body's operands, as its graph takes them."""
    return [*changing, *(place for place in range(count) if place not in changing)]


def written_operands(node: fx.Node) -> list[fx.Node]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    named = named_arguments(node)
    trains = named.get("training") or named.get("use_input_stats")
    written = [
        named[each.name]
        for each in node.target._schema.arguments
        if (each.alias_info and each.alias_info.is_write) or (trains and each.name in _STATISTICS)
    ]
    return [each for each in pytree.tree_leaves(written) if each is not None]


def storages(node: fx.Node) -> set[int]:
    return _storages_of(node.meta.get("val"))


def _storages_in(arguments: Iterable[Any]) -> set[int]:
    return {storage for each in arguments if isinstance(each, fx.Node) for storage in storages(each)}


def _storages_of(example: Any) -> set[int]:
    tensors = (x for x in pytree.tree_leaves(example) if isinstance(x, Tensor))
    return {x.untyped_storage()._cdata for x in tensors if x.layout == torch.strided}
