"""xpuc's own operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import sympy
import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.dialects import arith, cf, linalg, tensor
from torch_mlir.dialects.math import cos, sin

from xpuc.compiler.frontend import primitives
from xpuc.compiler.frontend.lowering.direct.builder import (
    Builder,
    broadcast_loops,
    combiner_of,
    example_of,
    lowers,
    shape_of,
)
from xpuc.compiler.frontend.primitives import ITERATIONS, correlate, random_bits, route
from xpuc.ir.coding import Coding
from xpuc.ir.dialect import (
    ARRIVES_AS,
    CAUSAL,
    EITHER,
    EXPAND_CODES,
    EXPERTS,
    FENCE,
    FOURIER,
    IN_ORDER,
    RUNS,
    SCALE,
    make_size_op,
)
from xpuc.ir.generics import make_generic, make_neutral, make_scan
from xpuc.ir.ops import create
from xpuc.ir.root_ops import ATTENTION


@lowers(primitives.put)
def _put(
    b: Builder, node: fx.Node, x: fx.Node, dims: Sequence[int], indices: fx.Node, values: fx.Node
) -> ir.Value:
    return tensor.scatter(
        b.type_of(node), b.tensor(values), b.tensor(x), b.tensor(indices), dims, unique=True
    )


@lowers(primitives.put_in_order)
def _put_in_order(b: Builder, node: fx.Node, *arguments: Any) -> ir.Value:
    *operands, reduce, unordered = arguments
    in_order = _put(b, node, *operands)
    IN_ORDER.set(in_order.owner.operation, combiner_of(reduce, example_of(node).dtype) if reduce else "last")
    return _either(b, in_order, unordered)


@lowers(primitives.fold_runs)
def _fold_runs(
    b: Builder, node: fx.Node, unordered: fx.Node, rows: fx.Node, starts: fx.Node, ends: fx.Node, reduce: str
) -> ir.Value:
    element, combiner = b.type_of(node).element_type, combiner_of(reduce, example_of(node).dtype)
    neutral = make_neutral(combiner, element)

    def take(term: ir.Value, start: ir.Value, end: ir.Value, total: ir.Value) -> ir.Value:
        counts = _is_within(arith.index_cast(start.type, linalg.IndexOp(2).result), start, end)
        return create(combiner, element, total, arith.select(counts, term, neutral)).result

    output = linalg.fill(neutral, outs=[b.empty(shape_of(node), element)])
    inputs = [(b.tensor(rows), [2, 1]), (b.tensor(starts), [0]), (b.tensor(ends), [0])]
    in_order = b.generic([*inputs, (output, [0, 1])], 3, take)
    RUNS.set(in_order.owner.operation, True)
    return _either(b, in_order, unordered)


def _either(b: Builder, in_order: ir.Value, unordered: fx.Node) -> ir.Value:
    # No pass of torch-mlir's can see through this condition.
    unknown = arith.index_cast(b.element(torch.bool), make_size_op(1))
    output = b.empty(shape_of(unordered), in_order.type.element_type)
    either = make_generic(
        [in_order, b.tensor(unordered)], output, lambda x, y, _: arith.select(unknown, x, y)
    )
    EITHER.set(either.owner.operation, True)
    return either


@lowers(primitives.chosen_mm)
def _chosen_mm(b: Builder, node: fx.Node, x: fx.Node, weights: fx.Node, choices: fx.Node) -> ir.Value:
    def is_chosen(expert: ir.Value, choice: ir.Value) -> ir.Value:
        return arith.cmpi(arith.CmpIPredicate.eq, expert, choice)

    operands = [(x, [0, 1, 3]), (weights, [4, 3, 2]), (choices, [0])]
    return _experts(b, node, "chosen", operands, 4, is_chosen)


@lowers(primitives.sorted_mm)
def _sorted_mm(
    b: Builder, node: fx.Node, x: fx.Node, weights: fx.Node, starts: fx.Node, ends: fx.Node
) -> ir.Value:
    operands = [(x, [0, 2]), (weights, [3, 2, 1]), (starts, [3]), (ends, [3])]
    return _experts(b, node, "sorted", operands, 0, _is_within)


def _experts(
    b: Builder,
    node: fx.Node,
    kind: str,
    operands: Sequence[tuple[fx.Node, list[int]]],
    tested: int,
    counts: Callable[..., ir.Value],
) -> ir.Value:
    """A sum over K and the experts. `counts` takes the loop `tested`, and the operands after the factors."""
    f32, rank = b.element(torch.float32), len(shape_of(node))

    def add(*scalars: ir.Value) -> ir.Value:
        term = arith.mulf(*(each if each.type == f32 else arith.extf(f32, each) for each in scalars[:2]))
        place = arith.index_cast(b.element(torch.int32), linalg.IndexOp(tested).result)
        return arith.addf(
            scalars[-1], arith.select(counts(place, *scalars[2:-1]), term, arith.constant(f32, 0.0))
        )

    inputs = [(b.tensor(each), loops) for each, loops in operands]
    product = b.generic([*inputs, (b.filled(shape_of(node), f32, 0.0), range(rank))], rank + 2, add)
    EXPERTS.set(product.owner.operation, kind)
    return product


def _is_within(place: ir.Value, start: ir.Value, end: ir.Value) -> ir.Value:
    bounds = ((arith.CmpIPredicate.sge, start), (arith.CmpIPredicate.slt, end))
    return arith.andi(*(arith.cmpi(order, place, bound) for order, bound in bounds))


@lowers(primitives.running_max)
def _running_max(b: Builder, node: fx.Node, x: fx.Node, dim: int) -> ir.Value:
    shape, dtype = shape_of(x), example_of(x).dtype
    output, last = (b.empty(each, b.element(dtype)) for each in (shape, shape[:dim] + shape[dim + 1 :]))
    return make_scan(b.tensor(x), dim, combiner_of("amax", dtype), output, last)


@lowers(primitives.count_true)
def _count_true(b: Builder, node: fx.Node, mask: fx.Node) -> ir.Value:
    rank, int32 = len(shape_of(mask)), b.element(torch.int32)
    operands = [(b.tensor(mask), range(rank)), (b.filled(shape_of(node), int32, 0), [*range(rank - 1), None])]
    return b.generic(operands, rank, lambda holds, total: arith.addi(total, arith.extui(int32, holds)))


@lowers(primitives.attention)
def _attention(b: Builder, node: fx.Node, *arguments: Any) -> ir.Value:
    *tensors, scale, is_causal = arguments
    inputs = [b.tensor(each) for each in tensors if each is not None]
    attributes = {
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(inputs), 1]),
        SCALE.name: ir.FloatAttr.get_f32(scale),
    } | ({CAUSAL.name: ir.UnitAttr.get()} if is_causal else {})
    output = b.empty(shape_of(node), b.type_of(node).element_type)
    return ir.Operation.create(ATTENTION, [output.type], [*inputs, output], attributes).result


@lowers(primitives.checked)
def _checked(b: Builder, node: fx.Node, x: fx.Node, holds: fx.Node, fault: str) -> ir.Value:
    def pass_on(element: ir.Value, condition: ir.Value, _: ir.Value) -> ir.Value:
        cf.assert_(condition, fault)
        return element

    shape = shape_of(node)
    loops = range(len(shape))
    inputs = [(b.tensor(x), loops), (b.tensor(holds), broadcast_loops(shape_of(holds), shape))]
    return b.generic([*inputs, (b.empty(shape, b.type_of(node).element_type), loops)], len(shape), pass_on)


@lowers(primitives.expand_codes)
def _expand_codes(b: Builder, node: fx.Node, tensors: Sequence[fx.Node], _: Any, coding: str) -> ir.Value:
    op = create(EXPAND_CODES, b.type_of(node), *map(b.tensor, tensors))
    ARRIVES_AS.set(op, msgspec.json.decode(coding, type=Coding))
    return op.result


@lowers(primitives.resized)
def _resized(b: Builder, node: fx.Node, x: fx.Node) -> ir.Value:
    return create(FENCE, b.type_of(node), b.tensor(x)).result


@lowers(primitives.join)
def _join(b: Builder, node: fx.Node, real: fx.Node, imag: fx.Node) -> ir.Value:
    """The parts go side by side along a new last axis."""
    shape = shape_of(node)
    last = len(shape) - 1

    def pick(first: ir.Value, second: ir.Value, _: ir.Value) -> ir.Value:
        place = linalg.IndexOp(last).result
        is_first = arith.cmpi(arith.CmpIPredicate.eq, place, arith.constant(place.type, 0))
        return arith.select(is_first, first, second)

    inputs = [(b.tensor(each), range(last)) for each in (real, imag)]
    output = (b.empty(shape, b.type_of(node).element_type), range(len(shape)))
    return b.generic([*inputs, output], len(shape), pick)


# Philox 4x32-10, from "Parallel random numbers: as easy as 1, 2, 3" (Salmon et al., 2011).
#
# The key is the seed. The counter is the element's place, the number of the draw within the call, and the two
# halves of the number of the call, with the iterations of any loops mixed into the upper one. So no element
# depends on another, or on how the work is scheduled.

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9 - 2**32, 0xBB67AE85 - 2**32)


@lowers(random_bits)
def _random_bits(
    b: Builder, node: fx.Node, places: fx.Node, state: fx.Node | None = None, draw: int = 0
) -> ir.Value | None:
    if state is None:
        return None
    i32, i64, stored = b.element(torch.int32), b.element(torch.int64), b.tensor(state)
    iterations = [arith.trunci(i32, b.integer(iteration + 1)) for iteration in node.meta.get(ITERATIONS, ())]

    def halves(wide: ir.Value) -> tuple[ir.Value, ir.Value]:
        return arith.trunci(i32, wide), arith.trunci(i32, arith.shrui(wide, arith.constant(i64, 32)))

    def multiply(word: ir.Value, factor: int) -> tuple[ir.Value, ir.Value]:
        return halves(arith.muli(arith.extui(i64, word), arith.constant(i64, factor)))

    def first_two_words(place: ir.Value, _: ir.Value) -> ir.Value:
        seed, call = (tensor.extract(stored, [arith.constant(ir.IndexType.get(), at)]) for at in (0, 1))
        key = list(halves(seed))
        words = [arith.trunci(i32, place), arith.constant(i32, draw), *halves(call)]
        for iteration in iterations:
            words[3] = arith.muli(arith.addi(words[3], iteration), arith.constant(i32, _KEY_STEPS[0]))
        for _round in range(_ROUNDS):
            (low0, high0), (low1, high1) = map(multiply, words[::2], _MULTIPLIERS)
            words = [
                arith.xori(arith.xori(high1, words[1]), key[0]),
                low1,
                arith.xori(arith.xori(high0, words[3]), key[1]),
                low0,
            ]
            key = [arith.addi(key[half], arith.constant(i32, _KEY_STEPS[half])) for half in (0, 1)]
        low, high = (arith.extui(i64, word) for word in words[:2])
        return arith.ori(low, arith.shli(high, arith.constant(i64, 32)))

    return b.generic([(b.tensor(places), [0]), (b.empty(shape_of(node), i64), [0])], 1, first_two_words)


# The sums over windows that Fourier transforms, and the gradients of convolutions and pooling, come down to.


@lowers(correlate)
def _correlate(
    b: Builder,
    node: fx.Node,
    grad: fx.Node,
    image: fx.Node,
    window: Sequence[Any],
    per_sample: bool,
    stride: Sequence[int],
    dilation: Sequence[int],
) -> ir.Value:
    """The image's channels are the innermost columns, which is how an image lies in memory."""
    rank = len(window)
    loops = _loops(2 * rank + 4)
    sample, group, row, *taps, channel = loops[: rank + 4]
    places = loops[rank + 4 :]
    reached = [
        at * step + tap * gap for at, step, tap, gap in zip(places, stride, taps, dilation, strict=True)
    ]
    result = loops[0 if per_sample else 1 : rank + 4]
    return make_generic(
        [b.tensor(grad), b.tensor(image)],
        b.filled(shape_of(node), b.type_of(node).element_type, 0.0),
        lambda left, right, total: arith.addf(total, arith.mulf(left, right)),
        *_structure(loops, [sample, group, row, *places], [sample, group, channel, *reached], result),
    )


@lowers(route)
def _route(
    b: Builder,
    node: fx.Node,
    grad: fx.Node,
    indices: fx.Node,
    extents: Sequence[Any],
    taps: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
) -> ir.Value:
    shape, element, i64 = shape_of(node), b.type_of(node).element_type, b.element(torch.int64)
    loops, outer = _loops(len(shape) + len(taps)), len(shape) - len(taps)
    places, steps = loops[outer : len(shape)], loops[len(shape) :]
    reached = loops[:outer] + [
        ir.AffineFloorDivExpr.get(at + pad, ir.AffineConstantExpr.get(step)) + tap
        for at, pad, step, tap in zip(places, padding, stride, steps, strict=True)
    ]
    sizes, zero = [b.integer(extent) for extent in shape[outer:]], arith.constant(element, 0.0)

    def add(share: ir.Value, index: ir.Value, _: ir.Value, total: ir.Value) -> ir.Value:
        own = arith.constant(i64, 0)
        for loop, size in enumerate(sizes, outer):
            own = arith.addi(arith.muli(own, size), arith.index_cast(i64, linalg.IndexOp(loop).result))
        return arith.addf(total, arith.select(arith.cmpi(arith.CmpIPredicate.eq, index, own), share, zero))

    # The third operand only gives the window's loops their extents.
    return make_generic(
        [b.tensor(grad), b.tensor(indices), b.empty([sympy.Integer(count) for count in taps], element)],
        b.filled(shape, element, 0.0),
        add,
        *_structure(loops, reached, reached, steps, loops[: len(shape)]),
    )


@lowers(primitives.fourier)
def _fourier(b: Builder, node: fx.Node, real: fx.Node, imag: fx.Node, count: Any) -> ir.Value:
    """The sums as they are defined. The pass `expand-fourier` computes them in another way."""
    element, length = b.type_of(node).element_type, b.integer(shape_of(real)[1])
    step = arith.divf(arith.constant(element, math.tau), arith.sitofp(element, length))

    def add(real: ir.Value, imag: ir.Value, total: ir.Value) -> ir.Value:
        part, term, place = (arith.index_cast(length.type, linalg.IndexOp(loop).result) for loop in (1, 2, 3))
        angle = arith.mulf(arith.sitofp(element, arith.remui(arith.muli(term, place), length)), step)
        angle = arith.addf(
            angle, arith.mulf(arith.sitofp(element, part), arith.constant(element, math.pi / 2))
        )
        return arith.addf(total, arith.addf(arith.mulf(real, cos(angle)), arith.mulf(imag, sin(angle))))

    inputs = [(b.tensor(each), [0, 3]) for each in (real, imag)]
    sums = b.generic([*inputs, (b.filled(shape_of(node), element, 0.0), range(3))], 4, add)
    FOURIER.set(sums.owner.operation, True)
    return sums


def _loops(count: int) -> list[ir.AffineExpr]:
    return [ir.AffineDimExpr.get(loop) for loop in range(count)]


def _structure(
    loops: list[ir.AffineExpr], *indices: list[ir.AffineExpr]
) -> tuple[list[ir.AffineMap], list[str]]:
    """The maps and the iterators of a generic whose operands have these indices. The last is its output."""
    kinds = ["parallel" if loop in indices[-1] else "reduction" for loop in loops]
    return [ir.AffineMap.get(len(loops), 0, index) for index in indices], kinds
