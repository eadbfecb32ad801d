"""GEMMs on a CPU: a work-item packs blocks that fit its caches, and multiplies them in registers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_mlir import ir

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.gemm import Corner, Gemm, add_run, is_gemv
from xpuc.compiler.codegen.schedules.common.space import Space, divides
from xpuc.compiler.codegen.schedules.common.windows import Convolution
from xpuc.compiler.codegen.schedules.cpu.direct_convolution import DirectTile
from xpuc.compiler.codegen.schedules.cpu.vectors import (
    LANES,
    PAIR,
    VECTOR,
    Prefetcher,
    RegisterTile,
    chunk,
    following,
    is_too_coarse,
    pace_for,
    panels_in_registers,
    share,
    staggered,
    strip_for,
    strips_of_rows,
    vectors,
    widest_in,
)
from xpuc.compiler.codegen.schedules.cpu.winograd import WinogradTile
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import Memory, private_memory, rebased
from xpuc.ir.expr import ZERO, Expr, ceil_div, maximum, minimum, variable
from xpuc.ir.ops import element_of, producer
from xpuc.ir.shapes import Shapes
from xpuc.ir.views import is_view
from xpuc.targets.profiles import Target

_MOST_ROWS, _MOST_COLUMNS, _MOST_DEPTH = 144, 256, 256
"""Two panels of the right operand stay in the first cache, and the blocks of the others in the second."""
_FEW_WEIGHTS = 2**14
_UNROLL = 2
_CONFLICTING_STRIDE = 2048
"""Rows that lie a multiple of this apart evict one another from the second cache."""
_GEMV_DEPTH, _GEMV_UNROLL, _GEMV_ACCUMULATORS = 2048, 16, 4
"""With few rows, several panels are read at once: a single stream would wait at the start of each page."""


@dataclass(frozen=True)
class CpuTile:
    rows: int
    columns: int
    depth: int
    strip: int
    """Rows in registers at once."""
    run: int
    """Steps of the depth that are packed at once. A convolution finds their pixel once for all."""

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}, {self.strip} rows in registers"

    @staticmethod
    def ranked(gemm: Gemm, target: Target) -> list["CpuTile"]:
        """The one that suits most caches, and its neighbours."""
        first = CpuTile.choose(gemm, target)
        if is_gemv(gemm.dispatch):
            return [first]
        units = {"rows": first.strip, "columns": PAIR, "depth": first.run}
        return [first] + [
            replace(first, **{side: share(2 * getattr(first, side), parts, unit)})
            for side, unit in units.items()
            for parts in (4, 1)
        ]

    @staticmethod
    def choose(gemm: Gemm, target: Target) -> "CpuTile":
        spaces = (gemm.batch, gemm.rows, gemm.columns, gemm.depth)
        batch, rows, columns, depth = (max(space.size.typical, 1) for space in spaces)
        channels = Space(gemm.dispatch, gemm.depth.dims[-1:]).size
        narrow = widest_in(channels) if len(gemm.depth.dims) > 1 else 1
        run = next((run for run in (64, 32) if divides(run, channels)), narrow if narrow > 1 else LANES)
        if is_gemv(gemm.dispatch):
            strip = gemm.most_rows
            panels = _GEMV_ACCUMULATORS // strip
            while panels > 2 and is_too_coarse(batch * -(-columns // (panels * LANES)), target):
                panels -= 1
            return CpuTile(strip, panels * LANES, share(depth, -(-depth // _GEMV_DEPTH), run), strip, run)
        strip = strip_for(rows)
        row_blocks, column_blocks = -(-rows // _MOST_ROWS), -(-columns // _MOST_COLUMNS)
        while is_too_coarse(batch * row_blocks * column_blocks, target):
            if columns > 64 * column_blocks and columns * row_blocks >= rows * column_blocks:
                column_blocks += 1
            elif rows > 48 * row_blocks:
                row_blocks += 1
            else:
                break
        return CpuTile(
            share(rows, row_blocks, strip),
            share(columns, column_blocks, PAIR),
            share(depth, -(-depth // _MOST_DEPTH), run),
            strip,
            run,
        )


def emit_cpu_gemm(kernel: Kernel, evaluator: Evaluator) -> str:
    gemm = Gemm(evaluator)
    gemv, k = is_gemv(evaluator.dispatch), kernel.k
    tiles: list[WinogradTile | DirectTile | CpuTile] = []
    if convolution := None if gemv else Convolution.of(gemm):
        tiles += [*WinogradTile.ranked(convolution, k.target), *DirectTile.ranked(convolution, k.target)]
    tile = kernel.choose(gemm.problem, tiles + CpuTile.ranked(gemm, k.target))
    if not isinstance(tile, CpuTile):
        assert convolution
        tile.emit(kernel, convolution)
        return f"GEMM {tile}"

    row_blocks = ceil_div(gemm.rows.size, tile.rows)
    pairs = None if gemv else _pairs_at_run_time(gemm, tile, row_blocks, k.target)
    column_blocks = ceil_div(gemm.columns.size, tile.columns if pairs is None else pairs * PAIR)
    item, _ = kernel.grid(gemm.batch.size * row_blocks * column_blocks)
    row, batch = item // column_blocks % row_blocks, item // column_blocks // row_blocks
    across = item % column_blocks
    if pairs is None:
        column = across * tile.columns
        columns = chunk(gemm.columns.size, column, tile.columns)
    else:
        last_pair = ceil_div(gemm.columns.size, PAIR) - 1
        row, column = k.bind(k.index(row), row_blocks - 1), k.bind(k.index(across * pairs), last_pair) * PAIR
        columns = minimum(gemm.columns.size - column, k.bind(k.index(pairs), tile.columns // PAIR) * PAIR)
    row *= tile.rows
    if gemv:
        _GemvBlock(gemm, tile, (batch, row, column), columns).emit()
        return f"GEMV {tile.rows}x{tile.columns}"
    band, stored = _band_of(gemm, tile), _StoredRows.of(gemm, kernel)
    with k.loop(ceil_div(chunk(gemm.rows.size, row, tile.rows), band)) as number:
        corner = (batch, row + number * band, column)
        _Block(gemm, replace(tile, rows=band), corner, columns, stored).emit()
    return f"GEMM {tile}"


def _band_of(gemm: Gemm, tile: CpuTile) -> int:
    """Rows to finish at a time. With few weights, a strip's accumulators need never leave the first cache."""
    is_ready = gemm.panel == LANES and gemm.is_stored
    weights = gemm.depth.size.typical * tile.columns
    return tile.strip if is_ready and weights <= _FEW_WEIGHTS else tile.rows


def _pairs_at_run_time(gemm: Gemm, tile: CpuTile, row_blocks: Expr, target: Target) -> Expr | None:
    """A block's width in pairs of panels, if a call with few rows needs narrower blocks to fill the cores."""
    others, widest = gemm.batch.size * row_blocks, tile.columns // PAIR
    if others.constant is not None or (columns := gemm.columns.size.constant) is None:
        return None
    narrowest = max(columns // (PAIR * target.compute_units), 2)
    pairs = minimum(maximum(others, 1) * narrowest, widest)
    return None if pairs == widest else pairs


@dataclass(frozen=True)
class _Stretch:
    """The part of the depth that is in the caches."""

    number: Expr
    first: Expr
    length: Expr
    is_first: Value | None
    """None if it is the only one."""


@dataclass(frozen=True)
class _StoredRows:
    """A left operand whose rows already lie in memory as they would be packed."""

    gemm: Gemm
    buffer: Memory
    offset: Expr
    """In terms of the domain's loops."""

    @staticmethod
    def of(gemm: Gemm, kernel: Kernel) -> "_StoredRows | None":
        dispatch, operand = gemm.dispatch, gemm.generic.operands[0]
        if element_of(operand) != "f32" or not _only_shows_a_buffer(operand, dispatch.shapes):
            return None
        (load,) = dispatch.operand_loads(0)
        rows = _StoredRows(gemm, kernel.buffers[load.tensor.arg_number], load.offset)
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


class _Block:
    """One work-item's part of the result."""

    def __init__(
        self,
        gemm: Gemm,
        tile: CpuTile,
        corner: Corner,
        columns: Expr,
        stored: _StoredRows | None = None,
    ) -> None:
        k = gemm.evaluator.k
        self.gemm, self.tile, self.k, self.stored = gemm, tile, k, stored
        self.batch, self.row, self.column = corner
        self.rows, self.columns = chunk(gemm.rows.size, self.row, tile.rows), columns
        self.strips = ceil_div(self.rows, tile.strip)
        self.stretches = maximum(ceil_div(gemm.depth.size, tile.depth), 1)
        self.left = private_memory(k, VECTOR, 1 if stored else tile.rows * staggered(tile.depth))
        self.accumulators = private_memory(k, VECTOR, tile.rows * staggered(tile.columns))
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
            stretch = _Stretch(number, first, length, k.below(number, 1))
            if not self.stored:
                self._pack_left(stretch)
            self._multiply_columns(stretch)
        self._write()

    def _multiply_columns(self, stretch: _Stretch) -> None:
        with self.k.loop(ceil_div(self.columns, PAIR)) as pair:
            self._multiply_pair(pair * PAIR, stretch)

    def _pack_left(self, stretch: _Stretch) -> None:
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

    def _multiply_pair(self, column: Expr, stretch: _Stretch) -> None:
        k, panels = self.k, ceil_div(chunk(self.columns, column, PAIR), LANES)
        if self.right:
            with k.loop(panels) as panel:
                self._pack_right(column, panel, stretch)
        for together in panels_in_registers(k, panels):
            self._multiply(column, together, stretch)

    def _pack_right(self, column: Expr, panel: Expr, stretch: _Stretch) -> None:
        k, size, lanes = self.k, self.gemm.readable(1), self.k.lane(LANES)
        start = self.column + column + panel * LANES

        def pack(columns: Expr) -> None:
            assert self.right
            # Several steps of quantized weights share a scale, and two a byte.
            for first, count in k.strips(stretch.length, 4 if self.gemm.panel else 1):
                for step in (first + each for each in range(count)):
                    value = self.gemm.load(1, self.batch, columns, stretch.first + step)
                    self.right.store(step * PAIR + panel * LANES + lanes, value.to("f32"))

        is_whole = None if size % LANES == 0 else k.below(start + LANES - 1, size)
        with k.when(is_whole):
            pack(start + lanes)
        if is_whole is not None:
            with k.when(~is_whole):
                pack(minimum(start + lanes, size - 1))

    def _load_right(self, column: Expr, panel: Expr, stretch: _Stretch, step: Expr) -> Value:
        within = panel * LANES + self.k.lane(LANES)
        if self.right:
            return self.right.load(step * PAIR + within)
        return self.gemm.load(1, self.batch, self.column + column + within, stretch.first + step).to("f32")

    def _multiply(self, column: Expr, panels: Sequence[Expr], stretch: _Stretch) -> None:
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
            totals = registers.totals.items()
            self._keep(
                {
                    self._accumulator_offset(row, column + panel * LANES): each
                    for (row, panel), each in totals
                },
                stretch,
            )

    def _lookahead(self, column: Expr, panels: Sequence[Expr], stretch: _Stretch, unroll: int) -> Prefetcher:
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

    def _keep(self, totals: dict[Expr, Variable], stretch: _Stretch) -> None:
        if stretch.is_first is not None:
            with self.k.when(~stretch.is_first):
                for offset, total in totals.items():
                    total.set(total.get() + self.accumulators.load(offset))
        for offset, total in totals.items():
            self.accumulators.store(offset, total.get())

    def _write(self) -> None:
        k, gemm = self.k, self.gemm
        with k.loop(self.rows) as row:
            for start, width in vectors(k, self.columns, gemm.columns.size):
                loops = gemm.output(self.batch, self.row + row, self.column + start + k.lane(width))
                gemm.evaluator.finish_gemm(
                    self.accumulators.load(self._accumulator_offset(row, start, width)), loops
                )


class _GemvBlock(_Block):
    """A few rows, whose accumulators all stay in registers while the weights stream past once."""

    def _multiply_columns(self, stretch: _Stretch) -> None:
        k, gemm, rows = self.k, self.gemm, range(self.tile.rows)
        zero = k.constant(0, VECTOR)
        totals = {column: [Variable(zero) for _ in rows] for column in range(0, self.tile.columns, LANES)}
        last = gemm.readable(1) // LANES - 1
        for start, count in k.strips(stretch.length, _GEMV_UNROLL):
            steps = [start + each for each in range(count)]
            lefts = [
                [self.left.load(row * staggered(self.tile.depth) + step) for step in steps] for row in rows
            ]
            for column, own in totals.items():
                # Spare panels repeat the last one.
                panel = k.bind(k.index(minimum((self.column + column) // LANES, last)), last)
                depths = [stretch.first + step for step in steps]
                rights, scale = gemm.load_run(self.batch, panel * LANES + k.lane(LANES), depths)
                for left, total in zip(lefts, own, strict=True):
                    total.set(add_run(total.get(), left, rights, scale))
        self._keep(
            {
                self._accumulator_offset(Expr.of(row), Expr.of(at)): own[row]
                for at, own in totals.items()
                for row in rows
            },
            stretch,
        )
