"""Attention for few rows on a GPU, as in decoding: a work-group takes one row, and a work-item one key."""

from collections.abc import Callable, Iterator
from operator import add

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.attention import LOWEST, Heads, larger, weight
from xpuc.compiler.codegen.schedules.common.space import next_power_of_two
from xpuc.compiler.codegen.spirv.builder import KernelBuilder, Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import Expr, ceil_div, minimum

_GROUP_SIZE = 128
_LANES = 4
_UNROLL = 8


def emit_gpu_decode_attention(kernel: Kernel, evaluator: Evaluator) -> str:
    k, heads = kernel.k, Heads(evaluator)
    group, item = kernel.grid(heads.batch.size * heads.rows, _GROUP_SIZE)
    head, row = group // heads.rows, group % heads.rows
    scores, weights = (LocalMemory(k, F32.with_lanes(_LANES), _GROUP_SIZE) for _ in range(2))

    # For the values the work-items line up anew: `across` the columns, in `parts` that share the keys.
    lanes = _lanes(heads.columns)
    vectors, zero = heads.columns // lanes, k.constant(0, F32.with_lanes(lanes))
    across = min(next_power_of_two(vectors), _GROUP_SIZE)
    parts, part = _GROUP_SIZE // across, item // across
    slots = [first + item % across for first in range(0, vectors, across)]
    columns = [minimum(slot, vectors - 1) * lanes + k.lane(lanes) for slot in slots]
    totals = [Variable(zero) for _ in slots]

    peak, own_sum = Variable(k.constant(LOWEST, F32)), Variable(k.constant(0, F32))
    seen = heads.keys_seen(row + 1)
    with k.loop(ceil_div(seen, _GROUP_SIZE)) as number:
        first, before = number * _GROUP_SIZE, peak.get()
        product = _product(heads, head, row, minimum(first + item, seen - 1))
        score = heads.score(product, head, row, first + item)
        peak.set(_join(scores, item, score, before, larger))
        shrink, own = weight(before, peak.get()), weight(score, peak.get())
        own_sum.set(own_sum.get().fma(shrink, own))
        weights.store(item, own)
        k.barrier()
        added = [Variable(zero) for _ in slots]
        for turn in _unrolled(k, across):
            key = turn * parts + part
            exists, each = k.below(first + key, seen), weights.load(key)
            for column, total in zip(columns, added, strict=True):
                value = heads.value(head, minimum(first + key, seen - 1), column).to("f32")
                total.set(each.fma(exists.select(value, 0) if exists else value, total.get()))
        for total, more in zip(totals, added, strict=True):
            total.set(total.get().fma(shrink, more.get()))

    def place(part: Expr, slot: Expr) -> Expr:
        return (slot * parts + part) * lanes + k.lane(lanes)

    shared = LocalMemory(k, zero.type, len(slots) * _GROUP_SIZE * lanes)
    for slot, total in zip(slots, totals, strict=True):
        shared.store(place(part, slot), total.get())
    all_weights = _join(scores, item, own_sum.get(), k.constant(0, F32), add)
    for slot, column in zip(slots, columns, strict=True):
        with k.when(k.holds([-part, vectors - 1 - slot])):
            whole = Variable(zero)
            for other in _unrolled(k, parts):
                whole.set(whole.get() + shared.load(place(other, slot)))
            heads.write(head, row, column, whole.get(), all_weights)
    return f"attention, 1 row by {_GROUP_SIZE} keys"


def _lanes(length: int) -> int:
    return 1 if length % _LANES else _LANES


def _product(heads: Heads, head: Expr, row: Expr, key: Expr) -> Value:
    k, lanes = heads.k, _lanes(heads.depth)
    total = Variable(k.constant(0, F32.with_lanes(lanes)))
    for turn in _unrolled(k, heads.depth // lanes):
        step = turn * lanes + k.lane(lanes)
        left, right = heads.query(head, row, step), heads.key(head, key, step)
        total.set(left.to("f32").fma(right.to("f32"), total.get()))
    return total.get().fold(add)


def _join(
    memory: LocalMemory, item: Expr, own: Value, start: Value, combine: Callable[[Value, Value], Value]
) -> Value:
    """Of every work-item's `own`. `start` counts once for each lane."""
    k = own.k
    memory.store(item, own)
    k.barrier()
    total = Variable(start.spread(_LANES))
    for turn in _unrolled(k, _GROUP_SIZE // _LANES):
        total.set(combine(total.get(), memory.load(turn * _LANES + k.lane(_LANES))))
    return total.get().fold(combine)


def _unrolled(k: KernelBuilder, count: int) -> Iterator[Expr]:
    """A loop whose body is repeated, so that several loads are under way at once."""
    for start, width in k.strips(Expr.of(count), _UNROLL):
        yield from (start + each for each in range(width))
