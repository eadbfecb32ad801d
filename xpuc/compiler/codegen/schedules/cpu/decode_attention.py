"""Attention for few rows on a CPU, as in decoding. Lanes run along the keys' and the values' own axis."""

from operator import add

from torch_mlir import ir

from xpuc.compiler.codegen.evaluator import Evaluator, Locator
from xpuc.compiler.codegen.schedules.common.attention import LOWEST, Heads, larger, weight
from xpuc.compiler.codegen.schedules.common.decode_attention import Decoding, Merger, Partial, Share
from xpuc.compiler.codegen.schedules.cpu.vectors import (
    LANES,
    LINE_BYTES,
    VECTOR,
    RegisterTile,
    chunk,
    share,
    vectors,
)
from xpuc.compiler.codegen.spirv.builder import Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import private_memory, rebased
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import ZERO, Expr, ceil_div, maximum, minimum
from xpuc.ir.ops import element_bytes
from xpuc.targets.profiles import Target

_KEYS = 64
_MOST_ROWS = 16
_ACCUMULATORS = 6
"""Vectors. They take twelve of AVX2's registers."""
_ITEMS_PER_UNIT = 4
_MOST_SPLITS = 8
_LEAST_BLOCKS = 4
"""In a split. Nothing prefetches its first."""


class CpuDecoding(Decoding):
    def __init__(self, dispatch: Dispatch, target: Target) -> None:
        super().__init__(dispatch)
        rows = self.even_rows(_MOST_ROWS)
        strips = -(-rows // 4)
        self.strip = -(-rows // strips)
        """Rows in registers at once. The others find the block in the cache."""
        self.rows, self.block = strips * self.strip, _KEYS
        wanted = ceil_div(Expr.of(_ITEMS_PER_UNIT * target.compute_units), maximum(self.tiles, 1))
        self.splits = maximum(minimum(minimum(wanted, _MOST_SPLITS), self.blocks // _LEAST_BLOCKS), 1)
        if self.is_batch:
            self.splits = self.split_batch(_ITEMS_PER_UNIT * target.compute_units, _MOST_SPLITS)

    def attend(self, kernel: Kernel, evaluator: Evaluator) -> str:
        _Item(self, Share(self, kernel, evaluator)).emit()
        return self.describe()

    def merge(self, kernel: Kernel, evaluator: Evaluator) -> str:
        k, heads, columns = kernel.k, Heads(evaluator), Expr.of(self.columns)
        head, _ = kernel.grid(self.heads)
        with k.loop(self.head_rows) as row:
            splits = map(Expr.of, range(int(self.splits.interval[1])))
            partials = [Partial.of(self, kernel, heads, (head, row, split)) for split in splits]
            merger = Merger([each.peak() for each in partials])
            weights = merger.add([each.weights() for each in partials])
            for start, width in vectors(k, columns, columns):
                column = start + k.lane(width)
                heads.write(head, row, column, merger.add([each.total(column) for each in partials]), weights)
        return "attention, merging splits"


class _Item:
    def __init__(self, plan: CpuDecoding, own: Share) -> None:
        self.plan, self.share, self.heads, self.k = plan, own, own.heads, own.k
        self.stride = share(max(plan.depth, plan.columns), 1, LANES)
        self.queries, self.totals, self.scores, self.sums, self.peaks, self.shrinks = (
            private_memory(self.k, VECTOR, plan.rows * length)
            for length in (self.stride, self.stride, _KEYS, LANES, 1, 1)
        )

    def emit(self) -> None:
        k, plan, own = self.k, self.plan, self.share
        depth, columns, zero = Expr.of(plan.depth), Expr.of(plan.columns), k.constant(0, F32)
        with k.loop(plan.rows) as row:
            self.peaks.store(row, zero.like(LOWEST))
            self.sums.store(row * LANES + k.lane(LANES), zero)
            for memory, length in (self.totals, self.stride), (self.scores, _KEYS):
                with k.loop(length // LANES) as step:
                    memory.store(row * length + step * LANES + k.lane(LANES), zero)
            for start, width in vectors(k, depth, depth):
                step = start + k.lane(width)
                self.queries.store(row * self.stride + step, self.heads.query(*own.locate(row), step))
        with k.loop(own.blocks) as number, k.loop(plan.rows // plan.strip) as strip:
            first, rows = own.first_key(number), [strip * plan.strip + row for row in range(plan.strip)]
            count = chunk(plan.keys, first, _KEYS)
            self._multiply(rows, first, count)
            with k.loop(plan.strip) as row:
                self._weigh(rows[0] + row, first, count)
            self._accumulate(rows, first, count, own.first_key(minimum(number + 1, own.blocks - 1)))
        with k.loop(plan.rows) as row:
            peak, weights = self.peaks.load(row), self.sums.load(row * LANES + k.lane(LANES)).fold(add)
            for start, width in vectors(k, columns, columns):
                column = start + k.lane(width)
                own.write(row, column, peak, weights, self.totals.load(row * self.stride + column))

    def _prefetch(self, tensor: ir.Value, key: Expr, first: Expr, length: int) -> None:
        """Request so many elements of a key or a value. Weights have pushed them out of the caches."""
        evaluator = self.heads.evaluator
        read = self.heads.read(tensor, self.share.head, self.heads.place(key), first)
        for load in evaluator.dispatch.loads([read])[:1]:
            is_plain = self.k.can_compute(load.index)
            offset = load.offset if is_plain else Locator(evaluator, load.tensor).offset_of(read)
            line = rebased(evaluator.buffers[load.tensor], offset)
            for step in range(0, length, LINE_BYTES // element_bytes(load.tensor)):
                line.prefetch(Expr.of(step))

    def _multiply(self, rows: list[Expr], first: Expr, count: Expr) -> None:
        """The products of the queries and the keys. Meanwhile the block's values are on their way."""
        k, depth = self.k, Expr.of(self.plan.depth)
        with k.loop(count) as key:
            self._prefetch(self.heads.op.value, first + key, ZERO, self.plan.columns)
            sums: dict[int, list[Variable]] = {}
            for width in (LANES, 1):
                sums[width] = [Variable(k.constant(0, F32.with_lanes(width))) for _ in rows]
            for start, width in k.strips(depth, LANES):
                step = start + k.lane(width)
                right = self.heads.key(self.share.head, first + key, step).to("f32")
                for row, total in zip(rows, sums[width], strict=True):
                    total.set(self.queries.load(row * self.stride + step).fma(right, total.get()))
            for row, whole, rest in zip(rows, sums[LANES], sums[1], strict=True):
                self.scores.store(row * _KEYS + key, whole.get().fold(add) + rest.get())

    def _weigh(self, row: Expr, first: Expr, count: Expr) -> None:
        """Turn a row's products into weights."""
        k, before, lanes = self.k, self.peaks.load(row), self.k.lane(LANES)
        running = Variable(before.spread(LANES))
        for start, width in k.strips(count, LANES):
            key = start + k.lane(width)
            score = self.heads.score(
                self.scores.load(row * _KEYS + key), *self.share.locate(row), first + key
            )
            self.scores.store(row * _KEYS + key, score)
            running.set(larger(running.get(), score))
        peak = running.get().fold(larger)
        shrink = weight(before, peak)
        added = Variable(self.sums.load(row * LANES + lanes) * shrink)
        with k.loop(ceil_div(count, LANES)) as step:
            place, exists = row * _KEYS + step * LANES + lanes, k.below(step * LANES + lanes, count)
            each = weight(self.scores.load(place), peak)
            self.scores.store(place, each)
            added.set(added.get() + (exists.select(each, 0) if exists else each))
        self.peaks.store(row, peak)
        self.shrinks.store(row, shrink)
        self.sums.store(row * LANES + lanes, added.get())

    def _accumulate(self, rows: list[Expr], first: Expr, count: Expr, following: Expr) -> None:
        """Add the weighted values. Meanwhile the keys from `following` are on their way."""
        k, plan = self.k, self.plan
        whole, rest = divmod(plan.columns, LANES)
        together = max(n for n in range(1, _ACCUMULATORS // plan.strip + 1) if whole % n == 0)
        for start, turns, panels, lanes in (
            (0, whole // together, together, LANES),
            (whole * LANES, rest, 1, 1),
        ):
            if not turns:
                continue
            with k.loop(turns) as turn:
                corner = start + turn * panels * lanes
                tile = RegisterTile(
                    k, rows, [corner + n * lanes + k.lane(lanes) for n in range(panels)], lanes
                )
                with k.loop(count) as key:
                    ahead = minimum(following + key, plan.keys - 1)
                    self._prefetch(self.heads.op.key, ahead, minimum(corner, plan.depth - 1), panels * lanes)
                    tile.add(
                        [key],
                        lambda row, key: self.scores.load(row * _KEYS + key),
                        lambda column, key: self.heads.value(self.share.head, first + key, column).to("f32"),
                    )
                for (row, column), added in tile.totals.items():
                    place = row * self.stride + column
                    self.totals.store(place, self.totals.load(place).fma(self.shrinks.load(row), added.get()))
