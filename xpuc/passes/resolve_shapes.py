"""Sizes become expressions in the symbols, and asserts about them become checks on the host."""

from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.dialect import CHECKS
from xpuc.ir.expr import Expr, is_nonnegative, to_size
from xpuc.ir.functions import Function, programs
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
    """Replace its sizes, and give what must be at least zero in a call, each with its message."""
    checks: dict[Expr, str] = {}
    for op in function.operations:
        if op.name == "cf.assert":
            _require(_assertion(op, shapes), op, data_of(op, "msg", str), checks)
            continue
        _replace_sizes(op, shapes)
        # A view is never stored, but a reshape counts through all of its elements.
        if op.name in RESHAPES or not (op.name == "tensor.empty" or is_view(op, shapes)):
            for result in filter(is_tensor, op.results):
                _require(LARGEST_INDEX - shapes.count(result), op, _TOO_LARGE, checks)
    return checks


def _assertion(op: ir.Operation, shapes: Shapes) -> Expr:
    holds = shapes.size(op.operands[0])
    if holds is None:
        raise refusal_error([Refusal.of(op, "it asserts something about the data")])
    return holds - 1


def _require(slack: Expr, op: ir.Operation, message: str, checks: dict[Expr, str]) -> None:
    """See to it that `slack` is at least zero in every call."""
    if is_nonnegative(-slack - 1):
        raise refusal_error([Refusal.of(op, message)], hint="change the shapes that it is given")
    if not is_nonnegative(slack):
        origin = origin_of(op)
        checks.setdefault(slack, f"{origin.operator}: {message}" if origin else message)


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
