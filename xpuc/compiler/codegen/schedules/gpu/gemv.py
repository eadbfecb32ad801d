"""GEMV on a GPU: a few rows times packed weights, as in decoding. Memory sets the pace.

A work-group streams one panel. Its work-items lie four across, and the rest share the depth.
"""

from functools import reduce
from operator import add

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.epilogue import Epilogue
from xpuc.compiler.codegen.schedules.common.gemm import Gemm, add_run
from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.compiler.codegen.spirv.builder import Value, Variable, vector
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import ZERO, Expr, ceil_div, minimum
from xpuc.ir.views import confine

_LANES = 4
_RUN = 4
"""Steps of the depth that a work-item takes together: one scale, and one vector of the left operand."""
_GROUP_SIZE = 256
_PIECES = 8
"""The work-items' accumulators are added in two stages, and the first leaves this many."""
_MOST_UNROLLED = 6
"""Runs whose loads are all on their way before the first is needed."""


def emit_gpu_gemv(kernel: Kernel, evaluator: Evaluator) -> str:
    k, gemm = kernel.k, Gemm(evaluator)
    rows, width = gemm.most_rows, gemm.panel
    across, panels = width // _LANES, ceil_div(gemm.columns.size, width)
    runs = ceil_div(gemm.depth.size, _RUN).offset
    turns = -(-runs // (_GROUP_SIZE // across))
    parts = -(-runs // (turns * _PIECES)) * _PIECES

    group, item = kernel.grid(gemm.batch.size * panels, parts * across)
    batch, first_column = group // panels, group % panels * width
    part, column = item // across, item % across * _LANES
    strip = _Strip(gemm, batch, first_column + column, is_ragged=turns * parts * _RUN != gemm.depth.size)
    for first, count in k.strips(Expr.of(turns), min(turns, _MOST_UNROLLED)):
        for turn in range(count):
            strip.accumulate(((first + turn) * parts + part) * _RUN)

    partial, epilogue = (
        LocalMemory(k, F32.with_lanes(_LANES), rows * parts * width),
        Epilogue(gemm, rows, width, _PIECES),
    )
    lanes = column + k.lane(_LANES)
    for row, total in enumerate(strip.totals):
        partial.store((row * parts + part) * width + lanes, total.get())
    k.barrier()
    with k.when(k.below(part, _PIECES)):
        for row in range(rows):
            others = range(row * parts, (row + 1) * parts, _PIECES)
            joined = reduce(add, (partial.load((other + part) * width + lanes) for other in others))
            epilogue.memory.store(epilogue.offset(part, Expr.of(row), lanes), joined)
    epilogue.write((batch, ZERO, first_column), item, parts * across)
    return f"GEMV {rows}x{width}, split-K {parts}"


class _Strip:
    """A work-item's accumulators: a vector of columns for each row. Spare rows repeat the last real one."""

    def __init__(self, gemm: Gemm, batch: Expr, column: Expr, *, is_ragged: bool) -> None:
        self.gemm, self.k = gemm, gemm.evaluator.k
        self.batch, self.column, self.is_ragged = batch, column, is_ragged
        self.rows = [confine(Expr.of(row), gemm.rows.size)[0] for row in range(gemm.most_rows)]
        self.totals = [Variable(self.k.constant(0, F32.with_lanes(_LANES))) for _ in self.rows]

    def accumulate(self, first: Expr) -> None:
        """Add the products of one run. Past the end of the depth it rereads the last, and adds nothing."""
        size = self.gemm.depth.size
        if divides(_RUN, size):
            start, conditions = confine(first, size) if self.is_ragged else (first, ())
            self._add(start, _RUN, self.k.holds(conditions))
        else:
            for step in range(_RUN):
                self._add(minimum(first + step, size - 1), 1, self.k.below(first + step, size))

    def _add(self, first: Expr, steps: int, exists: Value | None) -> None:
        if steps > 1 and self.gemm.is_paired:
            rights, scale = self._load_paired(first), None
        else:
            depths = [first + step for step in range(steps)]
            rights, scale = self.gemm.load_run(self.batch, self.column + self.k.lane(_LANES), depths)
        for row, total in zip(self.rows, self.totals, strict=True):
            left = self.gemm.load(0, self.batch, row, first + self.k.lane(steps)).to("f32")
            before = total.get()
            after = add_run(before, [left.lane(step) for step in range(steps)], rights, scale)
            total.set(exists.select(after, before) if exists else after)

    def _load_paired(self, first: Expr) -> list[Value]:
        """A vector of columns for each step. As a matrix unit has them, a load brings two steps of two."""
        lane, rights = self.k.lane(_LANES), []
        for step in range(0, _RUN, 2):
            places = [(self.column + side + lane // 2, first + step + lane % 2) for side in (0, 2)]
            squares = [self.gemm.load(1, self.batch, *place).to("f32") for place in places]
            rights += [vector([each.lane(n) for each in squares for n in (odd, odd + 2)]) for odd in (0, 1)]
        return rights
