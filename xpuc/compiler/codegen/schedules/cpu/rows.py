"""Elementwise work and reductions on a CPU: one work-item takes some rows, with explicit vectors."""

from collections.abc import Iterator

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.rows import BLOCK_STEPS, Row, Visit, Walk
from xpuc.compiler.codegen.schedules.common.space import Place, Space
from xpuc.compiler.codegen.schedules.cpu.vectors import chunk
from xpuc.compiler.codegen.schedules.cpu.windows import Windows, emit_cpu_windows
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.ir.expr import Expr, ceil_div

_ITEM_ELEMENTS = 4096
"""Enough work to hide the cost of starting a work-item, and little enough to keep every core busy."""


def emit_cpu_rows(kernel: Kernel, evaluator: Evaluator) -> str:
    k, walk = kernel.k, Walk.of(evaluator.dispatch)
    if windows := Windows.of(evaluator.dispatch, walk):
        return emit_cpu_windows(kernel, evaluator, windows)
    outer, inner = (
        (walk.rows, Space(walk.rows.dispatch, ())) if walk.along_row else walk.rows.split(walk.offsets)
    )
    run = walk.steps.split(walk.offsets)[1] if walk.along_row else inner
    lanes = _lanes(run.size, k.target.vector_bytes // 4) if walk.takes_vectors else 1
    row_lanes = 1 if walk.along_row else lanes

    budget = max(_ITEM_ELEMENTS * walk.rows.size.typical // max(evaluator.dispatch.steps.typical, 1), 1)
    span = -(-budget // row_lanes) * row_lanes
    lines = max(budget // max(inner.size.typical, 1), 1)
    if walk.transposed_line() and inner.size.typical > lanes:
        # Each lane reads a cache line of its own, so use those up before they are evicted.
        span, lines = lanes, budget // lanes
    spans = ceil_div(inner.size, span)

    item, _ = kernel.grid(ceil_div(outer.size, lines) * spans)
    first_line, first = item // spans * lines, item % spans * span
    with k.loop(chunk(outer.size, first_line, lines)) as line:
        for start, width in k.strips(chunk(inner.size, first, span), row_lanes):
            place = outer.at(first_line + line) | inner.at(first + start + k.lane(width))
            _CpuRow(evaluator, place, lanes if walk.along_row else width, walk).emit()
    return f"{'reduction' if walk.steps.dims else 'elementwise'}, width {lanes}"


def _lanes(run: Expr, widest: int) -> int:
    """What is left over after the vectors goes one by one, so short runs take narrower ones."""
    if run.constant is None:
        return widest
    return min(
        (widest, widest // 2, widest // 4, 1), key=lambda lanes: run.offset // lanes + run.offset % lanes
    )


class _CpuRow(Row):
    def __init__(self, evaluator: Evaluator, place: Place, lanes: int, walk: Walk) -> None:
        super().__init__(evaluator, place, lanes, along_row=walk.along_row)
        self.width = lanes if walk.along_row else 1
        self.outer, self.inner = (
            walk.steps.split(walk.offsets) if walk.along_row else (Space(self.dispatch, ()), walk.steps)
        )

    def sweep(self) -> Iterator[Iterator[Visit]]:
        span = BLOCK_STEPS * self.width
        with self.k.loop(self.outer.size) as line, self.k.loop(ceil_div(self.inner.size, span)) as block:
            yield self._block(self.outer.at(line), block * span, chunk(self.inner.size, block * span, span))

    def _block(self, line: Place, first: Expr, count: Expr) -> Iterator[Visit]:
        k = self.k
        for start, width in k.strips(count, self.width):
            # A leftover element would otherwise count once for each lane of the accumulator.
            counts = None if width == self.width else k.index(k.lane(self.width)).equals(0)
            yield Visit(line | self.inner.at(first + start + k.lane(width)), counts)
