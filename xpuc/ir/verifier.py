"""What must hold of a module between passes. Each pass names the invariants that it needs and ensures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec
from torch_mlir import ir

from xpuc.ir import dialect
from xpuc.ir.dialect import ANY_OP, ATTRIBUTES, DISPATCH, PREFIX, PROGRAM, ROOT, VALUE_PLACES, ValueAttributes
from xpuc.ir.functions import callee_of, is_private, programs
from xpuc.ir.host_ops import HOST_OPS, host_op
from xpuc.ir.ops import is_tensor, operations, walk
from xpuc.support.errors import XpucError

_TENSOR_OPS = (dialect.BUTTERFLIES, dialect.EXPAND_CODES, dialect.FENCE, dialect.ROUTINE)


class InvalidModule(XpucError):
    """A module that breaks an invariant. In a compile that is a fault in xpuc, and is reported as one."""


@dataclass(frozen=True)
class Invariant:
    violations: Callable[[ir.Module], Iterator[str]]
    hint: str

    def check(self, module: ir.Module, lead: str) -> None:
        """The error's message is `lead` and then the first violation."""
        if violation := next(self.violations(module), None):
            raise InvalidModule(f"{lead} {violation}", self.hint)


def _dialect_mistakes(module: ir.Module) -> Iterator[str]:
    for op in walk(module.operation):
        for name in op.attributes:
            if name.startswith(PREFIX):
                yield from _attribute_mistakes(op, name)
        if (kind := op.name) == "func.func":
            yield from _value_mistakes(op, "argument", "arg_attrs")
            yield from _value_mistakes(op, "result", "res_attrs")
        elif kind == dialect.SIZE:
            yield from _type_mistakes(f"the value of {kind}", dialect.size_of, op)
        elif kind in HOST_OPS:
            yield from _type_mistakes(f"an attribute of {kind}", host_op, op)
        elif kind.startswith(PREFIX) and kind not in _TENSOR_OPS:
            yield f"the unknown op {kind}"


def _attribute_mistakes(op: ir.Operation, name: str) -> Iterator[str]:
    place = _place_of(op)
    if (attribute := ATTRIBUTES.get(name)) is None:
        yield f"the unknown attribute {name} on {place}"
    elif attribute.place in (place, ANY_OP) or (
        attribute.place == ROOT and _place_of(op.parent or op) == DISPATCH
    ):
        yield from _type_mistakes(name, attribute.of, op)
    else:
        yield f"{name} on {place}, though it belongs on {attribute.place}"


def _value_mistakes(function: ir.Operation, kind: str, key: str) -> Iterator[str]:
    place = _place_of(function)
    for number, attributes in enumerate(function.attributes.get(key) or ()):
        for name in (each.name for each in attributes if each.name.startswith(PREFIX)):
            if name.removeprefix(PREFIX) not in VALUE_PLACES[kind, place]:
                yield f"{name}, which no {kind} of {place} may have"
        yield from _type_mistakes(f"an attribute of {kind} {number}", ValueAttributes.read, attributes)


def _type_mistakes(what: str, read: Callable[[ir.Attribute], object], holder: object) -> Iterator[str]:
    try:
        read(holder)
    except (msgspec.ValidationError, KeyError) as error:
        yield f"a wrong type for {what}: {error}"


def _place_of(op: ir.Operation) -> str:
    return (DISPATCH if is_private(op) else PROGRAM) if op.name == "func.func" else str(op.name)


def _named_linalg_ops(module: ir.Module) -> Iterator[str]:
    names = (op.name for program in programs(module) for op in program.operations)
    return (name for name in names if name.startswith("linalg.") and name != "linalg.generic")


def _size_queries(module: ir.Module) -> Iterator[str]:
    for program in programs(module):
        yield from (op.name for op in program.operations if op.name == "cf.assert")
        yield from (op.name for op in walk(program.op) if op.name == "tensor.dim")


def _calls(module: ir.Module) -> Iterator[str]:
    for program in programs(module):
        yield from (f"the calls in @{program.name}" for op in program.operations if op.name == "func.call")


def _scalars(module: ir.Module) -> Iterator[str]:
    for program in programs(module):
        for value in program.arguments + program.results:
            if not is_tensor(value):
                yield f"{value.type} in the signature of @{program.name}"


def _unfused_ops(module: ir.Module) -> Iterator[str]:
    dispatches = {
        op.attributes["sym_name"].value
        for op in operations(module.body)
        if dialect.DOMAIN.is_on(op) and dialect.REDUCED.is_on(op)
    }
    ops = (op for program in programs(module) for op in program.operations if op.name not in HOST_OPS)
    return (op.name for op in ops if op.name != "func.call" or callee_of(op) not in dispatches)


def _unplanned(module: ir.Module) -> Iterator[str]:
    for program in programs(module):
        if not (dialect.BUFFERS.is_on(program.op) and all(map(dialect.INTO.is_on, program.calls))):
            yield f"@{program.name} without buffers"


WELL_FORMED = Invariant(_dialect_mistakes, "xpuc/ir/dialect.py defines the attributes")
"""Each op and attribute of the dialect is a known one, in its place and of its type."""
GENERICS = Invariant(_named_linalg_ops, "run the pass normalize first")
RESOLVED_SHAPES = Invariant(_size_queries, "run the pass resolve-shapes first")
UNFUSED = Invariant(_calls, "run it before fuse")
TENSORS_ONLY = Invariant(_scalars, "use a ranked tensor, of rank 0 for a scalar")
FUSED = Invariant(_unfused_ops, "run the pass fuse first")
PLANNED = Invariant(_unplanned, "run the pass plan-memory first")
