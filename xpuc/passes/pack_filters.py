"""Filters that change, as in training, are packed in each call as fixed ones are at load."""

from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.dialect import PACKED
from xpuc.ir.expr import product
from xpuc.ir.functions import Function
from xpuc.ir.generics import Roles
from xpuc.ir.ops import dependencies
from xpuc.ir.shapes import Shapes
from xpuc.ir.verifier import GENERICS, RESOLVED_SHAPES, TENSORS_ONLY, UNFUSED
from xpuc.ir.views import make_copy
from xpuc.passes.base import ProgramPass


@dataclass(frozen=True)
class PackFilters(ProgramPass):
    """In PyTorch's order, neither a filter's input channels nor its output channels lie side by side."""

    name = "pack-filters"
    needs = (GENERICS, RESOLVED_SHAPES, UNFUSED, TENSORS_ONLY)
    fewest_pixels: int = 1024
    """With fewer in the result, the filters are read too seldom to repay a copy."""

    def rewrite(self, program: Function, shapes: Shapes) -> None:
        changing = _changing_values(program)
        for op in program.operations:
            if self._is_large_convolution(op, shapes) and (filters := op.operands[1]) in changing:
                with ir.InsertionPoint(op), op.location:
                    copy = make_copy(filters, shapes)
                    PACKED.set(copy.owner, True)
                op.operands[1] = copy

    def _is_large_convolution(self, op: ir.Operation, shapes: Shapes) -> bool:
        if not (generic := shapes.gemm(op)):
            return False
        extents = shapes.extents(generic)
        pixels = product(extents[loop] for loop in Roles.of(generic, extents).rows)
        return generic.is_windowed(0) and pixels.typical >= self.fewest_pixels


def _changing_values(program: Function) -> set[ir.Value]:
    changing = {value for value, each in program.takes.items() if each.input is not None or each.state}
    for op in program.operations:
        if not changing.isdisjoint(dependencies(op)):
            changing.update(op.results)
    return changing
