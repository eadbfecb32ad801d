"""Sizes become expressions in the symbols, and asserts about them become checks on the host."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.format.sizes import symbols_in
from xpuc.ir.dialect import CHECKS
from xpuc.ir.expr import Expr, is_nonnegative, to_size
from xpuc.ir.functions import Function, programs
from xpuc.ir.host_ops import Check, Let, Read, Scope, host_op, scopes_of
from xpuc.ir.ops import body_of, data_of, erase_unused, is_tensor, walk
from xpuc.ir.origin import Refusal, origin_of, refusal_error
from xpuc.ir.shapes import LARGEST_INDEX, Shapes, make_size
from xpuc.ir.views import RESHAPES, is_view
from xpuc.passes.base import Pass

_TOO_LARGE = "a tensor may have at most 2**31 - 1 elements, and so may a step on the way to it"


@dataclass(frozen=True)
class ResolveShapes(Pass):
    """Afterwards no op asks a tensor for its size, so a tensor is needed only for its elements."""

    name = "resolve-shapes"

    def apply(self, module: ir.Module) -> None:
        shapes = Shapes(module)
        found = programs(module)
        checks = [_resolve(function, shapes) for function in found]
        for function, needed in zip(found, checks, strict=True):
            for op in function.operations:
                if op.name == "cf.assert":
                    op.erase()
                elif len(op.regions):
                    erase_unused(body_of(op))
            erase_unused(function.body)
            if needed:
                CHECKS.set(function.op, tuple((to_size(slack), message) for slack, message in needed.items()))


def _resolve(function: Function, shapes: Shapes) -> dict[Expr, str]:
    """Replace its sizes, and give what must be at least zero when a call starts, each with its message."""
    scopes, checks = scopes_of(function.operations), dict[Expr, str]()
    from_data = {each.symbol for each in map(host_op, scopes) if isinstance(each, Read | Let)}
    known: set[tuple[Scope, Expr]] = set()
    for op, scope in scopes.items():
        for slack, message in _requirements(op, shapes):
            if is_nonnegative(slack) or (scope, slack) in known:
                continue
            if is_nonnegative(-slack - 1) and not scope:
                raise refusal_error([Refusal.of(op, message)], hint="change the shapes that it is given")
            known.add((scope, slack))
            message = f"{origin.operator}: {message}" if (origin := origin_of(op)) else message
            if scope or symbols_in(to_size(slack)) & from_data:
                with ir.InsertionPoint(op), op.location:
                    Check(0, "<=", to_size(slack), message).make()
            else:
                checks[slack] = message
        _replace_sizes(op, shapes)
    return checks


def _requirements(op: ir.Operation, shapes: Shapes) -> Iterator[tuple[Expr, str]]:
    if op.name == "cf.assert":
        yield _assertion(op, shapes), data_of(op, "msg", str)
    # A view is never stored, but a reshape counts through all of its elements.
    elif op.name in RESHAPES or not (op.name == "tensor.empty" or is_view(op, shapes)):
        yield from (
            (LARGEST_INDEX - shapes.count(each), _TOO_LARGE) for each in op.results if is_tensor(each)
        )


def _assertion(op: ir.Operation, shapes: Shapes) -> Expr:
    holds = shapes.size(op.operands[0])
    if holds is None:
        raise refusal_error([Refusal.of(op, "it asserts something about the data")])
    return holds - 1


def _replace_sizes(op: ir.Operation, shapes: Shapes) -> None:
    for inner in walk(op):
        for place, operand in enumerate(inner.operands):
            source = operand.owner
            if not isinstance(operand.type, ir.IndexType) or isinstance(source, ir.Block):
                continue
            # Other arithmetic may be on data, which needs its 64 bits.
            is_size = source.operation.name == "tensor.dim" or (
                inner.name.startswith("tensor.") and inner == op
            )
            if is_size and source.operation.name != "arith.constant" and (size := shapes.size(operand)):
                with ir.InsertionPoint(op):
                    inner.operands[place] = make_size(size)
