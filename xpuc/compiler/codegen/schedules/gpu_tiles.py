"""The tiles of a GPU contraction, and the cost model that picks one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from xpuc.compiler.codegen.schedules.contraction import Contraction, steadiest_first
from xpuc.compiler.codegen.types import Type
from xpuc.passes.expr import Expr, delinearize
from xpuc.runtime.targets import Target

PADDING_BYTES = 16
"""Added to each line of a tile in local memory, so that the lines start in different banks."""
_UNIT_REGISTERS = 2**16


@dataclass(frozen=True)
class GpuTile:
    """A work-group's share of the result, and of the depth in each round.

    Workers are sub-groups if the matrix unit multiplies, and work-items otherwise. The tile is a grid of
    `down` by `across` sections, and a worker has a patch at the same place in each. Its sums leave through
    local memory a section at a time, since a large tile's would not fit. It also has one of `split` slices of
    the depth, so that a small result still gives a large device work.
    """

    rows: int
    columns: int
    depth: int
    split: int
    patch_rows: int
    patch_columns: int
    down: int = 1
    across: int = 1
    ahead: int = 1
    """Rounds on their way to registers at once. With few work-groups, nothing else hides the wait."""
    pages: int = 1
    """Copies of the operands in local memory. Two save a barrier in each round."""

    @property
    def section(self) -> tuple[int, int]:
        return self.rows // self.down, self.columns // self.across

    @property
    def patches(self) -> tuple[int, int, int]:
        """How the workers line up: along the depth, down and across."""
        rows, columns = self.section
        return self.split, rows // self.patch_rows, columns // self.patch_columns

    def patch_of(self, worker: Expr) -> tuple[Expr, Expr, Expr]:
        """A worker's slice of the depth, and the first row and column of its patch."""
        piece, down, across = delinearize(worker, [Expr.of(count) for count in self.patches])
        return piece, down * self.patch_rows, across * self.patch_columns

    @property
    def share(self) -> int:
        """A worker's steps of the depth in each round."""
        return self.depth // self.split

    @property
    def workers(self) -> int:
        return math.prod(self.patches)

    @property
    def sums(self) -> int:
        """Of one worker."""
        return self.down * self.patch_rows * self.across * self.patch_columns

    def local_bytes(self, element_bytes: int, along_depth: Sequence[bool]) -> list[int]:
        """Of each operand, given which way it lies, and of the sums."""
        shapes = [
            (side, self.depth) if lies else (self.depth, side)
            for side, lies in zip((self.rows, self.columns), along_depth, strict=True)
        ]
        rows, columns = self.section
        lines = [(self.pages * count, length * element_bytes) for count, length in shapes] + [
            (self.split * rows, columns * 4)
        ]
        return [count * (nbytes + PADDING_BYTES) for count, nbytes in lines]

    def __str__(self) -> str:
        text = f"{self.rows}x{self.columns}x{self.depth} for {self.workers} workers"
        text += f", depth split {self.split} ways" * (self.split > 1)
        return text + f", {self.ahead} rounds ahead" * (self.ahead > 1) + ", two pages" * (self.pages > 1)


VECTOR_TILES = [
    GpuTile(128, 64, 16, 1, 4, 4, 2, 1),
    GpuTile(64, 64, 16, 1, 4, 4, 2, 1, pages=2),
    GpuTile(64, 64, 16, 1, 4, 4, 2, 1),
    GpuTile(64, 64, 16, 1, 4, 4),
    GpuTile(32, 64, 32, 2, 4, 4),
    GpuTile(32, 32, 32, 4, 4, 4),
    GpuTile(16, 32, 64, 8, 4, 4),
    GpuTile(16, 16, 64, 16, 4, 4),
    GpuTile(16, 16, 64, 16, 4, 4, ahead=3),
]
MATRIX_TILES = [
    GpuTile(128, 128, 64, 1, 32, 64, 2, 1),
    GpuTile(128, 96, 64, 1, 32, 48, 2, 1),
    GpuTile(128, 64, 32, 1, 64, 32),
    GpuTile(128, 64, 64, 1, 64, 32),
    GpuTile(128, 64, 64, 1, 32, 32),
    GpuTile(128, 64, 64, 1, 32, 32, ahead=3),
    GpuTile(128, 32, 32, 1, 32, 32),
    GpuTile(96, 96, 64, 1, 48, 48),
    GpuTile(96, 96, 64, 1, 48, 32, ahead=3),
    GpuTile(64, 64, 64, 1, 32, 32),
    GpuTile(64, 64, 64, 1, 32, 16),
    GpuTile(64, 64, 64, 2, 32, 32, ahead=4, pages=2),
    GpuTile(64, 48, 128, 2, 16, 48, ahead=3),
    GpuTile(48, 48, 128, 4, 48, 48, ahead=2),
    GpuTile(48, 48, 128, 4, 16, 48, ahead=4),
    GpuTile(32, 64, 64, 2, 32, 16),
    GpuTile(32, 64, 64, 4, 32, 32, ahead=6, pages=2),
    GpuTile(32, 64, 64, 2, 32, 16, ahead=3, pages=2),
    GpuTile(32, 32, 32, 1, 16, 16),
    GpuTile(32, 32, 64, 2, 16, 16),
    GpuTile(32, 32, 128, 2, 16, 16, ahead=3, pages=2),
    GpuTile(32, 32, 128, 8, 32, 32, ahead=6, pages=2),
    GpuTile(32, 16, 128, 4, 16, 16, ahead=3, pages=2),
    GpuTile(32, 16, 128, 8, 32, 16, ahead=6, pages=2),
    GpuTile(16, 32, 128, 4, 16, 16, ahead=3, pages=2),
    GpuTile(16, 16, 256, 8, 16, 16),
    GpuTile(16, 16, 256, 8, 16, 16, ahead=3),
]


def uses_matrix_unit(contraction: Contraction, target: Target) -> bool:
    return target.flavour == "shader" and target.matrix is not None and contraction.elements == ["f16", "f16"]


def sharers(contraction: Contraction, target: Target) -> int:
    """The contractions to plan for at once. Only a matrix unit is quick enough for one to leave it idle."""
    return contraction.dispatch.alongside if uses_matrix_unit(contraction, target) else 1


def ranked_tiles(contraction: Contraction, target: Target) -> list[GpuTile]:
    """Those that the target has room for, the most promising first."""
    element_bytes = max(Type(element).nbytes for element in contraction.elements)
    matrices = uses_matrix_unit(contraction, target)
    worker_size = (target.subgroup_size or 1) if matrices else 1

    is_windowed = len(contraction.depth.dims) > 1

    def registers(tile: GpuTile) -> float:
        """A work-item's sums, and its share of the operands that are on their way."""
        staged = tile.ahead * (tile.rows + tile.columns) * tile.depth * element_bytes / 4
        return (tile.sums + staged / tile.workers) / worker_size

    def cost(sizes: tuple[int, ...], tile: GpuTile) -> float:
        """Rough cycles: a lone work-group waits for memory, and many are bound by their shared work.

        The numbers are fitted to `xpuc tune` on an NVIDIA H100, over convolutional networks and BERTs.
        """
        batch, rows, columns, depth = sizes
        groups = sharers(contraction, target) * batch * -(-rows // tile.rows) * -(-columns // tile.columns)
        rounds = -(-depth // tile.depth)
        # A window's addresses cost nearly as much as its loads.
        loading = (tile.rows * (1.9 if is_windowed else 1) + tile.columns) * tile.depth * element_bytes / 51
        multiplying = tile.rows * tile.columns * tile.depth / (1400 if matrices else 64 / (1 + 4 / tile.sums))
        busy = rounds * (loading + multiplying) + tile.workers * tile.sums / 9
        # NVIDIA's driver waits for all the rounds that are ahead at once.
        waiting = 600 * -(-rounds // tile.ahead) + 200 * tile.down * tile.across
        resident = max(_UNIT_REGISTERS // (tile.workers * worker_size * min(registers(tile) + 56, 255)), 1)
        per_unit = -(-groups // target.compute_units)
        return math.hypot(per_unit * busy, -(-per_unit // resident) * (busy + waiting))

    along_depth = [contraction.runs_along_depth(operand) for operand in range(2)]

    def local_memory(tile: GpuTile) -> int:
        left, right, sums = tile.local_bytes(element_bytes, along_depth)
        return max(left + right, sums) if matrices else left + right + sums

    fitting = [
        tile
        for tile in (MATRIX_TILES if matrices else VECTOR_TILES)
        if local_memory(tile) <= target.local_memory
        # The rest of the registers hold the operands and their addresses.
        and 2 * tile.sums <= worker_size * target.registers
        and (tile.ahead == 1 or registers(tile) <= 0.75 * target.registers)
        and tile.ahead <= max(-(-contraction.depth.size.interval[1] // tile.depth), 1)
    ]
    return steadiest_first(fitting, [partial(cost, sizes) for sizes in contraction.likely_sizes()])
