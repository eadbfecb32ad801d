"""How a CPU cuts a GEMM into blocks."""

from dataclasses import dataclass, replace

from xpuc.compiler.codegen.schedules.common.gemm import Gemm, is_gemv
from xpuc.compiler.codegen.schedules.common.space import Space, divides
from xpuc.compiler.codegen.schedules.cpu.dot_products import DotProduct
from xpuc.compiler.codegen.schedules.cpu.vectors import (
    LANES,
    PAIR,
    is_too_coarse,
    share,
    strip_for,
    widest_in,
)
from xpuc.targets.profiles import Target

_MOST_ROWS, _MOST_COLUMNS, _MOST_DEPTH = 144, 256, 256
"""Two panels of the right operand stay in the first cache, and the blocks of the others in the second."""
_GEMV_DEPTH, _GEMV_ACCUMULATORS = 2048, 4
_INTEGER_STRIP = 4
"""A row has two sets of accumulators then: integers for a group, and floats for their scaled sum."""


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
        dot = DotProduct.of(gemm)
        if (codes := gemm.codes[1]) and (dot or is_gemv(gemm.dispatch)):
            run = codes.group
        if is_gemv(gemm.dispatch):
            strip = gemm.strip
            panels = max(_GEMV_ACCUMULATORS // strip, 2)
            while panels > 2 and is_too_coarse(batch * -(-columns // (panels * LANES)), target):
                panels -= 1
            return CpuTile(strip, panels * LANES, share(depth, -(-depth // _GEMV_DEPTH), run), strip, run)
        strip = _INTEGER_STRIP if dot else strip_for(rows)
        most_depth = _MOST_DEPTH * (dot.per_lane if dot else 1)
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
            share(depth, -(-depth // most_depth), run),
            strip,
            run,
        )
