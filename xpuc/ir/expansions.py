"""Quantized operands. An *expansion* is an inline generic that multiplies each code by its group's scale."""

from __future__ import annotations

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith

from xpuc.ir.dialect import INLINE
from xpuc.ir.element_types import convert_scalar
from xpuc.ir.expr import Expr, Index
from xpuc.ir.generics import Generic, make_generic
from xpuc.ir.ops import create, element_of, producer
from xpuc.ir.shapes import Shapes, make_empty, tensor_type
from xpuc.ir.views import Read, is_view, trace

GROUPS = {8: 64, 4: 32}
"""By the bits of a weight's codes, how many of them share a scale."""


def make_expansion(
    codes: ir.Value, scales: ir.Value, shape: Index, axis: int, bits: int, group: int, scales_axis: int
) -> ir.Value:
    """An f32 tensor whose groups lie along `axis`. They are counted along `scales_axis` of `scales`."""
    f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
    loops = [ir.AffineDimExpr.get(dim) for dim in range(len(shape))]

    def one_for_every(count: int, place: int = axis) -> ir.AffineMap:
        index = [*loops[:axis], *loops[axis + 1 :]]
        index.insert(place, ir.AffineExpr.get_floor_div(loops[axis], count))
        return ir.AffineMap.get(len(loops), 0, index)

    inputs, maps = [codes, scales], [one_for_every(8 // bits), one_for_every(group, scales_axis)]
    if bits == 4:
        # What shifts each half of a byte to the top of a word. Looked up by index, it folds to a constant.
        pair = ir.RankedTensorType.get([2], i32)
        shifts = ir.DenseElementsAttr.get([ir.IntegerAttr.get(i32, shift) for shift in (28, 24)], pair)
        inputs.append(create("arith.constant", pair, value=shifts).result)
        maps.append(ir.AffineMap.get(len(loops), 0, [loops[axis] % 2]))

    def compute(byte: ir.Value, scale: ir.Value, *others: ir.Value) -> ir.Value:
        code = arith.extsi(i32, byte)
        if bits == 4:
            code = arith.shrsi(arith.shli(code, others[0]), arith.constant(i32, 28))
        return arith.mulf(arith.sitofp(f32, code), scale if scale.type == f32 else convert_scalar(scale, f32))

    empty = make_empty(tensor_type(shape, f32), shape)
    return make_inline(make_generic(inputs, empty, compute, [*maps, one_for_every(1)]))


def make_inline(tensor: ir.Value) -> ir.Value:
    INLINE.set(tensor.owner, True)
    return tensor


@dataclass(frozen=True)
class Expansion:
    """One element of an expansion."""

    generic: Generic
    index: Index

    @staticmethod
    def behind(read: Read, shapes: Shapes) -> Expansion | None:
        """The one that `read` shows, if only views and an inline narrowing lie between them."""
        op = producer(read.source)
        if op is None:
            return None
        if INLINE.is_on(op) and element_of(op.operands[0]) == "i8":
            return Expansion(shapes.generic(op), read.index)
        if not INLINE.is_on(op) and (not is_view(op, shapes) or op.name == "tensor.pad"):
            return None
        inner = trace([read], lambda value: value != read.source, shapes)
        return Expansion.behind(next(inner), shapes)

    @property
    def bits(self) -> int:
        return 4 if self.generic.inputs == 3 else 8

    @property
    def group(self) -> int:
        return self._division[1]

    @property
    def code(self) -> Read:
        """The byte that holds it."""
        return Read(self.generic.operands[0], self.generic.index(0, self.index))

    @property
    def scale(self) -> Read:
        return Read(self.generic.operands[1], self.generic.index(1, self.index))

    def is_grouped_along(self, loop: Expr) -> bool:
        """Whether `loop` counts through whole groups, from the start of one."""
        others = list(self.index)
        start = others.pop(self._division[0]) - loop
        return start.content % self.group == 0 and not any(at.depends_on(loop) for at in (start, *others))

    @property
    def _division(self) -> tuple[int, int]:
        """The axis and the size of the groups, from the index of the scales."""
        ((_, loop, size),) = (entry for entry in self.generic.maps[1] if isinstance(entry, tuple))
        return int(str(loop)[1:]), int(str(size))
