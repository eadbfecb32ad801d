"""What the CPU's schedules share: blocks, vectors, a tile of accumulators in registers, and prefetching."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.gemm import Gemm
from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.compiler.codegen.spirv.builder import KernelBuilder, Value, Variable
from xpuc.compiler.codegen.spirv.memory import Memory, PointerMemory, rebased
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.format.sizes import DEVICE_LANES
from xpuc.ir.expr import ZERO, Expr, ceil_div, minimum, variable
from xpuc.targets.profiles import Target

REGISTER_LANES = variable(DEVICE_LANES, 1, None)
"""Known only on the machine that runs the kernel, which picks its register tile by it."""

LANES = 16
LINE_BYTES = 64
PAIR = 2 * LANES
VECTOR = F32.with_lanes(LANES)
UNROLL = 4
"""Steps in a turn of the innermost loop. Its own instructions count where two threads share a core."""


def chunk(size: Expr, start: Expr, length: int) -> Expr:
    """How many of `length` elements from `start`, a multiple of `length`, lie below `size`."""
    return Expr.of(length) if divides(length, size) else minimum(size - start, length)


def share(size: int, blocks: int, unit: int) -> int:
    """The length of each of `blocks` that cover `size`, in whole units."""
    return -(-size // (blocks * unit)) * unit


def staggered(length: int) -> int:
    """A stride of an odd number of cache lines, so that neighbouring lines do not evict one another."""
    return (-(-length // LANES) | 1) * LANES


def is_too_coarse(items: int, target: Target) -> bool:
    """Whether cores would stand idle: there are too few work-items, or a few and one left over."""
    return items < target.compute_units or (items < 4 * target.compute_units and items % 2 == 1)


def widest_in(size: Expr, widest: int = LANES) -> int:
    """The widest vector that divides `size`."""
    lanes = math.gcd(size.content, widest)
    return lanes if lanes >= 4 else 1


def vectors(k: KernelBuilder, count: Expr, size: Expr, widest: int = LANES) -> Iterator[tuple[Expr, int]]:
    """As `k.strips`, for a block of `size` that starts at a whole vector. The rest goes in narrower ones."""
    whole, narrow = count // widest, widest_in(size, widest)
    if whole != 0:
        with k.loop(whole) as step:
            yield step * widest, widest
    if narrow < widest and count % widest != 0:
        with k.loop(count % widest // narrow) as step:
            yield whole * widest + step * narrow, narrow


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Of a square. Each stage swaps blocks between pairs of rows, which takes an instruction a row."""
    rows, side = list(rows), len(rows)
    for block in (1 << power for power in range(side.bit_length() - 1)):
        for upper in (row for row in range(side) if not row & block):
            both = rows[upper].followed_by(rows[upper + block])
            picks = [lane + (side - block if lane & block else 0) for lane in range(side)]
            rows[upper], rows[upper + block] = both.shuffle(picks), both.shuffle([at + block for at in picks])
    return rows


def strip_for(rows: int, longest: int = 6) -> int:
    """Rows in registers at once. Six take twelve: one panel wide with AVX2, and two with AVX-512.

    Each strip loads the panels again, which costs about as much as half a row.
    """
    return min(range(longest, 3, -1), key=lambda strip: -(-rows // strip) * (strip + 0.5))


def panels_in_registers(k: KernelBuilder, panels: Expr) -> Iterator[Sequence[Expr]]:
    """One or two panels: both at once where the registers hold them, and else in turn."""
    together = k.holds([REGISTER_LANES - LANES, panels - 2]) if panels != 1 else None
    if together is None:
        yield [ZERO]
        return
    with k.when(together):
        yield [ZERO, Expr.of(1)]
    with k.when(~together), k.loop(panels, is_rolled=True) as panel:
        yield [panel]


class RegisterTile:
    """A vector of accumulators for each row and panel."""

    def __init__(
        self, k: KernelBuilder, rows: Sequence[Expr], panels: Sequence[Expr], lanes: int = LANES
    ) -> None:
        self._k, self._rows, self._panels, self._lanes = k, rows, panels, lanes
        zero = k.constant(0, F32.with_lanes(lanes))
        self.totals = {(row, panel): Variable(zero) for row in rows for panel in panels}

    def add(
        self, steps: Sequence[Expr], left: Callable[[Expr, Expr], Value], right: Callable[[Expr, Expr], Value]
    ) -> None:
        """For each step, a scalar `left(row, step)` times a vector `right(panel, step)`."""
        accumulators = {place: total.get() for place, total in self.totals.items()}
        for step in steps:
            rights = {panel: right(panel, step) for panel in self._panels}
            for row in self._rows:
                factor = left(row, step).spread(self._lanes)
                for panel, each in rights.items():
                    accumulators[row, panel] = factor.fma(each, accumulators[row, panel])
        for place, total in self.totals.items():
            total.set(accumulators[place])

    def sweep(
        self,
        count: Expr,
        left: Callable[[Expr], Memory],
        right: Callable[[Expr, Expr], Value],
        *,
        stride: int = 1,
        ahead: "Prefetcher | None" = None,
    ) -> None:
        """Add `count` steps. Those of a row lie `stride` apart in `left(row)`."""
        k, lefts = self._k, {row: left(row) for row in self._rows}

        def factor(row: Expr, step: Expr) -> Value:
            return lefts[row].load(step * stride)

        with k.loop(count // UNROLL, is_rolled=True) as turn:
            self.add([turn * UNROLL + each for each in range(UNROLL)], factor, right)
            if ahead:
                ahead.request(turn)
        if count % UNROLL != 0:
            with k.loop(count % UNROLL, is_rolled=True) as step:
                self.add([count // UNROLL * UNROLL + step], factor, right)


def strips_of_rows(k: KernelBuilder, rows: Expr, strip: int, last: int | None = None) -> Iterator[list[Expr]]:
    """Loops over `rows`, in strips of which the last is padded.

    If `last` is the only value of `rows` that is no multiple of `strip`, nothing is padded. A few strips are
    a row shorter then, or one is much shorter if they are too few for that.
    """
    lacking = -last % strip if last else 0
    count, length = (lacking, strip - 1) if lacking * (strip - 1) <= (last or 0) else (1, strip - lacking)
    short = minimum(rows % strip, 1) * count
    whole = (rows - short * length) // strip if count else ceil_div(rows, strip)
    if whole != 0:
        with k.loop(whole, is_rolled=True) as number:
            yield [number * strip + row for row in range(strip)]
    if short != 0:
        with k.loop(short, is_rolled=True) as number:
            first = k.bind(k.index(whole * strip + number * length), rows - 1)
            yield [first + row for row in range(length)]


def last_chunk(size: Expr, length: int) -> int | None:
    """What is left for the last of the blocks of `length`, if `size` is static."""
    return None if size.constant is None else (size.offset - 1) % length + 1


# A CPU sends for its next block of weights while it multiplies by the present one.
#
# The requests go out one by one from the innermost loop. In a burst they would fill the core's queue of cache
# misses, and it would wait as long as it does without them.


def following(
    gemm: Gemm, columns: tuple[Expr, Expr], pair: Expr, stretch: Expr, stretches: Expr
) -> tuple[Expr, Expr]:
    """The column and the stretch of the block after this one, given a work-item's first column and width.

    After its last comes the first of the next work-item, which the same core is likely to run.
    """
    k, (start, width) = gemm.evaluator.k, columns
    pairs = ceil_div(width, PAIR)
    laps = (pair + 1) // pairs
    later = stretch + laps
    across = start // PAIR + pair + 1 + (later // stretches - laps) * pairs
    return k.bind(k.index(across), None) * PAIR, k.bind(k.index(later % stretches), stretches - 1)


@dataclass(frozen=True)
class Prefetcher:
    streams: Sequence[PointerMemory] = ()
    pace: Expr = ZERO
    """Elements for each turn of the innermost loop."""

    @staticmethod
    def of(gemm: Gemm, batch: Expr, columns: Sequence[Expr], first: Expr, pace: Expr) -> "Prefetcher":
        """Along the panels at `columns`, from the step `first`. It has no streams unless they are weights."""
        streams = []
        for column in columns if gemm.panel == LANES and gemm.is_stored else ():
            within = minimum(column, gemm.readable(1) - LANES)
            for load in gemm.accesses(1, batch, within, first):
                streams.append(rebased(gemm.evaluator.buffers[load.tensor], load.offset))
        return Prefetcher(streams, pace)

    def after(self, turns: Expr) -> "Prefetcher":
        return Prefetcher([rebased(each, turns * self.pace) for each in self.streams], self.pace)

    def request(self, turn: Expr) -> None:
        """A dynamic pace is seldom over a line, so a branch skips a stream's others."""
        lines = range(0, int(self.pace.interval[1]), LANES)
        for stream in self.streams:
            stream.prefetch(turn * self.pace)
        for stream in self.streams if lines[1:] else ():
            with stream.k.when(stream.k.holds([self.pace - LANES - 1])):
                for line in lines[1:]:
                    stream.prefetch(turn * self.pace + minimum(self.pace - 1, line))


def pace_for(passes: Expr | int) -> Expr:
    """That covers a block in so many passes over its depth."""
    return ceil_div(Expr.of(LANES * UNROLL), passes)


def prefetch(evaluator: Evaluator, tensor: ir.Value, offset: Expr) -> None:
    """One line, unless data steers its address."""
    buffer = evaluator.buffers[tensor]
    if isinstance(buffer, PointerMemory) and evaluator.k.can_compute((offset,)):
        buffer.prefetch(offset)
