"""A work-item's part of a GEMM on a CPU. It packs what fits its caches, and multiplies in registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from torch_mlir import ir

from xpuc.compiler.codegen.schedules.common.gemm import Corner, Gemm
from xpuc.compiler.codegen.schedules.common.space import loops_at
from xpuc.compiler.codegen.schedules.cpu.tiles import CpuTile
from xpuc.compiler.codegen.schedules.cpu.vectors import (
    LANES,
    PAIR,
    UNROLL,
    VECTOR,
    Prefetcher,
    RegisterTile,
    chunk,
    following,
    last_chunk,
    pace_for,
    panels_in_registers,
    prefetch,
    staggered,
    strips_of_rows,
    transposed,
    vectors,
)
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import Memory, private_memory, rebased
from xpuc.ir.expr import ZERO, Expr, ceil_div, maximum, minimum, variable
from xpuc.ir.ops import element_of, producer
from xpuc.ir.shapes import Shapes
from xpuc.ir.views import is_view

_SQUARE = 8
"""The side of what is transposed in registers."""
_CONFLICTING_STRIDE = 2048
"""Rows that lie a multiple of this apart evict one another from the second cache."""


@dataclass(frozen=True)
class Stretch:
    """The part of the depth that is in the caches."""

    number: Expr
    first: Expr
    length: Expr
    is_first: Value | None
    """None if it is the only one."""


@dataclass(frozen=True)
class StoredRows:
    """A left operand whose rows already lie in memory as they would be packed."""

    gemm: Gemm
    buffer: Memory
    offset: Expr
    """In terms of the domain's loops."""

    @staticmethod
    def of(gemm: Gemm, kernel: Kernel) -> "StoredRows | None":
        dispatch, operand = gemm.dispatch, gemm.generic.operands[0]
        if element_of(operand) != "f32" or not _only_shows_a_buffer(operand, dispatch.shapes):
            return None
        (load,) = dispatch.operand_loads(0)
        rows = StoredRows(gemm, kernel.buffers[load.tensor.arg_number], load.offset)
        spaces = {"batch": gemm.batch, "row": gemm.rows, "step": gemm.depth}
        batch, row, step = (variable(name, 0, space.size - 1) for name, space in spaces.items())
        is_even = rows._at(batch, row, step) == rows._at(batch, row, ZERO) + step
        strides = [dispatch.stride(load.offset, dim) for dim in gemm.rows.dims[-1:]]
        return rows if is_even and all(stride % _CONFLICTING_STRIDE for stride in strides) else None

    def row(self, batch: Expr, row: Expr, first: Expr) -> Memory:
        """From the step `first` on."""
        return rebased(self.buffer, self._at(batch, row, ZERO) + first)

    def _at(self, batch: Expr, row: Expr, step: Expr) -> Expr:
        gemm = self.gemm
        place = gemm.batch.at(batch) | gemm.rows.at(row) | gemm.depth.at(step)
        return gemm.offset_at(self.offset, loops_at(gemm.dispatch, place))


def _only_shows_a_buffer(value: ir.Value, shapes: Shapes) -> bool:
    while (op := producer(value)) is not None:
        if op.name == "tensor.pad" or not is_view(op, shapes):
            return False
        value = op.operands[0]
    return True


class Block:
    """One work-item's part of the result."""

    def __init__(
        self,
        gemm: Gemm,
        tile: CpuTile,
        corner: Corner,
        columns: Expr,
        stored: StoredRows | None = None,
    ) -> None:
        k = gemm.evaluator.k
        self.gemm, self.tile, self.k, self.stored = gemm, tile, k, stored
        self.batch, self.row, self.column = corner
        self.rows, self.columns = chunk(gemm.rows.size, self.row, tile.rows), columns
        self.strips = ceil_div(self.rows, tile.strip)
        self.stretches = maximum(ceil_div(gemm.depth.size, tile.depth), 1)
        self.accumulators = private_memory(k, VECTOR, tile.rows * staggered(tile.columns))
        self._reserve()

    def _reserve(self) -> None:
        k, gemm, tile = self.k, self.gemm, self.tile
        self.left = private_memory(k, VECTOR, 1 if self.stored else tile.rows * staggered(tile.depth))
        is_ready = gemm.panel == LANES and (gemm.is_stored or tile.rows == tile.strip)
        self.right = None if is_ready else private_memory(k, VECTOR, tile.depth * PAIR)
        """Room for two panels. Weights need none, unless several strips would each have to expand them."""

    def emit(self) -> None:
        k, size = self.k, self.gemm.depth.size
        with k.loop(self.stretches, is_rolled=True) as number:
            first = number * self.tile.depth
            # An empty depth gets a stretch too, which makes the accumulators zero.
            length = chunk(size, first, self.tile.depth)
            length = length if size.interval[0] >= 1 else minimum(length, size)
            stretch = Stretch(number, first, length, k.below(number, 1))
            if not self.stored:
                self._pack_left(stretch)
            self._multiply_columns(stretch)
        self._write()

    def _multiply_columns(self, stretch: Stretch) -> None:
        with self.k.loop(ceil_div(self.columns, PAIR), is_rolled=True) as pair:
            self._multiply_pair(pair * PAIR, stretch)

    def _pack_left(self, stretch: Stretch) -> None:
        """The rows that fill up the last strip repeat the last real one."""
        k, rows = self.k, self.strips * self.tile.strip

        def pack(row: Expr, start: Expr, width: int) -> None:
            source = minimum(self.row + row, self.gemm.rows.size - 1)
            for first in range(0, width, LANES):
                step = start + first + k.lane(min(width, LANES))
                value = self.gemm.load(0, self.batch, source, stretch.first + step)
                self.left.store(row * staggered(self.tile.depth) + step, value.to("f32"))

        if self.gemm.is_contiguous_in_depth(0):
            with k.loop(rows) as row:
                for start, width in k.strips(stretch.length, self.tile.run):
                    pack(row, start, width)
        else:
            # A gather works out its lanes' places in the depth once, for all the rows.
            for start, width in k.strips(stretch.length, LANES):
                with k.loop(rows) as row:
                    pack(row, start, width)

    def _multiply_pair(self, column: Expr, stretch: Stretch) -> None:
        k, panels = self.k, ceil_div(chunk(self.columns, column, PAIR), LANES)
        if self.right:
            with k.loop(panels) as panel:
                self._pack_right(column, panel, stretch)
        for together in panels_in_registers(k, panels):
            self._multiply(column, together, stretch)

    def _pack_right(self, column: Expr, panel: Expr, stretch: Stretch) -> None:
        k, size, lanes = self.k, self.gemm.readable(1), self.k.lane(LANES)
        start = self.column + column + panel * LANES

        def pack(columns: Expr) -> None:
            assert self.right
            # Several steps of quantized weights share a scale and a word.
            for first, count in k.strips(stretch.length, 8 if self.gemm.panel else 1):
                for step in (first + each for each in range(count)):
                    value = self.gemm.load(1, self.batch, columns, stretch.first + step)
                    self.right.store(step * PAIR + panel * LANES + lanes, value.to("f32"))

        is_whole = None if size % LANES == 0 else k.below(start + LANES - 1, size)
        with k.when(is_whole):
            if not self.gemm.panel and self.gemm.is_contiguous_in_depth(1):
                self._transpose_right(start, panel, stretch)
            else:
                pack(start + lanes)
        if is_whole is not None:
            with k.when(~is_whole):
                pack(minimum(start + lanes, size - 1))

    def _transpose_right(self, start: Expr, panel: Expr, stretch: Stretch) -> None:
        """A whole panel whose columns each lie in one piece, as those of a linear layer's weight do."""
        k, lanes = self.k, self.k.lane(_SQUARE)
        assert self.right
        with k.loop(LANES // _SQUARE, is_rolled=True) as part:
            columns, own = start + part * _SQUARE, panel * LANES + part * _SQUARE + lanes
            for first, count in k.strips(stretch.length, _SQUARE):
                step = stretch.first + first
                if count == 1:
                    steps = [self.gemm.load(1, self.batch, columns + lanes, step).to("f32")]
                else:
                    loaded = (
                        self.gemm.load(1, self.batch, columns + at, step + lanes) for at in range(count)
                    )
                    steps = transposed([each.to("f32").spread(count) for each in loaded])
                for at, value in enumerate(steps):
                    self.right.store((first + at) * PAIR + own, value)

    def _load_right(self, column: Expr, panel: Expr, stretch: Stretch, step: Expr) -> Value:
        if self.right:
            return self.right.load(step * PAIR + panel * LANES + self.k.lane(LANES))
        return self.gemm.load(1, self.batch, self._columns_of(column, panel), stretch.first + step).to("f32")

    def _columns_of(self, column: Expr, panel: Expr) -> Expr:
        return self.column + column + panel * LANES + self.k.lane(LANES)

    def _multiply(self, column: Expr, panels: Sequence[Expr], stretch: Stretch) -> None:
        k, tile, prefetcher = self.k, self.tile, self._lookahead(column, panels, stretch)
        left = partial(self._left_row, stretch=stretch)

        def right(panel: Expr, step: Expr) -> Value:
            return self._load_right(column, panel, stretch, step)

        for rows in strips_of_rows(k, self.rows, tile.strip, last_chunk(self.gemm.rows.size, tile.rows)):
            with k.when(k.holds([stretch.number + 1 - self.stretches])):
                self._prefetch_epilogue(rows, column, panels)
            registers = RegisterTile(k, rows, panels)
            ahead = prefetcher.after(ceil_div(rows[0], tile.strip) * (tile.depth // UNROLL))
            registers.sweep(stretch.length, left, right, ahead=ahead)
            self._keep(column, registers.totals, stretch)

    def _left_row(self, row: Expr, stretch: Stretch) -> Memory:
        """Only a dynamic size has a padded strip. The rows that fill it up repeat the last real one."""
        if not self.stored:
            return rebased(self.left, row * staggered(self.tile.depth))
        size, own = self.gemm.rows.size, self.row + row
        return self.stored.row(self.batch, own if size.constant else minimum(own, size - 1), stretch.first)

    def _prefetch_epilogue(self, rows: Sequence[Expr], column: Expr, panels: Sequence[Expr]) -> None:
        """Send for the lines of the results and of a residual, which the epilogue would wait for."""
        gemm = self.gemm
        for access in gemm.streamed:
            for row, panel in product(rows, panels):
                loops = gemm.output(self.batch, self.row + row, self.column + column + panel * LANES)
                prefetch(gemm.evaluator, access.tensor, gemm.offset_at(access.offset, loops))

    def _lookahead(self, column: Expr, panels: Sequence[Expr], stretch: Stretch) -> Prefetcher:
        gemm, tile = self.gemm, self.tile
        if tile.rows == tile.strip:
            # A single pass over the weights has no time to spare for the next ones.
            return Prefetcher()
        own = (self.column, self.columns)
        start, number = following(gemm, own, column // PAIR, stretch.number, self.stretches)
        columns, pace = [start + panel * LANES for panel in panels], pace_for(tile.rows // tile.strip)
        if gemm.rows.size.constant is None:
            pace = self.k.bind(self.k.index(pace_for(maximum(self.strips, 1))), pace_for(1))
        return Prefetcher.of(gemm, self.batch, columns, number * tile.depth, pace)

    def _accumulator_offset(self, row: Expr, column: Expr, lanes: int = LANES) -> Expr:
        return row * staggered(self.tile.columns) + column + self.k.lane(lanes)

    def _keep(self, column: Expr, totals: dict[tuple[Expr, Expr], Variable], stretch: Stretch) -> None:
        """Add the totals of some rows and panels to the accumulators."""
        places = {
            self._accumulator_offset(row, column + panel * LANES): each
            for (row, panel), each in totals.items()
        }
        if stretch.is_first is not None:
            with self.k.when(~stretch.is_first):
                for offset, total in places.items():
                    total.set(total.get() + self.accumulators.load(offset))
        for offset, total in places.items():
            self.accumulators.store(offset, total.get())

    def _write(self) -> None:
        self._write_columns(ZERO, self.column, self.columns)

    def _write_columns(self, own: Expr, column: Expr, count: Expr) -> None:
        """The accumulators from `own` on are the result's columns from `column` on."""
        k, gemm = self.k, self.gemm
        with k.loop(self.rows) as row:
            for start, width in vectors(k, count, gemm.columns.size):
                loops = gemm.output(self.batch, self.row + row, column + start + k.lane(width))
                total = self.accumulators.load(self._accumulator_offset(row, own + start, width))
                gemm.evaluator.finish_gemm(total, loops)
