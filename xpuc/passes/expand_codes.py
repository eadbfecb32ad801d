"""Weights that arrive as codes become expansions, as those that `quantize` makes are."""

from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.dialect import ARRIVES_AS, EXPAND_CODES
from xpuc.ir.element_types import widened_by
from xpuc.ir.expansions import make_coded
from xpuc.ir.functions import programs
from xpuc.ir.ops import erase_unused, producer
from xpuc.ir.shapes import Shapes
from xpuc.ir.verifier import GENERICS, RESOLVED_SHAPES, TENSORS_ONLY, UNFUSED
from xpuc.ir.weight_uses import WeightUses
from xpuc.passes.base import Pass


@dataclass(frozen=True)
class ExpandCodes(Pass):
    """Until here each is one opaque op, so that no pass narrows its scales or stores its result."""

    name = "expand-codes"
    needs = (GENERICS, RESOLVED_SHAPES, UNFUSED, TENSORS_ONLY)

    def apply(self, module: ir.Module) -> None:
        shapes = Shapes(module)
        for program in programs(module):
            ops = [op for op in program.operations if op.name == EXPAND_CODES]
            for op in ops:
                with ir.InsertionPoint(op), op.location:
                    stored = [_as_stored(each, shapes) for each in op.operands]
                    expansion = make_coded(stored, shapes.of(op.result), ARRIVES_AS.of(op))
                WeightUses(op.result, shapes).feed(expansion)
            if ops:
                erase_unused(program.body)


def _as_stored(tensor: ir.Value, shapes: Shapes) -> ir.Value:
    """`widen-halves` has given half scales a float32 copy."""
    op = producer(tensor)
    return (op and widened_by(op, shapes)) or tensor
