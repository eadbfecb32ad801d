"""A stage of a fast Fourier transform: a work-item transforms 16 points at a time, in registers."""

import cmath
from collections.abc import Sequence
from typing import TypeAlias

from torch_mlir import ir

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.spirv.builder import Operand, Value, Variable
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import private_memory
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.ir.expr import ZERO, Expr, ceil_div, minimum
from xpuc.ir.root_ops import Butterflies

_Point: TypeAlias = tuple[Value, Value]
"""The real and the imaginary part."""

_RADIX, _PARTS = Butterflies.RADIX, (ZERO, Expr.of(1))
_GROUP_SIZE = 64
_ITEM_VECTORS = 16


def emit_butterflies(kernel: Kernel, evaluator: Evaluator) -> str:
    k, (rows, count) = kernel.k, evaluator.dispatch.extents
    if k.target.family == "cpu":
        return _emit_on_cpu(kernel, evaluator)
    group, item = kernel.grid(ceil_div(rows * count, _GROUP_SIZE), _GROUP_SIZE)
    number = group * _GROUP_SIZE + item
    with k.when(k.below(number, rows * count)):
        row, place = k.bind(k.index(number // count), rows - 1), k.bind(k.index(number % count), count - 1)
        for output, value in enumerate(_transform(evaluator, row, place, 1)):
            _store(evaluator, row, Expr.of(output), place, value)
    return f"butterflies, radix {_RADIX}"


def _emit_on_cpu(kernel: Kernel, evaluator: Evaluator) -> str:
    """A butterfly's results lie a power of two apart, and would evict one another. So they are held back."""
    k, (rows, count) = kernel.k, evaluator.dispatch.extents
    lanes, outputs = k.target.vector_bytes // 4, 2 * _RADIX
    spans = ceil_div(count // lanes, _ITEM_VECTORS)
    item, _ = kernel.grid(rows * spans)
    row = k.bind(k.index(item // spans), rows - 1)
    first = k.bind(k.index(item % spans), spans - 1) * _ITEM_VECTORS
    steps = minimum(count // lanes - first, _ITEM_VECTORS)
    type = Type.of(evaluator.dispatch.results[0].type.element_type).with_lanes(lanes)
    held, lane = private_memory(k, type, _ITEM_VECTORS * (outputs + 1) * lanes), k.lane(lanes)
    with k.loop(steps) as step:
        for output, value in enumerate(_transform(evaluator, row, (first + step) * lanes + lane, lanes)):
            held.store((step * (outputs + 1) + output) * lanes + lane, value)
    with k.loop(outputs) as each, k.loop(steps) as step:
        value = held.load((step * (outputs + 1) + each) * lanes + lane)
        _store(evaluator, row, each, (first + step) * lanes + lane, value)
    return f"butterflies, radix {_RADIX}, width {lanes}"


def _transform(evaluator: Evaluator, row: Expr, place: Expr, lanes: int) -> list[Value]:
    """The real parts of a butterfly's results, and then the imaginary ones."""
    stage = Butterflies(evaluator.dispatch.roots[0])
    start = place // stage.run * stage.run
    points = _load(evaluator, stage.sources, row, start * _RADIX + place % stage.run, stage.run, lanes)
    for q in range(1, _RADIX):
        twiddle = (evaluator.element(stage.twiddles, (part, Expr.of(q), start)) for part in _PARTS)
        points[q] = _times(points[q], *twiddle)
    return [value for part in zip(*_fourier(points), strict=True) for value in part]


def _store(evaluator: Evaluator, row: Expr, output: Expr, place: Expr, value: Value) -> None:
    dispatch = evaluator.dispatch
    (result,), count = dispatch.results, dispatch.extents[1]
    index = (row, output // _RADIX, output % _RADIX * count + place)
    evaluator.buffers[result].store(dispatch.offset(result, index), value)


def _load(
    evaluator: Evaluator, sources: Sequence[ir.Value], row: Expr, first: Expr, step: int, lanes: int
) -> list[_Point]:
    def read(source: ir.Value) -> list[Value]:
        return [
            evaluator.element(source, (row, part, first + q * step)) for q in range(_RADIX) for part in _PARTS
        ]

    k = evaluator.k
    is_empty = k.below(evaluator.shapes.of(sources[0])[-1], 1)
    if is_empty is None or not sources[1:]:
        values = read(sources[0])
    else:
        zero = k.constant(0, Type.of(sources[0].type.element_type).with_lanes(lanes))
        variables = [Variable(zero) for _ in range(2 * _RADIX)]
        for source, is_chosen in zip(sources, (~is_empty, is_empty), strict=True):
            with k.when(is_chosen):
                for variable, value in zip(variables, read(source), strict=True):
                    variable.set(value)
        values = [variable.get() for variable in variables]
    return list(zip(values[::2], values[1::2], strict=True))


def _fourier(points: list[_Point]) -> list[_Point]:
    """Cooley and Tukey's, forward, of a power of two."""
    if not points[1:]:
        return points
    low, high = [], []
    for turn, ((a, b), (c, d)) in enumerate(zip(_fourier(points[::2]), _fourier(points[1::2]), strict=True)):
        if 4 * turn == len(points):
            low.append((a + d, b - c))
            high.append((a - d, b + c))
            continue
        if turn:
            root = cmath.exp(-2j * cmath.pi * turn / len(points))
            c, d = _times((c, d), root.real, root.imag)
        low.append((a + c, b + d))
        high.append((a - c, b - d))
    return low + high


def _times(point: _Point, real: Operand, imag: Operand) -> _Point:
    a, b = point
    return a * real - b * imag, a.fma(imag, b * real)
