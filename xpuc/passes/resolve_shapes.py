"""Sizes become expressions in the symbols, and asserts about them become checks on the host."""

from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.expr import Expr
from xpuc.ir.functions import Function, programs
from xpuc.ir.ops import body_of, data_of, erase_unused, walk
from xpuc.ir.origin import Refusal, refusal_error
from xpuc.ir.requirements import TOO_MANY, Requirements, indexed_results, is_beyond_indices
from xpuc.ir.shapes import LARGEST_INDEX, Shapes, make_size
from xpuc.passes.base import Pass


@dataclass(frozen=True)
class ResolveShapes(Pass):
    """Afterwards no op asks a tensor for its size, so a tensor is needed only for its elements."""

    name = "resolve-shapes"

    def apply(self, module: ir.Module) -> None:
        shapes = Shapes(module)
        found = programs(module)
        for function in found:
            _resolve(function, shapes)
        for function in found:
            for op in function.operations:
                if op.name == "cf.assert":
                    op.erase()
                elif len(op.regions):
                    erase_unused(body_of(op))
            erase_unused(function.body)


def _resolve(function: Function, shapes: Shapes) -> None:
    requirements = Requirements(function, shapes, "change the shapes that it is given")
    for op, scope in requirements.scopes.items():
        if op.name == "cf.assert":
            requirements.add(op, scope, _assertion(op, shapes), data_of(op, "msg", str))
        for count in map(shapes.count, indexed_results(op, shapes)):
            if not is_beyond_indices(count):  # The others are for `split-tensors`.
                requirements.add(op, scope, LARGEST_INDEX - count, TOO_MANY)
        _replace_sizes(op, shapes)
    requirements.commit()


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
