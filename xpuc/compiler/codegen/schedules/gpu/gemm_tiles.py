"""The tiles of a GPU GEMM, and the cost model that picks one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import ceil, prod

from xpuc.compiler.codegen.schedules.common.gemm import Gemm, steadiest_first
from xpuc.compiler.codegen.schedules.common.row_spans import RowSpan
from xpuc.compiler.codegen.schedules.intel.surfaces import LINE, has_surface
from xpuc.compiler.codegen.schedules.matrix.local_tiles import PADDING_BYTES, Operand, TileShape
from xpuc.compiler.codegen.schedules.matrix.rates import RATES, XMX_REGISTERS, Load
from xpuc.compiler.codegen.schedules.matrix.sources import Expanded
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.ir.expr import ZERO, Expr, delinearize
from xpuc.ir.layout import WORDS_PER_STEP
from xpuc.targets.matrices import LEFT, RIGHT, MatrixInstruction, fma
from xpuc.targets.profiles import Target

_WINDOWED_LOAD_FACTOR = 2
"""A window's addresses cost as much as its loads."""
_VECTOR_STEP_OVERHEAD = 4
"""What a work-item spends on a step of K under FMA, in multiply-adds, besides one for each accumulator."""
_EXPANSION_INSTRUCTIONS = 5
"""From a code to a weight that is staged. In registers, all but one hide behind the products."""
_SECTION_CYCLES = 200
_LARGE_PATCH = 64 * 32
_MOST_SUBGROUPS = 32
_ROUND_INSTRUCTIONS = 40
"""What staging a round on XMX costs each work-item for its barrier and its addresses. A window doubles it."""
_USABLE_XMX_REGISTERS = 0.91
_OTHER_REGISTERS = 66
"""Of a work-item, besides its accumulators and the operands on their way."""
ROW_SCALES = -1
"""Stands beside the operands' roles for the scales of an integer left operand, which are staged too."""


@dataclass(frozen=True)
class GpuTile:
    """A work-group's share of the result, and of the depth in each round.

    The tile is cut into patches. Each is computed by a sub-group, or under FMA by a
    work-item. A large tile is a grid of `down` by `across` sections, and a patch lies at the same place in
    each. Accumulators that leave through shared local memory do so a section at a time.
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
    direct: tuple[bool, bool] = (False, False)
    """For each operand, whether it goes from device memory straight to registers."""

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

    def side(self, role: int) -> int:
        return (self.rows, self.columns)[role]

    def starts(self, rows: int, columns: int) -> tuple[list[int], list[int]]:
        """Where a patch's instructions of this size start, down and across, counted from its first."""
        high, wide = self.section
        down = product(range(0, self.rows, high), range(0, self.patch_rows, rows))
        across = product(range(0, self.columns, wide), range(0, self.patch_columns, columns))
        return [first + at for first, at in down], [first + at for first, at in across]

    def __str__(self) -> str:
        text = f"{self.rows}x{self.columns}x{self.depth} in {self.patch_count} patches"
        text += f" of {self.patch_rows}x{self.patch_columns}" * (self not in (*VECTOR_TILES, *MATRIX_TILES))
        text += f", split-K {self.split_k}" * (self.split_k > 1)
        text += f", prefetching {self.prefetch_rounds} rounds" * (self.prefetch_rounds > 1)
        direct = " and ".join(name for name, flag in zip(("left", "right"), self.direct, strict=True) if flag)
        return text + ", double-buffered" * (self.buffers > 1) + f", {direct} direct" * bool(direct)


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
"""For cooperative matrices, with both operands staged."""


def _packed(
    rows: int, columns: int, depth: int, patch: tuple[int, int], split_k: int = 1, rounds: int = 1
) -> GpuTile:
    return GpuTile(
        rows, columns, depth, split_k, *patch, prefetch_rounds=rounds, buffers=2, direct=(False, True)
    )


PACKED_TILES = [
    _packed(128, 256, 64, (128, 32)),
    _packed(128, 128, 64, (128, 32)),
    _packed(128, 64, 64, (128, 16)),
    _packed(128, 32, 64, (32, 32)),
    _packed(96, 128, 64, (96, 32)),
    _packed(96, 128, 32, (96, 32)),
    _packed(64, 384, 64, (64, 32)),
    _packed(64, 256, 64, (64, 32)),
    _packed(64, 256, 128, (64, 32)),
    _packed(64, 192, 64, (64, 48)),
    _packed(64, 128, 128, (64, 32)),
    _packed(64, 128, 64, (64, 32)),
    _packed(64, 128, 32, (64, 32)),
    _packed(64, 64, 64, (64, 16)),
    _packed(64, 64, 128, (64, 32), 2),
    _packed(32, 128, 64, (32, 32)),
    _packed(32, 64, 64, (32, 32), 2),
    _packed(32, 64, 64, (32, 16), 2, 6),
    _packed(32, 64, 128, (32, 32), 4, 3),
    _packed(32, 32, 256, (32, 32), 4),
    _packed(32, 32, 256, (32, 32), 8, 3),
    _packed(32, 32, 128, (32, 16), 2, 3),
    _packed(16, 64, 512, (16, 32), 8),
    _packed(16, 64, 64, (16, 16), 1, 6),
    _packed(16, 64, 32, (16, 16)),
    _packed(16, 32, 512, (16, 32), 4),
    _packed(16, 32, 512, (16, 32), 8),
    _packed(16, 32, 256, (16, 16), 4, 6),
    _packed(16, 32, 128, (16, 16), 2, 3),
    _packed(16, 16, 512, (16, 16), 8, 2),
]
"""For cooperative matrices and a packed weight. A weight's columns are best left to one sub-group."""
UNSTAGED_TILES = [
    GpuTile(rows, columns, depth, split_k, rows, columns, direct=(True, True))
    for rows, columns, depth, split_k in [
        (32, 64, 128, 4),
        (32, 32, 256, 4),
        (32, 32, 512, 8),
        (16, 64, 256, 8),
        (16, 32, 256, 4),
        (16, 32, 512, 8),
        (16, 32, 1024, 16),
    ]
]
"""For few rows and a quantized weight. A sub-group runs through its share of the depth with no barrier."""


def _xmx_tiles(instruction: MatrixInstruction, least: int, direct: tuple[bool, bool]) -> Iterator[GpuTile]:
    """A patch of four by four instructions is what the doubled registers hold."""
    shares, buffers = ((least,), 1) if all(direct) else ((least, 2 * least), 2)
    patches = product(*([count * side for count in (1, 2, 4)] for side in instruction.shape[:2]))
    grids = [grid for grid in product((1, 2, 4, 8), repeat=3) if prod(grid) <= _MOST_SUBGROUPS]
    for (rows, columns), (down, across, split_k), share in product(patches, grids, shares):
        extents = down * rows, across * columns, split_k * share
        yield GpuTile(*extents, split_k, rows, columns, buffers=buffers, direct=direct)


class Planner:
    """For one GEMM on one target: its instruction, the tiles that fit, and what each would take."""

    def __init__(self, gemm: Gemm, target: Target, span: RowSpan | None = None) -> None:
        self.gemm, self.target, self.span = gemm, target, span
        right = gemm.codes[RIGHT]
        integer = (
            target.instruction("i8", f"i{right.bits}")
            if right and right.coding.is_plain and gemm.is_in_integers
            else None
        )
        self.instruction = integer or target.instruction(*gemm.elements) or fma()
        self.rates = RATES[self.instruction.kind]
        self.sharers = 1 if self.instruction.kind == "fma" else gemm.dispatch.alongside
        """The GEMMs to plan for at once. Only a matrix unit is quick enough for one to leave it idle."""
        self.surfaces = [
            target.has_2d_blocks
            and self.instruction.kind == "xmx"
            and not integer
            and has_surface(gemm, role)
            for role in (LEFT, RIGHT)
        ]
        is_plain = Operand.of(gemm, LEFT, ZERO).along_depth and Expanded.suits(self.instruction)
        self.expanded = right if is_plain and right and right.coding.is_plain else None
        """The right operand's codes, if each team expands its own."""
        self._along_depth = [
            Operand.of(gemm, LEFT, ZERO).along_depth,
            self.instruction.kind != "fma" if right else Operand.of(gemm, RIGHT, ZERO).along_depth,
        ]
        self._loaded_bytes = [
            codes.bits / 8 if codes else Type(element).nbytes
            for codes, element in zip(gemm.codes, gemm.elements, strict=True)
        ]

    def ranked(self) -> list[GpuTile]:
        """The tiles that the target has room for, the most promising first."""
        tiles, sizes = list(filter(self._fits, self._candidates())), self.gemm.likely_sizes()
        if self.span:
            batch, _, columns, depth = sizes[-1]
            sizes = [(batch, min(rows, self.gemm.most_rows), columns, depth) for rows in self.span.likely]
        return steadiest_first(tiles, [partial(self.cycles, each) for each in sizes])

    def for_a_probe(self, *, gathers: bool) -> GpuTile:
        """Two sub-groups side by side, if a tile has them, with the largest patches."""

        def merit(tile: GpuTile) -> tuple[int, ...]:
            return tile.patches == (1, 1, 2), tile.patches[:2] == (1, 1), tile.accumulators, -tile.depth

        tile = max(filter(self._fits, self._candidates()), key=merit)
        return replace(tile, direct=(True, True)) if gathers else tile

    def _candidates(self) -> Iterator[GpuTile]:
        instruction, codes = self.instruction, self.gemm.codes[RIGHT]
        if instruction.kind == "xmx":
            is_direct = self.surfaces[RIGHT] or instruction.is_integer or bool(self.gemm.packed)
            share = codes.group if codes and instruction.is_integer else LINE
            return _xmx_tiles(instruction, share, (self.surfaces[LEFT], is_direct))
        if instruction.kind == "fma":
            return iter(VECTOR_TILES)
        if self.expanded and self.gemm.is_a_view(LEFT) and len(self.gemm.depth.dims) == 1:
            return iter(PACKED_TILES + UNSTAGED_TILES)
        if self.expanded or (instruction.layouts and self.gemm.packed):
            return iter(PACKED_TILES)
        return iter(MATRIX_TILES)

    def instruction_for(self, tile: GpuTile) -> MatrixInstruction:
        """Neighbouring sub-groups make a pair only if they have the same rows."""
        may_end_early = self.gemm.dispatch.stops_after_fault or self.gemm.sorted
        is_even = tile.patches[2] % 2 == 0 and not may_end_early
        return self.instruction.paired_if(is_even)

    def leaves_from_registers(self, tile: GpuTile) -> bool:
        """A cooperative matrix's columns are too scattered for that, unless they are interleaved."""
        return tile.split_k == 1 and (self.instruction.kind != "cooperative" or tile.direct[RIGHT])

    def is_rolled(self, tile: GpuTile) -> bool:
        """In an unrolled loop, NVIDIA's driver delays a large patch's weights to the end of a round."""
        is_large = self.instruction.kind == "cooperative" and tile.accumulators >= _LARGE_PATCH
        return is_large and tile.direct == (False, True) and len(self.gemm.depth.dims) == 1

    def doubles_registers(self, tile: GpuTile) -> bool:
        return (
            self.instruction.kind == "xmx" and self._registers(tile) > _USABLE_XMX_REGISTERS * XMX_REGISTERS
        )

    def tile_shapes(self, tile: GpuTile) -> dict[int, TileShape]:
        """Of what is staged, by its role."""
        shapes = {
            role: TileShape.for_unit(
                self.instruction, role, tile.side(role), tile.depth, self._along_depth[role], tile.buffers
            )
            for role in (LEFT, RIGHT)
            if not tile.direct[role]
        }
        if self.instruction.is_integer and (codes := self.gemm.codes[LEFT]):
            shapes[ROW_SCALES] = TileShape.in_lines(
                LEFT, "f32", tile.rows, tile.depth // codes.group, False, tile.buffers
            )
        return shapes

    def local_bytes(self, tile: GpuTile) -> int:
        """The accumulators, if they leave that way, take the operands' place."""
        rows, columns = tile.section
        accumulators = (
            tile.split_k * rows * (columns * 4 + PADDING_BYTES) * (not self.leaves_from_registers(tile))
        )
        return max(sum(shape.nbytes for shape in self.tile_shapes(tile).values()), accumulators)

    def _fits(self, tile: GpuTile) -> bool:
        width, (m, n, k), most = self.instruction.width, self.instruction.shape, self.target.registers
        if self.instruction.kind == "xmx":
            has_room = self._registers(tile) <= _USABLE_XMX_REGISTERS * 2 * XMX_REGISTERS
        else:
            # The rest of the registers hold the operands and their addresses.
            is_lean = tile.prefetch_rounds == 1 and not any(tile.direct)
            has_room = 2 * tile.accumulators <= width * most and (
                is_lean or self._registers(tile) <= 0.75 * most
            )
        return (
            has_room
            and tile.patch_rows % m == tile.patch_columns % n == tile.share % k == 0
            and not (self.expanded and tile.share % Expanded.RUN)
            and tile.prefetch_rounds <= max(ceil(self.gemm.depth.size.interval[1] / tile.depth), 1)
            and self.local_bytes(tile) <= self.target.local_memory
        )

    def cycles(self, sizes: tuple[int, ...], tile: GpuTile) -> float:
        batch, rows, columns, depth = sizes
        rates, rounds = self.rates, ceil(depth / tile.depth)
        busy = rounds * self._round_cycles(tile) + tile.patch_count * tile.accumulators / rates.results
        # NVIDIA's driver waits for all the rounds that are ahead at once.
        waiting = rates.latency * ceil(rounds / tile.prefetch_rounds) + _SECTION_CYCLES * len(tile.sections)
        registers = self._registers(tile) + _OTHER_REGISTERS
        if self.instruction.kind == "xmx":
            registers = XMX_REGISTERS * (1 + self.doubles_registers(tile))
        groups = self.sharers * batch * ceil(rows / tile.rows) * ceil(columns / tile.columns)
        group_size = tile.patch_count * self.instruction.width
        load = Load(groups, group_size, registers, self.local_bytes(tile), busy, waiting)
        return rates.cycles(load, self.target.compute_units)

    def _round_cycles(self, tile: GpuTile) -> float:
        rates, instruction = self.rates, self.instruction_for(tile)
        left, right = (tile.side(role) * self._loaded_bytes[role] for role in (LEFT, RIGHT))
        is_windowed = len(self.gemm.depth.dims) > 1
        loading = (left * (_WINDOWED_LOAD_FACTOR if is_windowed else 1) + right) / rates.loaded_bytes
        multiplying = tile.rows * tile.columns / rates.products
        if instruction.kind == "fma":
            multiplying *= 1 + _VECTOR_STEP_OVERHEAD / tile.accumulators
        _, down, across = tile.patches
        lines = tile.rows * across / (1 + instruction.in_pairs) + tile.columns * down
        lines += sum(2 * tile.side(role) for role in (LEFT, RIGHT) if not tile.direct[role])
        sharing = lines * Type(instruction.left).nbytes / rates.cached_bytes
        is_expanded = bool(self.gemm.codes[RIGHT]) and not instruction.is_integer
        per_code = 1 if self.expanded else _EXPANSION_INSTRUCTIONS
        expanding = is_expanded * tile.columns * per_code / rates.instructions
        is_staged = instruction.kind == "xmx" and not all(tile.direct)
        overhead = is_staged * _ROUND_INSTRUCTIONS * (1 + is_windowed) * tile.patch_count * instruction.width
        return tile.depth * (loading + multiplying + sharing + expanding) + overhead / rates.instructions

    def _registers(self, tile: GpuTile) -> float:
        """A work-item's accumulators, and its share of the operands that are on their way."""
        is_held = self.instruction.kind == "cooperative"
        readers = [tile.patches[2 - role] * is_held if tile.direct[role] else 1 for role in (LEFT, RIGHT)]
        lines = sum(tile.side(role) * self._loaded_bytes[role] * readers[role] for role in (LEFT, RIGHT))
        prefetched = tile.prefetch_rounds * lines * tile.depth / 4 / tile.patch_count
        held = (tile.accumulators + prefetched) / self.instruction.width
        if self.instruction.kind != "xmx":
            return held
        # Intel's compiler also keeps a step's fragments, the addresses of what is staged, and integer sums.
        m, n, _ = self.instruction.shape
        fragments = (tile.patch_rows / m + tile.patch_columns / n) * WORDS_PER_STEP
        again = prefetched / 4 + tile.accumulators * self.instruction.is_integer
        return held + fragments + again / self.instruction.width + self.target.reserved_registers
