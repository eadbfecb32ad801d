"""Cumulative sums and products as a few reductions, whose work is linear in the length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from torch_mlir import ir
from torch_mlir.dialects import arith, linalg, tensor

from xpuc.ir.expr import ONE, ZERO, Expr, Index, ceil_div, product
from xpuc.ir.functions import Function
from xpuc.ir.generics import COMBINERS, make_generic, make_neutral
from xpuc.ir.ops import body_of, create, data_of, is_used, operations
from xpuc.ir.shapes import Shapes, make_empty, make_size, tensor_type
from xpuc.ir.views import make_slice
from xpuc.passes.base import ProgramPass


@dataclass(frozen=True)
class ExpandScans(ProgramPass):
    """A long axis is cut into blocks. Each element starts from the scanned totals of the blocks before it."""

    name = "expand-scans"
    block: Annotated[int, range(2, 2**31)] = 32
    few_terms: int = 2**16
    """A scan is one block, and so one kernel, if its quadratic work is no more than this."""

    def rewrite(self, program: Function, shapes: Shapes) -> None:
        for op in program.operations:
            if op.name == "tm_tensor.scan" and data_of(op, "inclusive", bool) and not is_used(op.results[1]):
                steps = [step.name for step in operations(body_of(op))[:-1]]
                if len(steps) == 1 and steps[0] in COMBINERS:
                    with ir.InsertionPoint(op), op.location:
                        scan = _Scan(shapes.of(op.operands[0]), data_of(op, "dimension", int), steps[0])
                        result = self._expand(scan, op.operands[0], scan.shape[scan.dim])
                        op.results[0].replace_all_uses_with(tensor.cast(op.results[0].type, result))

    def _expand(self, scan: "_Scan", source: ir.Value, length: Expr) -> ir.Value:
        terms = product(scan.with_axes((length, length)))
        if length.interval[1] <= self.block or terms.interval[1] <= self.few_terms:
            return scan.reduce(
                source, (length,), length, lambda place, step: (step, _is_at_most(step, place))
            )
        blocks, block = ceil_div(length, self.block), Expr.of(self.block)

        def place_of(number: ir.Value, step: ir.Value) -> ir.Value:
            return arith.addi(arith.muli(number, make_size(block)), step)

        # Reads are confined to their tensor, and what the last block reads past the end is never used.
        totals = scan.reduce(source, (blocks,), block, lambda number, step: (place_of(number, step), None))
        running = scan.reduce(
            source,
            (blocks, block),
            block,
            lambda number, place, step: (place_of(number, step), _is_at_most(step, place)),
            before=self._expand(scan, totals, blocks),
        )
        return scan.join(running, blocks * block, length)


@dataclass(frozen=True)
class _Scan:
    shape: Index
    dim: int
    combiner: str

    def reduce(
        self,
        source: ir.Value,
        axes: Index,
        steps: Expr,
        choose: Callable[..., tuple[ir.Value, ir.Value | None]],
        before: ir.Value | None = None,
    ) -> ir.Value:
        """A reduction with `axes` in place of the scanned one.

        From the places along them and the step, `choose` gives the place to read and whether it counts.
        """
        shape, scalar = self.with_axes(axes), source.type.element_type
        rank, neutral = len(shape), make_neutral(self.combiner, scalar)

        def read(values: ir.Value, place: ir.Value, counts: ir.Value | None) -> ir.Value:
            index = [*map(_loop, range(self.dim)), place, *map(_loop, range(self.dim + len(axes), rank))]
            element = tensor.extract(values, index)
            return element if counts is None else arith.select(counts, element, neutral)

        def begin(_: ir.Value) -> ir.Value:
            if before is None:
                return neutral
            number, one = _loop(self.dim), make_size(ONE)
            return read(before, arith.subi(number, one), _is_at_most(one, number))

        def combine(_: ir.Value, total: ir.Value) -> ir.Value:
            term = read(source, *choose(*map(_loop, [*range(self.dim, self.dim + len(axes)), rank])))
            return create(self.combiner, scalar, total, term).result

        start = make_generic([], make_empty(tensor_type(shape, scalar), shape), begin)
        loops = ir.AffineMap.get_identity(rank + 1)
        maps = [loops.get_minor_submap(1), loops.get_major_submap(rank)]
        counter = make_empty(tensor_type((steps,), scalar), (steps,))
        return make_generic([counter], start, combine, maps, ["parallel"] * rank + ["reduction"])

    def join(self, blocks: ir.Value, padded: Expr, length: Expr) -> ir.Value:
        """The blocks end to end, cut to `length`."""
        scalar, rank, shape = blocks.type.element_type, len(self.shape), self.with_axes((length,))
        groups = [[dim + (dim > self.dim)] + [dim + 1] * (dim == self.dim) for dim in range(rank)]
        joined = tensor.collapse_shape(tensor_type(self.with_axes((padded,)), scalar), blocks, groups)
        return make_slice(joined, (ZERO,) * rank, shape)

    def with_axes(self, axes: Index) -> Index:
        return (*self.shape[: self.dim], *axes, *self.shape[self.dim + 1 :])


def _loop(loop: int) -> ir.Value:
    return linalg.IndexOp(loop).result


def _is_at_most(a: ir.Value, b: ir.Value) -> ir.Value:
    int32 = ir.IntegerType.get_signless(32)
    return arith.cmpi(arith.CmpIPredicate.sle, arith.index_cast(int32, a), arith.index_cast(int32, b))
