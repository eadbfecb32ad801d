"""Filters that change, as in training, are packed in each call as fixed ones are at load."""

from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.expr import product
from xpuc.ir.functions import Function, programs
from xpuc.ir.generics import Roles
from xpuc.ir.ops import dependencies, producer
from xpuc.ir.shapes import Shapes
from xpuc.ir.views import make_copy
from xpuc.passes.base import Pass

PACKED = "xpuc.packed"
"""Marks a copy that is stored, in the layout that its one reader likes."""


@dataclass(frozen=True)
class PackFilters(Pass):
    """In PyTorch's order, neither a filter's input channels nor its output channels lie side by side."""

    name = "pack-filters"
    fewest_pixels: int = 1024
    """With fewer in the result, the filters are read too seldom to repay a copy."""

    def apply(self, module: ir.Module) -> None:
        shapes = Shapes(module)
        for program in programs(module):
            changing = _changing_values(program)
            for op in program.operations:
                if self._is_large_convolution(op, shapes) and (filters := op.operands[1]) in changing:
                    with ir.InsertionPoint(op), op.location:
                        copy = make_copy(filters, shapes)
                        copy.owner.attributes[PACKED] = ir.UnitAttr.get()
                    op.operands[1] = copy

    def _is_large_convolution(self, op: ir.Operation, shapes: Shapes) -> bool:
        if op.name != "linalg.generic" or not (generic := shapes.generic(op)).is_product:
            return False
        extents = shapes.extents(generic)
        pixels = product(extents[loop] for loop in Roles.of(generic, extents).rows)
        return generic.is_windowed(0) and pixels.typical >= self.fewest_pixels


def is_packed(value: ir.Value) -> bool:
    op = producer(value)
    return op is not None and PACKED in op.attributes


def _changing_values(program: Function) -> set[ir.Value]:
    arguments = zip(program.arguments, program.argument_notes, strict=True)
    changing = {value for value, notes in arguments if notes.keys() & {"xpuc.input", "xpuc.state"}}
    for op in program.operations:
        if not changing.isdisjoint(dependencies(op)):
            changing.update(op.results)
    return changing
