"""The end of a GPU GEMM, straight from the accumulators' registers or by way of shared local memory."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import add

from xpuc.compiler.codegen.schedules.common.gemm import Corner, Gemm
from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.compiler.codegen.schedules.matrix.patch import Patch, in_vectors
from xpuc.compiler.codegen.spirv.memory import LocalMemory, Memory
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import ZERO, Expr, Index
from xpuc.ir.views import confine
from xpuc.passes.fusion.roots import arithmetic_cost

_LANES = 4
_MOST_UNROLLED = 4
_MOST_PREFETCHES = 8
"""Vectors of results whose operands fit in the registers beside all the accumulators."""
_MOST_UNROLLED_WORK = 12
"""Operations on an element. A loop saves code, but choosing its registers costs about six more."""


@dataclass(frozen=True)
class _Place:
    down: Expr
    across: Expr
    loops: Index
    """They lie within the result even where the place does not."""
    conditions: tuple[Expr, ...]


def _prepare(gemm: Gemm, corner: Corner, offsets: Sequence[tuple[Expr, Expr]]) -> list[_Place]:
    """The places at these rows and columns from `corner`, with their loads on the way."""
    (batch, first_row, first_column), dispatch, places = corner, gemm.dispatch, []
    epilogue = [root for root in dispatch.roots if all(root != each.op for each in dispatch.products)]
    for down, across in offsets:
        row, has_row = confine(first_row + down, gemm.rows.size)
        column, has_column = confine(first_column + across, gemm.columns.size)
        places.append(_Place(down, across, gemm.output(batch, row, column), (*has_row, *has_column)))
        gemm.evaluator.prefetch(dispatch.reads_of(epilogue, places[-1].loops))
    return places


def write_from_registers(gemm: Gemm, patch: Patch, corner: Corner) -> None:
    k, (own_row, own_column) = patch.k, patch.origin
    work = sum(map(arithmetic_cost, gemm.dispatch.function.operations))
    with (
        patch.row_by_row() if work > _MOST_UNROLLED_WORK else nullcontext((ZERO, patch.elements())) as (
            first,
            elements,
        )
    ):
        vectors = in_vectors(elements, gemm.columns.size)
        together = len(vectors) if patch.unit.instruction.kind == "fma" else _MOST_PREFETCHES
        for start in range(0, len(vectors), together):
            strip = vectors[start : start + together]
            totals = {(first + own_row + row, own_column + at): total for row, at, total in strip}
            for place, total in zip(_prepare(gemm, corner, list(totals)), totals.values(), strict=True):
                with k.when(k.holds(place.conditions)):
                    gemm.evaluator.finish_gemm(total, place.loops)


class Epilogue:
    """In shared local memory, where split-K's slices are added, and an opaque matrix's elements found."""

    def __init__(
        self,
        gemm: Gemm,
        rows: int,
        columns: int,
        split_k: int,
        padding: int = 0,
        memory: Memory | None = None,
    ) -> None:
        self.gemm, self.k = gemm, gemm.evaluator.k
        self.rows, self.columns, self.split_k = rows, columns, split_k
        self.stride = columns + padding
        self._lanes = _LANES if divides(_LANES, gemm.columns.size) else 1
        self._pieces = range(split_k * len(gemm.dispatch.products))
        self.memory = memory or LocalMemory(
            self.k, F32.with_lanes(_LANES), len(self._pieces) * rows * self.stride
        )

    def offset(self, piece: Expr, row: Expr, column: Expr) -> Expr:
        """The pieces of a pair's second GEMV follow those of its first."""
        return (piece * self.rows + row) * self.stride + column

    def prefetch(self, corner: Corner, item: Expr, group_size: int) -> None:
        """Start the loads for a short epilogue. `write` finds them, given the same arguments."""
        turns = self._turns(group_size)
        if turns <= _MOST_UNROLLED:
            self._places(corner, item, group_size, ZERO, turns)

    def write(self, corner: Corner, item: Expr, group_size: int) -> None:
        """Wait for all the accumulators, and finish the part of the tile that lies within the result."""
        k, turns = self.k, self._turns(group_size)
        together = max(count for count in range(1, _MOST_UNROLLED + 1) if turns % count == 0)
        self.prefetch(corner, item, group_size)
        k.barrier()
        with k.loop(turns // together) as lap:
            for place in self._places(corner, item, group_size, lap * together, together):
                with k.when(k.holds([self.rows - 1 - place.down, *place.conditions])):
                    pieces = (self.offset(Expr.of(each), place.down, place.across) for each in self._pieces)
                    total, *paired = (
                        reduce(add, map(self.memory.load, islice(pieces, self.split_k)))
                        for _ in self.gemm.dispatch.products
                    )
                    self.gemm.evaluator.finish_gemm(total, place.loops, *paired)

    def _turns(self, group_size: int) -> int:
        return -(-self.rows * self.columns // (self._lanes * group_size))

    def _places(self, corner: Corner, item: Expr, group_size: int, first: Expr, turns: int) -> list[_Place]:
        """A work-item's, in some turns."""
        per_row, lanes = self.columns // self._lanes, self.k.lane(self._lanes)
        numbers = [(first + turn) * group_size + item for turn in range(turns)]
        return _prepare(
            self.gemm, corner, [(n // per_row, n % per_row * self._lanes + lanes) for n in numbers]
        )
