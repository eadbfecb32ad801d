"""A CPU sends for its next block of weights while it multiplies by the present one.

The requests go out one by one from the innermost loop. In a burst they would fill the core's queue of cache
misses, and it would wait as long as it does without them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xpuc.compiler.codegen.schedules.common.gemm import Gemm
from xpuc.compiler.codegen.schedules.cpu.vectors import LANES, PAIR
from xpuc.compiler.codegen.spirv.memory import PointerMemory, rebased
from xpuc.ir.expr import Expr, ceil_div, minimum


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
    pace: int = 0
    """Elements for each turn of the innermost loop."""

    @staticmethod
    def of(gemm: Gemm, batch: Expr, columns: Sequence[Expr], first: Expr, pace: int) -> "Prefetcher":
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
        for stream in self.streams:
            stream.prefetch(turn * self.pace)


def pace_for(unroll: int, passes: int) -> int:
    """That covers a block in so many passes over its depth, with `unroll` steps in a turn."""
    return -(-LANES * unroll // passes)
