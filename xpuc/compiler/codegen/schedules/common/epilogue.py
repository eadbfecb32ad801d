"""The end of a GPU GEMM: the accumulators meet in local memory, and the epilogue runs on vectors.

Only there can the slices of the depth be added up, or an element of a sub-group's matrix be found.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import TypeAlias

from xpuc.compiler.codegen.schedules.common.gemm import Gemm
from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.compiler.codegen.spirv.memory import LocalMemory, SharedMemory
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import ZERO, Expr, Index
from xpuc.ir.views import confine

_LANES = 4
_MOST_UNROLLED = 4

Corner: TypeAlias = tuple[Expr, Expr, Expr]
"""A batch, a first row and a first column."""


@dataclass(frozen=True)
class _Place:
    down: Expr
    across: Expr
    loops: Index
    """They lie within the result even where the place does not."""
    conditions: tuple[Expr, ...]


class Epilogue:
    def __init__(
        self,
        gemm: Gemm,
        rows: int,
        columns: int,
        split_k: int,
        padding: int = 0,
        memory: SharedMemory | None = None,
    ) -> None:
        self.gemm, self.k = gemm, gemm.evaluator.k
        self.rows, self.columns, self.split_k = rows, columns, split_k
        self.stride = columns + padding
        self._lanes = _LANES if divides(_LANES, gemm.columns.size) else 1
        self.memory = memory or LocalMemory(self.k, F32.with_lanes(_LANES), split_k * rows * self.stride)

    def offset(self, piece: Expr, row: Expr, column: Expr) -> Expr:
        return (piece * self.rows + row) * self.stride + column

    def prefetch(self, corner: Corner, item: Expr, group_size: int) -> None:
        """Start the loads for a short epilogue. `write` finds them, given the same arguments."""
        turns = self._turns(group_size)
        if turns <= _MOST_UNROLLED:
            self._prepare(corner, item, group_size, ZERO, turns)

    def write(self, corner: Corner, item: Expr, group_size: int) -> None:
        """Wait for all the accumulators, and finish the part of the tile that lies within the result."""
        turns = self._turns(group_size)
        together = max(count for count in range(1, _MOST_UNROLLED + 1) if turns % count == 0)
        self.prefetch(corner, item, group_size)
        self.k.barrier()
        with self.k.loop(turns // together) as lap:
            for place in self._prepare(corner, item, group_size, lap * together, together):
                self._finish(place)

    def _turns(self, group_size: int) -> int:
        return -(-self.rows * self.columns // (self._lanes * group_size))

    def _prepare(self, corner: Corner, item: Expr, group_size: int, first: Expr, turns: int) -> list[_Place]:
        """A work-item's places in some turns, with their loads on the way."""
        places = [self._place(corner, (first + turn) * group_size + item) for turn in range(turns)]
        evaluator, dispatch = self.gemm.evaluator, self.gemm.dispatch
        for place in places:
            evaluator.prefetch(dispatch.reads_of(dispatch.roots[1:], place.loops))
        return places

    def _place(self, corner: Corner, number: Expr) -> _Place:
        """Of the tile's vector `number`."""
        gemm, (batch, first_row, first_column) = self.gemm, corner
        per_row = self.columns // self._lanes
        down, across = number // per_row, number % per_row * self._lanes + self.k.lane(self._lanes)
        row, has_row = confine(first_row + down, gemm.rows.size)
        column, has_column = confine(first_column + across, gemm.columns.size)
        conditions = (self.rows - 1 - down, *has_row, *has_column)
        return _Place(down, across, gemm.output(batch, row, column), conditions)

    def _finish(self, place: _Place) -> None:
        with self.k.when(self.k.holds(place.conditions)):
            offsets = (self.offset(Expr.of(each), place.down, place.across) for each in range(self.split_k))
            total = reduce(add, map(self.memory.load, offsets))
            self.gemm.evaluator.finish_gemm(total, place.loops)
