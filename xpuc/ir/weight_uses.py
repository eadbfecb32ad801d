"""The ops that compute with a weight, and how to give them an expansion in its place."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.element_types import FLOAT_CONVERSIONS, convert, convert_scalar, view_again
from xpuc.ir.expansions import make_inline
from xpuc.ir.generics import Generic
from xpuc.ir.ops import element_of, producer
from xpuc.ir.shapes import Shapes
from xpuc.ir.views import is_view

FLOATS = ("f32", "f16", "bf16")


@dataclass(frozen=True)
class Use:
    """An op that computes with `tensor`, which shows a weight through views and conversions."""

    op: ir.Operation
    place: int
    tensor: ir.Value
    element: ir.Type
    """That of `tensor` before the pass."""

    @property
    def is_lookup(self) -> bool:
        return bool(self.op.name == "tensor.extract")


class WeightUses:
    def __init__(self, weight: ir.Value, shapes: Shapes) -> None:
        self.weight, self.shapes = weight, shapes
        self.uses = list(self._uses_of(weight))
        self._wide: dict[ir.Value, ir.Value] = {}

    def feed(self, expansion: ir.Value) -> None:
        """Every use reads this f32 tensor in the weight's place."""
        self._wide[self.weight] = expansion
        for use in self.uses:
            self._feed(use, self._widened(use.tensor))

    def _passes_on(self, op: ir.Operation) -> bool:
        if is_view(op, self.shapes) and op.name != "tensor.pad":
            return True
        return op.name == "linalg.generic" and _is_conversion(self.shapes.generic(op))

    def _uses_of(self, tensor: ir.Value) -> Iterator[Use]:
        for use in tensor.uses:
            op = use.owner.operation
            if use.operand_number == 0 and self._passes_on(op):
                yield from self._uses_of(op.result)
            else:
                yield Use(op, use.operand_number, tensor, tensor.type.element_type)

    def _widened(self, tensor: ir.Value) -> ir.Value:
        """The same view of the expanded weight, in f32."""
        if tensor not in self._wide:
            op = tensor.owner.operation
            source = self._widened(op.operands[0])
            with ir.InsertionPoint(op), op.location:
                self._wide[tensor] = (
                    view_again(op, source, self.shapes) if is_view(op, self.shapes) else source
                )
        return self._wide[tensor]

    def _feed(self, use: Use, wide: ir.Value) -> None:
        op, narrow = use.op, use.element
        op.operands[use.place] = wide
        if str(narrow) == "f32":
            return
        if use.place < 2 and self.shapes.gemm(op):
            feed_gemm(self.shapes.generic(op), use.place, wide, self.shapes)
        elif not use.is_lookup:
            with ir.InsertionPoint(op), op.location:
                op.operands[use.place] = make_inline(convert(wide, narrow, self.shapes))
        else:
            op.result.set_type(ir.F32Type.get())
            with ir.InsertionPoint.after(op), op.location:
                rounded = convert_scalar(op.result, narrow)
            op.result.replace_all_uses_except(rounded, producer(rounded))


def _is_conversion(generic: Generic) -> bool:
    """Whether it only converts between float types. A check for overflow is dropped: quantizing has one."""
    last = producer(generic.yielded[0])
    if generic.inputs != 1 or last is None or last.name not in FLOAT_CONVERSIONS:
        return False
    if last.operands[0] != generic.body.arguments[0]:
        return False
    return generic.maps[0] == generic.maps[1] and element_of(generic.op.result) in FLOATS


def feed_gemm(gemm: Generic, place: int, wide: ir.Value, shapes: Shapes) -> None:
    """Make the f32 tensor `wide` an operand, in the type that the GEMM multiplies in."""
    op, factor = gemm.op, gemm.body.arguments[place]
    op.operands[place] = wide
    if element_of(factor) == "f32":
        return
    if shapes.roles(gemm).is_contraction and not shapes.has_few_rows(gemm):
        with ir.InsertionPoint(op), op.location:
            op.operands[place] = make_inline(convert(wide, factor.type, shapes))
    else:
        # A unit for halves would gain nothing here, so narrowing would only cost time.
        factor.set_type(ir.F32Type.get())
        for widening in [each.owner.operation for each in factor.uses]:
            widening.result.replace_all_uses_with(factor)
            widening.erase()
