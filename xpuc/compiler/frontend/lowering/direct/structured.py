"""Views, ranges, extrema and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch_mlir import ir
from torch_mlir.dialects import arith, linalg, tensor

from xpuc.compiler.frontend.decompositions.rules import HALVES, aten
from xpuc.compiler.frontend.lowering.direct.builder import (
    Builder,
    broadcast_loops,
    example_of,
    lowers,
    shape_of,
)
from xpuc.compiler.frontend.lowering.direct.reshape import reshape
from xpuc.compiler.frontend.sizes.symbols import expression_of


@lowers(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
@lowers(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _view(b: Builder, node: fx.Node, x: fx.Node, *_: Any) -> ir.Value:
    return reshape(b, b.tensor(x), shape_of(x), shape_of(node))


@lowers(aten.expand.default)
def _expand(b: Builder, node: fx.Node, x: fx.Node, *_: Any, **__: Any) -> ir.Value:
    source, target = shape_of(x), shape_of(node)
    if [1] * (len(target) - len(source)) + source == target:
        return _view(b, node, x)
    loops = broadcast_loops(source, target)
    output = b.empty(target, b.type_of(node).element_type)
    return b.generic(
        [(b.tensor(x), loops), (output, range(len(target)))], len(target), lambda value, _: value
    )


@lowers(aten.slice.Tensor)
def _slice(
    b: Builder, node: fx.Node, x: fx.Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> ir.Value | None:
    first = _position(example_of(start or 0), example_of(x).shape[dim])
    return None if first is None else _extract(b, x, dim, first, shape_of(node)[dim], example_of(step))


@lowers(aten.select.int)
def _select(b: Builder, node: fx.Node, x: fx.Node, dim: int, index: Any) -> ir.Value | None:
    first = _position(example_of(index), example_of(x).shape[dim])
    if first is None:
        return None
    shape = shape_of(x)
    shape[dim] = sympy.Integer(1)
    return reshape(b, _extract(b, x, dim, first, shape[dim], 1), shape, shape_of(node))


def _position(index: Any, extent: Any) -> sympy.Expr | None:
    """An index counted from the start, where its sign is known."""
    if statically_known_true(index >= 0):
        return expression_of(index)
    if not statically_known_true(index < 0):
        return None
    position = extent + index
    return expression_of(position if statically_known_true(position >= 0) else torch.sym_max(position, 0))


def _extract(b: Builder, x: fx.Node, dim: int, first: sympy.Expr, length: sympy.Expr, step: Any) -> ir.Value:
    sizes = shape_of(x)
    offsets, strides = [sympy.Integer(0)] * len(sizes), [sympy.Integer(1)] * len(sizes)
    offsets[dim], sizes[dim], strides[dim] = first, length, expression_of(step)
    values, constants = zip(*map(b.split, (offsets, sizes, strides)), strict=True)
    result = ir.RankedTensorType.get(constants[1], b.type_of(x).element_type)
    return tensor.extract_slice(result, b.tensor(x), *values, *constants)


@lowers(aten.arange.default)
def _arange_from_zero(b: Builder, node: fx.Node, end: Any, **_: Any) -> ir.Value:
    return _arange(b, node, 0, end)


@lowers(torch.ops.prims.iota.default)
def _iota(b: Builder, node: fx.Node, length: Any, start: Any, step: Any, **_: Any) -> ir.Value:
    return _arange(b, node, start, None, step)


@lowers(aten.arange.start, aten.arange.start_step)
def _arange(b: Builder, node: fx.Node, start: Any, end: Any, step: Any = 1, **_: Any) -> ir.Value:
    dtype, element = example_of(node).dtype, b.type_of(node).element_type
    start, step = example_of(start), example_of(step)
    whole = all(isinstance(number, int | torch.SymInt) for number in (start, step))
    if whole or not dtype.is_floating_point:
        first, stride = (b.integer(expression_of(torch.sym_int(number))) for number in (start, step))
    else:
        first, stride = (b.real(expression_of(number)) for number in (start, step))

    def element_at(_: ir.Value) -> ir.Value:
        place = arith.index_cast(b.element(torch.int64), linalg.IndexOp(0).result)
        if isinstance(first.type, ir.FloatType):
            real = arith.addf(first, arith.mulf(arith.sitofp(first.type, place), stride))
            return real if element.width == 64 else arith.truncf(element, real)
        integer = arith.addi(first, arith.muli(place, stride))
        if dtype.is_floating_point:
            return arith.sitofp(element, integer)
        return integer if element.width == 64 else arith.trunci(element, integer)

    return b.generic([(b.empty(shape_of(node), element), [0])], 1, element_at)


@lowers(aten.amax.default, aten.amin.default)
def _extremum(
    b: Builder, node: fx.Node, x: fx.Node, dim: Sequence[int] = (), keepdim: bool = False
) -> ir.Value:
    shape, dtype = shape_of(x), example_of(x).dtype
    if not shape:
        return b.tensor(x)
    largest = node.target is aten.amax.default
    if dtype.is_floating_point:
        start, combine = (-math.inf, arith.maximumf) if largest else (math.inf, arith.minimumf)
    elif dtype.is_signed:
        limits = torch.iinfo(dtype)
        start, combine = (limits.min, arith.maxsi) if largest else (limits.max, arith.minsi)
    else:
        start, combine = (0, arith.maxui) if largest else (-1, arith.minui)

    reduced = [axis % len(shape) for axis in dim or range(len(shape))]
    loops = [
        None if axis in reduced else axis for axis in range(len(shape)) if keepdim or axis not in reduced
    ]
    output = b.filled(shape_of(node), b.element(dtype), start)
    return b.generic([(b.tensor(x), range(len(shape))), (output, loops)], len(shape), combine)


@lowers(aten.mm.default, aten.bmm.default)
def _product(b: Builder, node: fx.Node, left: fx.Node, right: fx.Node) -> ir.Value | None:
    dtype = example_of(node).dtype
    if dtype in HALVES or dtype == torch.bool:
        return None
    narrow = [_before_widening(left), _before_widening(right)]
    if dtype == torch.float32 and example_of(narrow[0]).dtype == example_of(narrow[1]).dtype:
        left, right = narrow
    multiply = linalg.matmul if node.target is aten.mm.default else linalg.batch_matmul
    start = b.filled(shape_of(node), b.element(dtype), 0.0 if dtype.is_floating_point else 0)
    return multiply(b.tensor(left), b.tensor(right), outs=[start])


def _before_widening(node: fx.Node) -> fx.Node:
    """A product that accumulates in float32 reads half operands as they are."""
    if node.target is aten._to_copy.default:
        source = node.all_input_nodes[0]
        if example_of(source).dtype in HALVES:
            return source
    return node
