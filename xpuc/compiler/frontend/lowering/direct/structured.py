"""Views, ranges, extrema, matmuls and gathers."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch_mlir import ir
from torch_mlir.dialects import arith, cf, linalg, tensor

from xpuc.compiler.frontend.decompositions.linear_algebra import narrow_factors
from xpuc.compiler.frontend.decompositions.rules import HALVES, aten
from xpuc.compiler.frontend.lowering.direct.builder import (
    Builder,
    broadcast_loops,
    combiner_of,
    example_of,
    lowers,
    shape_of,
)
from xpuc.compiler.frontend.primitives import place_of
from xpuc.compiler.frontend.sizes.symbols import expression_of
from xpuc.compiler.frontend.tracing.host import from_start
from xpuc.ir.generics import make_neutral
from xpuc.ir.ops import create

Shape: TypeAlias = Sequence[sympy.Expr]
Groups: TypeAlias = list[list[int]]


@lowers(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
@lowers(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _view(b: Builder, node: fx.Node, x: fx.Node, *_: Any) -> ir.Value:
    return _reshape(b, b.tensor(x), shape_of(x), shape_of(node))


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
) -> ir.Value:
    first = _position(example_of(start or 0), example_of(x).shape[dim])
    return _extract(b, x, dim, first, shape_of(node)[dim], example_of(step))


@lowers(aten.select.int)
def _select(b: Builder, node: fx.Node, x: fx.Node, dim: int, index: Any) -> ir.Value:
    first = _position(example_of(index), example_of(x).shape[dim])
    shape = shape_of(x)
    shape[dim] = sympy.Integer(1)
    return _reshape(b, _extract(b, x, dim, first, shape[dim], 1), shape, shape_of(node))


def _position(index: Any, extent: Any) -> sympy.Expr:
    """An index counted from the start."""
    if statically_known_true(index >= 0):
        return expression_of(index)
    position = extent + index if statically_known_true(index < 0) else from_start(index, extent)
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
    combiner = combiner_of("amax" if node.target is aten.amax.default else "amin", dtype)
    reduced = [axis % len(shape) for axis in dim or range(len(shape))]
    loops = [
        None if axis in reduced else axis for axis in range(len(shape)) if keepdim or axis not in reduced
    ]
    element = b.element(dtype)
    output = linalg.fill(make_neutral(combiner, element), outs=[b.empty(shape_of(node), element)])
    operands = [(b.tensor(x), range(len(shape))), (output, loops)]
    return b.generic(operands, len(shape), lambda *terms: create(combiner, element, *terms).result)


@lowers(aten.mm.default, aten.bmm.default)
def _product(b: Builder, node: fx.Node, *_: fx.Node) -> ir.Value | None:
    dtype = example_of(node).dtype
    if dtype in HALVES or dtype == torch.bool:
        return None
    left, right = narrow_factors(node)
    multiply = linalg.matmul if node.target is aten.mm.default else linalg.batch_matmul
    start = b.filled(shape_of(node), b.element(dtype), 0.0 if dtype.is_floating_point else 0)
    return multiply(b.tensor(left), b.tensor(right), outs=[start])


# A reshape between symbolic shapes, as one `tensor.collapse_shape` and one `tensor.expand_shape`.


def _reshape(b: Builder, value: ir.Value, source: Shape, target: Shape) -> ir.Value:
    element = value.type.element_type
    dynamic, static = b.split(target)
    merged, split = _match_axes(source, target)
    if len(merged) < len(source):
        value = tensor.collapse_shape(_grouped(value.type.shape, merged, element), value, merged)
    if value.type != _grouped(static, split, element):
        value = tensor.cast(_grouped(static, split, element), value)
    if len(split) < len(target):
        value = tensor.expand_shape(ir.RankedTensorType.get(static, element), value, split, dynamic, static)
    return value


def _match_axes(source: Shape, target: Shape) -> tuple[Groups, Groups]:
    """Cut both shapes into short runs of axes, so that their nth runs hold equally many elements."""
    if not source or not target:
        return [], []
    before = [sympy.expand(math.prod(source[:axis])) for axis in range(len(source))]
    cuts = [(0, 0)]
    for axis in range(1, len(target)):
        elements = sympy.expand(math.prod(target[:axis]))
        matches = [cut for cut in range(cuts[-1][0] + 1, len(source)) if before[cut] == elements]
        # An axis of 1 stays with its neighbour, unless the other shape has one there too.
        for cut in matches:
            if (source[cut] == 1) == (target[axis] == 1):
                cuts.append((cut, axis))
                break
    cuts.append((len(source), len(target)))
    runs = list(itertools.pairwise(cuts))
    return [list(range(a[0], b[0])) for a, b in runs], [list(range(a[1], b[1])) for a, b in runs]


def _grouped(shape: list[int], groups: Groups, element: ir.Type) -> ir.RankedTensorType:
    unknown = ir.ShapedType.get_dynamic_size()
    runs = [[shape[axis] for axis in group] for group in groups]
    return ir.RankedTensorType.get([unknown if unknown in run else math.prod(run) for run in runs], element)


# Reads through tensors of indices, each checked against its axis.


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(b: Builder, node: fx.Node, x: fx.Node, indices: Sequence[fx.Node | None]) -> ir.Value | None:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(example_of(index).dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    return _gather(b, node, x, given, from_end=True)


@lowers(aten.index_select.default)
def _index_select(b: Builder, node: fx.Node, x: fx.Node, dim: int, index: fx.Node) -> ir.Value | None:
    rank = len(shape_of(x))
    return _gather(b, node, x, {dim % rank: index}, from_end=False) if rank else None


@lowers(aten.embedding.default)
def _embedding(b: Builder, node: fx.Node, table: fx.Node, index: fx.Node, *_: object) -> ir.Value:
    return _gather(b, node, table, {0: index}, from_end=False)


def _gather(b: Builder, node: fx.Node, x: fx.Node, indices: dict[int, fx.Node], from_end: bool) -> ir.Value:
    """NumPy's advanced indexing. With `from_end`, a negative index counts from the end of its axis."""
    source, shape = shape_of(x), shape_of(node)
    whole_axes = [axis for axis in range(len(source)) if axis not in indices]
    # The indices' common shape takes the place of their axes if those are adjacent, and else goes first.
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0
    stop = start + len(shape) - len(whole_axes)
    whole_loops = [*range(start), *range(stop, len(shape))]
    values, extents = b.tensor(x), {axis: b.integer(source[axis]) for axis in indices}

    def read(*elements: ir.Value) -> ir.Value:
        place = {
            axis: linalg.IndexOp(loop).result for axis, loop in zip(whole_axes, whole_loops, strict=True)
        }
        for axis, element in zip(indices, elements, strict=False):
            place[axis] = arith.index_cast(ir.IndexType.get(), _checked(element, extents[axis], from_end)[0])
        return tensor.extract(values, [place[axis] for axis in range(len(source))])

    inputs = [(b.tensor(index), broadcast_loops(shape_of(index), shape[:stop])) for index in indices.values()]
    output = (b.empty(shape, values.type.element_type), range(len(shape)))
    return b.generic([*inputs, output], len(shape), read)


@lowers(place_of)
def _place_of(b: Builder, node: fx.Node, index: fx.Node, extent: Any, from_end: bool) -> ir.Value:
    limit, int32 = b.integer(expression_of(example_of(extent))), b.element(torch.int32)

    def narrow(element: ir.Value, _: ir.Value) -> ir.Value:
        place, is_inside = _checked(element, limit, from_end)
        return arith.select(is_inside, arith.trunci(int32, place), arith.constant(int32, -1))

    loops = range(len(shape_of(node)))
    return b.generic([(b.tensor(index), loops), (b.empty(shape_of(node), int32), loops)], len(loops), narrow)


def _checked(index: ir.Value, extent: ir.Value, from_end: bool) -> tuple[ir.Value, ir.Value]:
    """The index as an int64 that counts from the start, and whether it is in range, which is asserted."""
    if index.type != extent.type:
        index = arith.extsi(extent.type, index)
    if from_end:
        negative = arith.cmpi(arith.CmpIPredicate.slt, index, arith.constant(index.type, 0))
        index = arith.select(negative, arith.addi(index, extent), index)
    # Read as unsigned, a negative index is beyond any extent.
    is_inside = arith.cmpi(arith.CmpIPredicate.ult, index, extent)
    cf.assert_(is_inside, "index out of range")
    return index, is_inside
