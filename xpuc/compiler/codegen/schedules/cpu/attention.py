"""Attention on a CPU. A work-item takes some rows of one head, and goes through the keys block by block."""

from collections.abc import Callable, Iterator

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.attention import LOWEST, Heads, larger, weight
from xpuc.compiler.codegen.schedules.cpu.vectors import (
    LANES,
    PAIR,
    VECTOR,
    RegisterTile,
    chunk,
    is_too_coarse,
    last_chunk,
    panels_in_registers,
    prefetch,
    share,
    strips_of_rows,
    vectors,
)
from xpuc.compiler.codegen.spirv.builder import KernelBuilder, Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import private_memory, rebased
from xpuc.ir.expr import ZERO, Expr, ceil_div, minimum
from xpuc.targets.profiles import Target

_MOST_PAIRS = 4
"""Of panels of rows. They share the copying of each block."""
_SMALL_HEADS = 128
"""Up to this length of a key and a value together, twice as many rows fit in the second cache."""
_KEYS = 72
"""In a block. It stays in the first cache while the rows' own arrays pass by, and is whole strips."""
_STRIP = 6
"""Accumulators for each panel of rows. They take twelve registers, with AVX2 and with AVX-512."""


def emit_cpu_attention(kernel: Kernel, evaluator: Evaluator) -> str:
    heads = Heads(evaluator)
    pairs = _pairs_for(heads, kernel.k.target)
    tiles = ceil_div(heads.rows, pairs * PAIR)
    item, _ = kernel.grid(heads.batch.size * tiles)
    _Tile(heads, item // tiles, item % tiles * pairs * PAIR, pairs).emit()
    return f"attention, {pairs * PAIR} rows by {_KEYS} keys"


def _pairs_for(heads: Heads, target: Target) -> int:
    """As many as leave work for every core. A dynamic batch may be small."""
    batch, pairs = max(int(heads.batch.size.interval[0]), 1), max(-(-heads.rows.typical // PAIR), 1)
    tiles = -(-pairs // (_MOST_PAIRS * (2 if heads.depth + heads.columns <= _SMALL_HEADS else 1)))
    while tiles < pairs and is_too_coarse(batch * tiles, target):
        tiles += 1
    return share(pairs, tiles, 1)


class _Tile:
    """Lanes run along the rows, in panels of one vector, so that the softmax never crosses lanes."""

    def __init__(self, heads: Heads, head: Expr, first: Expr, pairs: int) -> None:
        self.heads, self.k, self.head, self.first = heads, heads.k, head, first
        self.rows = chunk(heads.rows, first, pairs * PAIR)
        self.stride = share(max(heads.depth, heads.columns), 1, LANES)
        self.block = private_memory(self.k, VECTOR, _KEYS * self.stride)
        """The keys, and then the values."""
        self.queries, self.scores, self.totals, self.peaks, self.weights, self.shrinks = (
            _Lines(self.k, lines, pairs) for lines in (heads.depth, _KEYS, self.stride, 1, 1, 1)
        )

    def emit(self) -> None:
        k, heads = self.k, self.heads
        self._start()
        seen = heads.keys_seen(self.first + self.rows)
        with k.loop(ceil_div(seen, _KEYS)) as number:
            first, count = number * _KEYS, chunk(seen, number * _KEYS, _KEYS)
            self._pack(heads.key, first, count, heads.depth)
            for pair, keys in self._pairs(first, count):
                sizes = keys, Expr.of(heads.depth), None if heads.op.is_causal else last_chunk(seen, _KEYS)
                self._multiply(pair, sizes, (self.stride, 1), self.queries, self.scores.store)
                with k.loop(self._panels(pair)) as panel:
                    self._weigh(pair, panel * LANES, first, keys)
            self._pack(heads.value, first, count, heads.columns)
            for pair, keys in self._pairs(first, count):
                sizes = Expr.of(heads.columns), keys, heads.columns
                self._multiply(pair, sizes, (1, self.stride), self.scores, self._add_values)
        for pair, row in self._each_row():
            for start, width in vectors(k, Expr.of(heads.columns), Expr.of(heads.columns)):
                column = start + k.lane(width)
                total, weights = self.totals.load(pair, column, row), self.weights.load(pair, ZERO, row)
                heads.write(self.head, self.first + pair * PAIR + row, column, total, weights)

    def _pairs(self, first: Expr, count: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loops over those that see any of a block's keys, with how many they see."""
        with self.k.loop(ceil_div(self.rows, PAIR)) as pair:
            seen = self.first + (pair + 1) * PAIR - first if self.heads.op.is_causal else count
            with self.k.when(self.k.holds([seen - 1])):
                yield pair, minimum(count, seen)

    def _panels(self, pair: Expr) -> Expr:
        return ceil_div(chunk(self.rows, pair * PAIR, PAIR), LANES)

    def _each_row(self) -> Iterator[tuple[Expr, Expr]]:
        k = self.k
        with k.loop(ceil_div(self.rows, PAIR)) as pair, k.loop(chunk(self.rows, pair * PAIR, PAIR)) as row:
            yield pair, row

    def _start(self) -> None:
        k, depth = self.k, Expr.of(self.heads.depth)
        self.peaks.fill(LOWEST)
        for lines in (self.weights, self.totals, self.queries):
            lines.fill(0)
        for pair, row in self._each_row():
            for start, width in vectors(k, depth, depth):
                step = start + k.lane(width)
                query = self.heads.query(self.head, self.first + pair * PAIR + row, step)
                self.queries.store(pair, step, row, query)

    def _pack(self, load: Callable[[Expr, Expr, Expr], Value], first: Expr, count: Expr, length: int) -> None:
        k = self.k
        with k.loop(count) as key:
            for start, width in vectors(k, Expr.of(length), Expr.of(length)):
                step = start + k.lane(width)
                self.block.store(key * self.stride + step, load(self.head, first + key, step))

    def _multiply(
        self,
        pair: Expr,
        sizes: tuple[Expr, Expr, int | None],
        strides: tuple[int, int],
        right: "_Lines",
        finish: Callable[[Expr, Expr, Expr, Value], None],
    ) -> None:
        """So many lines and steps of the block, times `right`. Lines that pad the last strip give garbage.

        The third size is the lines of the last block, if they are known.
        """
        k, (lines, steps, last) = self.k, sizes
        for panels in panels_in_registers(k, self._panels(pair)):
            for own in strips_of_rows(k, lines, _STRIP, last):
                registers = RegisterTile(k, own, [panel * LANES + k.lane(LANES) for panel in panels])
                registers.sweep(
                    steps,
                    lambda line: rebased(self.block, line * strides[0]),
                    lambda rows, step: right.load(pair, step, rows),
                    stride=strides[1],
                )
                for (line, rows), total in registers.totals.items():
                    finish(pair, line, rows, total.get())

    def _weigh(self, pair: Expr, row: Expr, first: Expr, count: Expr) -> None:
        """Turn the products of the panel at `row` into weights."""
        k, rows = self.k, row + self.k.lane(LANES)
        before = self.peaks.load(pair, ZERO, rows)
        running = Variable(before)
        with k.loop(count) as key:
            product = self.scores.load(pair, key, rows)
            score = self.heads.score(product, self.head, self.first + pair * PAIR + rows, first + key)
            self.scores.store(pair, key, rows, score)
            running.set(larger(running.get(), score))
        peak, added = running.get(), Variable(k.constant(0, VECTOR))
        with k.loop(count) as key:
            each = weight(self.scores.load(pair, key, rows), peak)
            self.scores.store(pair, key, rows, each)
            added.set(added.get() + each)
            self._prefetch(first + key, pair * PAIR + row)
        shrink = weight(before, peak)
        self.peaks.store(pair, ZERO, rows, peak)
        self.shrinks.store(pair, ZERO, rows, shrink)
        self.weights.store(pair, ZERO, rows, self.weights.load(pair, ZERO, rows).fma(shrink, added.get()))

    def _prefetch(self, key: Expr, step: Expr) -> None:
        """Each panel of rows sends for one line of this block's values, and of the next block's keys."""
        heads = self.heads
        ahead = (heads.op.value, key, heads.columns), (heads.op.key, key + _KEYS, heads.depth)
        for tensor, at, length in ahead:
            wanted = heads.read(tensor, self.head, at, minimum(step, length - 1))
            for load in heads.evaluator.dispatch.loads([wanted])[:1]:
                prefetch(heads.evaluator, load.tensor, load.offset)

    def _add_values(self, pair: Expr, column: Expr, rows: Expr, added: Value) -> None:
        total = self.totals.load(pair, column, rows).fma(self.shrinks.load(pair, ZERO, rows), added)
        self.totals.store(pair, column, rows, total)


class _Lines:
    """For each pair of panels, some lines that hold a number for each of its rows."""

    def __init__(self, k: KernelBuilder, lines: int, pairs: int) -> None:
        self._k, self._lines, self._count = k, lines, pairs * lines * PAIR
        self._memory = private_memory(k, VECTOR, self._count)

    def load(self, pair: Expr, line: Expr, row: Expr) -> Value:
        return self._memory.load((pair * self._lines + line) * PAIR + row)

    def store(self, pair: Expr, line: Expr, row: Expr, value: Value) -> None:
        self._memory.store((pair * self._lines + line) * PAIR + row, value)

    def fill(self, number: float) -> None:
        with self._k.loop(self._count // LANES) as step:
            self._memory.store(step * LANES + self._k.lane(LANES), self._k.constant(number, VECTOR))
