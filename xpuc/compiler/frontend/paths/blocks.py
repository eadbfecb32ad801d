"""Straight runs of calls, and making one of two that a predicate chooses between."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor, fx
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.types import py_sym_types
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.paths.markers import AUTOCAST
from xpuc.compiler.frontend.paths.operators import check, if_else, repeat


@dataclass(eq=False)
class Call:
    """A node that belongs to no graph yet. One without a target is an input, a weight or an input's size."""

    target: Any
    leaves: list[Any]
    """Of its arguments: other calls, graphs and constants."""
    structure: pytree.TreeSpec
    meta: dict[str, Any]
    viewed: int | None = None
    """The leaf whose memory its result shares."""
    written: Sequence[int] = ()
    """The leaves that it writes to."""
    is_weight: bool = False

    @staticmethod
    def of(target: Any, args: Sequence[Any], meta: dict[str, Any], kwargs: Any = None) -> "Call":
        return Call(target, *pytree.tree_flatten((tuple(args), dict(kwargs or {}))), meta)

    @property
    def operands(self) -> list["Call"]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Call)]

    @property
    def root(self) -> "Call":
        """The call that made the memory of its result."""
        return self if self.viewed is None else self.leaves[self.viewed].root


@dataclass
class Block:
    """The rest of a program."""

    calls: list[Call]
    results: list[Any]
    lead: int = 0
    """The first of the paths that it was made from."""
    inputs: list[Call] = field(default_factory=list)


_Pair: TypeAlias = tuple[Any, Any]
"""What the two sides have in one place."""


def pruned(block: Block) -> Block:
    """Without the values that nothing reads, which would make two tails differ."""
    read = {each for each in block.results if isinstance(each, Call)}
    kept = []
    for call in reversed(block.calls):
        if (
            call in read
            or call.written
            or call.target in (if_else, repeat, check)
            or _has_no_result(call.target)
        ):
            kept.append(call)
            read.update(call.operands)
    return replace(block, calls=kept[::-1])


def _has_no_result(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and not target._schema.returns


def branched(predicate: Call, then: Block, otherwise: Block, meta: dict[str, Any]) -> Block:
    """A branch, followed by what both sides end in."""
    length, pairs = _common_tail(then, otherwise, _data_symbols(predicate))
    heads = [side.calls[: len(side.calls) - length] for side in (then, otherwise)]
    tails = [side.calls[len(side.calls) - length :] for side in (then, otherwise)]
    # The examples of one graph had best come from one export.
    own = int(otherwise.lead < then.lead)
    sides = [_closed(Block(head, [pair[n] for pair in pairs])) for n, head in enumerate(heads)]
    operands = list(dict.fromkeys(each for side in sides for each in side.inputs))
    graphs = [as_graph(replace(side, inputs=operands)) for side in sides]
    examples = [_example(pair, own) for pair in pairs]
    branch = Call.of(if_else, (predicate, *graphs, operands), meta | {"val": examples})
    written = _written_roots(call for side in sides for call in side.calls)
    branch.written = [n for n, leaf in enumerate(branch.leaves) if isinstance(leaf, Call) and leaf in written]
    chosen = [Call.of(operator.getitem, (branch, n), meta | {"val": x}) for n, x in enumerate(examples)]
    by_pair = dict(zip(map(_identity, pairs), chosen, strict=True))

    def joined(leaves: Iterable[_Pair]) -> list[Any]:
        return [by_pair.get(_identity(pair), pair[own]) for pair in leaves]

    for twins in zip(*tails, strict=True):
        twins[own].leaves = joined(zip(twins[0].leaves, twins[1].leaves, strict=True))
    calls = [branch, *chosen] if pairs or any(heads) else []
    results = joined(zip(then.results, otherwise.results, strict=True))
    return Block([*calls, *tails[own]], results, min(then.lead, otherwise.lead))


def _example(pair: _Pair, own: int) -> Any:
    return pair[own].meta.get("val") if isinstance(pair[own], Call) else pair[own]


def _identity(pair: _Pair) -> tuple[Hashable, ...]:
    return tuple(each if isinstance(each, Call) else _spelling(each) for each in pair)


def _spelling(constant: Any) -> str:
    if isinstance(constant, fx.GraphModule):
        return "".join(each.code for each in constant.modules() if isinstance(each, fx.GraphModule))
    return repr(constant)


def _common_tail(then: Block, otherwise: Block, decided: set[sympy.Symbol]) -> tuple[int, list[_Pair]]:
    """How many last calls the sides can share, and the values that the branch must choose between."""
    results = list(zip(then.results, otherwise.results, strict=True))
    pending = {_identity(pair): pair for pair in results if len(set(_identity(pair))) == 2}
    cuts = [list(pending.values())]
    for a, b in zip(reversed(then.calls), reversed(otherwise.calls), strict=False):
        if not _are_alike(a, b, decided):
            break
        pending.pop((a, b), None)
        if any(x is a or y is b for x, y in pending.values()):
            break
        pending |= {(x, y): (x, y) for x, y in zip(a.operands, b.operands, strict=True) if x is not y}
        cuts.append(list(pending.values()))
    length = next(n for n in reversed(range(len(cuts))) if not n or _can_cut(then, otherwise, n, cuts[n]))
    return length, cuts[length]


def _are_alike(a: Call, b: Call, decided: set[sympy.Symbol]) -> bool:
    """A call on a size that the branch has `decided` about may count on that."""

    def outline(call: Call) -> Any:
        constants = [None if isinstance(leaf, Call) else _spelling(leaf) for leaf in call.leaves]
        notes = [call.meta.get(name) for name in ("stack_trace", AUTOCAST)]
        return call.target, call.structure, constants, call.viewed, call.written, notes

    is_free = not any(_data_symbols(each) & decided for each in (*a.operands, *b.operands))
    return is_free and outline(a) == outline(b)


def _can_cut(then: Block, otherwise: Block, length: int, pairs: list[_Pair]) -> bool:
    """A branch's results are copies. That must not part a view from a write, nor hide a weight or a size."""
    read = {
        pair
        for a, b in zip(then.calls[-length:], otherwise.calls[-length:], strict=True)
        for pair in zip(a.operands, b.operands, strict=True)
    }
    for a, b in (pair for pair in pairs if all(isinstance(each, Call) for each in pair) and pair in read):
        if _layout(a) is None or _layout(a) != _layout(b) or a.root.is_weight or b.root.is_weight:
            return False
    for number, side in enumerate((then, otherwise)):
        roots = [pair[number].root for pair in pairs if isinstance(pair[number], Call)]
        for root in _written_roots(side.calls[-length:]).intersection(roots):
            if roots.count(root) > 1 or root not in side.calls:
                return False
    return True


def _layout(call: Call) -> Hashable:
    """None for all but a tensor whose sizes do not come from data."""
    if not isinstance(example := call.meta.get("val"), Tensor) or _data_symbols(call):
        return None
    return example.dtype, *map(_as_traced, (*example.shape, *example.stride()))


def _as_traced(size: Any) -> sympy.Basic:
    """Its expression, before what the path found out later."""
    return size.node._expr if isinstance(size, py_sym_types) else sympy.S(size)


def _data_symbols(call: Call) -> set[sympy.Symbol]:
    if call.meta.get("val") is None and call.target is not if_else:
        return {symbol for each in call.operands for symbol in _data_symbols(each)}
    leaves = pytree.tree_leaves(call.meta.get("val"))
    sizes = (n for x in leaves for n in (x.shape if isinstance(x, Tensor) else [x]))
    nodes = (n.node for n in sizes if isinstance(n, py_sym_types))
    return {s for n in nodes for s in n._expr.free_symbols if s not in n.shape_env.backed_var_to_val}


def _written_roots(calls: Iterable[Call]) -> set[Call]:
    return {call.leaves[place].root for call in calls for place in call.written}


def _closed(block: Block) -> Block:
    """It makes the views that it needs itself, so that no two of its inputs share memory."""
    known, views, inputs = set(block.calls), [], []

    def need(call: Call) -> None:
        if call not in known:
            known.add(call)
            if call.viewed is None:
                inputs.append(call)
            else:
                for operand in call.operands:
                    need(operand)
                views.append(call)

    for leaf in (*(each for call in block.calls for each in call.leaves), *block.results):
        if isinstance(leaf, Call):
            need(leaf)
    return Block([*views, *block.calls], block.results, inputs=inputs)


def as_graph(block: Block) -> fx.GraphModule:
    writer = GraphWriter()
    for number, call in enumerate(block.inputs):
        writer.add_input(call, f"operand_{number}")
    return writer.finish(block)


class GraphWriter:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.nodes: dict[Call, fx.Node] = {}
        self._graphs: dict[str, Any] = {}

    def add_input(self, call: Call, name: str) -> fx.Node:
        node = self.nodes[call] = self.graph.placeholder(name)
        node.target = node.name
        node.meta = dict(call.meta) if call.target is None else {"val": call.meta.get("val")}
        return node

    def finish(self, block: Block) -> fx.GraphModule:
        for call in block.calls:
            self.nodes[call] = self._add(call) if AUTOCAST not in call.meta else self._add_in_autocast(call)
        self.graph.output(tuple(self._values(block.results)))
        return _LazyGraphModule(self._graphs, self.graph)

    def _add(self, call: Call) -> fx.Node:
        args, kwargs = pytree.tree_unflatten(list(self._values(call.leaves)), call.structure)
        node = self.graph.call_function(call.target, args, kwargs)
        node.meta = dict(call.meta)
        return node

    def _add_in_autocast(self, call: Call) -> fx.Node:
        meta = {name: value for name, value in call.meta.items() if name != AUTOCAST}
        plain, inputs = replace(call, meta=meta), list(dict.fromkeys(call.operands))
        body = as_graph(Block([plain], [plain], inputs=inputs))
        arguments = *call.meta[AUTOCAST], body, *inputs
        wrapper = Call.of(
            torch.ops.higher_order.wrap_with_autocast, arguments, meta | {"val": (meta["val"],)}
        )
        self.nodes[wrapper] = self._add(wrapper)
        return self._add(Call.of(operator.getitem, (wrapper, 0), meta))

    def _values(self, leaves: Iterable[Any]) -> Iterator[Any]:
        for leaf in leaves:
            if isinstance(leaf, fx.GraphModule):
                self._graphs[name := f"graph_{len(self._graphs)}"] = leaf
                yield self.graph.get_attr(name)
            else:
                yield self.nodes[leaf] if isinstance(leaf, Call) else leaf
