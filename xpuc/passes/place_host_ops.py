"""Drops the host's ops that nothing needs, and puts the others where fusion and the runtime want them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.format.sizes import symbols_in
from xpuc.ir.dialect import REPORTED, SIZE, size_of
from xpuc.ir.functions import Function, programs
from xpuc.ir.host_ops import (
    HOST_OPS,
    Assign,
    Check,
    Else,
    End,
    Get,
    If,
    Let,
    Read,
    Scope,
    While,
    host_op,
    scopes_of,
)
from xpuc.ir.ops import dependencies, erase_unused, is_tensor, producer
from xpuc.passes.base import Pass


@dataclass(frozen=True)
class PlaceHostOps(Pass):
    """Afterwards every value is used within its own scope, and reads stand together where they can.

    A check follows the op that sets the last of its symbols, since tracing relies on it from there on.
    """

    name = "place-host-ops"

    def apply(self, module: ir.Module) -> None:
        for program in programs(module):
            if any(op.name in HOST_OPS for op in program.operations):
                while _drop_unneeded(program):
                    erase_unused(program.body)
                _lift_shared(program.operations)
                _gather_reads(program.operations)
                _place_checks(program)


def _symbols_of(op: ir.Operation) -> set[str]:
    """Those whose values it takes."""
    match host_op(op):
        case Let(value=size) | If(condition=size) | While(condition=size):
            return symbols_in(size)
        case Check(left, _, right):
            return symbols_in(left) | symbols_in(right)
        case Get(shape=shape):
            return {name for extent in shape for name in symbols_in(extent)}
    return symbols_in(size_of(op)) if op.name == SIZE else set()


def _drop_unneeded(program: Function) -> bool:
    """Whether there were any."""
    ops, dropped = {op: host_op(op) for op in program.operations}, False
    symbols = set(REPORTED.get(program.op, ())).union(*map(_symbols_of, ops))
    variables = {each.variable for each in ops.values() if isinstance(each, Get)}
    for op, each in ops.items():
        if isinstance(each, Assign) and not variables.issuperset(each.variables):
            kept = {n: value for n, value in zip(each.variables, op.operands, strict=True) if n in variables}
            with ir.InsertionPoint(op), op.location:
                Assign(tuple(kept)).make(*kept.values())
        elif not isinstance(each, Read | Let) or each.symbol in symbols:
            continue
        op.erase()
        dropped = True
    return dropped


def _lift_shared(ops: Sequence[ir.Operation]) -> None:
    """Of equal ops MLIR keeps the first, even in a branch. Fences leave only those that are safe anywhere."""
    written = scopes_of(ops)
    needed = dict(written)
    for op in reversed(ops):
        for source in filter(None, map(producer, dependencies(op))):
            needed[source] = _common(needed[source], needed[op])
    starts: dict[ir.Operation, ir.Operation] = {}
    last_if: dict[Scope, ir.Operation] = {}
    for op in ops:
        if isinstance(each := host_op(op), If | While):
            starts[op] = last_if[written[op]] = op
        elif isinstance(each, Else):
            starts[op] = last_if[written[op]]
        elif needed[op] != written[op]:
            op.move_before(starts[written[op][len(needed[op])]])


def _common(a: Scope, b: Scope) -> Scope:
    return tuple(first for first, second in zip(a, b, strict=False) if first == second)


def _gather_reads(ops: Sequence[ir.Operation]) -> None:
    """Each read waits for the device. So one joins the next, unless a kernel between them needs it."""
    waiting: dict[str, ir.Operation] = {}
    behind: dict[ir.Value, set[str]] = {}
    for op in ops:
        each = host_op(op)
        symbols = _symbols_of(op).union(*(behind.get(value, ()) for value in dependencies(op)))
        if each is None and not any(map(is_tensor, op.results)):
            behind |= dict.fromkeys(op.results, symbols)
        elif isinstance(each, Read):
            for earlier in waiting.values():
                earlier.move_before(op)
            waiting[each.symbol] = op
        elif not isinstance(each, Check) and (each is not None or not symbols.isdisjoint(waiting)):
            waiting = {}


def _place_checks(program: Function) -> None:
    ops = [*program.operations, program.terminator]
    scopes, others = scopes_of(ops), [op for op in ops if not isinstance(host_op(op), Check)]
    order = {op: place for place, op in enumerate(others)}
    first_uses = _first_uses(others)
    for check in (op for op in ops if op not in order):
        scope = scopes[check]
        places = [first_uses.get((scope, symbol), 0) for symbol in _symbols_of(check)]
        start = order[scope[-1]] + 1 if scope else 0
        check.move_before(others[max([start, *places])])


def _first_uses(ops: Sequence[ir.Operation]) -> dict[tuple[Scope, str], int]:
    """For a scope and a symbol that it or an inner one first sets, the place from which that has a value."""
    places: dict[tuple[Scope, str], int] = {}
    unsettled: dict[Scope, set[str]] = {}
    seen: set[str] = set()
    scope: Scope = ()
    follows_read = False
    for place, op in enumerate(ops):
        each = host_op(op)
        if not (follows_read and isinstance(each, Read)):
            places |= {(scope, symbol): place for symbol in unsettled.pop(scope, ())}
        follows_read = isinstance(each, Read)
        if isinstance(each, Read | Let) and each.symbol not in seen:
            seen.add(each.symbol)
            for depth in range(len(scope) + 1):
                unsettled.setdefault(scope[:depth], set()).add(each.symbol)
        scope = scope[:-1] if isinstance(each, Else | End) else scope
        scope = (*scope, op) if isinstance(each, If | Else | While) else scope
    return places
