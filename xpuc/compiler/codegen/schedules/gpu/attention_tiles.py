"""The tiles of attention on a GPU, and the cost model that picks one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil
from typing import Literal, get_args

from xpuc.compiler.codegen.schedules.common.attention import Heads
from xpuc.compiler.codegen.schedules.common.gemm import steadiest_first
from xpuc.compiler.codegen.schedules.common.space import likely_sizes, next_power_of_two, spell_sizes
from xpuc.compiler.codegen.schedules.matrix.local_tiles import TileShape
from xpuc.compiler.codegen.schedules.matrix.rates import RATES, XMX_REGISTERS, Load
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.targets.matrices import LEFT, RESULT, RIGHT, MatrixInstruction, fma
from xpuc.targets.profiles import RESERVE_STEP, Target

Queries = Literal["in registers", "staged", "loaded again"]
"""Where a work-group keeps its queries, from the best place to the one that suits any head."""

_SOFTMAX_INSTRUCTIONS = 9
"""For each score."""
_BLOCK_INSTRUCTIONS = 128
"""For each row and block of keys, besides one to rescale each result."""
_BLOCK_READ_COST = 0.4
"""Of keys and values from shared local memory, beside a GEMM's reads: they overlap with softmax."""
_UNEVEN_BLOCK_READ_COST = 2.0
"""The same for cooperative matrices, if the head size is no power of two. Fitted on 40, 80 and 160."""
_OTHER_REGISTERS = 44
"""Of a work-item: the operands' fragments, addresses and each row's sums."""
_UNPAIRED_REGISTERS = 36
"""More for XMX of width 8 without dpasw, whose fragments of keys and values are twice as large."""
_BUSY_TEAMS = 4
"""It takes so many sub-groups to keep a compute unit's matrix units at work."""


@dataclass(frozen=True)
class AttentionTile:
    """A work-group's rows and columns of the result, and the keys that it takes in each round."""

    instruction: MatrixInstruction
    teams: int
    patch_rows: int
    keys: int
    columns: int
    depth: int
    value_columns: int
    """How much of a key, and of a value, is in shared local memory at a time."""
    queries: Queries

    unrolled = 4
    """Steps of a product under FMA. With more, Intel's compiler loads so far ahead that it spills."""

    @property
    def rows(self) -> int:
        return self.teams * self.patch_rows

    @property
    def group_size(self) -> int:
        return self.teams * self.instruction.width

    def padded_depth(self, heads: Heads) -> int:
        return ceil(heads.depth / self.depth) * self.depth

    def shapes(self, heads: Heads) -> dict[str, TileShape]:
        """Of all that it keeps in shared local memory."""
        shape = partial(TileShape.for_unit, self.instruction)
        shapes = {
            # Under FMA, neighbouring work-items read neighbouring keys.
            "keys": shape(RIGHT, self.keys, self.depth, self.instruction.kind != "fma"),
            "values": shape(RIGHT, self.value_columns, self.keys, False),
        }
        if self.queries == "staged":
            shapes["queries"] = shape(LEFT, self.rows, self.padded_depth(heads), True)
        if not _result_is_a_left_operand(self.instruction):
            shapes["weights"] = shape(LEFT, self.rows, self.keys, True)
        return shapes

    def __str__(self) -> str:
        patches = self.group_size if self.instruction.kind == "fma" else self.teams
        return f"{self.rows} rows by {self.keys} keys in {patches} patches"


def _result_is_a_left_operand(instruction: MatrixInstruction) -> bool:
    return bool(
        instruction.layouts and instruction.layouts[RESULT].owners == instruction.layouts[LEFT].owners
    )


class AttentionPlanner:
    """For one attention on one target: the tiles that fit, and what each would take."""

    def __init__(self, heads: Heads, target: Target) -> None:
        self.heads, self.target = heads, target
        self._bytes = max(Type(element).nbytes for element in heads.elements)

    @property
    def problem(self) -> str:
        """What a tuned tile is filed under."""
        heads = self.heads
        sizes = spell_sizes([heads.batch.size, heads.rows, heads.keys])
        causal = " causal" * heads.op.is_causal
        return f"attention {heads.elements[0]} {sizes}x{heads.depth}x{heads.columns}{causal}"

    def ranked(self) -> list[AttentionTile]:
        """The tiles that the target has room for, the most promising first."""
        heads = self.heads
        tiles = list(self._matrix_tiles()) or list(self._fma_tiles())
        costs = [
            partial(self.cycles, each) for each in likely_sizes([heads.batch.size, heads.rows, heads.keys])
        ]
        by_name: dict[str, AttentionTile] = {}
        for tile in steadiest_first(tiles, costs):
            by_name.setdefault(str(tile), tile)
        ranked = list(by_name.values())
        # FMA cannot double its registers, and its spills follow no estimate. So each try takes the next tile.
        tried = self.target.reserved_registers // RESERVE_STEP * (ranked[0].instruction.kind == "fma")
        return ranked[tried:] + ranked[:tried]

    def _matrix_tiles(self) -> Iterator[AttentionTile]:
        query, *others = self.heads.elements
        if {query} != set(others) or not (instruction := self.target.instruction(query, query)):
            return
        if instruction.layouts and _result_is_a_left_operand(transposed := instruction.transposed()):
            # On XMX a work-item then has one row to itself, and softmax needs nothing from the others.
            instruction = transposed
        is_uniform = not (self.heads.op.is_causal or self.heads.evaluator.dispatch.stops_after_fault)
        for teams, high, keys in product((1, 2, 4, 8, 16), (1, 2), (16, 32, 64, 128)):
            paired = instruction.paired_if(teams > 1 and is_uniform)
            yield from self._fitted(paired, teams, high * instruction.shape[0], keys)

    def _fma_tiles(self) -> Iterator[AttentionTile]:
        for width, items, patch_rows in product((8, 16), (64, 128, 256), (4, 8)):
            yield from self._fitted(fma(width), items // width, patch_rows, 4 * width)

    def _fitted(
        self, instruction: MatrixInstruction, teams: int, patch_rows: int, keys: int
    ) -> Iterator[AttentionTile]:
        """For each number of columns, the best way to make room for such a tile, if there is one."""
        heads, (_, n, k), is_fma = self.heads, instruction.shape, instruction.kind == "fma"
        places: list[Queries] = list(get_args(Queries)) if instruction.layouts else ["staged"]
        for columns in dict.fromkeys(_even_piece(heads.columns, most, n) for most in (256, 128, 64, 32)):
            ways = (
                AttentionTile(
                    instruction, teams, patch_rows, keys, columns, depth, n if is_fma else columns, queries
                )
                for queries in places[is_fma:]
                for depth in (_even_piece(heads.depth, most, max(k, 8)) for most in (128, 64, 32)[is_fma:])
                if queries != "in registers" or depth >= heads.depth
            )
            if tile := next(filter(self._fits, ways), None):
                yield tile

    def _fits(self, tile: AttentionTile) -> bool:
        most = {"xmx": 2 * XMX_REGISTERS, "fma": max(self.target.registers, XMX_REGISTERS)}
        kind = tile.instruction.kind
        room = min(most.get(kind, self.target.registers), RATES[kind].registers / tile.group_size)
        has_room = self._registers(tile) <= 0.9 * room
        return has_room and self._local_bytes(tile) <= self.target.local_memory

    def doubles_registers(self, tile: AttentionTile) -> bool:
        return tile.instruction.kind == "xmx" and self._registers(tile) > 0.8 * XMX_REGISTERS

    def _local_bytes(self, tile: AttentionTile) -> int:
        instruction = tile.instruction
        sizes = {name: each.nbytes for name, each in tile.shapes(self.heads).items()}
        exchange = 4 * tile.rows * instruction.width
        if instruction.kind == "fma":
            return sum(sizes.values()) - min(sizes["keys"], sizes["values"]) + exchange
        scratch = 4 * tile.teams * instruction.shape[0] * instruction.shape[1]
        return sum(sizes.values()) + (0 if instruction.layouts else scratch + exchange)

    def _registers(self, tile: AttentionTile) -> float:
        """Of a work-item."""
        biases = tile.keys / 2 * (self.heads.op.bias is not None)
        in_a_row = tile.columns + tile.keys + biases + tile.depth / 2 * (tile.queries == "in registers")
        fetched = tile.keys * max(tile.depth, tile.value_columns) * self._bytes / 4 / tile.teams
        instruction = tile.instruction
        is_crowded = instruction.kind == "xmx" and instruction.width == 8 and not instruction.in_pairs
        others = _OTHER_REGISTERS + is_crowded * _UNPAIRED_REGISTERS
        if instruction.kind == "xmx":
            fetched, others = 1.5 * fetched, others + self.target.reserved_registers
        return (tile.patch_rows * in_a_row + fetched) / instruction.width + others

    def cycles(self, sizes: tuple[int, ...], tile: AttentionTile) -> float:
        (batch, rows, keys), heads, instruction = sizes, self.heads, tile.instruction
        rates, depth = RATES[instruction.kind], tile.padded_depth(heads)
        width = depth + tile.columns
        lines = tile.teams * tile.keys * width / (1 + instruction.in_pairs)
        # Where it was measured, fetching a block and storing it each take as long as a team's read.
        lines += 2 * tile.keys * width * (instruction.kind == "cooperative")
        lines += tile.rows * depth * get_args(Queries).index(tile.queries) ** 2
        multiplying = (
            tile.rows * tile.keys * (width / rates.products + _SOFTMAX_INSTRUCTIONS / rates.instructions)
        )
        multiplying += tile.rows * (tile.columns + _BLOCK_INSTRUCTIONS) / rates.instructions
        if instruction.kind == "fma":
            multiplying *= 1 + 1 / tile.patch_rows
        is_uneven = instruction.kind == "cooperative" and heads.depth != next_power_of_two(heads.depth)
        read_cost = _UNEVEN_BLOCK_READ_COST if is_uneven else _BLOCK_READ_COST
        busy = (
            multiplying
            + tile.keys * width * self._bytes / rates.loaded_bytes
            + read_cost * lines * self._bytes / rates.cached_bytes
        )
        alone = multiplying * max(_BUSY_TEAMS * 32 / tile.group_size - 1, 0)
        stages = depth // tile.depth + tile.columns // tile.value_columns
        blocks = ceil((min(keys, (rows + tile.rows) / 2) if heads.op.is_causal else keys) / tile.keys)
        groups = batch * ceil(rows / tile.rows) * ceil(heads.columns / tile.columns)
        registers = self._registers(tile)
        if instruction.kind == "xmx":
            registers = XMX_REGISTERS * (1 + self.doubles_registers(tile))
        waiting = blocks * (alone + stages * rates.latency)
        load = Load(groups, tile.group_size, registers, self._local_bytes(tile), blocks * busy, waiting)
        return rates.cycles(load, self.target.compute_units)


def _even_piece(length: int, most: int, multiple: int) -> int:
    """The size of the fewest equal pieces of `length` that have at most `most`, rounded up to `multiple`."""
    return ceil(length / ceil(length / most) / multiple) * multiple
