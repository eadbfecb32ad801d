"""The programs of a model's paths as one: what they share, and at each fork a branch between the rests."""

import copy
import functools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.types import py_sym_types
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions

from xpuc.compiler.frontend.paths.aliasing import storages, written_operands
from xpuc.compiler.frontend.paths.blocks import Block, Call, GraphWriter, branched, pruned
from xpuc.compiler.frontend.paths.markers import AUTOCAST, CHECK, FORK, LOOP, SERIAL, computed
from xpuc.compiler.frontend.paths.operators import check, repeat
from xpuc.compiler.frontend.paths.oracle import Fork
from xpuc.compiler.frontend.sizes.assumptions import Assumptions, note_assumptions, noted_assumptions
from xpuc.compiler.frontend.tracing.aliases import written_nodes
from xpuc.support.errors import XpucError
from xpuc.support.sites import Site

aten = torch.ops.aten

_NOTE = "xpuc.forks"
_ON_INTEGERS = (functions.FloorDiv, functions.Mod, functions.PythonMod, functions.Min, functions.Max)


@dataclass(frozen=True)
class Path:
    forks: Sequence[Fork]
    outcome: ExportedProgram | str
    """Or the message of the error that the model raises at its end."""


def join(paths: Sequence[Path]) -> ExportedProgram:
    """At least one of them has a program."""
    return _Join(paths).program()


def forks_of(program: ExportedProgram) -> list[str]:
    """The lines at which its paths part, unless it has only one."""
    sites: list[str] = program.graph_module.meta.get(_NOTE, [])
    return sites


class _Join:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._programs = {n: p.outcome for n, p in enumerate(paths) if isinstance(p.outcome, ExportedProgram)}
        self._first = next(iter(self._programs.values()))
        self._inputs: dict[Hashable, tuple[InputSpec, Call]] = {}
        self._constants: dict[str, Any] = {}
        self._symbols: dict[sympy.Symbol, tuple[Call, int]] = {}
        """Each with an input and an axis that has it as its extent."""
        self._sizes: dict[sympy.Expr, Call] = {}
        self._stretches: dict[tuple[bool, ...], dict[tuple[int, str], Call]] = {}
        """After these answers, the calls up to the next fork. A path may lack those that it does not need."""
        self._markers: dict[tuple[bool, ...], Call] = {}
        self._writes = {
            (spec.kind, spec.target): spec
            for program in self._programs.values()
            for spec in program.graph_signature.output_specs
            if spec.kind != OutputKind.USER_OUTPUT
        }
        """A functional program returns what it writes."""
        self._results = {number: self._read(number) for number in self._programs}

    def program(self) -> ExportedProgram:
        block, writer = self._block(list(range(len(self._paths))), ()), GraphWriter()
        inputs = sorted(self._inputs.values(), key=lambda each: each[0].kind == InputKind.USER_INPUT)
        for spec, call in inputs:
            writer.add_input(call, spec.arg.name)
        self._write_sizes(writer)
        joined = copy.copy(self._first)
        joined._graph_module = writer.finish(block)
        joined.graph_module.meta.update(self._first.graph_module.meta)
        if len(self._programs) > 1:
            sites = (fork.site for number in self._programs for fork in self._paths[number].forks)
            joined.graph_module.meta[_NOTE] = list(dict.fromkeys(sites))
        own = (s for s in self._first.graph_signature.output_specs if s.kind == OutputKind.USER_OUTPUT)
        outputs = zip([*self._writes.values(), *own], block.results, strict=True)
        joined._graph_signature = ExportGraphSignature(
            [_named(spec, writer.nodes[call]) for spec, call in inputs],
            [_named(spec, writer.nodes[x]) if isinstance(x, Call) else spec for spec, x in outputs],
        )
        joined._constants = self._constants
        self._pool_assumptions(joined)
        return joined

    def _pool_assumptions(self, joined: ExportedProgram) -> None:
        """What any path assumes of the inputs' sizes is required of every call."""
        programs, pooled = list(self._programs.values()), Assumptions()
        joined._guards_code = list(dict.fromkeys(code for each in programs for code in each._guards_code))
        joined._range_constraints = {
            symbol: functools.reduce(operator.and_, (p.range_constraints.get(symbol, own) for p in programs))
            for symbol, own in self._first.range_constraints.items()
            if not any(str(each).startswith(("u", "zuf")) for each in symbol.free_symbols)
        }
        for noted in filter(None, map(noted_assumptions, reversed(programs))):
            pooled.branches |= noted.branches
            pooled.squeezes |= noted.squeezes
            pooled.requirements |= noted.requirements
        note_assumptions(joined, pooled)

    def _write_sizes(self, writer: GraphWriter) -> None:
        tracer, symbols = fx.proxy.GraphAppendingTracer(writer.graph), {}
        for symbol, (call, axis) in self._symbols.items():
            node = writer.graph.call_function(aten.sym_size.int, (writer.nodes[call], axis))
            node.meta["val"] = call.meta["val"].shape[axis]
            symbols[symbol] = fx.Proxy(node, tracer)
        for expression, call in self._sizes.items():
            writer.nodes[call] = computed(expression, symbols).node
        for node in writer.graph.nodes:
            if node.op == "call_function" and "val" not in node.meta:
                node.meta["val"] = node.target(*fx.map_arg(node.args, lambda each: each.meta["val"]))

    # From the tree of answers to nested branches.

    def _block(self, numbers: list[int], answers: tuple[bool, ...]) -> Block:
        """For the paths that start with these answers."""
        calls = [call for _, call in sorted(self._stretches.get(answers, {}).items(), key=lambda x: x[0][0])]
        if answers not in self._markers:
            return pruned(Block(calls, self._results[numbers[0]], numbers[0]))
        marker, depth = self._markers[answers], len(answers)
        predicate, site = marker.leaves[0], self._paths[numbers[0]].forks[depth].site
        sides = {a: [n for n in numbers if self._paths[n].forks[depth].answer == a] for a in (True, False)}
        rests = {
            answer: self._block(side, (*answers, answer))
            for answer, side in sides.items()
            if any(number in self._programs for number in side)
        }
        if len(rests) == 2:
            self._compare_results(rests[True], rests[False], site)
            rest = branched(predicate, rests[True], rests[False], marker.meta)
        else:
            ((answer, rest),) = rests.items()
            messages = dict.fromkeys(str(self._paths[number].outcome) for number in sides[not answer])
            calls.append(Call.of(check, (predicate, answer, "; or ".join(messages)), marker.meta))
        return pruned(replace(rest, calls=[*calls, *rest.calls]))

    def _compare_results(self, then: Block, otherwise: Block, site: Site) -> None:
        first, second = (self._programs[side.lead].call_spec.out_spec for side in (then, otherwise))
        kinds = [list(map(_kind, side.results[len(self._writes) :])) for side in (then, otherwise)]
        if first != second or kinds[0] != kinds[1]:
            a, b = (
                str(pytree.tree_unflatten(leaves, spec)).replace("'", "")
                for leaves, spec in zip(kinds, (first, second), strict=True)
            )
            raise XpucError(
                f"the model returns {a} or {b}, depending on the branch{site.at}",
                site.hint(
                    "return the same structure, dtypes and ranks on both sides; sizes may differ, "
                    "so an empty tensor can stand for None"
                ),
            )

    # From a path's graph to calls.

    def _read(self, number: int) -> list[Any]:
        """Adds the path's calls to those of the others, and returns its results."""
        program, forks = self._programs[number], iter(self._paths[number].forks)
        specs = program.graph_signature
        values: dict[fx.Node, Any] = {
            node: self._input(spec, node, program)
            for spec, node in zip(specs.input_specs, program.graph.nodes, strict=False)
        }
        answers: tuple[bool, ...] = ()
        serial = 0
        for node in program.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(program.graph_module)
            elif node.op == "call_function" and (size := self._size(node)):
                values[node] = size
            elif node.op == "call_function":
                call, serial = _as_call(node, values), node.meta.get(SERIAL, serial)
                if FORK in node.meta:
                    self._markers.setdefault(answers, call)
                    answers += (next(forks).answer,)
                    continue
                if CHECK in node.meta:
                    call = Call.of(check, (call.leaves[0], node.meta[CHECK], call.leaves[1]), call.meta)
                key = serial, "" if SERIAL in node.meta else node.name
                call = self._stretches.setdefault(answers, {}).setdefault(key, call)
                # What writes in place gives its operand back.
                values[node] = next((call.leaves[n] for n in call.written if n == call.viewed), call)
        outputs: Any = program.graph.output_node().args[0]
        found = [values[each] if isinstance(each, fx.Node) else each for each in outputs]
        pairs = list(zip(specs.output_specs, found, strict=True))
        new = {(spec.kind, spec.target): value for spec, value in pairs}
        written = [new[key] if key in new else self._inputs[key[1]][1] for key in self._writes]
        return written + [value for spec, value in pairs if spec.kind == OutputKind.USER_OUTPUT]

    def _input(self, spec: InputSpec, node: fx.Node, program: ExportedProgram) -> Call:
        name = spec.target or spec.arg.name
        if name in program.constants:
            constant = program.constants[name]
            # Each export numbers its tensor constants afresh.
            while not _is_same_constant(self._constants.setdefault(name, constant), constant):
                name += "_"
            spec = replace(spec, target=name)
        call = Call.of(None, (), node.meta)
        call.is_weight = spec.kind != InputKind.USER_INPUT
        call = self._inputs.setdefault(name, (spec, call))[1]
        for axis, extent in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(extent, torch.SymInt) and extent.node._expr.is_Symbol:
                self._symbols.setdefault(extent.node._expr, (call, axis))
        return call

    def _size(self, node: fx.Node) -> Call | None:
        """Arithmetic on the inputs' sizes belongs to no path, though export puts it at its first use."""
        if not isinstance(size := node.meta.get("val"), torch.SymInt):
            return None
        expression = size.node._expr
        is_plain = all(isinstance(each, _ON_INTEGERS) for each in expression.atoms(sympy.Function))
        if not (is_plain and expression.free_symbols and expression.free_symbols <= self._symbols.keys()):
            return None
        return self._sizes.setdefault(expression, Call.of(None, (), {"val": size}))


def _as_call(node: Any, values: dict[fx.Node, Any]) -> Call:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if loop := node.meta.get(LOOP):
        meta = {name: each for name, each in node.meta.items() if name != LOOP}
        return _as_loop(loop.body.graph, args, meta)
    call = Call.of(_out_of_place(node), args, dict(node.meta), kwargs)
    leaves = pytree.tree_leaves((node.args, node.kwargs))
    own = storages(node)
    shared = (n for n, leaf in enumerate(leaves) if isinstance(leaf, fx.Node) and own & storages(leaf))
    call.viewed = next(shared, None)
    if node.target is operator.getitem and call.leaves[0].viewed is None:
        call.viewed = None
    written = written_operands(node) if call.target is node.target else []
    call.written = [n for n, leaf in enumerate(leaves) if any(leaf is each for each in written)]
    is_cast = isinstance(call.target, torch._ops.OpOverload) and own and call.viewed is None
    if not is_cast or call.target._schema.is_mutable:
        call.meta.pop(AUTOCAST, None)
    return call


def _as_loop(body: fx.GraphModule, args: Any, meta: dict[str, Any]) -> Call:
    call, written = Call.of(repeat, (body, *args), meta), written_nodes(body.graph)
    # Its operands are the leaves after the body and the limit.
    call.written = [n for n, each in enumerate(body.graph.find_nodes(op="placeholder"), 2) if each in written]
    return call


def _out_of_place(node: Any) -> Any:
    """After `x.t_()` a trace knows `x` by the new node alone, so it may as well be a view."""
    if torch.Tag.inplace_view not in getattr(node.target, "tags", ()) or node.args[0].op == "placeholder":
        return node.target
    packet = getattr(aten, node.target.overloadpacket.__name__.removesuffix("_"), None)
    view = getattr(packet, node.target._overloadname, None)
    return view if view and view.is_view else node.target


def _is_same_constant(a: Any, b: Any) -> bool:
    if a is b or not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return a is b
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*(_bytes(x) for x in (a, b)))


def _bytes(x: Tensor) -> Tensor:
    return x.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _kind(result: Any) -> str:
    """What a result must have in common with the other side's."""
    value = result.meta.get("val") if isinstance(result, Call) else result
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of rank {value.ndim}"
    if isinstance(value, py_sym_types):
        return str(value.node.pytype.__name__)
    return type(value).__name__ if isinstance(value, int | float) else repr(value)


def _named(spec: Any, node: fx.Node) -> Any:
    if isinstance(spec, OutputSpec):
        return replace(spec, arg=TensorArgument(node.name))
    return replace(spec, arg=replace(spec.arg, name=node.name))
