"""The tiles of attention on a GPU, and the cost model that picks one."""

from dataclasses import dataclass
from functools import partial
from math import ceil

from xpuc.compiler.codegen.schedules.common.attention import Heads
from xpuc.compiler.codegen.schedules.common.gemm import steadiest_first
from xpuc.compiler.codegen.schedules.common.space import likely_sizes, spell_sizes
from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import PADDING_BYTES, GpuTile, items_per_patch
from xpuc.compiler.codegen.schedules.gpu.local_tiles import LANES
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.targets.profiles import Target

_MATRIX_SHAPES = [(16, 128, 8), (16, 64, 4), (32, 64, 8), (64, 64, 8), (32, 32, 2)]
"""Rows, keys and sub-groups."""
_VECTOR_SHAPES = [(32, 64, 128), (32, 32, 64), (32, 64, 256), (32, 32, 128)]
"""Rows, keys and work-items."""
_SLICES = [(64, 64), (32, 64), (64, 32), (32, 32)]
"""Of a key's depth and of a value's columns, from the best to the last, which suits any head."""
_MOST_LOCAL_MEMORY = 48 * 2**10

# Estimates for one compute unit, which only rank tiles.
_SCORES_PER_CYCLE = 4
_LOADING_ROWS = 16
"""Loading a block's keys and values takes as long as this many more rows would."""
_WAITING_CYCLES = 1000
"""For each block of keys, however many work-groups the unit has."""


@dataclass(frozen=True)
class AttentionTile:
    """A work-group's rows and columns of the result, and the keys that it takes in each round."""

    rows: int
    keys: int
    depth: int
    """How much of a key is in local memory at a time."""
    columns: int
    patch_count: int
    unit: tuple[int, int]
    """The smallest patch that can be multiplied."""

    @property
    def scoring(self) -> GpuTile:
        """Queries times keys."""
        return self._gemm(self.keys, self.depth)

    @property
    def weighing(self) -> GpuTile:
        """Weights times values."""
        return self._gemm(self.columns, self.keys)

    @property
    def spread(self) -> int:
        """The width of a row of either GEMM, with the slices of split-K side by side."""
        return max(each.split_k * each.columns for each in (self.scoring, self.weighing))

    def _gemm(self, columns: int, depth: int) -> GpuTile:
        high, wide = self.unit
        units = self.rows // high * columns // wide
        share, split_k = max(units // self.patch_count, 1), max(self.patch_count // units, 1)
        across = min(share, columns // wide)
        return GpuTile(self.rows, columns, depth, split_k, high * share // across, wide * across)

    def shares_memory(self, elements: list[str]) -> bool:
        """Whether a block's values fit exactly where its keys were."""
        return self.depth == self.columns and elements[1] == elements[2]

    def local_memory(self, elements: list[str], group_size: int) -> int:
        size = _widest(elements)
        lines = [
            (self.rows + self.keys, self.depth * size),
            (0 if self.shares_memory(elements) else self.keys, self.columns * size),
            (self.rows, self.keys * (4 if self.unit == (LANES, LANES) else 2)),
            (self.rows, self.spread * 4),
        ]
        return sum(count * (nbytes + PADDING_BYTES) for count, nbytes in lines) + 4 * group_size

    def registers(self, heads: Heads) -> float:
        """What a work-item holds at once, where it has a patch to itself."""
        queries = self.rows * self.depth if heads.depth > self.depth else 0
        prefetched = (queries + self.keys * (self.depth + self.columns)) * _widest(heads.elements) / 4
        biases_and_totals = self.rows * (self.keys + self.columns)
        return (prefetched + biases_and_totals) / self.patch_count + max(
            self.scoring.accumulators, self.weighing.accumulators
        )

    def __str__(self) -> str:
        return f"{self.rows} rows by {self.keys} keys in {self.patch_count} patches"


def _widest(elements: list[str]) -> int:
    return max(Type(element).nbytes for element in elements)


def problem_of(heads: Heads) -> str:
    """What a tuned tile is filed under."""
    sizes = spell_sizes([heads.batch.size, heads.rows, heads.keys])
    causal = " causal" * heads.op.is_causal
    return f"attention {heads.elements[0]} {sizes}x{heads.depth}x{heads.columns}{causal}"


def ranked_attention_tiles(heads: Heads, target: Target, *, matrices: bool) -> list[AttentionTile]:
    """Those that the target has room for, the most promising first."""
    unit = target.matrix[:2] if matrices and target.matrix else (LANES, LANES)
    room = min(target.local_memory, _MOST_LOCAL_MEMORY)
    # With sub-groups of 16, Intel's compiler spills tiles that use all of them.
    registers = target.registers * (3 / 4 if target.subgroup_size == 16 else 1)

    def fit(rows: int, keys: int, patch_count: int) -> AttentionTile | None:
        group_size = patch_count * items_per_patch(target, matrices=matrices)
        for depth, columns in _SLICES:
            tile = AttentionTile(rows, keys, depth, columns, patch_count, unit)
            is_filled = _fills(heads.depth, depth) and _fills(heads.columns, columns)
            has_room = tile.local_memory(heads.elements, group_size) <= room
            spills = not matrices and tile.registers(heads) > registers
            if is_filled and has_room and not spills and columns <= keys and rows <= group_size:
                return tile
        return None

    def cost(sizes: tuple[int, ...], tile: AttentionTile) -> float:
        batch, rows, keys = sizes
        groups = batch * ceil(rows / tile.rows) * ceil(heads.columns / tile.columns)
        per_unit, blocks = ceil(groups / target.compute_units), ceil(keys / tile.keys)
        busy = tile.keys * (tile.rows + _LOADING_ROWS) / _SCORES_PER_CYCLE
        return blocks * (per_unit * busy + _WAITING_CYCLES)

    shapes = _MATRIX_SHAPES if matrices else _VECTOR_SHAPES
    tiles = [tile for shape in shapes if (tile := fit(*shape))]
    sizes = likely_sizes([heads.batch.size, heads.rows, heads.keys])
    return steadiest_first(tiles, [partial(cost, each) for each in sizes])


def _fills(length: int, width: int) -> bool:
    """Whether more than half of a slice is used, or there is no narrower one."""
    return 2 * length > width or width == min(_SLICES[-1])
