"""The tiles of a GPU contraction, and the cost model that picks one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, hypot, prod

from xpuc.compiler.codegen.schedules.common.gemm import Contraction, steadiest_first
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.ir.expr import Expr, delinearize
from xpuc.targets.profiles import Target

PADDING_BYTES = 16
"""Added to each line of a tile in local memory, so that the lines start in different banks."""

# One compute unit, fitted to `xpuc tune` on an NVIDIA H100 over convolutional networks and BERTs.
_LOADED_BYTES_PER_CYCLE = 51
_WINDOWED_LOAD_FACTOR = 1.9
"""A window's addresses cost nearly as much as its loads."""
_MATRIX_PRODUCTS_PER_CYCLE = 1400
_VECTOR_PRODUCTS_PER_CYCLE = 64
_VECTOR_STEP_OVERHEAD = 4
"""What a work-item spends on a step of the depth, in multiply-adds, besides one for each of its sums."""
_SUMS_WRITTEN_PER_CYCLE = 9
_FETCH_CYCLES = 600
_SECTION_CYCLES = 200
_UNIT_REGISTERS = 2**16
_OTHER_REGISTERS = 56
"""Of a work-item, besides its sums and the operands on their way."""
_MOST_REGISTERS = 255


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
        """The rows and columns of one."""
        return self.rows // self.down, self.columns // self.across

    @property
    def sections(self) -> list[tuple[int, int]]:
        """The place of each, down and across."""
        return [(down, across) for down in range(self.down) for across in range(self.across)]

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
        return prod(self.patches)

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


def uses_matrix_unit(elements: Sequence[str], target: Target) -> bool:
    """Whether operands of these types are multiplied in cooperative matrices."""
    return target.flavour == "shader" and target.matrix is not None and set(elements) == {"f16"}


def worker_size(target: Target, *, matrices: bool) -> int:
    """In work-items."""
    return (target.subgroup_size or 1) if matrices else 1


def sharers(contraction: Contraction, target: Target) -> int:
    """The contractions to plan for at once. Only a matrix unit is quick enough for one to leave it idle."""
    return contraction.dispatch.alongside if uses_matrix_unit(contraction.elements, target) else 1


def ranked_tiles(contraction: Contraction, target: Target) -> list[GpuTile]:
    """Those that the target has room for, the most promising first."""
    model = _Model(contraction, target)
    tiles = list(filter(model.fits, MATRIX_TILES if model.matrices else VECTOR_TILES))
    return steadiest_first(tiles, [partial(model.cycles, sizes) for sizes in contraction.likely_sizes()])


class _Model:
    """What a tile would take, for one contraction on one target."""

    def __init__(self, contraction: Contraction, target: Target) -> None:
        self.target, self.sharers = target, sharers(contraction, target)
        self.matrices = uses_matrix_unit(contraction.elements, target)
        self.worker_size = worker_size(target, matrices=self.matrices)
        self.element_bytes = max(Type(element).nbytes for element in contraction.elements)
        self.along_depth = [contraction.runs_along_depth(operand) for operand in range(2)]
        self.most_depth = contraction.depth.size.interval[1]
        self.is_windowed = len(contraction.depth.dims) > 1

    def fits(self, tile: GpuTile) -> bool:
        left, right, sums = tile.local_bytes(self.element_bytes, self.along_depth)
        return (
            (max(left + right, sums) if self.matrices else left + right + sums) <= self.target.local_memory
            # The rest of the registers hold the operands and their addresses.
            and 2 * tile.sums <= self.worker_size * self.target.registers
            and (tile.ahead == 1 or self._registers(tile) <= 0.75 * self.target.registers)
            and tile.ahead <= max(ceil(self.most_depth / tile.depth), 1)
        )

    def cycles(self, sizes: tuple[int, ...], tile: GpuTile) -> float:
        """Roughly: a lone work-group waits for memory, and many are bound by their shared work."""
        batch, rows, columns, depth = sizes
        groups = self.sharers * batch * ceil(rows / tile.rows) * ceil(columns / tile.columns)
        per_unit, rounds = ceil(groups / self.target.compute_units), ceil(depth / tile.depth)
        busy = rounds * self._round_cycles(tile) + tile.workers * tile.sums / _SUMS_WRITTEN_PER_CYCLE
        # NVIDIA's driver waits for all the rounds that are ahead at once.
        waiting = _FETCH_CYCLES * ceil(rounds / tile.ahead) + _SECTION_CYCLES * len(tile.sections)
        registers = min(self._registers(tile) + _OTHER_REGISTERS, _MOST_REGISTERS)
        resident = max(_UNIT_REGISTERS // (tile.workers * self.worker_size * registers), 1)
        return hypot(per_unit * busy, ceil(per_unit / resident) * (busy + waiting))

    def _round_cycles(self, tile: GpuTile) -> float:
        lines = tile.rows * (_WINDOWED_LOAD_FACTOR if self.is_windowed else 1) + tile.columns
        loading = lines * tile.depth * self.element_bytes / _LOADED_BYTES_PER_CYCLE
        vector_rate = _VECTOR_PRODUCTS_PER_CYCLE / (1 + _VECTOR_STEP_OVERHEAD / tile.sums)
        rate = _MATRIX_PRODUCTS_PER_CYCLE if self.matrices else vector_rate
        return loading + tile.rows * tile.columns * tile.depth / rate

    def _registers(self, tile: GpuTile) -> float:
        """A work-item's sums, and its share of the operands that are on their way."""
        staged = tile.ahead * (tile.rows + tile.columns) * tile.depth * self.element_bytes / 4
        return (tile.sums + staged / tile.workers) / self.worker_size
