"""The sums over windows that the gradients of convolutions and of max pooling come down to."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.dialects import arith, linalg

from xpuc.compiler.frontend.lowering.direct.builder import Builder, lowers, shape_of
from xpuc.compiler.frontend.primitives import correlate, route
from xpuc.ir.generics import make_generic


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


def _loops(count: int) -> list[ir.AffineExpr]:
    return [ir.AffineDimExpr.get(loop) for loop in range(count)]


def _structure(
    loops: list[ir.AffineExpr], *indices: list[ir.AffineExpr]
) -> tuple[list[ir.AffineMap], list[str]]:
    """The maps and the iterators of a generic whose operands have these indices. The last is its output."""
    kinds = ["parallel" if loop in indices[-1] else "reduction" for loop in loops]
    return [ir.AffineMap.get(len(loops), 0, index) for index in indices], kinds
