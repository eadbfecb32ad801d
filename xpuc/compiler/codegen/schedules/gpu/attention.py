"""Attention on a GPU: for each block of keys, a work-group multiplies twice in local memory."""

from functools import partial, reduce
from operator import add

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.math.functions import LN2, exp2
from xpuc.compiler.codegen.schedules.common.attention import LOWEST, Heads, larger, weight
from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.compiler.codegen.schedules.gpu.attention_tiles import (
    AttentionTile,
    problem_of,
    ranked_attention_tiles,
)
from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import GpuTile, items_per_patch, uses_matrix_unit
from xpuc.compiler.codegen.schedules.gpu.local_tiles import LANES, LocalTile, Operand, TileLoader
from xpuc.compiler.codegen.schedules.gpu.multipliers import Multiplier, multiplier_for, patch_of_work_item
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import ZERO, Expr, ceil_div, delinearize, minimum, product

_VECTOR = F32.with_lanes(LANES)
_UNROLLED = 8
"""Steps of a GEMM without a matrix unit. With more, Intel's compiler loads so far ahead that it spills."""
_UNROLLED_BY_16 = 4
"""The same for the families whose sub-groups have 16 work-items."""


def emit_gpu_attention(kernel: Kernel, evaluator: Evaluator) -> str:
    k, heads = kernel.k, Heads(evaluator)
    matrices = k.uses_matrices = uses_matrix_unit(heads.elements, k.target)
    tile = kernel.choose(problem_of(heads), ranked_attention_tiles(heads, k.target, matrices=matrices))
    group_size = tile.patch_count * items_per_patch(k.target, matrices=matrices)
    tiles = [heads.batch.size, ceil_div(heads.rows, tile.rows), Expr.of(-(-heads.columns // tile.columns))]
    group, item = kernel.grid(product(tiles), group_size)
    head, row, column = delinearize(group, tiles)
    _Group(heads, tile, item, group_size, (head, row * tile.rows, column * tile.columns)).emit()
    return f"attention, {tile}" + ", matrix unit" * k.uses_matrices


def _rough_weight(score: Value, peak: Value) -> Value:
    """Within 2e-6 wherever it counts, for a weight that is about to be rounded to fp16."""
    return exp2((score - peak) * (1 / LN2))


class _Group:
    """Between the two GEMMs a few work-items share each row, and keep its accumulators in registers."""

    def __init__(
        self, heads: Heads, tile: AttentionTile, item: Expr, group_size: int, corner: tuple[Expr, Expr, Expr]
    ) -> None:
        self.heads, self.tile, self.k = heads, tile, heads.k
        self.head, self.first_row, self.first_column = corner
        k, depth, (query, key, value) = self.k, Expr.of(heads.depth), heads.elements
        keys = LocalTile(k, key, tile.keys, tile.depth, along_depth=True)
        queries = LocalTile(k, query, tile.rows, tile.depth, along_depth=True)
        reused = keys.memory if tile.shares_memory(heads.elements) else None
        values = LocalTile(k, value, tile.columns, tile.keys, along_depth=False, memory=reused)
        loader = partial(TileLoader, item=item, group_size=group_size)
        self.queries = loader(
            queries, Operand(query, True, heads.rows, depth, partial(heads.query, self.head))
        )
        self.keys = loader(keys, Operand(key, True, heads.keys, depth, partial(heads.key, self.head)))
        self.values = loader(values, Operand(value, False, Expr.of(heads.columns), heads.keys, self._value))
        self.weights = LocalTile(
            k, "f16" if k.uses_matrices else "f32", tile.rows, tile.keys, along_depth=True
        )
        self.products = LocalTile(k, "f32", tile.rows, tile.spread, along_depth=True)

        self.patch_number = patch_of_work_item(k, item, tile.patch_count)
        self.parts = group_size // tile.rows
        self.row, self.part = item // self.parts, item % self.parts
        self.exchange = LocalMemory(k, F32, group_size)

    def _value(self, column: Expr, key: Expr) -> Value:
        return self.heads.value(self.head, key, column)

    def _starts(self, width: int) -> list[Expr]:
        """Of this work-item's vectors in a row of this width. Spare work-items repeat some."""
        vectors = width // LANES
        return [(turn + self.part) % vectors * LANES for turn in range(0, vectors, self.parts)]

    def emit(self) -> None:
        k, heads, tile = self.k, self.heads, self.tile
        peak, weights = Variable(k.constant(LOWEST, F32)), Variable(k.constant(0, _VECTOR))
        totals = [Variable(k.constant(0, _VECTOR)) for _ in self._starts(tile.columns)]
        weigh = _rough_weight if k.uses_matrices else weight
        blocks = ceil_div(heads.keys_seen(self.first_row + tile.rows), tile.keys)
        self.keys.fetch(ZERO, ZERO)
        self.queries.fetch(self.first_row, ZERO)
        if heads.depth <= tile.depth:
            self.queries.store()
        with k.loop(blocks) as number:
            scores, before = self._scores(number, blocks), peak.get()
            peak.set(reduce(larger, self._share(reduce(larger, scores, before.spread(LANES)).fold(larger))))
            shrink, added = weight(before, peak.get()), [weigh(score, peak.get()) for score in scores]
            weights.set(weights.get().fma(shrink, reduce(add, added)))
            for total, values in zip(totals, self._weighted_values(added), strict=True):
                total.set(total.get().fma(shrink, values))
        self._write([total.get() for total in totals], reduce(add, self._share(weights.get().fold(add))))

    def _scores(self, block: Expr, blocks: Expr) -> list[Value]:
        """This work-item's. Meanwhile the values go to local memory, and the next keys are fetched."""
        k, heads, tile = self.k, self.heads, self.tile
        first, row, rounds = block * tile.keys, self.first_row + self.row, -(-heads.depth // tile.depth)
        keys = [first + start + k.lane(LANES) for start in self._starts(tile.keys)]
        self.values.fetch(self.first_column, first)
        heads.evaluator.prefetch([read for key in keys for read in heads.bias_reads(self.head, row, key)])
        multiplier = multiplier_for(self.queries.tile, self.keys.tile, tile.scoring)
        with k.loop(rounds) as number:
            if rounds > 1:
                self.queries.store()
            self.keys.store()
            k.barrier()
            if blocks * rounds != 1:
                following = minimum(block * rounds + number + 1, blocks * rounds - 1)
                self.keys.fetch(following // rounds * tile.keys, following % rounds * tile.depth)
                if rounds > 1:
                    self.queries.fetch(self.first_row, following % rounds * tile.depth)
            self._accumulate(multiplier, tile.scoring)
            if rounds > 1:
                k.barrier()
        products = self._own_products(multiplier, tile.scoring)
        # Only after the barrier in there is every patch done with the keys, whose place they may take.
        self.values.store()
        return [heads.score(each, self.head, row, key) for key, each in zip(keys, products, strict=True)]

    def _weighted_values(self, weights: list[Value]) -> list[Value]:
        for start, each in zip(self._starts(self.tile.keys), weights, strict=True):
            self.weights.memory.store(self.weights.offset(self.row, start + self.k.lane(LANES)), each)
        self.k.barrier()
        multiplier = multiplier_for(self.weights, self.values.tile, self.tile.weighing)
        self._accumulate(multiplier, self.tile.weighing)
        return self._own_products(multiplier, self.tile.weighing)

    def _accumulate(self, multiplier: Multiplier, tile: GpuTile) -> None:
        piece, row, column = tile.patch_of(self.patch_number)
        most = _UNROLLED_BY_16 if self.k.target.subgroup_size == 16 else _UNROLLED
        run = tile.share if self.k.uses_matrices else min(tile.share, most)
        with self.k.loop(tile.share // run) as number:
            multiplier.accumulate(row, column, piece * tile.share + number * run, run)

    def _own_products(self, multiplier: Multiplier, tile: GpuTile) -> list[Value]:
        """Hand the products over, from the patches to the rows' work-items."""
        products, lanes, (piece, row, column) = (
            self.products,
            self.k.lane(LANES),
            tile.patch_of(self.patch_number),
        )
        multiplier.store(
            products.memory, products.offset(row, piece * tile.columns + column), products.stride
        )
        self.k.barrier()
        pieces = range(0, tile.split_k * tile.columns, tile.columns)
        return [
            reduce(
                add, (products.memory.load(products.offset(self.row, at + start + lanes)) for at in pieces)
            )
            for start in self._starts(tile.columns)
        ]

    def _share(self, own: Value) -> list[Value]:
        """What each work-item of this row has."""
        self.exchange.store(self.row * self.parts + self.part, own)
        self.k.barrier()
        return [self.exchange.load(self.row * self.parts + part) for part in range(self.parts)]

    def _write(self, totals: list[Value], weights: Value) -> None:
        k, heads, row = self.k, self.heads, self.first_row + self.row
        lanes = LANES if divides(LANES, Expr.of(heads.columns)) else 1
        is_own = self.tile.columns // LANES - 1 - self.part
        for start, total in zip(self._starts(self.tile.columns), totals, strict=True):
            for lane in range(0, LANES, lanes):
                column = self.first_column + start + lane
                with k.when(k.holds([is_own, heads.rows - 1 - row, heads.columns - 1 - column])):
                    part = total if lanes == LANES else total.lane(lane)
                    heads.write(self.head, row, column + k.lane(lanes), part, weights)
