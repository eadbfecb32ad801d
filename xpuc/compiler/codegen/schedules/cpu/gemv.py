"""GEMV on a CPU: a work-item's accumulators stay in registers while the weights stream past."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from operator import add

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.gemm import Codes, Gemm
from xpuc.compiler.codegen.schedules.cpu.blocks import Block, Stretch
from xpuc.compiler.codegen.schedules.cpu.dot_products import DotProduct
from xpuc.compiler.codegen.schedules.cpu.integer_blocks import IntegerBlock
from xpuc.compiler.codegen.schedules.cpu.tiles import CpuTile
from xpuc.compiler.codegen.schedules.cpu.vectors import (
    LANES,
    LINE_BYTES,
    VECTOR,
    RegisterTile,
    chunk,
    staggered,
)
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import rebased
from xpuc.ir.expr import ZERO, Expr, ceil_div, minimum
from xpuc.ir.ops import element_bytes

_RUN = 16
"""Steps that are summed apart, as a group of codes is. That keeps the rounding error of a long sum small."""


def emit_cpu_gemv(kernel: Kernel, evaluator: Evaluator, strip: int | None) -> str:
    gemm = Gemm(evaluator, strip=strip)
    tile, is_integer = CpuTile.choose(gemm, kernel.k.target), DotProduct.of(gemm) is not None
    across = ceil_div(gemm.columns.size, tile.columns)
    item, _ = kernel.grid(gemm.batch.size * across * gemm.strips)
    batch, row, place = gemm.enter_strip(item, across)
    block = IntegerGemvBlock if is_integer else GemvBlock
    block(gemm, tile, (batch, row, place * LANES), Expr.of(tile.columns)).emit()
    return f"GEMV {tile.rows}x{tile.columns}" + ", in int8" * is_integer


class GemvBlock(Block):
    """It reads several panels at once, since a core fetches only so far ahead in one stream of memory.

    They lie far apart, and the next work-item has the panel after each. So a thread's streams are long.
    """

    def _start_of(self, panel: Expr) -> Expr:
        return self.column + panel * ceil_div(self.gemm.columns.size, self.tile.columns) * LANES

    def _columns_of(self, column: Expr, panel: Expr) -> Expr:
        """Spare panels repeat the last one."""
        k, last = self.k, self.gemm.readable(1) // LANES - 1
        return k.bind(k.index(minimum(self._start_of(panel) // LANES, last)), last) * LANES + k.lane(LANES)

    def _multiply_columns(self, stretch: Stretch) -> None:
        self._multiply(ZERO, [Expr.of(panel) for panel in range(self.tile.columns // LANES)], stretch)

    def _multiply(self, column: Expr, panels: Sequence[Expr], stretch: Stretch) -> None:
        k, rows = self.k, [Expr.of(row) for row in range(self.tile.rows)]
        totals = {place: Variable(k.constant(0, VECTOR)) for place in product(rows, panels)}
        columns = {panel: self._columns_of(column, panel) for panel in panels}
        codes = self.gemm.codes[1]
        for start, count in k.strips(stretch.length, codes.group if codes else _RUN):
            run, first = RegisterTile(k, rows, panels), stretch.first + start
            grouped = codes if count > 1 else None
            together = grouped.per_word if grouped else count
            with k.loop(count // together) as number:
                self._add_steps(run, columns, grouped, stretch, start + number * together, together)
            for (row, panel), total in totals.items():
                part = run.totals[row, panel].get()
                scale = grouped.scales(self.batch, columns[panel], first) if grouped else None
                total.set(part.fma(scale, total.get()) if scale else part + total.get())
                if grouped and (offset := grouped.offsets(self.batch, columns[panel], first)):
                    total.set(offset.fma(self._sum_of(row, start, count), total.get()))
        self._keep(column, totals, stretch)

    def _sum_of(self, row: Expr, start: Expr, count: int) -> Value:
        """Of the left operand's steps in a group, each of which meets the weights' offset."""
        k, first = self.k, row * staggered(self.tile.depth) + start
        vectors = (self.left.load(first + at + k.lane(LANES)) for at in range(0, count, LANES))
        return k.once((self, first), lambda: reduce(add, vectors).fold(add))

    def _add_steps(
        self,
        run: RegisterTile,
        columns: dict[Expr, Expr],
        codes: Codes | None,
        stretch: Stretch,
        start: Expr,
        count: int,
    ) -> None:
        """`count` steps of the weights, or with `codes`, one word of them without its scale."""
        for each in columns.values():
            self._prefetch_next(each, stretch.first + start, count)
        words = {
            panel: codes.words(self.batch, at, stretch.first + start)
            for panel, at in columns.items()
            if codes
        }

        def left(row: Expr, step: Expr) -> Value:
            return self.left.load(row * staggered(self.tile.depth) + start + step)

        def right(panel: Expr, step: Expr) -> Value:
            if not codes:
                return self._load_right(ZERO, panel, stretch, start + step)
            return codes.step(words[panel], step.offset)

        run.add([Expr.of(step) for step in range(count)], left, right)

    def _prefetch_next(self, columns: Expr, first: Expr, count: int) -> None:
        """While it multiplies so many steps. Each strip of rows sends for its share of the next panel."""
        k, gemm, codes = self.k, self.gemm, self.gemm.codes[1]
        if gemm.strips == 1 or count == 1 or (codes.coding.has_planes if codes else not gemm.is_stored):
            return
        column = minimum(columns - k.lane(LANES) + LANES, gemm.readable(1) - LANES)
        (load,) = (codes.accesses if codes else partial(gemm.accesses, 1))(self.batch, column, ZERO)
        size = element_bytes(load.tensor)
        length = count * LANES * (codes.bits if codes else 8 * size) // (8 * size)
        pace = k.bind(k.index(ceil_div(Expr.of(length), gemm.strips)), length)
        turn = self.row // self.tile.rows * (gemm.depth.size // count) + first // count
        panel = rebased(gemm.evaluator.buffers[load.tensor], load.offset)
        for line in range(0, length, LINE_BYTES // size):
            panel.prefetch(turn * pace + line)

    def _write(self) -> None:
        k, size = self.k, self.gemm.columns.size
        with k.loop(self.tile.columns // LANES) as panel, k.when(k.below(self._start_of(panel), size)):
            start = k.bind(k.index(self._start_of(panel) // LANES), ceil_div(size, LANES) - 1) * LANES
            self._write_columns(panel * LANES, start, chunk(size, start, LANES))


class IntegerGemvBlock(IntegerBlock, GemvBlock):
    """A GEMV's panels, multiplied in integers."""

    def _weights(self, columns: Expr, stretch: Stretch, word: Expr) -> list[Value]:
        count = self.dot.right.per_word
        self._prefetch_next(columns, stretch.first + word * count, count)
        return super()._weights(columns, stretch, word)
