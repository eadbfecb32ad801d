"""A work-item's part of a GEMM on a CPU. It packs what fits its caches, and multiplies in registers."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.compiler.codegen.schedules.common.gemm import Corner, Gemm
from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.compiler.codegen.schedules.cpu.tiles import CpuTile
from xpuc.compiler.codegen.schedules.cpu.vectors import (
    LANES,
    PAIR,
    VECTOR,
    Prefetcher,
    RegisterTile,
    chunk,
    following,
    pace_for,
    panels_in_registers,
    staggered,
    strips_of_rows,
    vectors,
)
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import Memory, private_memory, rebased
from xpuc.ir.expr import ZERO, Expr, ceil_div, maximum, minimum, variable
from xpuc.ir.ops import element_of, producer
from xpuc.ir.shapes import Shapes
from xpuc.ir.views import is_view

_UNROLL = 2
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
        loops = gemm.dispatch.loops
        return self.offset.substitute(
            {each: at for dim, at in place.items() for each in loops[dim].variables}
        )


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
        with k.loop(self.stretches) as number:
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
        with self.k.loop(ceil_div(self.columns, PAIR)) as pair:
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
            pack(start + lanes)
        if is_whole is not None:
            with k.when(~is_whole):
                pack(minimum(start + lanes, size - 1))

    def _load_right(self, column: Expr, panel: Expr, stretch: Stretch, step: Expr) -> Value:
        if self.right:
            return self.right.load(step * PAIR + panel * LANES + self.k.lane(LANES))
        return self.gemm.load(1, self.batch, self._columns_of(column, panel), stretch.first + step).to("f32")

    def _columns_of(self, column: Expr, panel: Expr) -> Expr:
        return self.column + column + panel * LANES + self.k.lane(LANES)

    def _multiply(self, column: Expr, panels: Sequence[Expr], stretch: Stretch) -> None:
        k, last = self.k, self.gemm.rows.size - 1
        in_place: dict[Expr, Memory] = {}

        def left(row: Expr, step: Expr) -> Value:
            if in_place:
                return in_place[row].load(step)
            return self.left.load(row * staggered(self.tile.depth) + step)

        def right(panel: Expr, step: Expr) -> Value:
            return self._load_right(column, panel, stretch, step)

        # A shorter last strip is more code, which only the usual case gets.
        rest = (self.gemm.rows.size.constant or 0) % self.tile.strip if len(panels) > 1 else 0
        unroll = _UNROLL if divides(_UNROLL, self.gemm.depth.size) else 1
        prefetcher = self._lookahead(column, panels, stretch, unroll)
        for rows in strips_of_rows(k, self.rows, self.tile.strip, rest):
            ahead = prefetcher.after(rows[0] // self.tile.strip * (self.tile.depth // unroll))
            if self.stored:
                for row in rows:
                    in_place[row] = self.stored.row(self.batch, minimum(self.row + row, last), stretch.first)
            registers = RegisterTile(k, rows, panels)
            with k.loop(stretch.length // unroll) as step:
                registers.add([step * unroll + each for each in range(unroll)], left, right)
                ahead.request(step)
            self._keep(column, registers.totals, stretch)

    def _lookahead(self, column: Expr, panels: Sequence[Expr], stretch: Stretch, unroll: int) -> Prefetcher:
        gemm, tile = self.gemm, self.tile
        if tile.rows == tile.strip:
            # A single pass over the weights has no time to spare for the next ones.
            return Prefetcher()
        own = (self.column, self.columns)
        start, number = following(gemm, own, column // PAIR, stretch.number, self.stretches)
        columns, pace = [start + panel * LANES for panel in panels], pace_for(unroll, tile.rows // tile.strip)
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
