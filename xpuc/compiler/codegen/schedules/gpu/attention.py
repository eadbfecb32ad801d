"""Flash attention on any GPU. A team keeps some rows' results, and a block's scores, in registers."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import add

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.math.functions import LN2, exp2
from xpuc.compiler.codegen.schedules.common.attention import LOWEST, Heads, weight
from xpuc.compiler.codegen.schedules.gpu.attention_tiles import AttentionPlanner, AttentionTile
from xpuc.compiler.codegen.schedules.matrix.local_tiles import WORDS, LocalTile, Operand, TileLoader, within
from xpuc.compiler.codegen.schedules.matrix.patch import Elements, Patch, in_vectors
from xpuc.compiler.codegen.schedules.matrix.sources import Gathered, Share
from xpuc.compiler.codegen.schedules.matrix.unit import Fragment
from xpuc.compiler.codegen.schedules.matrix.units import unit_for
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import ZERO, Expr, ceil_div, minimum
from xpuc.targets.matrices import LEFT, RESULT

Fragments = Callable[[Expr], Sequence[Fragment]]
"""An operand's, for the instruction that starts at a step of the depth."""


def emit_gpu_attention(kernel: Kernel, evaluator: Evaluator) -> str:
    planner = AttentionPlanner(Heads(evaluator), kernel.k.target)
    tile = kernel.choose(planner.problem, planner.ranked())
    _Group(kernel, planner, tile).emit()
    return f"attention, {tile}" + ", matrix unit" * (tile.instruction.kind != "fma")


class _Group:
    """Keys and then values pass through shared local memory, each fetched while the other is multiplied."""

    def __init__(self, kernel: Kernel, planner: AttentionPlanner, tile: AttentionTile) -> None:
        k, heads = self.k, self.heads = kernel.k, planner.heads
        self.tile, self.is_fma = tile, tile.instruction.kind == "fma"
        down, across = ceil_div(heads.rows, tile.rows), -(-heads.columns // tile.columns)
        group, item = kernel.grid(heads.batch.size * down * across, tile.group_size)
        kernel.doubles_registers = planner.doubles_registers(tile)
        self.head, self.first_column = group // (down * across), group % across * tile.columns
        # Under a causal mask the last rows have the most keys, so they go first.
        self.first_row = (down - 1 - group // across % down) * tile.rows

        unit = self.unit = unit_for(kernel, tile.instruction, item, tile.teams)
        self.down, self.rows = unit.team * tile.patch_rows, range(0, tile.patch_rows, unit.m)
        self.own_rows = sorted({first + row for first in self.rows for row, _ in unit.offsets(RESULT)})
        self.row = self.first_row + self.down + unit.place(RESULT)[0]
        """This work-item's first."""

        shapes = tile.shapes(heads)
        shared = (
            LocalMemory(k, WORDS, max(shapes["keys"].nbytes, shapes["values"].nbytes) // 4)
            if self.is_fma
            else None
        )
        self.local = {
            name: LocalTile(shape, shared)
            if shared and name in ("keys", "values")
            else LocalTile.alone(k, shape)
            for name, shape in shapes.items()
        }
        (query, key, value), depth, head = heads.elements, Expr.of(heads.depth), self.head
        self.loader = partial(TileLoader, item=item, group_size=tile.group_size)
        self.query = Operand(query, True, heads.rows, depth, partial(heads.query, head))
        self.keys = self.loader(
            self.local["keys"], Operand(key, True, heads.keys, depth, partial(heads.key, head))
        )
        self.values = self.loader(
            self.local["values"], Operand(value, False, Expr.of(heads.columns), heads.keys, self._value)
        )

    def _value(self, column: Expr, key: Expr) -> Value:
        """The last work-group's columns may reach past the head by whole pieces."""
        return self.heads.value(
            self.head, key, within(column, self.tile.columns, Expr.of(self.heads.columns))[0]
        )

    def emit(self) -> None:
        k, heads, tile, unit = self.k, self.heads, self.tile, self.unit
        self.keys.fetch(ZERO, ZERO)
        queries = self._queries()
        peaks = {row: Variable(k.constant(LOWEST, F32)) for row in self.own_rows}
        sums = {row: Variable(k.constant(0, F32)) for row in self.own_rows}
        columns = range(0, tile.value_columns, unit.n)
        totals = [Patch(unit, self.rows, columns) for _ in range(tile.columns // tile.value_columns)]
        blocks = ceil_div(heads.keys_seen(self.first_row + tile.rows), tile.keys)
        # Unrolled, a patch of several instructions' rows spills.
        is_rolled = tile.instruction.kind == "cooperative" and len(self.rows) > 1
        with k.loop(blocks, is_tight=tile.instruction.kind == "xmx", is_rolled=is_rolled) as block:
            first = block * tile.keys
            scores, factor = self._scores(self._products(queries, first), first)
            weights, shrinks = self._softmax(scores, factor, peaks, sums)
            lefts = self._as_left(weights)
            for number, patch in enumerate(totals, 1):
                if number > 1:
                    k.barrier()
                self.values.store()
                k.barrier()
                if number < len(totals):
                    self.values.fetch(self.first_column + number * tile.value_columns, first)
                elif blocks != 1:
                    self.keys.fetch(minimum(block + 1, blocks - 1) * tile.keys, ZERO)
                if blocks != 1:
                    patch.scale_rows(shrinks)
                self._multiply(patch, lefts, self.local["values"], ZERO)
            if self.is_fma and blocks != 1:
                k.barrier()  # The next keys take the values' place.
        self._write(totals, unit.across_rows({row: each.get() for row, each in sums.items()}, add))

    def _queries(self) -> Fragments:
        tile, unit, depth = self.tile, self.unit, self.tile.padded_depth(self.heads)
        if local := self.local.get("queries"):
            loader = self.loader(local, self.query)
            loader.fetch(self.first_row, ZERO)
            loader.store()
            return partial(self._load, local, self.down, self.rows)
        source = Gathered(
            Share(unit, LEFT, self.first_row, (tile.rows, depth), self.down, self.rows, ZERO, depth),
            self.query,
        )
        if tile.queries == "loaded again":
            return source.fragments
        return {step: source.fragments(step) for step in source.share.steps(ZERO)}.__getitem__

    def _load(self, local: LocalTile, along: Expr, starts: Sequence[int], step: Expr) -> list[Fragment]:
        return [self.unit.load(local, along + start, step) for start in starts]

    def _multiply(self, patch: Patch, lefts: Fragments, rights: LocalTile, first: Expr) -> None:
        """Over the depth of `rights`, which the left operand has from `first` on."""
        depth = rights.shape.depth
        run = self.tile.unrolled if self.is_fma else depth
        with self.k.loop(depth // run) as turn:
            steps = [turn * run + at for at in range(0, run, self.unit.depth)]
            patch.accumulate(
                (lefts(first + step), self._load(rights, ZERO, patch.columns, step)) for step in steps
            )

    def _products(self, queries: Fragments, first: Expr) -> Elements:
        """Of the queries and a block's keys. The block's first values are on their way afterwards."""
        k, tile, local = self.k, self.tile, self.local["keys"]
        patch = Patch(self.unit, self.rows, range(0, tile.keys, self.unit.n))
        last = tile.padded_depth(self.heads) - tile.depth
        if last:
            with k.loop(last // tile.depth) as piece:
                self.keys.store()
                k.barrier()
                self.keys.fetch(first, (piece + 1) * tile.depth)
                self._multiply(patch, queries, local, piece * tile.depth)
                k.barrier()
        self.keys.store()
        k.barrier()
        self.values.fetch(self.first_column, first)
        self._multiply(patch, queries, local, Expr.of(last))
        return patch.elements()

    def _scores(self, products: Elements, first: Expr) -> tuple[Elements, float]:
        """With a factor that they still lack. A positive one can wait, since it leaves their order alone."""
        k, heads, op, key = self.k, self.heads, self.heads.op, first + self.unit.place(RESULT)[1]
        factor = op.scale if op.bias is None and op.scale > 0 and not self.is_fma else 1.0
        scores = dict(products)
        for row, columns, score in (
            in_vectors(products, ZERO) if op.bias is not None or op.scale != factor else ()
        ):
            score = score if op.scale == 1 else score * op.scale
            for read in heads.bias_reads(self.head, self.row + row, key + columns):
                score += heads.evaluator.element(read.source, read.index)
            scores |= {(row, column): score.lane(lane) for lane, column in enumerate(self._columns(columns))}

        def conditions(row: Expr, key: Expr) -> list[Expr]:
            return [
                *[heads.keys - 1 - key] * (heads.keys.content % self.tile.keys != 0),
                *[row - key] * op.is_causal,
            ]

        # Only a block at the end or on the diagonal pays for a mask.
        if (is_whole := k.holds(conditions(self.first_row, first + self.tile.keys - 1))) is None:
            return scores, factor
        masked = {at: Variable(score) for at, score in scores.items()}
        with k.when(~is_whole):
            for (row, column), kept in masked.items():
                if seen := k.holds(conditions(self.row + row, key + column)):
                    kept.set(seen.select(kept.get(), -math.inf))
        return {at: score.get() for at, score in masked.items()}, factor

    def _columns(self, lanes: Expr) -> Iterator[int]:
        """Of a vector from `in_vectors`."""
        return (
            lanes.offset + lane * (lanes - lanes.offset).content for lane in range(self.k.lanes_of(lanes))
        )

    def _softmax(
        self, scores: Elements, factor: float, peaks: dict[int, Variable], sums: dict[int, Variable]
    ) -> tuple[Elements, dict[int, Value]]:
        """The weights, and by how much each row's earlier ones shrink. A work-item sums only its own."""

        def weigh(score: Value, peak: Value) -> Value:
            # The GPU's own exp2 is within 2e-6 wherever it counts, and the weight is about to be a half.
            return weight(score, peak) if self.is_fma else exp2((score - peak) * (factor / LN2))

        def of_row(elements: Elements, row: int) -> list[Value]:
            return [value for (own, _), value in elements.items() if own == row]

        before = {row: peak.get() for row, peak in peaks.items()}
        own = {row: reduce(_larger, of_row(scores, row), peak) for row, peak in before.items()}
        after = self.unit.across_rows(own, _larger)
        weights = {at: weigh(score, after[at[0]]) for at, score in scores.items()}
        shrinks = {row: weigh(before[row], after[row]) for row in before}
        for row, shrink in shrinks.items():
            peaks[row].set(after[row])
            sums[row].set(sums[row].get().fma(shrink, reduce(add, of_row(weights, row))))
        return weights, shrinks

    def _as_left(self, weights: Elements) -> Fragments:
        """They stay in registers if each work-item has the elements that it needs as the left operand."""
        unit = self.unit
        if local := self.local.get("weights"):
            row, column = unit.place(RESULT)
            local.store(self.down + row, column, weights)
            return partial(self._load, local, self.down, self.rows)

        def fragment(row: int, key: int) -> Fragment:
            elements = [weights[row + down, key + across] for down, across in unit.offsets(LEFT)]
            return unit.fragment(LEFT, [each.to(unit.instruction.left) for each in elements])

        keys = range(0, self.tile.keys, unit.depth)
        return {Expr.of(key): [fragment(row, key) for row in self.rows] for key in keys}.__getitem__

    def _write(self, totals: list[Patch], sums: dict[int, Value]) -> None:
        k, heads, tile = self.k, self.heads, self.tile
        first = self.first_column + self.unit.place(RESULT)[1]
        vectors = [
            (row, first + number * tile.value_columns + columns, total)
            for number, patch in enumerate(totals)
            for row, columns, total in in_vectors(patch.elements(), Expr.of(heads.columns))
        ]
        for own, weights in sums.items():
            with k.when(k.below(self.row + own, heads.rows)):
                for _, column, total in (each for each in vectors if each[0] == own):
                    start = column.substitute(dict.fromkeys(k.lane(total.type.lanes).variables, ZERO))
                    if start.interval[0] < heads.columns:
                        with k.when(k.below(start, heads.columns)):
                            heads.write(self.head, self.row + own, column, total, weights)


def _larger(a: Value, b: Value) -> Value:
    """As `common.attention.larger`, in one instruction of a GPU."""
    return a.extended("fmax", "NMax", b)
