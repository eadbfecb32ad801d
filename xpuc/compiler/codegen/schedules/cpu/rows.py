"""Elementwise work and reductions on a CPU: one work-item takes some rows, with explicit vectors."""

from collections.abc import Iterator, Sequence

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.rows import BLOCK_STEPS, Row, Visit, Walk
from xpuc.compiler.codegen.schedules.common.space import Place, Space, loops_at
from xpuc.compiler.codegen.schedules.cpu.vectors import chunk, share
from xpuc.compiler.codegen.schedules.cpu.windows import Windows, emit_cpu_windows
from xpuc.compiler.codegen.spirv.builder import KernelBuilder
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import Expr, ceil_div, maximum, minimum

_ITEM_ELEMENTS = 4096
"""Enough work to hide the cost of starting a work-item, and little enough to keep every core busy."""
_MOST_TOGETHER = 4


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
    together = _vectors_together(evaluator.dispatch, inner.size, row_lanes)
    span = share(budget, 1, row_lanes * together)
    lines = maximum(Expr.of(budget) // maximum(inner.size, 1), 1)
    if walk.transposed_line() and inner.size.typical > lanes:
        # Each lane reads a cache line of its own, so use those up before they are evicted.
        span, lines = lanes, Expr.of(max(budget // lanes, 1))
    spans = ceil_div(inner.size, span)

    item, _ = kernel.grid(ceil_div(outer.size, lines) * spans)
    first = item % spans * span
    for line in _lines(k, outer.size, item // spans, lines):
        for start, width in k.strips(chunk(inner.size, first, span), row_lanes * together):
            places = [
                outer.at(line) | inner.at(first + start + each + k.lane(min(width, row_lanes)))
                for each in range(0, width, row_lanes)
            ]
            row = _CpuRow(evaluator, places[0], lanes if walk.along_row else min(width, lanes), walk)
            if places[1:]:
                row.emit_runs(places)
            else:
                row.emit()
    return f"{'reduction' if walk.steps.dims else 'elementwise'}, width {lanes}"


def _lines(k: KernelBuilder, size: Expr, block: Expr, lines: Expr) -> Iterator[Expr]:
    """Loops over a block of lines. If their length is dynamic, then so is their number."""
    if lines.constant:
        with k.loop(chunk(size, block * lines, lines.constant)) as line:
            yield block * lines + line
        return
    with k.loop(minimum(size - block * lines, lines)) as line:
        yield k.bind(k.index(block * lines + line), size - 1)


def _lanes(run: Expr, widest: int) -> int:
    """What is left over after the vectors goes one by one, so short runs take narrower ones."""
    if run.constant is None:
        return widest
    return min(
        (widest, widest // 2, widest // 4, 1), key=lambda lanes: run.offset // lanes + run.offset % lanes
    )


def _vectors_together(dispatch: Dispatch, width: Expr, lanes: int) -> int:
    """A run's rows may lie anywhere. So several vectors of each are fetched at once, and share its index."""
    if not (dispatch.runs and dispatch.runs.fold) or lanes == 1 or width.content % lanes:
        return 1
    return next(count for count in range(_MOST_TOGETHER, 0, -1) if width.content // lanes % count == 0)


class _CpuRow(Row):
    def __init__(self, evaluator: Evaluator, place: Place, lanes: int, walk: Walk) -> None:
        super().__init__(evaluator, place, lanes, along_row=walk.along_row)
        self.width, self.is_backwards = lanes if walk.along_row else 1, walk.is_backwards
        self.outer, self.inner = (
            walk.steps.split(walk.offsets) if walk.along_row else (Space(self.dispatch, ()), walk.steps)
        )

    def emit_runs(self, places: Sequence[Place]) -> None:
        """As `emit`, for several places whose runs have the same bounds."""
        runs = self.dispatch.runs
        assert runs and runs.fold
        for place, total in zip(places, self._fold(runs, runs.fold, places), strict=True):
            self.evaluator.totals[runs.op.result] = total
            self.evaluator.store(self.dispatch.results, loops_at(self.dispatch, place))

    def sweep(self) -> Iterator[Iterator[Visit]]:
        span = BLOCK_STEPS * self.width
        with self.k.loop(self.outer.size) as line, self.k.loop(ceil_div(self.inner.size, span)) as block:
            yield self._block(self.outer.at(line), block * span, chunk(self.inner.size, block * span, span))

    def _block(self, line: Place, first: Expr, count: Expr) -> Iterator[Visit]:
        k = self.k
        for start, width in k.strips(count, self.width):
            # A leftover element counts in one lane of the accumulator: the one that it has in a longer row.
            step, lane = first + start, start % self.width
            if self.is_backwards:
                step, lane = self.inner.size - width - step, self.width - 1 - lane
            counts = None if width == self.width else k.index(k.lane(self.width)).equals(k.index(lane))
            yield Visit(line | self.inner.at(step + k.lane(width)), counts)
