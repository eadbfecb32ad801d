"""The end of a GPU contraction: the workers' sums meet in local memory, and the epilogue runs on vectors.

Only there can the slices of the depth be added up, or an element of a sub-group's matrix be found.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import TypeAlias

from xpuc.compiler.codegen.schedules.common.gemm import Contraction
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


class TileSums:
    def __init__(
        self,
        contraction: Contraction,
        rows: int,
        columns: int,
        split: int,
        padding: int = 0,
        memory: SharedMemory | None = None,
    ) -> None:
        self.contraction, self.k = contraction, contraction.evaluator.k
        self.rows, self.columns, self.split = rows, columns, split
        self.stride = columns + padding
        self._lanes = _LANES if divides(_LANES, contraction.columns.size) else 1
        self.memory = memory or LocalMemory(self.k, F32.with_lanes(_LANES), split * rows * self.stride)

    def offset(self, piece: Expr, row: Expr, column: Expr) -> Expr:
        return (piece * self.rows + row) * self.stride + column

    def prefetch(self, corner: Corner, thread: Expr, threads: int) -> None:
        """Start the loads for a short epilogue. `write` finds them, given the same arguments."""
        turns = self._turns(threads)
        if turns <= _MOST_UNROLLED:
            self._prepare(corner, thread, threads, ZERO, turns)

    def write(self, corner: Corner, thread: Expr, threads: int) -> None:
        """Wait for every worker's sums, and finish the part of the tile that lies within the result."""
        turns = self._turns(threads)
        together = max(count for count in range(1, _MOST_UNROLLED + 1) if turns % count == 0)
        self.prefetch(corner, thread, threads)
        self.k.barrier()
        with self.k.loop(turns // together) as lap:
            for place in self._prepare(corner, thread, threads, lap * together, together):
                self._finish(place)

    def _turns(self, threads: int) -> int:
        return -(-self.rows * self.columns // (self._lanes * threads))

    def _prepare(self, corner: Corner, thread: Expr, threads: int, first: Expr, turns: int) -> list[_Place]:
        """A work-item's places in some turns, with their loads on the way."""
        places = [self._place(corner, (first + turn) * threads + thread) for turn in range(turns)]
        evaluator, dispatch = self.contraction.evaluator, self.contraction.dispatch
        for place in places:
            evaluator.prefetch(dispatch.reads_of(dispatch.roots[1:], place.loops))
        return places

    def _place(self, corner: Corner, number: Expr) -> _Place:
        """Of the tile's vector `number`."""
        contraction, (batch, first_row, first_column) = self.contraction, corner
        per_row = self.columns // self._lanes
        down, across = number // per_row, number % per_row * self._lanes + self.k.lane(self._lanes)
        row, has_row = confine(first_row + down, contraction.rows.size)
        column, has_column = confine(first_column + across, contraction.columns.size)
        conditions = (self.rows - 1 - down, *has_row, *has_column)
        return _Place(down, across, contraction.output(batch, row, column), conditions)

    def _finish(self, place: _Place) -> None:
        with self.k.when(self.k.holds(place.conditions)):
            offsets = (self.offset(Expr.of(each), place.down, place.across) for each in range(self.split))
            total = reduce(add, map(self.memory.load, offsets))
            self.contraction.evaluator.finish_contraction(total, place.loops)
