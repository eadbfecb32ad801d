"""The ops that the host carries out between kernels: reading a number, checks, branches and loops.

A program stays one block. `If`, `Else`, `While` and `End` bracket the ops of a *scope*, so most passes need
not know of them. A tensor leaves its scope, or reaches a loop's next iteration, only through a *variable*:

    xpuc.read %count {symbol = "n0"}
    xpuc.if {condition = "n0"}
    xpuc.assign %found {variables = [0]}
    xpuc.else
    xpuc.assign %zeros {variables = [0]}
    xpuc.end
    %result = xpuc.get {variable = 0, shape = [4]}
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import msgspec
from torch_mlir import ir

from xpuc.ir.dialect import PREFIX, Size
from xpuc.ir.ops import from_attribute, to_attribute


class HostOp(msgspec.Struct, frozen=True):
    """An op's attributes. Its name is that of the class, in lower case."""

    def make(self, *operands: ir.Value, result: ir.Type | None = None) -> ir.Operation:
        attributes = {name: to_attribute(value) for name, value in msgspec.structs.asdict(self).items()}
        return ir.Operation.create(_name_of(type(self)), [result] if result else [], operands, attributes)


class Read(HostOp, frozen=True):
    """Sets the symbol to the one element of its operand."""

    symbol: str


class Let(HostOp, frozen=True):
    symbol: str
    value: Size


class Check(HostOp, frozen=True):
    """The call fails with the message unless the relation holds."""

    left: Size
    relation: Literal["==", "!=", "<", "<="]
    right: Size
    message: str


class If(HostOp, frozen=True):
    condition: Size


class Else(HostOp, frozen=True):
    """Every `If` has one."""


class While(HostOp, frozen=True):
    condition: Size


class End(HostOp, frozen=True):
    """Closes an `Else` or a `While`."""


class Assign(HostOp, frozen=True):
    """Gives each variable the value of an operand, all at once. What `Get` gave of them is void after it."""

    variables: tuple[int, ...]


class Get(HostOp, frozen=True):
    variable: int
    shape: tuple[Size, ...]


def _name_of(kind: type[HostOp]) -> str:
    return PREFIX + kind.__name__.lower()


HOST_OPS = {_name_of(kind): kind for kind in HostOp.__subclasses__()}

Scope: TypeAlias = tuple[ir.Operation, ...]
"""The ops that opened it, from the outermost in."""


def host_op(op: ir.Operation | None) -> HostOp | None:
    if op is None or (kind := HOST_OPS.get(op.name)) is None:
        return None
    return msgspec.convert({name: from_attribute(op.attributes[name]) for name in op.attributes}, kind)


def scopes_of(ops: Sequence[ir.Operation]) -> dict[ir.Operation, Scope]:
    """For each op of a program, the scope that it stands in. A bracket stands outside its own.

    An op's hash changes with its operands and attributes, so look it up before changing those.
    """
    scopes: dict[ir.Operation, Scope] = {}
    scope: Scope = ()
    for op in ops:
        kind = HOST_OPS.get(op.name)
        scopes[op] = scope = scope[:-1] if kind in (Else, End) else scope
        if kind in (If, Else, While):
            scope = (*scope, op)
    return scopes


def assignments(ops: Sequence[ir.Operation]) -> list[tuple[ir.Operation, int, int]]:
    """Each `Assign` among them with each of its operands' places, and the variable that this goes to."""
    return [
        (op, place, variable)
        for op in ops
        if isinstance(assign := host_op(op), Assign)
        for place, variable in enumerate(assign.variables)
    ]


def variable_of(value: ir.Value) -> int | None:
    """If it is the result of a `Get`."""
    get = host_op(None if isinstance(value.owner, ir.Block) else value.owner.operation)
    return get.variable if isinstance(get, Get) else None
