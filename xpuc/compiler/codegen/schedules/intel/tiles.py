"""The tiles of a GEMM on XMX, and the cost model that picks one."""

from dataclasses import dataclass
from functools import partial
from math import ceil

from xpuc.compiler.codegen.schedules.common.gemm import Gemm, steadiest_first
from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.ir.expr import ONE, Expr, product
from xpuc.targets.profiles import Target

MATRIX_DEPTH = 16

_PATCHES = [(2, 4), (2, 2), (1, 4), (1, 2), (1, 1)]
"""Results of the instruction, down and across. Each takes 8 of a thread's 128 registers, at either width."""

_ARRANGEMENTS = [
    (down, across, split_k)
    for down in (4, 2, 1)
    for across in (2, 1)
    for split_k in (1, 2, 3, 4, 8, 9)
    if down * across * split_k <= 12
]
"""A work-group's sub-groups: down, across and along the depth. Thirds and ninths suit a 3x3 window."""

_OPERAND_REGISTERS = 112
"""For the accumulators and the operands. With more, addresses make Intel's compiler spill."""

_LINE_BYTES = 64

# Estimates for one Xe core, which only rank tiles. None was measured.
_RESIDENT_WORK_ITEMS = 512
_CACHED_BYTES_PER_CYCLE = 128
_FETCHED_BYTES_PER_CYCLE = 32
_LOAD_CYCLES = 200
_ADDRESS_CYCLES = 12


@dataclass(frozen=True)
class XmxTile:
    """A work-group's share of the result. Each sub-group has a patch of it, and one slice of the depth."""

    rows: int
    columns: int
    split_k: int
    patch_rows: int
    patch_columns: int
    steps: int
    """Instructions along the depth in each round of the loop."""

    @property
    def patches(self) -> tuple[int, int, int]:
        return self.split_k, self.rows // self.patch_rows, self.columns // self.patch_columns

    @property
    def subgroups(self) -> int:
        return self.split_k * self.rows * self.columns // (self.patch_rows * self.patch_columns)

    def __str__(self) -> str:
        text = f"{self.rows}x{self.columns} in patches of {self.patch_rows}x{self.patch_columns}"
        return text + f", split-K {self.split_k}" * (self.split_k > 1)


def windows_of(gemm: Gemm) -> tuple[Expr, Expr]:
    """The depth as a count of runs and their length: a window's places and its channels, or else one run."""
    extents = [gemm.dispatch.extents[dim] for dim in gemm.depth.dims]
    if extents and divides(MATRIX_DEPTH, extents[-1]):
        return product(extents[:-1]), extents[-1]
    return ONE, gemm.depth.size


def ranked_xmx_tiles(gemm: Gemm, target: Target) -> list[XmxTile]:
    assert target.matrix is not None
    m, n, _ = target.matrix
    windows, run = windows_of(gemm)

    def steps(high: int, wide: int, split_k: int) -> int:
        """Two make a row's block read a whole cache line, if there is room for both."""
        registers = high * wide * m + wide * m + 2 * high * m * 8 // n
        even = divides(2 * MATRIX_DEPTH * (split_k if windows == 1 else 1), run)
        return 2 if even and registers <= _OPERAND_REGISTERS else 1

    tiles = [
        XmxTile(down * m * high, across * n * wide, split_k, m * high, n * wide, steps(high, wide, split_k))
        for high, wide in _PATCHES
        for down, across, split_k in _ARRANGEMENTS
    ]
    places = max(windows.typical, 1)
    problems = [_Problem(b, r, c, places, -(-depth // places)) for b, r, c, depth in gemm.likely_sizes()]
    return steadiest_first(
        tiles, [partial(each.cycles, width=n, cores=target.compute_units) for each in problems]
    )


@dataclass(frozen=True)
class _Problem:
    batch: int
    rows: int
    columns: int
    windows: int
    run: int

    def cycles(self, tile: XmxTile, width: int, cores: int) -> float:
        """Roughly, on one core. The matrix unit outruns the cache, so its own time does not count."""
        groups = ceil(self.batch * ceil(self.rows / tile.rows) * ceil(self.columns / tile.columns) / cores)
        places = ceil(self.windows / tile.split_k)
        slices = tile.split_k if self.windows == 1 else 1
        rounds = places * ceil(self.run / (MATRIX_DEPTH * tile.steps * slices))

        loaded = rounds * (tile.patch_rows * _LINE_BYTES + tile.patch_columns * tile.steps * MATRIX_DEPTH * 2)
        summed = tile.patch_rows * tile.patch_columns * 8
        fetched = self.windows * self.run * (tile.rows + tile.columns) * 2
        moving = tile.subgroups * (loaded + summed) / _CACHED_BYTES_PER_CYCLE
        moving += fetched / _FETCHED_BYTES_PER_CYCLE
        waiting = (rounds + 2) * _LOAD_CYCLES + places * tile.patch_rows * _ADDRESS_CYCLES
        return groups * moving + ceil(groups * tile.subgroups * width / _RESIDENT_WORK_ITEMS) * waiting
