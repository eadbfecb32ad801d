"""Attention on a CPU. A work-item takes some rows of one head, and goes through the keys block by block."""

from collections.abc import Callable, Sequence
from operator import add

from xpuc.compiler.codegen.builder import Variable
from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.kernel import Kernel
from xpuc.compiler.codegen.memory import Memory, private_memory
from xpuc.compiler.codegen.schedules.attention import LOWEST, Heads, larger, weight
from xpuc.compiler.codegen.schedules.vectors_cpu import REGISTER_LANES, chunk
from xpuc.compiler.codegen.types import F32
from xpuc.compiler.codegen.values import Value
from xpuc.passes.expr import Expr, ceil_div

_LANES = 16
_VECTOR = F32.with_lanes(_LANES)
_ROWS = 2 * _LANES
_KEYS = 64
"""In a block. Its keys, its scores and the rows' own arrays stay in the first cache."""
_STRIP = 4
"""Sums in flight for each panel of rows. They take eight registers, with AVX2 and with AVX-512."""


def emit_cpu_attention(kernel: Kernel, evaluator: Evaluator) -> str:
    heads = Heads(evaluator)
    tiles = ceil_div(heads.rows, _ROWS)
    item, _ = kernel.grid(heads.batch.size * tiles)
    _Tile(heads, item // tiles, item % tiles * _ROWS).emit()
    return f"attention, {_ROWS} rows by {_KEYS} keys"


class _Tile:
    """Lanes run along the rows, in panels of one vector, so that the softmax never crosses lanes."""

    def __init__(self, heads: Heads, head: Expr, first: Expr) -> None:
        self.heads, self.k, self.head, self.first = heads, heads.k, head, first
        self.rows = chunk(heads.rows, first, _ROWS)
        self.panels = ceil_div(self.rows, _LANES)
        self.stride = -(-max(heads.depth, heads.columns) // _LANES) * _LANES
        self.block = private_memory(self.k, _VECTOR, _KEYS * self.stride)
        """The keys, and then the values."""
        self.queries, self.scores, self.totals, self.peaks, self.sums, self.shrinks = (
            private_memory(self.k, _VECTOR, lines * _ROWS)
            for lines in (heads.depth, _KEYS, self.stride, 1, 1, 1)
        )

    def emit(self) -> None:
        k, heads = self.k, self.heads
        self._start()
        seen = heads.keys_seen(self.first + _ROWS)
        with k.loop(ceil_div(seen, _KEYS)) as number:
            first, count = number * _KEYS, chunk(seen, number * _KEYS, _KEYS)
            self._pack(heads.key, first, count, heads.depth)
            self._multiply(count, Expr.of(heads.depth), (self.stride, 1), self.queries, self._keep_product)
            with k.loop(self.panels) as panel:
                self._weigh(panel, first, count)
            self._pack(heads.value, first, count, heads.columns)
            self._multiply(Expr.of(heads.columns), count, (1, self.stride), self.scores, self._add_values)
        with k.loop(self.rows) as row:
            for start, width in k.strips(Expr.of(heads.columns), _LANES):
                column = start + k.lane(width)
                total = self.totals.load(column * _ROWS + row)
                heads.write(self.head, self.first + row, column, total, self.sums.load(row))

    def _at(self, line: Expr | int, panel: Expr) -> Expr:
        return line * _ROWS + panel * _LANES + self.k.lane(_LANES)

    def _start(self) -> None:
        k, zero = self.k, self.k.constant(0, _VECTOR)
        with k.loop(self.panels) as panel:
            self.peaks.store(self._at(0, panel), zero.like(LOWEST))
            for memory, lines in (
                (self.sums, 1),
                (self.totals, self.stride),
                (self.queries, self.heads.depth),
            ):
                with k.loop(lines) as line:
                    memory.store(self._at(line, panel), zero)
        with k.loop(self.rows) as row:
            for start, width in k.strips(Expr.of(self.heads.depth), _LANES):
                step = start + k.lane(width)
                self.queries.store(step * _ROWS + row, self.heads.query(self.head, self.first + row, step))

    def _pack(self, load: Callable[[Expr, Expr, Expr], Value], first: Expr, count: Expr, length: int) -> None:
        k = self.k
        with k.loop(count) as key:
            for start, width in k.strips(Expr.of(length), _LANES):
                step = start + k.lane(width)
                self.block.store(key * self.stride + step, load(self.head, first + key, step))

    def _multiply(
        self,
        lines: Expr,
        steps: Expr,
        strides: tuple[int, int],
        right: Memory,
        finish: Callable[[Expr, Expr, Value], None],
    ) -> None:
        """The block times `right`. The lines that fill up the last strip come out as garbage."""
        k = self.k

        def multiply(panels: Sequence[Expr]) -> None:
            with k.loop(ceil_div(lines, _STRIP)) as strip:
                own = [strip * _STRIP + each for each in range(_STRIP)]
                totals = {(line, panel): Variable(k.constant(0, _VECTOR)) for line in own for panel in panels}
                with k.loop(steps) as step:
                    lefts = {line: self.block.load(line * strides[0] + step * strides[1]) for line in own}
                    rights = {panel: right.load(self._at(step, panel)) for panel in panels}
                    for (line, panel), total in totals.items():
                        total.set(lefts[line].fma(rights[panel], total.get()))
                for (line, panel), total in totals.items():
                    finish(line, panel, total.get())

        together = k.holds([REGISTER_LANES - _LANES, self.panels - 2])
        assert together is not None
        with k.when(together):
            multiply([Expr.of(0), Expr.of(1)])
        with k.when(~together), k.loop(self.panels) as panel:
            multiply([panel])

    def _keep_product(self, key: Expr, panel: Expr, product: Value) -> None:
        self.scores.store(self._at(key, panel), product)

    def _weigh(self, panel: Expr, first: Expr, count: Expr) -> None:
        """Turn the products into weights."""
        k, own = self.k, self._at(0, panel)
        before = self.peaks.load(own)
        running = Variable(before)
        with k.loop(count) as key:
            product = self.scores.load(self._at(key, panel))
            score = self.heads.score(product, self.head, self.first + own, first + key)
            self.scores.store(self._at(key, panel), score)
            running.set(larger(running.get(), score))
        peak, added = running.get(), Variable(k.constant(0, _VECTOR))
        with k.loop(count) as key:
            each = weight(self.scores.load(self._at(key, panel)), peak)
            self.scores.store(self._at(key, panel), each)
            added.set(added.get() + each)
        shrink = weight(before, peak)
        self.peaks.store(own, peak)
        self.shrinks.store(own, shrink)
        self.sums.store(own, self.sums.load(own).fma(shrink, added.get()))

    def _add_values(self, column: Expr, panel: Expr, added: Value) -> None:
        place = self._at(column, panel)
        self.totals.store(place, self.totals.load(place).fma(self.shrinks.load(self._at(0, panel)), added))


def emit_cpu_row_attention(kernel: Kernel, evaluator: Evaluator) -> str:
    """One row a work-item, with lanes along the keys' and the values' own axis."""
    k, heads = kernel.k, Heads(evaluator)
    item, _ = kernel.grid(heads.batch.size * heads.rows)
    head, row = item // heads.rows, item % heads.rows
    query, scores, totals = (private_memory(k, _VECTOR, size) for size in (heads.depth, _KEYS, heads.columns))
    depth, columns, zero = Expr.of(heads.depth), Expr.of(heads.columns), k.constant(0, F32)
    for start, width in k.strips(depth, _LANES):
        query.store(start + k.lane(width), heads.query(head, row, start + k.lane(width)))
    for start, width in k.strips(columns, _LANES):
        totals.store(start + k.lane(width), zero)

    def product(key: Expr) -> Value:
        parts = {width: Variable(zero.spread(width)) for width in (_LANES, 1)}
        for start, width in k.strips(depth, _LANES):
            step = start + k.lane(width)
            parts[width].set(query.load(step).fma(heads.key(head, key, step).to("f32"), parts[width].get()))
        return parts[_LANES].get().fold(add) + parts[1].get()

    peak, weights, seen = Variable(zero.like(LOWEST)), Variable(zero), heads.keys_seen(row + 1)
    with k.loop(ceil_div(seen, _KEYS)) as number:
        first, count, before = number * _KEYS, chunk(seen, number * _KEYS, _KEYS), peak.get()
        with k.loop(count) as key:
            score = heads.score(product(first + key), head, row, first + key)
            scores.store(key, score)
            peak.set(larger(peak.get(), score))
        shrink = weight(before, peak.get())
        weights.set(weights.get() * shrink)
        for start, width in k.strips(count, _LANES):
            each = weight(scores.load(start + k.lane(width)), peak.get())
            scores.store(start + k.lane(width), each)
            weights.set(weights.get() + each.fold(add))
        for start, width in k.strips(columns, _LANES):
            column, added = start + k.lane(width), Variable(zero.spread(width))
            with k.loop(count) as key:
                added.set(scores.load(key).fma(heads.value(head, first + key, column).to("f32"), added.get()))
            totals.store(column, totals.load(column).fma(shrink, added.get()))
    for start, width in k.strips(columns, _LANES):
        heads.write(head, row, start + k.lane(width), totals.load(start + k.lane(width)), weights.get())
    return f"attention, 1 row by {_KEYS} keys"
