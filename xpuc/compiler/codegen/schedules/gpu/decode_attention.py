"""Attention for few rows on a GPU, as in decoding.

Work-items lie `across` a key, up to 16 bytes each, so that their loads coalesce. Such a line of them is a
*part*. It takes a run of keys from each block and has a softmax of its own, so that nothing but a key's
products has to be added up between work-items until the end.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from operator import add
from typing import TypeAlias

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.attention import LOWEST, Heads, larger, weight
from xpuc.compiler.codegen.schedules.common.decode_attention import (
    UNSPLIT_BLOCKS,
    Decoding,
    Merger,
    Partial,
    Share,
)
from xpuc.compiler.codegen.spirv.builder import Value, Variable, vector
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory
from xpuc.compiler.codegen.spirv.types import F32, Type
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import ZERO, Expr, delinearize, maximum, minimum, product
from xpuc.ir.ops import element_bytes
from xpuc.ir.views import confine
from xpuc.targets.profiles import Target

_GROUP_SIZE = 128
_LANES = 4
_VECTOR = F32.with_lanes(_LANES)
_MOST_ROWS = 4
"""With more, arithmetic sets the pace. A group's tiles run side by side, and share its keys in the cache."""
_MOST_PARTS = 16
_LONG_RUN = 8
_REGISTER_FILE = 2**16
"""Of a compute unit, in 32-bit values. There are as many work-groups as can run at once."""
_MOST_SPLITS = 128
_MERGE_ACROSS = 8

_Load: TypeAlias = Callable[[Expr, Expr, Expr], Value]


class GpuDecoding(Decoding):
    def __init__(self, dispatch: Dispatch, target: Target) -> None:
        super().__init__(dispatch)
        assert dispatch.attention is not None
        self.rows = self.even_rows(_MOST_ROWS)
        quarter, size = target.registers // 4, element_bytes(dispatch.attention.key)
        widest = math.gcd(target.vector_bytes // size, self.depth, self.columns)
        self.width = max(widest, _LANES) if self.rows * widest <= quarter else _LANES
        """The elements of a key, and of a value, that one work-item takes."""
        in_flight = 2 * _LONG_RUN * self.width * size // 4
        self.run = _LONG_RUN if in_flight <= quarter else _LANES
        """The keys that a part takes from each block."""
        self.across = max(-(-max(self.depth, self.columns) // self.width), _MOST_ROWS)
        self.parts = min(_GROUP_SIZE // self.across, _MOST_PARTS)
        self.block = self.parts * self.run

        resident = target.compute_units * _REGISTER_FILE // (_GROUP_SIZE * target.registers)
        wanted = Expr.of(resident) // maximum(self.tiles, 1)
        allowed = minimum(maximum(self.blocks - UNSPLIT_BLOCKS, 0), 1) * _MOST_SPLITS
        self.splits = maximum(minimum(minimum(wanted, allowed), self.blocks), 1)
        if self.is_batch:
            self.splits = self.split_batch(resident, _MOST_SPLITS)

    def attend(self, kernel: Kernel, evaluator: Evaluator) -> str:
        _Group(self, Share(self, kernel, evaluator, self.across * self.parts)).emit()
        return self.describe()

    def merge(self, kernel: Kernel, evaluator: Evaluator) -> str:
        """A work-group takes a strip of one row. Its parts share the splits, so that all loads go at once."""
        k, heads, lanes = kernel.k, Heads(evaluator), _lanes(self.columns)
        most = int(self.splits.interval[1])
        parts = min(most, _MOST_PARTS)
        counts = [self.heads, self.head_rows, Expr.of(-(-self.columns // (_MERGE_ACROSS * lanes)))]
        group, item = kernel.grid(product(counts), _MERGE_ACROSS * parts)
        (head, row, strip), slot, part = (
            delinearize(group, counts),
            item % _MERGE_ACROSS,
            item // _MERGE_ACROSS,
        )
        column, exists = confine(
            (strip * _MERGE_ACROSS + slot) * lanes + k.lane(lanes), Expr.of(self.columns)
        )

        own = [Partial.of(self, kernel, heads, (head, row, first + part)) for first in range(0, most, parts)]
        merger = Merger([each.peak() for each in own])
        peaks, weights = (LocalMemory(k, F32, _MERGE_ACROSS * parts) for _ in range(2))
        totals = LocalMemory(k, F32.with_lanes(lanes), _MERGE_ACROSS * parts * lanes)
        totals.store(item * lanes + k.lane(lanes), merger.add([each.total(column) for each in own]))
        weights.store(item, merger.add([each.weights() for each in own]))
        peaks.store(item, merger.peak)
        k.barrier()
        with k.when(k.holds([-part, *exists])):
            items = [other * _MERGE_ACROSS + slot for other in range(parts)]
            merger = Merger([peaks.load(each) for each in items])
            total = merger.add([totals.load(each * lanes + k.lane(lanes)) for each in items])
            heads.write(head, row, column, total, merger.add([weights.load(each) for each in items]))
        return "attention, merging splits"


def _lanes(length: int) -> int:
    return 1 if length % _LANES else _LANES


class _Fetched:
    """A work-item's share of the next keys, or values. It is loaded while the work-group does other work."""

    def __init__(self, share: Share, load: _Load, element: str, places: list[Expr], run: int) -> None:
        k, self._load, self._element = share.k, partial(load, share.head), element
        self.places, self._keys = places, share.plan.keys
        zero = self._packed(k.constant(0, Type(element, k.lanes_of(places[0]))))
        self._held = [[Variable(zero) for _ in places] for _ in range(run)]

    def fetch(self, first: Expr) -> None:
        for turn, held in enumerate(self._held):
            for place, each in zip(self.places, held, strict=True):
                each.set(self._packed(self._load(minimum(first + turn, self._keys - 1), place)))

    def get(self, turn: int, exists: Value | None = None) -> list[Value]:
        vectors = [each.get() for each in self._held[turn]]
        kept = (exists.select(each, 0) if exists else each for each in vectors)
        return [each.reinterpret(self._element).to("f32") for each in kept]

    @staticmethod
    def _packed(vector: Value) -> Value:
        """A driver would give each half a register, and wait for the load to fill them."""
        return vector.reinterpret("i32") if vector.type.lanes > 1 else vector


class _Group:
    """Between the two products, one work-item weighs a part's keys for one row."""

    def __init__(self, plan: GpuDecoding, share: Share) -> None:
        self.plan, self.share, self.heads, self.k = plan, share, share.heads, share.k
        k, heads, self.item = self.k, self.heads, share.item
        self.part, self.slot = self.item // plan.across, self.item % plan.across
        self.keys, self.values = (
            _Fetched(share, load, element, [confine(at, Expr.of(n))[0] for at in self._own(n)], plan.run)
            for load, element, n in zip(
                (heads.key, heads.value), heads.elements[1:], (plan.depth, plan.columns), strict=True
            )
        )
        self.length = plan.across * plan.width
        self.pitch = plan.rows * plan.block + _LANES
        """Of the products of one slot. The padding spreads neighbours over the banks."""
        self.queries = LocalMemory(k, _VECTOR, plan.rows * self.length)
        self.exchange = LocalMemory(
            k, _VECTOR, max(plan.across * self.pitch, plan.rows * plan.parts * self.length)
        )
        """The products, and at the end the accumulators."""
        self.weights = LocalMemory(k, _VECTOR, plan.rows * plan.block)
        self.shrinks, self.peaks, self.sums = (LocalMemory(k, F32, plan.rows * plan.parts) for _ in range(3))

        self.weighs = k.below(self.item, plan.rows * plan.parts)
        self.weighers = [row * plan.parts + self.part for row in range(plan.rows)]
        """The work-items that weigh for this one."""
        self.peak, self.sum = Variable(k.constant(LOWEST, F32)), Variable(k.constant(0, F32))
        zero = k.constant(0, F32.with_lanes(_lanes(plan.columns)))
        self.totals = [[Variable(zero) for _ in self.values.places] for _ in range(plan.rows)]

    def _own(self, length: int) -> list[Expr]:
        """This work-item's vectors of a key or a value. They may lie past its end."""
        lanes, first = _lanes(length), self.slot * self.plan.width
        return [first + start + self.k.lane(lanes) for start in range(0, self.plan.width, lanes)]

    def _run_of(self, weigher: Expr) -> list[Expr]:
        """Where local memory has its products and its weights, by vectors of keys."""
        plan, own = self.plan, weigher * _LANES + self.k.lane(_LANES)
        return [start * plan.rows * plan.parts + own for start in range(0, plan.run, _LANES)]

    def _spread(self, length: int) -> Iterator[tuple[Expr, Expr]]:
        """Loops over a row and a vector of it for each work-item, until every row of this length is done."""
        k, plan, lanes = self.k, self.plan, _lanes(length)
        vectors, items = length // lanes, plan.across * plan.parts
        with k.loop(-(-plan.rows * vectors // items)) as turn:
            number, exists = confine(turn * items + self.item, Expr.of(plan.rows * vectors))
            with k.when(k.holds(exists)):
                yield number // vectors, number % vectors * lanes + k.lane(lanes)

    def emit(self) -> None:
        k, plan, share, heads = self.k, self.plan, self.share, self.heads
        self._fetch(ZERO, self.keys, self.values)
        for row, step in self._spread(plan.depth):
            self.queries.store(row * self.length + step, heads.query(*share.locate(row), step))
        k.barrier()
        head, row = share.locate(minimum(self.item // plan.parts, plan.rows - 1))
        with k.loop(share.blocks) as number:
            first = share.first_key(number)
            start = first + self.item % plan.parts * plan.run
            weighed = [start + at + k.lane(_LANES) for at in range(0, plan.run, _LANES)]
            heads.evaluator.prefetch([read for key in weighed for read in heads.bias_reads(head, row, key)])
            self._multiply()
            self._fetch(number + 1, self.keys)
            k.barrier()
            with k.when(self.weighs):
                self._weigh(head, row, weighed)
            k.barrier()
            self._accumulate(first + self.part * plan.run)
            self._fetch(number + 1, self.values)
        self._finish()

    def _fetch(self, block: Expr, *operands: _Fetched) -> None:
        with self.k.when(self.k.below(block, self.share.blocks)):
            first = self.share.first_key(block) + self.part * self.plan.run
            for each in operands:
                each.fetch(first)

    def _multiply(self) -> None:
        """This work-item's terms of each product of a query and a key."""
        k, plan, steps = self.k, self.plan, self.keys.places
        inside = [k.holds(confine(at, Expr.of(plan.depth))[1]) for at in self._own(plan.depth)]

        def scalars(vectors: Iterable[Value]) -> list[Value]:
            kept = [
                test.select(each, 0) if test else each for each, test in zip(vectors, inside, strict=True)
            ]
            return [each.lane(lane) for each in kept for lane in range(each.type.lanes)]

        rows = [
            scalars(self.queries.load(row * self.length + at) for at in steps) for row in range(plan.rows)
        ]
        for number, places in enumerate(zip(*map(self._run_of, self.weighers), strict=True)):
            keys = (scalars(self.keys.get(number * _LANES + turn)) for turn in range(_LANES))
            products = [[_dot(query, key) for query in rows] for key in keys]
            for place, own in zip(places, zip(*products, strict=True), strict=True):
                self.exchange.store(self.slot * self.pitch + place, vector(own))

    def _weigh(self, head: Expr, row: Expr, keys: list[Expr]) -> None:
        places, before, scores = self._run_of(self.item), self.peak.get(), []
        for place, key in zip(places, keys, strict=True):
            terms = (self.exchange.load(slot * self.pitch + place) for slot in range(self.plan.across))
            scores.append(self.heads.score(reduce(add, terms), head, row, key))
        peak = reduce(larger, scores, before.spread(_LANES)).fold(larger)
        shrink, weights = weight(before, peak), [weight(score, peak) for score in scores]
        for place, each in zip(places, weights, strict=True):
            self.weights.store(place, each)
        self.shrinks.store(self.item, shrink)
        self.peak.set(peak)
        self.sum.set(self.sum.get().fma(shrink, reduce(add, weights).fold(add)))

    def _accumulate(self, first: Expr) -> None:
        weights = [[self.weights.load(at) for at in self._run_of(each)] for each in self.weighers]
        for shrink, totals in zip(map(self.shrinks.load, self.weighers), self.totals, strict=True):
            for total in totals:
                total.set(total.get() * shrink)
        for turn in range(self.plan.run):
            values = self.values.get(turn, self.k.below(first + turn, self.plan.keys))
            for own, totals in zip(weights, self.totals, strict=True):
                for value, total in zip(values, totals, strict=True):
                    total.set(own[turn // _LANES].lane(turn % _LANES).fma(value, total.get()))

    def _finish(self) -> None:
        k, plan = self.k, self.plan
        for weigher, totals in zip(self.weighers, self.totals, strict=True):
            for column, total in zip(self._own(plan.columns), totals, strict=True):
                self.exchange.store(weigher * self.length + column, total.get())
        with k.when(self.weighs):
            self.peaks.store(self.item, self.peak.get())
            self.sums.store(self.item, self.sum.get())
        k.barrier()
        for row, column in self._spread(plan.columns):
            parts = [row * plan.parts + part for part in range(plan.parts)]
            merger = Merger([self.peaks.load(part) for part in parts])
            whole = merger.add([self.exchange.load(part * self.length + column) for part in parts])
            weights = merger.add([self.sums.load(part) for part in parts])
            self.share.write(row, column, merger.peak, weights, whole)


def _dot(left: list[Value], right: list[Value]) -> Value:
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        total = a.fma(b, total)
    return total
