"""Convolutions with few channels on a CPU, such as a network's first, or one in many groups.

Packing a row for each result would copy every pixel once for each tap, in pieces shorter than a vector. Here
a work-item copies its patch of the padded image once, and multiplies straight from that.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import add

from xpuc.compiler.codegen.schedules.common.windows import Convolution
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
from xpuc.compiler.codegen.spirv.builder import KernelBuilder, Value
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import private_memory
from xpuc.ir.expr import Expr, ceil_div, delinearize, linearize, product
from xpuc.targets.profiles import Target

_MOST_DEPTH = 768
"""It is summed in one go, so this bounds the rounding error."""
_MOST_PIXELS, _MOST_LINES, _MOST_COLUMNS = 128, 8, 128
_LARGEST_PATCH = 2**15
_MOST_UNROLLED = 7


@dataclass(frozen=True)
class DirectTile:
    pixels: tuple[int, ...]
    """Results along each axis."""
    columns: int
    strip: int

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.pixels))} pixels by {self.columns}, {self.strip} rows in registers"

    @staticmethod
    def ranked(convolution: Convolution, target: Target) -> list["DirectTile"]:
        """None if packed rows are as good: the channels fill whole vectors, and many columns share them."""
        gemm, axes = convolution.gemm, convolution.axes
        channels, depth = convolution.channels.size.constant, gemm.depth.size.constant
        columns = max(gemm.columns.size.typical, 1)
        if not (
            channels and depth and channels < depth <= _MOST_DEPTH and (channels % LANES or columns <= PAIR)
        ):
            return []
        if gemm.panel != LANES or not gemm.is_stored:
            return []
        *heights, width = (max(extent.typical, 1) for extent in convolution.pixels)
        strip = strip_for(width, 8 if _lanes_of(convolution) < LANES else 6)
        columns_each = share(columns, -(-columns // _MOST_COLUMNS), PAIR)
        others = (gemm.batch.size * convolution.images.size).typical * -(-columns // columns_each)
        lines = [share(each, -(-each // _MOST_LINES), 1) for each in heights[-1:]]
        pixels = [1] * len(heights[:-1]) + lines + [share(width, -(-width // _MOST_PIXELS), strip)]

        def patch() -> int:
            return channels * math.prod(axis.reach(count) for axis, count in zip(axes, pixels, strict=True))

        def items() -> int:
            return others * math.prod(
                -(-n // each) for n, each in zip([*heights, width], pixels, strict=True)
            )

        while lines and pixels[-2] > 1 and (patch() > _LARGEST_PATCH or is_too_coarse(items(), target)):
            pixels[-2] -= 1
        while pixels[-1] > strip and patch() > _LARGEST_PATCH:
            pixels[-1] = share(pixels[-1], 2, strip)
        fits = patch() <= min(_LARGEST_PATCH, math.prod(pixels) * depth)
        return [DirectTile(tuple(pixels), columns_each, strip)] if fits else []

    def emit(self, kernel: Kernel, convolution: Convolution) -> None:
        gemm = convolution.gemm
        blocks = (
            convolution.images.size,
            *map(ceil_div, convolution.pixels, self.pixels),
            gemm.batch.size,
            ceil_div(gemm.columns.size, self.columns),
        )
        k, place = kernel.k, delinearize(kernel.grid(product(blocks))[0], blocks)
        image, *corner, batch, across = (
            k.bind(k.index(at), n - 1) for at, n in zip(place, blocks, strict=True)
        )
        corner = [at * count for at, count in zip(corner, self.pixels, strict=True)]
        _Block(convolution, self, (batch, image), corner, across * self.columns).emit()


def _lanes_of(convolution: Convolution) -> int:
    """Few columns take half a panel, which needs half the registers and on many CPUs half the time."""
    return LANES // 2 if convolution.gemm.columns.size.interval[1] <= LANES // 2 else LANES


@contextmanager
def _loops(k: KernelBuilder, counts: Sequence[Expr | int]) -> Iterator[list[Expr]]:
    with ExitStack() as stack:
        yield [stack.enter_context(k.loop(count)) for count in counts]


class _Block:
    def __init__(
        self,
        convolution: Convolution,
        tile: DirectTile,
        image: tuple[Expr, Expr],
        corner: list[Expr],
        column: Expr,
    ) -> None:
        gemm = convolution.gemm
        self.convolution, self.tile, self.k = convolution, tile, gemm.evaluator.k
        self.outer = gemm.batch.at(image[0]) | convolution.images.at(image[1])
        self.corner, self.column = corner, column
        self.counts = list(map(chunk, convolution.pixels, corner, tile.pixels))
        self.columns = chunk(gemm.columns.size, column, tile.columns)
        self.channels = convolution.channels.size
        self.along_channels = convolution.is_channels_last and widest_in(self.channels) > 1
        """Whether the patch is copied in vectors of channels, rather than of pixels."""
        self.reach = [axis.reach(count) for axis, count in zip(convolution.axes, tile.pixels, strict=True)]
        if not self.along_channels:
            self.reach[-1] = share(self.reach[-1], 1, LANES)
        self.patch = private_memory(self.k, VECTOR, self.channels.offset * math.prod(self.reach))
        self.accumulators = private_memory(self.k, VECTOR, tile.pixels[-1] * staggered(tile.columns))

    def emit(self) -> None:
        k = self.k
        self._copy()
        with _loops(k, self.counts[:-1]) as line:
            with k.loop(ceil_div(self.columns, PAIR)) as pair:
                panels = ceil_div(chunk(self.columns, pair * PAIR, PAIR), LANES)
                for together in panels_in_registers(k, panels):
                    self._multiply(line, [pair * PAIR + panel * LANES for panel in together])
            with k.loop(self.counts[-1]) as x:
                pixels = [first + at for first, at in zip(self.corner, [*line, x], strict=True)]
                for start, width in vectors(k, self.columns, self.convolution.gemm.columns.size):
                    own = start + k.lane(width)
                    total = self.accumulators.load(x * staggered(self.tile.columns) + own)
                    self.convolution.write(total, self.outer, pixels, self.column + own)

    def _offset(self, place: Sequence[Expr], channel: Expr) -> Expr:
        shape = list(map(Expr.of, self.reach))
        if self.along_channels:
            return linearize([*place, channel], [*shape, self.channels])
        return linearize([channel, *place], [self.channels, *shape])

    def _copy(self) -> None:
        k, convolution = self.k, self.convolution
        origin = [first * axis.stride for first, axis in zip(self.corner, convolution.axes, strict=True)]
        if self.along_channels:
            with _loops(k, self.reach) as place:
                for start, width in vectors(k, self.channels, self.channels):
                    channel = start + k.lane(width)
                    pixel = convolution.image(self.outer, list(map(add, origin, place)), channel)
                    self.patch.store(self._offset(place, channel), pixel)
            return
        with k.loop(self.reach[-1] // LANES) as number:
            for start in self._apart_from_padding(origin[-1] + number * LANES):
                with _loops(k, [self.channels, *self.reach[:-1]]) as (channel, *line):
                    positions = [*map(add, origin, line), start + k.lane(LANES)]
                    offset = self._offset([*line, number * LANES + k.lane(LANES)], channel)
                    self.patch.store(offset, convolution.image(self.outer, positions, channel))

    def _apart_from_padding(self, start: Expr) -> Iterator[Expr]:
        """`start` in two branches. In one its bounds show a vector to lie clear of any usual padding."""
        k, convolution, axis = self.k, self.convolution, self.convolution.axes[-1]
        margin = axis.reach(1) // 2
        room = convolution.extents[-1] - 2 * margin - LANES
        if room.interval[1] < 0:
            yield start
            return
        is_clear = k.holds([start - margin, room + margin - start])
        with k.when(is_clear):
            yield margin + k.bind(k.index(start - margin), room)
        if is_clear is not None:
            with k.when(~is_clear):
                yield start

    def _multiply(self, line: Sequence[Expr], panels: Sequence[Expr]) -> None:
        k, axes, lanes = self.k, self.convolution.axes, _lanes_of(self.convolution)
        unrolled = max(count for count in range(1, _MOST_UNROLLED + 1) if axes[-1].taps % count == 0)
        counts: list[Expr | int] = [
            *(axis.taps for axis in axes[:-1]),
            axes[-1].taps // unrolled,
            self.channels,
        ]
        for pixels in strips_of_rows(k, self.counts[-1], self.tile.strip):
            registers = RegisterTile(k, pixels, panels, lanes)
            with _loops(k, counts) as (*taps, run, channel):

                def left(x: Expr, tap: Expr) -> Value:
                    parts = zip(axes, [*line, x], [*taps, tap], strict=True)
                    place = [axis.stride * pixel + axis.dilation * each for axis, pixel, each in parts]
                    return self.patch.load(self._offset(place, channel))

                def right(panel: Expr, tap: Expr) -> Value:
                    column = self.column + panel + k.lane(lanes)
                    return self.convolution.filter(self.outer, column, [*taps, tap], channel)

                registers.add([run * unrolled + each for each in range(unrolled)], left, right)
            for (x, panel), total in registers.totals.items():
                self.accumulators.store(x * staggered(self.tile.columns) + panel + k.lane(lanes), total.get())
