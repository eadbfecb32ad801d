"""The tiles of a GPU GEMM, and the cost model that picks one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, hypot, prod

from xpuc.compiler.codegen.schedules.common.gemm import Gemm, steadiest_first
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
"""What a work-item spends on a step of K, in multiply-adds, besides one for each accumulator."""
_RESULTS_WRITTEN_PER_CYCLE = 9
_FETCH_CYCLES = 600
_SECTION_CYCLES = 200
_UNIT_REGISTERS = 2**16
_OTHER_REGISTERS = 56
"""Of a work-item, besides its accumulators and the operands on their way."""
_MOST_REGISTERS = 255


@dataclass(frozen=True)
class GpuTile:
    """A work-group's share of the result, and of the depth in each round.

    The tile is cut into patches. Each is computed by a sub-group if a matrix unit multiplies, and else by a
    work-item. A large tile is a grid of `down` by `across` sections, and a patch lies at the same place in
    each. The accumulators leave through shared local memory a section at a time, since all would not fit.
    With `split_k` above 1, a patch covers only a slice of the depth, so that a small result fills the device.
    """

    rows: int
    columns: int
    depth: int
    split_k: int
    patch_rows: int
    patch_columns: int
    down: int = 1
    across: int = 1
    prefetch_rounds: int = 1
    """Rounds whose loads are in flight at once. With few work-groups, nothing else hides their latency."""
    buffers: int = 1
    """Copies of the operands in local memory. Double buffering saves a barrier in each round."""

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
        """How many there are: along the depth, down and across."""
        rows, columns = self.section
        return self.split_k, rows // self.patch_rows, columns // self.patch_columns

    def patch_of(self, patch_number: Expr) -> tuple[Expr, Expr, Expr]:
        """A patch's slice of the depth, and its first row and column."""
        piece, down, across = delinearize(patch_number, [Expr.of(count) for count in self.patches])
        return piece, down * self.patch_rows, across * self.patch_columns

    @property
    def share(self) -> int:
        """A patch's steps of the depth in each round."""
        return self.depth // self.split_k

    @property
    def patch_count(self) -> int:
        return prod(self.patches)

    @property
    def accumulators(self) -> int:
        """Of one patch."""
        return self.down * self.patch_rows * self.across * self.patch_columns

    def local_bytes(self, element_bytes: int, along_depth: Sequence[bool]) -> list[int]:
        """Of each operand, given which way it lies, and of the accumulators."""
        shapes = [
            (side, self.depth) if lies else (self.depth, side)
            for side, lies in zip((self.rows, self.columns), along_depth, strict=True)
        ]
        rows, columns = self.section
        lines = [(self.buffers * count, length * element_bytes) for count, length in shapes] + [
            (self.split_k * rows, columns * 4)
        ]
        return [count * (nbytes + PADDING_BYTES) for count, nbytes in lines]

    def __str__(self) -> str:
        text = f"{self.rows}x{self.columns}x{self.depth} in {self.patch_count} patches"
        text += f", split-K {self.split_k}" * (self.split_k > 1)
        return (
            text
            + f", prefetching {self.prefetch_rounds} rounds" * (self.prefetch_rounds > 1)
            + ", double-buffered" * (self.buffers > 1)
        )


VECTOR_TILES = [
    GpuTile(128, 64, 16, 1, 4, 4, 2, 1),
    GpuTile(64, 64, 16, 1, 4, 4, 2, 1, buffers=2),
    GpuTile(64, 64, 16, 1, 4, 4, 2, 1),
    GpuTile(64, 64, 16, 1, 4, 4),
    GpuTile(32, 64, 32, 2, 4, 4),
    GpuTile(32, 32, 32, 4, 4, 4),
    GpuTile(16, 32, 64, 8, 4, 4),
    GpuTile(16, 16, 64, 16, 4, 4),
    GpuTile(16, 16, 64, 16, 4, 4, prefetch_rounds=3),
]
MATRIX_TILES = [
    GpuTile(128, 128, 64, 1, 32, 64, 2, 1),
    GpuTile(128, 96, 64, 1, 32, 48, 2, 1),
    GpuTile(128, 64, 32, 1, 64, 32),
    GpuTile(128, 64, 64, 1, 64, 32),
    GpuTile(128, 64, 64, 1, 32, 32),
    GpuTile(128, 64, 64, 1, 32, 32, prefetch_rounds=3),
    GpuTile(128, 32, 32, 1, 32, 32),
    GpuTile(96, 96, 64, 1, 48, 48),
    GpuTile(96, 96, 64, 1, 48, 32, prefetch_rounds=3),
    GpuTile(64, 64, 64, 1, 32, 32),
    GpuTile(64, 64, 64, 1, 32, 16),
    GpuTile(64, 64, 64, 2, 32, 32, prefetch_rounds=4, buffers=2),
    GpuTile(64, 48, 128, 2, 16, 48, prefetch_rounds=3),
    GpuTile(48, 48, 128, 4, 48, 48, prefetch_rounds=2),
    GpuTile(48, 48, 128, 4, 16, 48, prefetch_rounds=4),
    GpuTile(32, 64, 64, 2, 32, 16),
    GpuTile(32, 64, 64, 4, 32, 32, prefetch_rounds=6, buffers=2),
    GpuTile(32, 64, 64, 2, 32, 16, prefetch_rounds=3, buffers=2),
    GpuTile(32, 32, 32, 1, 16, 16),
    GpuTile(32, 32, 64, 2, 16, 16),
    GpuTile(32, 32, 128, 2, 16, 16, prefetch_rounds=3, buffers=2),
    GpuTile(32, 32, 128, 8, 32, 32, prefetch_rounds=6, buffers=2),
    GpuTile(32, 16, 128, 4, 16, 16, prefetch_rounds=3, buffers=2),
    GpuTile(32, 16, 128, 8, 32, 16, prefetch_rounds=6, buffers=2),
    GpuTile(16, 32, 128, 4, 16, 16, prefetch_rounds=3, buffers=2),
    GpuTile(16, 16, 256, 8, 16, 16),
    GpuTile(16, 16, 256, 8, 16, 16, prefetch_rounds=3),
]


def uses_matrix_unit(elements: Sequence[str], target: Target) -> bool:
    """Whether operands of these types are multiplied in cooperative matrices."""
    return target.flavour == "shader" and target.matrix is not None and set(elements) == {"f16"}


def items_per_patch(target: Target, *, matrices: bool) -> int:
    """The work-items that compute one patch."""
    return (target.subgroup_size or 1) if matrices else 1


def sharers(gemm: Gemm, target: Target) -> int:
    """The GEMMs to plan for at once. Only a matrix unit is quick enough for one to leave it idle."""
    return gemm.dispatch.alongside if uses_matrix_unit(gemm.elements, target) else 1


def ranked_tiles(gemm: Gemm, target: Target) -> list[GpuTile]:
    """Those that the target has room for, the most promising first."""
    model = _Model(gemm, target)
    tiles = list(filter(model.fits, MATRIX_TILES if model.matrices else VECTOR_TILES))
    return steadiest_first(tiles, [partial(model.cycles, sizes) for sizes in gemm.likely_sizes()])


class _Model:
    """What a tile would take, for one GEMM on one target."""

    def __init__(self, gemm: Gemm, target: Target) -> None:
        self.target, self.sharers = target, sharers(gemm, target)
        self.matrices = uses_matrix_unit(gemm.elements, target)
        self.items_per_patch = items_per_patch(target, matrices=self.matrices)
        self.element_bytes = max(Type(element).nbytes for element in gemm.elements)
        self.along_depth = [gemm.runs_along_depth(operand) for operand in range(2)]
        self.most_depth = gemm.depth.size.interval[1]
        self.is_windowed = len(gemm.depth.dims) > 1

    def fits(self, tile: GpuTile) -> bool:
        left, right, accumulators = tile.local_bytes(self.element_bytes, self.along_depth)
        return (
            (max(left + right, accumulators) if self.matrices else left + right + accumulators)
            <= self.target.local_memory
            # The rest of the registers hold the operands and their addresses.
            and 2 * tile.accumulators <= self.items_per_patch * self.target.registers
            and (tile.prefetch_rounds == 1 or self._registers(tile) <= 0.75 * self.target.registers)
            and tile.prefetch_rounds <= max(ceil(self.most_depth / tile.depth), 1)
        )

    def cycles(self, sizes: tuple[int, ...], tile: GpuTile) -> float:
        """Roughly: a lone work-group waits for memory, and many are bound by their shared work."""
        batch, rows, columns, depth = sizes
        groups = self.sharers * batch * ceil(rows / tile.rows) * ceil(columns / tile.columns)
        per_unit, rounds = ceil(groups / self.target.compute_units), ceil(depth / tile.depth)
        busy = (
            rounds * self._round_cycles(tile)
            + tile.patch_count * tile.accumulators / _RESULTS_WRITTEN_PER_CYCLE
        )
        # NVIDIA's driver waits for all the rounds that are ahead at once.
        waiting = _FETCH_CYCLES * ceil(rounds / tile.prefetch_rounds) + _SECTION_CYCLES * len(tile.sections)
        registers = min(self._registers(tile) + _OTHER_REGISTERS, _MOST_REGISTERS)
        resident = max(_UNIT_REGISTERS // (tile.patch_count * self.items_per_patch * registers), 1)
        return hypot(per_unit * busy, ceil(per_unit / resident) * (busy + waiting))

    def _round_cycles(self, tile: GpuTile) -> float:
        lines = tile.rows * (_WINDOWED_LOAD_FACTOR if self.is_windowed else 1) + tile.columns
        loading = lines * tile.depth * self.element_bytes / _LOADED_BYTES_PER_CYCLE
        vector_rate = _VECTOR_PRODUCTS_PER_CYCLE / (1 + _VECTOR_STEP_OVERHEAD / tile.accumulators)
        rate = _MATRIX_PRODUCTS_PER_CYCLE if self.matrices else vector_rate
        return loading + tile.rows * tile.columns * tile.depth / rate

    def _registers(self, tile: GpuTile) -> float:
        """A work-item's accumulators, and its share of the operands that are on their way."""
        prefetched = tile.prefetch_rounds * (tile.rows + tile.columns) * tile.depth * self.element_bytes / 4
        return (tile.accumulators + prefetched / tile.patch_count) / self.items_per_patch
