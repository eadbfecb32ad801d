"""Cumulative sums, products and extrema in a few kernels, whose work is linear in the length."""

from dataclasses import dataclass
from typing import Annotated

from torch_mlir import ir
from torch_mlir.dialects import arith, linalg, tensor

from xpuc.ir.expr import ONE, ZERO, Expr, Index, ceil_div, product
from xpuc.ir.functions import Function
from xpuc.ir.generics import make_generic, make_neutral, make_scan
from xpuc.ir.ops import create
from xpuc.ir.root_ops import Scan, is_plain_scan
from xpuc.ir.shapes import Shapes, make_accumulator, make_empty, tensor_type
from xpuc.ir.views import make_cut, make_joined, make_padded, make_slice
from xpuc.passes.base import ProgramPass


@dataclass(frozen=True)
class ExpandScans(ProgramPass):
    """A long axis is cut into blocks, which a work-item each scans in order.

    Each element is then combined with the scanned totals of the blocks before it, wherever it is read.
    """

    name = "expand-scans"
    block: Annotated[int, range(2, 2**31)] = 64
    few_terms: int = 2**16
    """A scan becomes a reduction, which others can join, if its quadratic work is no more than this."""

    def rewrite(self, program: Function, shapes: Shapes) -> None:
        for scan in map(Scan, filter(is_plain_scan, program.operations)):
            axis = _Axis(
                shapes, shapes.of(scan.source), scan.dim, scan.combiner, scan.source.type.element_type
            )
            length = axis.shape[scan.dim]
            if length.interval[1] > self.block:
                with ir.InsertionPoint(scan.op), scan.op.location:
                    result = self._expand(axis, scan.source, length)
                    scan.result.replace_all_uses_with(tensor.cast(scan.result.type, result))

    def _expand(self, axis: "_Axis", source: ir.Value, length: Expr) -> ir.Value:
        if length.interval[1] <= self.block:
            return axis.scan_last(source, (length,))
        if product(axis.replaced((length, length))).interval[1] <= self.few_terms:
            return axis.reduce_prefixes(source, length)
        blocks, block = ceil_div(length, self.block), Expr.of(self.block)
        whole, dim, shapes = axis.pad(source, ZERO, blocks * block), axis.dim, axis.shapes
        within = axis.scan_last(make_cut(whole, dim, blocks, shapes, block), (blocks, block))
        totals = make_joined(axis.slice(within, (ZERO, block - 1), (blocks, ONE)), dim, shapes)
        before = axis.pad(self._expand(axis, totals, blocks), ONE, blocks + 1)
        running = axis.combine(axis.slice(before, (ZERO,), (blocks,)), within)
        return axis.slice(make_joined(running, dim, shapes), (ZERO,), (length,))


@dataclass(frozen=True)
class _Axis:
    """Makes tensors of `shape`, but with one or two other axes in the place of `dim`."""

    shapes: Shapes
    shape: Index
    dim: int
    combiner: str
    element: ir.Type

    def replaced(self, axes: Index) -> Index:
        return (*self.shape[: self.dim], *axes, *self.shape[self.dim + 1 :])

    def scan_last(self, source: ir.Value, axes: Index) -> ir.Value:
        dim = self.dim + len(axes) - 1
        return make_scan(source, dim, self.combiner, self._empty(axes), self._empty(axes[:-1]))

    def reduce_prefixes(self, source: ir.Value, length: Expr) -> ir.Value:
        rank, neutral = len(self.shape), make_neutral(self.combiner, self.element)

        def take(term: ir.Value, total: ir.Value) -> ir.Value:
            counts = arith.cmpi(arith.CmpIPredicate.sle, _loop(rank), _loop(self.dim))
            return self._combine(total, arith.select(counts, term, neutral))

        loops = ir.AffineMap.get_identity(rank + 1)
        terms = loops.get_submap([rank if dim == self.dim else dim for dim in range(rank)])
        start = make_accumulator(self.combiner, self.replaced((length,)), self.element)
        maps, kinds = [terms, loops.get_major_submap(rank)], ["parallel"] * rank + ["reduction"]
        return make_generic([source], start, take, maps, kinds)

    def combine(self, starts: ir.Value, blocks: ir.Value) -> ir.Value:
        """Each block's elements with its start."""
        loops = ir.AffineMap.get_identity(blocks.type.rank)
        outer = loops.get_submap([dim for dim in range(loops.n_dims) if dim != self.dim + 1])
        empty = make_empty(blocks.type, self.shapes.of(blocks))
        return make_generic(
            [starts, blocks], empty, lambda a, b, _: self._combine(a, b), [outer, loops, loops]
        )

    def pad(self, source: ir.Value, start: Expr, length: Expr) -> ir.Value:
        neutral = make_neutral(self.combiner, self.element)
        return make_padded(source, self._place((start,)), self.replaced((length,)), neutral, self.shapes)

    def slice(self, source: ir.Value, start: Index, axes: Index) -> ir.Value:
        return make_slice(source, self._place(start), self.replaced(axes))

    def _combine(self, first: ir.Value, second: ir.Value) -> ir.Value:
        return create(self.combiner, self.element, first, second).result

    def _place(self, along: Index) -> Index:
        return (*[ZERO] * self.dim, *along, *[ZERO] * (len(self.shape) - self.dim - 1))

    def _empty(self, axes: Index) -> ir.Value:
        return make_empty(tensor_type(self.replaced(axes), self.element), self.replaced(axes))


def _loop(loop: int) -> ir.Value:
    return arith.index_cast(ir.IntegerType.get_signless(32), linalg.IndexOp(loop).result)
