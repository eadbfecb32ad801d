"""A tensor in *parts*: a concatenation that is too large to store, so that its readers take the pieces."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import arith, tensor

from xpuc.ir.dialect import PARTS
from xpuc.ir.expr import ZERO, Expr
from xpuc.ir.ops import create, data_of, producer, to_attribute
from xpuc.ir.shapes import Shapes, make_empty, make_size
from xpuc.ir.tiling import with_extent
from xpuc.ir.views import make_slice

Cutter: TypeAlias = Callable[[ir.Value, int, int, int], ir.Value]


@dataclass(frozen=True)
class Parts:
    axis: int
    pieces: list[ir.Value]

    @staticmethod
    def of(value: ir.Value) -> "Parts | None":
        op = producer(value)
        return Parts(data_of(op, "dim", int), list(op.operands)) if op and PARTS.is_on(op) else None

    @property
    def bounds(self) -> list[int]:
        """Where each piece starts, and where the last one ends."""
        return [0, *itertools.accumulate(piece.type.shape[self.axis] for piece in self.pieces)]


def make_concat(pieces: Sequence[ir.Value], axis: int, *, in_parts: bool = True) -> ir.Value:
    if len(pieces) == 1:
        return pieces[0]
    type = with_extent(pieces[0].type, axis, sum(piece.type.shape[axis] for piece in pieces))
    op = create("tensor.concat", type, *pieces, dim=to_attribute(axis))
    if in_parts:
        PARTS.set(op, True)
    return op.result


def make_window(value: ir.Value, axis: int, start: int, stop: int, cut: Cutter) -> ir.Value:
    """A range along one axis, made of the parts that it reaches. `cut` gives that of any other tensor."""
    if stop - start == value.type.shape[axis]:
        return value
    if not (parts := Parts.of(value)):
        return cut(value, axis, start, stop)
    if parts.axis != axis:
        return make_concat([make_window(each, axis, start, stop, cut) for each in parts.pieces], parts.axis)
    reached = [
        make_window(piece, axis, max(start, low) - low, min(stop, high) - low, cut)
        for piece, (low, high) in zip(parts.pieces, itertools.pairwise(parts.bounds), strict=True)
        if low < stop and start < high
    ]
    return make_concat(reached, axis)


def make_range(value: ir.Value, axis: int, start: int, stop: int, shapes: Shapes) -> ir.Value:
    """A slice, whose type differs from the tensor's only along that axis."""
    whole, type = shapes.of(value), with_extent(value.type, axis, stop - start)
    shape = (*whole[:axis], Expr.of(stop - start), *whole[axis + 1 :])
    if (op := producer(value)) and op.name == "tensor.empty":
        return make_empty(type, shape)
    offsets = tuple(Expr.of(start) if dim == axis else ZERO for dim in range(len(shape)))
    window = make_slice(value, offsets, shape)
    return window if window.type == type else tensor.cast(type, window)


def make_lookup(table: ir.Value, index: Sequence[ir.Value]) -> ir.Value:
    """One element. Every piece is read, which is safe since kernels confine an index to its tensor."""
    if not (parts := Parts.of(table)):
        return tensor.extract(table, index)
    at, found = index[parts.axis], None
    for piece, start in zip(parts.pieces, parts.bounds, strict=False):
        if found is None:
            found = make_lookup(piece, index)
            continue
        first = make_size(Expr.of(start))
        own = make_lookup(piece, [*index[: parts.axis], arith.subi(at, first), *index[parts.axis + 1 :]])
        found = arith.select(arith.cmpi(arith.CmpIPredicate.sge, at, first), own, found)
    return found
