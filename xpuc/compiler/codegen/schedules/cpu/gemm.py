"""Contractions on a CPU: a work-item packs blocks that fit its caches, and multiplies them in registers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.epilogue import Corner
from xpuc.compiler.codegen.schedules.common.gemm import Contraction, add_run, is_thin
from xpuc.compiler.codegen.schedules.common.space import Space, divides
from xpuc.compiler.codegen.schedules.common.windows import Convolution
from xpuc.compiler.codegen.schedules.cpu.direct_convolution import PatchTile
from xpuc.compiler.codegen.schedules.cpu.prefetch import Lookahead, following, pace_for
from xpuc.compiler.codegen.schedules.cpu.stored_rows import StoredRows
from xpuc.compiler.codegen.schedules.cpu.vectors import (
    LANES,
    PAIR,
    VECTOR,
    RegisterTile,
    chunk,
    is_too_coarse,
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
from xpuc.compiler.codegen.spirv.memory import Memory, private_memory
from xpuc.ir.expr import Expr, ceil_div, maximum, minimum
from xpuc.targets.profiles import Target

_MOST_ROWS, _MOST_COLUMNS, _MOST_DEPTH = 144, 256, 256
"""Two panels of the right operand stay in the first cache, and the blocks of the others in the second."""
_FEW_WEIGHTS = 2**14
_UNROLL = 2
_THIN_DEPTH, _THIN_UNROLL, _THIN_SUMS = 2048, 16, 4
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
    def ranked(contraction: Contraction, target: Target) -> list["CpuTile"]:
        """The one that suits most caches, and its neighbours."""
        first = CpuTile.choose(contraction, target)
        if is_thin(contraction.dispatch):
            return [first]
        units = {"rows": first.strip, "columns": PAIR, "depth": first.run}
        return [first] + [
            replace(first, **{side: share(2 * getattr(first, side), parts, unit)})
            for side, unit in units.items()
            for parts in (4, 1)
        ]

    @staticmethod
    def choose(contraction: Contraction, target: Target) -> "CpuTile":
        spaces = (contraction.batch, contraction.rows, contraction.columns, contraction.depth)
        batch, rows, columns, depth = (max(space.size.typical, 1) for space in spaces)
        channels = Space(contraction.dispatch, contraction.depth.dims[-1:]).size
        narrow = widest_in(channels) if len(contraction.depth.dims) > 1 else 1
        run = next((run for run in (64, 32) if divides(run, channels)), narrow if narrow > 1 else LANES)
        if is_thin(contraction.dispatch):
            strip = contraction.most_rows
            panels = _THIN_SUMS // strip
            while panels > 2 and is_too_coarse(batch * -(-columns // (panels * LANES)), target):
                panels -= 1
            return CpuTile(strip, panels * LANES, share(depth, -(-depth // _THIN_DEPTH), run), strip, run)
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


def emit_cpu_contraction(kernel: Kernel, evaluator: Evaluator) -> str:
    contraction = Contraction(evaluator)
    thin, k = is_thin(evaluator.dispatch), kernel.k
    tiles: list[WinogradTile | PatchTile | CpuTile] = []
    if convolution := None if thin else Convolution.of(contraction):
        tiles += [*WinogradTile.ranked(convolution, k.target), *PatchTile.ranked(convolution, k.target)]
    tile = kernel.choose(contraction.problem, tiles + CpuTile.ranked(contraction, k.target))
    if not isinstance(tile, CpuTile):
        assert convolution
        tile.emit(kernel, convolution)
        return f"contraction {tile}"

    row_blocks = ceil_div(contraction.rows.size, tile.rows)
    pairs = None if thin else _pairs_at_run_time(contraction, tile, row_blocks, k.target)
    column_blocks = ceil_div(contraction.columns.size, tile.columns if pairs is None else pairs * PAIR)
    item, _ = kernel.grid(contraction.batch.size * row_blocks * column_blocks)
    row, batch = item // column_blocks % row_blocks, item // column_blocks // row_blocks
    across = item % column_blocks
    if pairs is None:
        column = across * tile.columns
        columns = chunk(contraction.columns.size, column, tile.columns)
    else:
        last_pair = ceil_div(contraction.columns.size, PAIR) - 1
        row, column = k.bind(k.index(row), row_blocks - 1), k.bind(k.index(across * pairs), last_pair) * PAIR
        columns = minimum(
            contraction.columns.size - column, k.bind(k.index(pairs), tile.columns // PAIR) * PAIR
        )
    row *= tile.rows
    if thin:
        _ThinBlock(contraction, tile, (batch, row, column), columns).emit()
        return f"matrix-vector {tile.rows}x{tile.columns}"
    band, stored = _band_of(contraction, tile), StoredRows.of(contraction, kernel)
    with k.loop(ceil_div(chunk(contraction.rows.size, row, tile.rows), band)) as number:
        corner = (batch, row + number * band, column)
        _Block(contraction, replace(tile, rows=band), corner, columns, stored).emit()
    return f"contraction {tile}"


def _band_of(contraction: Contraction, tile: CpuTile) -> int:
    """Rows to finish at a time. With few weights, a strip's sums need never leave the first cache."""
    is_ready = contraction.panel == LANES and contraction.is_stored
    weights = contraction.depth.size.typical * tile.columns
    return tile.strip if is_ready and weights <= _FEW_WEIGHTS else tile.rows


def _pairs_at_run_time(
    contraction: Contraction, tile: CpuTile, row_blocks: Expr, target: Target
) -> Expr | None:
    """A block's width in pairs of panels, if a call with few rows needs narrower blocks to fill the cores."""
    others, widest = contraction.batch.size * row_blocks, tile.columns // PAIR
    if others.constant is not None or (columns := contraction.columns.size.constant) is None:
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


class _Block:
    """One work-item's part of the result."""

    def __init__(
        self,
        contraction: Contraction,
        tile: CpuTile,
        corner: Corner,
        columns: Expr,
        stored: StoredRows | None = None,
    ) -> None:
        k = contraction.evaluator.k
        self.contraction, self.tile, self.k, self.stored = contraction, tile, k, stored
        self.batch, self.row, self.column = corner
        self.rows, self.columns = chunk(contraction.rows.size, self.row, tile.rows), columns
        self.strips = ceil_div(self.rows, tile.strip)
        self.stretches = maximum(ceil_div(contraction.depth.size, tile.depth), 1)
        self.left = private_memory(k, VECTOR, 1 if stored else tile.rows * staggered(tile.depth))
        self.sums = private_memory(k, VECTOR, tile.rows * staggered(tile.columns))
        is_ready = contraction.panel == LANES and (contraction.is_stored or tile.rows == tile.strip)
        self.right = None if is_ready else private_memory(k, VECTOR, tile.depth * PAIR)
        """Room for two panels. Weights need none, unless several strips would each have to expand them."""

    def emit(self) -> None:
        k, size = self.k, self.contraction.depth.size
        with k.loop(self.stretches) as number:
            first = number * self.tile.depth
            # An empty depth gets a stretch too, which makes the sums zero.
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
            source = minimum(self.row + row, self.contraction.rows.size - 1)
            for first in range(0, width, LANES):
                step = start + first + k.lane(min(width, LANES))
                value = self.contraction.load(0, self.batch, source, stretch.first + step)
                self.left.store(row * staggered(self.tile.depth) + step, value.to("f32"))

        if self.contraction.is_contiguous_in_depth(0):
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
        k, size, lanes = self.k, self.contraction.readable(1), self.k.lane(LANES)
        start = self.column + column + panel * LANES

        def pack(columns: Expr) -> None:
            assert self.right
            # Several steps of quantized weights share a scale, and two a byte.
            for first, count in k.strips(stretch.length, 4 if self.contraction.panel else 1):
                for step in (first + each for each in range(count)):
                    value = self.contraction.load(1, self.batch, columns, stretch.first + step)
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
        return self.contraction.load(1, self.batch, self.column + column + within, stretch.first + step).to(
            "f32"
        )

    def _multiply(self, column: Expr, panels: Sequence[Expr], stretch: _Stretch) -> None:
        k, last = self.k, self.contraction.rows.size - 1
        in_place: dict[Expr, Memory] = {}

        def left(row: Expr, step: Expr) -> Value:
            if in_place:
                return in_place[row].load(step)
            return self.left.load(row * staggered(self.tile.depth) + step)

        def right(panel: Expr, step: Expr) -> Value:
            return self._load_right(column, panel, stretch, step)

        # A shorter last strip is more code, which only the usual case gets.
        rest = (self.contraction.rows.size.constant or 0) % self.tile.strip if len(panels) > 1 else 0
        unroll = _UNROLL if divides(_UNROLL, self.contraction.depth.size) else 1
        lookahead = self._lookahead(column, panels, stretch, unroll)
        for rows in strips_of_rows(k, self.rows, self.tile.strip, rest):
            ahead = lookahead.after(rows[0] // self.tile.strip * (self.tile.depth // unroll))
            if self.stored:
                for row in rows:
                    in_place[row] = self.stored.row(self.batch, minimum(self.row + row, last), stretch.first)
            registers = RegisterTile(k, rows, panels)
            with k.loop(stretch.length // unroll) as step:
                registers.add([step * unroll + each for each in range(unroll)], left, right)
                ahead.request(step)
            totals = registers.totals.items()
            self._keep(
                {self._sum_offset(row, column + panel * LANES): each for (row, panel), each in totals},
                stretch,
            )

    def _lookahead(self, column: Expr, panels: Sequence[Expr], stretch: _Stretch, unroll: int) -> Lookahead:
        contraction, tile = self.contraction, self.tile
        if tile.rows == tile.strip:
            # A single pass over the weights has no time to spare for the next ones.
            return Lookahead()
        own = (self.column, self.columns)
        start, number = following(contraction, own, column // PAIR, stretch.number, self.stretches)
        columns, pace = [start + panel * LANES for panel in panels], pace_for(unroll, tile.rows // tile.strip)
        return Lookahead.of(contraction, self.batch, columns, number * tile.depth, pace)

    def _sum_offset(self, row: Expr, column: Expr, lanes: int = LANES) -> Expr:
        return row * staggered(self.tile.columns) + column + self.k.lane(lanes)

    def _keep(self, totals: dict[Expr, Variable], stretch: _Stretch) -> None:
        if stretch.is_first is not None:
            with self.k.when(~stretch.is_first):
                for offset, total in totals.items():
                    total.set(total.get() + self.sums.load(offset))
        for offset, total in totals.items():
            self.sums.store(offset, total.get())

    def _write(self) -> None:
        k, contraction = self.k, self.contraction
        with k.loop(self.rows) as row:
            for start, width in vectors(k, self.columns, contraction.columns.size):
                loops = contraction.output(self.batch, self.row + row, self.column + start + k.lane(width))
                contraction.evaluator.finish_contraction(
                    self.sums.load(self._sum_offset(row, start, width)), loops
                )


class _ThinBlock(_Block):
    """A few rows, whose sums all stay in registers while the weights stream past once."""

    def _multiply_columns(self, stretch: _Stretch) -> None:
        k, contraction, rows = self.k, self.contraction, range(self.tile.rows)
        zero = k.constant(0, VECTOR)
        totals = {column: [Variable(zero) for _ in rows] for column in range(0, self.tile.columns, LANES)}
        last = contraction.readable(1) // LANES - 1
        for start, count in k.strips(stretch.length, _THIN_UNROLL):
            steps = [start + each for each in range(count)]
            lefts = [
                [self.left.load(row * staggered(self.tile.depth) + step) for step in steps] for row in rows
            ]
            for column, own in totals.items():
                # Spare panels repeat the last one.
                panel = k.bind(k.index(minimum((self.column + column) // LANES, last)), last)
                depths = [stretch.first + step for step in steps]
                rights, scale = contraction.load_run(self.batch, panel * LANES + k.lane(LANES), depths)
                for left, total in zip(lefts, own, strict=True):
                    total.set(add_run(total.get(), left, rights, scale))
        self._keep(
            {
                self._sum_offset(Expr.of(row), Expr.of(at)): own[row]
                for at, own in totals.items()
                for row in rows
            },
            stretch,
        )
