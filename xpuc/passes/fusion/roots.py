"""Which ops get a place of their own in a kernel. The others are computed again wherever they are read."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.dialect import BUTTERFLIES, INLINE, PACKED, PARTS, ROUTINE, RUNS
from xpuc.ir.element_types import widened_by
from xpuc.ir.functions import Function
from xpuc.ir.generics import Generic
from xpuc.ir.host_ops import HOST_OPS
from xpuc.ir.ops import dependencies, is_tensor, producer
from xpuc.ir.root_ops import ATTENTION, SCATTER, SOLITARY, Attention, Scatter
from xpuc.ir.shapes import Shapes
from xpuc.ir.views import JOINS, is_view

_CHEAP = 8
"""Arithmetic operations that cost about as much as storing an element and loading it again."""
_BUTTERFLY = 1024
"""With its loads and stores."""
_MOST_WORK = 96
_MOST_LOADS = 10
_MOST_NESTING = 8
_NESTING_VIEWS = {"tensor.collapse_shape", "tensor.reshape", "tensor.pad"}
"""Views that nest an index in a quotient or a clamp. Each can double the length of the expression."""
_FREE = {"arith.constant", "arith.index_cast", "arith.cmpi", "cf.assert", "linalg.index"}


@dataclass(frozen=True)
class _Cost:
    """What computing one element takes, counted back to the roots and arguments."""

    work: int
    loads: frozenset[ir.Value]
    nesting: int = 0


@dataclass(frozen=True)
class _Reader:
    """An op that computes with a value, which it may see through views."""

    user: ir.Operation
    repeats: bool
    """Whether it reads an element more than once."""
    in_inner_loop: bool


def find_roots(function: Function, shapes: Shapes) -> list[ir.Operation]:
    """The ops whose results are stored or accumulated, and those of the host, in program order."""
    ops, returned = function.operations, set(function.results)
    # A scatter writes into its destination, which must therefore lie in memory. So must values read from it.
    scatters = [Scatter(op) for op in ops if op.name == SCATTER]
    stored = returned | {each.destination for each in scatters}
    stored |= {each.values for each in scatters if not each.is_sole_user}
    stored |= {value for op in ops if op.name in HOST_OPS for value in op.operands if producer(value)}
    users: dict[ir.Value, list[ir.Operation]] = {}
    for op in ops:
        for value in dependencies(op):
            users.setdefault(value, []).append(op)

    inline = {op for op in ops if _is_inline(op, shapes)} | set(_paged_caches(ops, shapes))

    def readers(value: ir.Value, repeatedly: bool) -> Iterator[_Reader]:
        for user in users.get(value, ()):
            again = repeatedly or _reads_repeatedly(user, value, shapes)
            if is_view(user, shapes) or user in inline:
                yield from readers(user.result, again)
            else:
                # Stored, an attention's bias could take the square of the sequence's length.
                is_bias = user.name == ATTENTION and value not in Attention(user).factors
                yield _Reader(user, again, (_reduces(user, shapes) and not is_bias) or user.name == SCATTER)

    costs = {argument: _Cost(0, frozenset([argument])) for argument in function.arguments}
    roots = []
    for op in ops:
        parts = [costs[value] for value in dependencies(op)]
        work = 0 if op in inline else arithmetic_cost(op)
        cost = _Cost(
            work + sum(part.work for part in parts),
            frozenset().union(*(part.loads for part in parts)),
            (op.name in _NESTING_VIEWS) + max((part.nesting for part in parts), default=0),
        )
        uses = [use for result in op.results for use in readers(result, False)] if work else []
        if (
            _reduces(op, shapes)
            or op.name in (*SOLITARY, *HOST_OPS)
            or not stored.isdisjoint(op.results)
            or PACKED.is_on(op)
            or cost.nesting > _MOST_NESTING
            or _pays_to_keep(op, cost, uses, shapes)
        ):
            roots.append(op)
            costs.update({result: _Cost(0, frozenset([result])) for result in op.results})
        else:
            costs.update(dict.fromkeys(op.results, cost))
    return roots


def _is_inline(op: ir.Operation, shapes: Shapes) -> bool:
    """A widened copy, as of a KV cache, takes longer to read than the original takes to convert."""
    return INLINE.is_on(op) or PARTS.is_on(op) or widened_by(op, shapes) is not None


def _paged_caches(ops: list[ir.Operation], shapes: Shapes) -> Iterator[ir.Operation]:
    """Gathers of whole keys or values that decoding reads. It reads each about once, as a copy would."""
    for attention in (Attention(op) for op in ops if op.name == ATTENTION):
        for value in (attention.key, attention.value) if attention.has_few_rows(shapes) else ():
            op = producer(value)
            while op is not None and op.operands and (is_view(op, shapes) or _is_inline(op, shapes)):
                op = producer(op.operands[0])
            if op is not None and op.name == "linalg.generic" and _gathers_rows(shapes.generic(op)):
                yield op


def _gathers_rows(generic: Generic) -> bool:
    read = producer(generic.yielded[0])
    if generic.reduced or read is None or read.name != "tensor.extract":
        return False
    last = producer(read.operands[len(read.operands) - 1])
    return last is not None and last.name == "linalg.index"


def _pays_to_keep(op: ir.Operation, cost: _Cost, uses: list[_Reader], shapes: Shapes) -> bool:
    if not uses:
        return False
    if cost.work > _MOST_WORK or len(cost.loads) > _MOST_LOADS:
        return True
    costly = cost.work > _CHEAP
    if any(use.repeats and (costly or (cost.loads and use.in_inner_loop)) for use in uses):
        return True
    count = shapes.count(op.results[0]).typical
    full_loads = sum(shapes.count(load).typical >= count for load in cost.loads)
    return len({use.user for use in uses}) > 1 and (costly or full_loads > 1)


def _reduces(op: ir.Operation, shapes: Shapes) -> bool:
    return op.name == ATTENTION or (op.name == "linalg.generic" and bool(shapes.generic(op).reduced))


def _reads_repeatedly(user: ir.Operation, value: ir.Value, shapes: Shapes) -> bool:
    if user.name == ATTENTION:
        attention = Attention(user)
        return value in (
            (attention.key, attention.value) if attention.has_few_rows(shapes) else attention.factors
        )
    if user.name == SCATTER:
        scatter = Scatter(user)
        return value == scatter.indices and shapes.of(value)[:-1] != shapes.of(scatter.values)
    if user.name != "linalg.generic":
        return user.name in (BUTTERFLIES, ROUTINE)
    generic = shapes.generic(user)
    if value not in generic.operands:
        return is_tensor(value)
    place = generic.operands.index(value)
    if place >= generic.inputs or RUNS.is_on(user):
        return False
    plain = generic.plain_loops(place)
    return any(extent != 1 and loop not in plain for loop, extent in enumerate(shapes.extents(generic)))


def arithmetic_cost(op: ir.Operation) -> int:
    """The cost of one element, in simple operations. Zero for what only moves data or makes a constant."""
    if op.name == BUTTERFLIES:
        return _BUTTERFLY
    if op.name in JOINS:
        return 2 * len(op.operands)
    if op.name != "linalg.generic":
        return 0
    names = [step.operation.name for step in op.regions[0].blocks[0].operations][:-1]
    slow = [name for name in names if name.startswith(("math.", "arith.div", "arith.rem", "tensor.extract"))]
    return max(len([name for name in names if name not in _FREE]), bool(names)) + _CHEAP * len(slow)
