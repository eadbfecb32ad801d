"""An index that comes from a tensor is tested, so that a bad one is reported.

Safety does not rest on this pass: the code generator confines every computed index to its tensor.
"""

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith

from xpuc.format.sizes import format_size
from xpuc.ir.expr import to_size
from xpuc.ir.functions import Function
from xpuc.ir.ops import create, data_of, producer, to_attribute, walk
from xpuc.ir.shapes import Shapes, make_size
from xpuc.passes.base import ProgramPass


@dataclass(frozen=True)
class GuardIndices(ProgramPass):
    name = "guard-indices"

    def rewrite(self, program: Function, shapes: Shapes) -> None:
        for op in program.operations:
            for step in walk(op)[1:]:
                # torch-mlir tests a few gathers itself, and says less.
                if step.name == "cf.assert" and data_of(step, "msg", str).startswith("index must be"):
                    step.erase()
            for extract in [step for step in walk(op)[1:] if step.name == "tensor.extract"]:
                with ir.InsertionPoint(extract), op.location:
                    _guard(extract, shapes)


def _guard(extract: ir.Operation, shapes: Shapes) -> None:
    source, *indices = extract.operands
    for dim, (index, extent) in enumerate(zip(indices, shapes.of(source), strict=True)):
        if _comes_from_data(index):
            # Unsigned, so that a negative index fails too.
            inside = arith.cmpi(arith.CmpIPredicate.ult, index, make_size(extent))
            message = f"an index is out of range for dimension {dim}, of size {format_size(to_size(extent))}"
            create("cf.assert", None, inside, msg=to_attribute(message))


def _comes_from_data(index: ir.Value) -> bool:
    """Positions computed from floats, as in resampling, may stray on purpose and be masked afterwards."""
    seen, pending = set(), [index]
    while pending:
        value = pending.pop()
        if value in seen or not isinstance(value.type, ir.IntegerType | ir.IndexType):
            continue
        seen.add(value)
        op = producer(value)
        if op is None or op.name == "tensor.extract":
            return True
        pending += op.operands
    return False
