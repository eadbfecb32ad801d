"""3x3 convolutions on a CPU by Winograd's F(2x2, 3x3): 16 products for a square of 2x2 results, not 36.

A square's 4x4 pixels and each filter are turned into 16 *terms*, by sums and halves. Each term is a plain
matrix product over the channels, and each result a sum of nine of these. A work-item transforms both operands
as it packs them, so filters take no more memory than usual, and may change between calls.

No result depends on a pixel outside its own window, which is not so with larger squares.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product as combinations

from xpuc.compiler.codegen.math.floats import is_finite
from xpuc.compiler.codegen.schedules.common.space import Place
from xpuc.compiler.codegen.schedules.common.windows import Convolution
from xpuc.compiler.codegen.schedules.cpu.vectors import (
    LANES,
    PAIR,
    UNROLL,
    VECTOR,
    Prefetcher,
    RegisterTile,
    chunk,
    following,
    is_too_coarse,
    last_chunk,
    pace_for,
    panels_in_registers,
    share,
    staggered,
    strip_for,
    strips_of_rows,
    vectors,
    widest_in,
)
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import Memory, private_memory, rebased
from xpuc.ir.expr import Expr, ceil_div, delinearize, minimum, product
from xpuc.targets.profiles import Target

_TERMS = 16
_MOST_SQUARES, _MOST_COLUMNS, _MOST_CHANNELS = 72, 256, 64
"""All the terms of both operands stay in the second cache."""
_FILTER_COST, _IMAGE_COST, _SUM_COST = 8, 8, 4
"""Of packing a term of a filter or of an image, and of adding one to its results, in multiply-adds."""


@dataclass(frozen=True)
class WinogradTile:
    squares: int
    columns: int
    channels: int
    strip: int

    def __str__(self) -> str:
        return f"{self.squares}x{self.columns}x{self.channels} by Winograd, {self.strip} rows in registers"

    @staticmethod
    def ranked(convolution: Convolution, target: Target) -> list["WinogradTile"]:
        """None unless it is faster than the plain product."""
        gemm, channels = convolution.gemm, convolution.channels.size.constant
        windows = [(axis.taps, axis.stride, axis.dilation) for axis in convolution.axes]
        if windows != [(3, 1, 1)] * 2 or gemm.panel != LANES or not channels:
            return []
        squares = max(product(_squares_of(convolution)).typical, 1)
        batch, columns = (max(space.size.typical, 1) for space in (gemm.batch, gemm.columns))
        row_blocks, column_blocks = -(-squares // _MOST_SQUARES), -(-columns // _MOST_COLUMNS)
        while is_too_coarse(batch * row_blocks * column_blocks, target):
            can_narrow, can_shorten = columns > 64 * column_blocks, squares > 56 * row_blocks
            if can_narrow and (not can_shorten or columns * row_blocks >= 2 * squares * column_blocks):
                column_blocks += 1
            elif can_shorten:
                row_blocks += 1
            else:
                break
        strip = strip_for(squares)
        tile = WinogradTile(
            share(squares, row_blocks, strip),
            share(columns, column_blocks, PAIR),
            share(channels, -(-channels // _MOST_CHANNELS), LANES),
            strip,
        )
        # Channels that fill no vector are packed a few at a time.
        packings = channels // LANES + channels % LANES // widest_in(Expr.of(channels))
        overhead = (
            _FILTER_COST / min(tile.squares, squares)
            + _IMAGE_COST * packings * LANES / channels / min(tile.columns, columns)
            + _SUM_COST / min(tile.channels, channels)
        )
        is_faster = _TERMS * squares * (1 + overhead) < 9 * gemm.rows.size.typical
        return [tile] if is_faster and channels >= LANES else []

    def emit(self, kernel: Kernel, convolution: Convolution) -> None:
        gemm = convolution.gemm
        blocks = (
            gemm.batch.size,
            ceil_div(product(_squares_of(convolution)), self.squares),
            ceil_div(gemm.columns.size, self.columns),
        )
        batch, down, across = delinearize(kernel.grid(product(blocks))[0], blocks)
        _Block(convolution, self, batch, down * self.squares, across * self.columns).emit()


def _squares_of(convolution: Convolution) -> list[Expr]:
    return [convolution.images.size, *(ceil_div(extent, 2) for extent in convolution.pixels)]


def _image_terms(pixels: Sequence[Value]) -> list[Value]:
    a, b, c, d = pixels
    return [a - c, b + c, c - b, d - b]


def _filter_terms(taps: Sequence[Value]) -> list[Value]:
    a, b, c = taps
    ends = (a + c) * 0.5
    return [a, b.fma(0.5, ends), b.fma(-0.5, ends), c]


def _both_ways(transform: Callable[[Sequence[Value]], list[Value]], grid: list[list[Value]]) -> list[Value]:
    """Down the columns and then along the rows. The terms come row by row."""
    columns = [transform(column) for column in zip(*grid, strict=True)]
    return [term for row in zip(*columns, strict=True) for term in transform(row)]


class _Block:
    """One work-item's squares and columns."""

    def __init__(
        self, convolution: Convolution, tile: WinogradTile, batch: Expr, first: Expr, column: Expr
    ) -> None:
        gemm = convolution.gemm
        self.convolution, self.tile, self.k = convolution, tile, gemm.evaluator.k
        self.group, self.first, self.column = gemm.batch.at(batch), first, column
        self.batch, self.grid = batch, _squares_of(convolution)
        self.squares = chunk(product(self.grid), first, tile.squares)
        self.columns = chunk(gemm.columns.size, column, tile.columns)
        self.left_plane, self.right_plane = (
            staggered(tile.squares * tile.channels),
            staggered(tile.channels * PAIR),
        )
        self.left = private_memory(self.k, VECTOR, _TERMS * self.left_plane)
        self.right = private_memory(self.k, VECTOR, _TERMS * self.right_plane)
        self.accumulators = private_memory(self.k, VECTOR, 4 * tile.squares * tile.columns)

    def emit(self) -> None:
        k, tile, channels = self.k, self.tile, self.convolution.channels.size
        with k.loop(4 * tile.squares * tile.columns // LANES) as line:
            self.accumulators.store(line * LANES + k.lane(LANES), k.constant(0, VECTOR))
        with k.loop(ceil_div(channels, tile.channels), is_rolled=True) as number:
            first, count = number * tile.channels, chunk(channels, number * tile.channels, tile.channels)
            self._pack_image(first, count)
            with k.loop(ceil_div(self.columns, PAIR), is_rolled=True) as pair:
                panels = ceil_div(chunk(self.columns, pair * PAIR, PAIR), LANES)
                self._pack_filters(pair, panels, first, count)
                for together in panels_in_registers(k, panels):
                    with k.loop(_TERMS, is_rolled=True) as term:
                        prefetcher = self._lookahead(term, pair, together, number)
                        self._multiply(term, pair, together, count, prefetcher)
        self._write()

    def _square(self, number: Expr) -> tuple[Place, Expr, Expr]:
        """Its group and image, and its first pixel. Those that fill up the last strip repeat the last one."""
        k, last = self.k, product(self.grid) - 1
        place = delinearize(minimum(self.first + number, last), self.grid)
        image, y, x = (k.bind(k.index(at), extent - 1) for at, extent in zip(place, self.grid, strict=True))
        return self.group | self.convolution.images.at(image), 2 * y, 2 * x

    def _pack_image(self, first: Expr, count: Expr) -> None:
        k, convolution = self.k, self.convolution
        with k.loop(ceil_div(self.squares, self.tile.strip) * self.tile.strip) as square:
            outer, y, x = self._square(square)
            for start, width in vectors(k, count, convolution.channels.size):
                own = start + k.lane(width)
                pixels = [
                    [convolution.image(outer, (y + i, x + j), first + own) for j in range(4)]
                    for i in range(4)
                ]
                for term, value in enumerate(_both_ways(_image_terms, pixels)):
                    self.left.store(term * self.left_plane + square * self.tile.channels + own, value)

    def _pack_filters(self, pair: Expr, panels: Expr, first: Expr, count: Expr) -> None:
        k, sides = self.k, [Expr.of(tap) for tap in range(3)]
        with k.loop(panels) as panel, k.loop(count) as step:
            own = panel * LANES + k.lane(LANES)
            column = self.column + pair * PAIR + own
            taps = [
                [self.convolution.filter(self.group, column, (i, j), first + step) for j in sides]
                for i in sides
            ]
            for term, value in enumerate(_both_ways(_filter_terms, taps)):
                self.right.store(term * self.right_plane + step * PAIR + own, value)

    def _lookahead(self, term: Expr, pair: Expr, panels: Sequence[Expr], stretch: Expr) -> Prefetcher:
        """Two terms share a tap of the next filters, which leaves only the ninth to be waited for."""
        gemm, tile, channels = self.convolution.gemm, self.tile, self.convolution.channels.size
        own, stretches = (self.column, self.columns), ceil_div(channels, tile.channels)
        start, number = following(gemm, own, pair, stretch, stretches)
        columns, strips = [start + panel * LANES for panel in panels], tile.squares // tile.strip
        first, pace = term // 2 * channels + number * tile.channels, pace_for(2 * strips)
        prefetcher = Prefetcher.of(gemm, self.batch, columns, first, pace)
        return prefetcher.after(term % 2 * strips * (tile.channels // UNROLL))

    def _multiply(
        self, term: Expr, pair: Expr, panels: Sequence[Expr], count: Expr, prefetcher: Prefetcher
    ) -> None:
        k, tile = self.k, self.tile

        def left(square: Expr) -> Memory:
            return rebased(self.left, term * self.left_plane + square * tile.channels)

        def right(panel: Expr, step: Expr) -> Value:
            return self.right.load(term * self.right_plane + step * PAIR + panel * LANES + k.lane(LANES))

        last = last_chunk(product(self.grid), tile.squares)
        for squares in strips_of_rows(k, self.squares, tile.strip, last):
            registers = RegisterTile(k, squares, panels)
            ahead = prefetcher.after(ceil_div(squares[0], tile.strip) * (tile.channels // UNROLL))
            registers.sweep(count, left, right, ahead=ahead)
            # Along each axis the first result is t0 + t1 + t2, and the second t1 - t2 + t3.
            for y, x in combinations(range(2), repeat=2):
                sides = ((y, term // 4), (x, term % 4))
                with k.when(k.holds([at - 1 if second else 2 - at for second, at in sides])):
                    sign = k.constant(1, VECTOR.with_lanes(1))
                    for second, at in sides:
                        sign = k.index(at).equals(2).select(-sign, sign) if second else sign
                    for (square, panel), total in registers.totals.items():
                        place = self._accumulator_offset(
                            square, 2 * y + x, pair, panel * LANES + k.lane(LANES)
                        )
                        self.accumulators.store(place, total.get().fma(sign, self.accumulators.load(place)))

    def _accumulator_offset(self, square: Expr, corner: Expr | int, pair: Expr, within: Expr) -> Expr:
        return ((pair * self.tile.squares + square) * 4 + corner) * PAIR + within

    def _write(self) -> None:
        k, convolution = self.k, self.convolution
        with k.loop(self.squares) as square:
            outer, y, x = self._square(square)
            height, width = (
                chunk(extent, at, 2) for extent, at in zip(convolution.pixels, (y, x), strict=True)
            )
            with k.loop(height) as down, k.loop(width) as across:
                for start, lanes in vectors(k, self.columns, convolution.gemm.columns.size):
                    place = self._accumulator_offset(
                        square, 2 * down + across, start // PAIR, start % PAIR + k.lane(lanes)
                    )
                    column = self.column + start + k.lane(lanes)
                    pixels, total = (y + down, x + across), Variable(self.accumulators.load(place))
                    # The terms of an infinity cancel to NaN, and those of a huge number may overflow.
                    with k.when(~is_finite(total.get()).all()):
                        total.set(self._plain_sum(outer, pixels, column))
                    convolution.write(total.get(), outer, pixels, column)

    def _plain_sum(self, outer: Place, pixels: Sequence[Expr], column: Expr) -> Value:
        k, convolution = self.k, self.convolution
        total = Variable(k.constant(0, VECTOR.with_lanes(k.lanes_of(column))))
        with k.loop(3) as i, k.loop(3) as j, k.loop(convolution.channels.size) as channel:
            pixel = convolution.image(outer, (pixels[0] + i, pixels[1] + j), channel)
            total.set(pixel.fma(convolution.filter(outer, column, (i, j), channel), total.get()))
        return total.get()
