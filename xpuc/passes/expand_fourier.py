"""Fourier transforms of any length in n log n steps, where the length may differ from call to call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from torch_mlir import ir
from torch_mlir.dialects import arith, linalg, tensor
from torch_mlir.dialects.math import absi, sin

from xpuc.ir.dialect import BUTTERFLIES, FOURIER, RUN
from xpuc.ir.expr import ONE, ZERO, Expr, Index, ceil_div, from_size, maximum, minimum, to_size
from xpuc.ir.functions import Function
from xpuc.ir.generics import make_generic
from xpuc.ir.ops import create
from xpuc.ir.root_ops import Butterflies
from xpuc.ir.shapes import LARGEST_INDEX, Shapes, make_accumulator, make_empty, make_size, tensor_type
from xpuc.ir.views import make_cut, make_joined, make_slice, make_zero_padded
from xpuc.passes.base import ProgramPass

_RADIX, _TWO = Butterflies.RADIX, Expr.of(2)
_LEAST = _RADIX**2
"""A size is a multiple of this, so that every stage has whole vectors."""


@dataclass(frozen=True)
class ExpandFourier(ProgramPass):
    """A power of two is transformed directly, and any other length by Bluestein's algorithm.

    Since 2jk = (j + k)² - j² - k², a transform is a correlation with a chirp, and three transforms of any
    longer size compute that. The size is a factor of up to 16 times a power of 16. A GEMM transforms by the
    factor, and stages of butterflies follow, as many as the length's bound needs.

    The host picks the size for each call. What the call does not need is empty, and so is not launched.
    """

    name = "expand-fourier"

    def rewrite(self, program: Function, shapes: Shapes) -> None:
        for op in filter(FOURIER.is_on, program.operations):
            real, imag, _ = op.operands
            with ir.InsertionPoint(op), op.location:
                plan = _Plan(shapes, shapes.of(real)[1], shapes.of(op.result)[2], real.type.element_type)
                op.result.replace_all_uses_with(tensor.cast(op.result.type, plan.transform(real, imag)))


class _Plan:
    """For the first `count` terms of transforms of `length`. Complex tensors are `[row, part, element]`."""

    def __init__(self, shapes: Shapes, length: Expr, count: Expr, element: ir.Type) -> None:
        self._shapes, self._length, self._count, self._element = shapes, length, count, element
        misfit = maximum(Expr.of(2**30) % maximum(length, 1), maximum(_LEAST - length, 0))
        self._correlates = self._on_host(minimum(misfit, 1))
        """One, or zero for a length that is transformed directly."""
        needed = length + (count - 1) * self._correlates
        longest = min((length + count).interval[1], LARGEST_INDEX)
        self._stages = {1: ONE, _RADIX: ONE} | {
            run: self._on_host(minimum(maximum(needed - 1, 0) // (run * _RADIX), 1))
            for run in (_RADIX**power for power in range(2, 8))
            if run * _RADIX < longest
        }
        """By its run, whether each stage is needed, from the last to the first."""
        units = (is_needed * (run // _RADIX) for run, is_needed in self._stages.items())
        self._power = self._on_host(reduce(maximum, units)) * _LEAST
        self._factor = self._on_host(maximum(minimum(ceil_div(needed, self._power), _RADIX), 1))
        self._size = self._factor * self._power
        self._matrix, self._twiddles = self._make_matrix(), self._make_twiddles()

    def transform(self, real: ir.Value, imag: ir.Value) -> ir.Value:
        rows, chirp = self._shapes.of(real)[0], self._make_chirp()
        # Padding that starts at a whole vector is read without gathers.
        signal = self._joined(*(self._padded(each, rows, _in_vectors(self._length)) for each in (real, imag)))
        spectrum = self._forward(self._chirped(signal, chirp))

        # A second forward transform undoes the first, if the spectrum is conjugated in between.
        share = arith.divf(self._number(1.0), arith.sitofp(self._element, _int32(self._size)))
        product = self._combined(
            self._sliced(spectrum, rows * self._correlates, self._size),
            self._forward(chirp),
            lambda a, b, c, d: _times(a, b, arith.mulf(c, share), arith.negf(arith.mulf(d, share))),
        )
        sums = self._sliced(self._forward(product), rows * self._correlates, self._count)
        either = make_generic(
            [self._padded(sums, rows, _TWO, self._count), self._sliced(spectrum, rows, self._count)],
            self._empty(rows, _TWO, self._count),
            lambda correlated, direct, _: self._if_correlating(correlated, direct),
        )
        return self._chirped(either, chirp)

    def _chirped(self, z: ir.Value, chirp: ir.Value) -> ir.Value:
        def multiply(a: ir.Value, b: ir.Value, c: ir.Value, d: ir.Value) -> Sequence[ir.Value]:
            return list(map(self._if_correlating, _times(a, b, c, d), (a, b)))

        length = self._shapes.of(z)[2]
        return self._combined(
            z, self._padded(self._sliced(chirp, self._correlates, length), ONE, _TWO, length), multiply
        )

    def _forward(self, z: ir.Value) -> ir.Value:
        """Of rows that zeros fill up to the size."""
        rows = self._shapes.of(z)[0]
        columns = make_cut(
            self._padded(z, rows, _TWO, self._size), 2, self._factor, self._shapes, self._power
        )
        row, part, p, j, given, q = map(ir.AffineDimExpr.get, range(6))
        transformed = make_generic(
            [self._matrix, columns],
            make_accumulator("arith.addf", self._shapes.of(columns), self._element),
            lambda entry, term, total: arith.addf(total, arith.mulf(entry, term)),
            _maps(6, [part, p, given, q], [row, given, q, j], [row, part, p, j]),
            ["parallel"] * 4 + ["reduction"] * 2,
        )
        sources = first = [make_joined(transformed, 2, self._shapes)]
        for run, is_needed in reversed(self._stages.items()):
            if is_needed != 0:
                output = self._empty(rows, _TWO, self._size * is_needed)
                stage = create(BUTTERFLIES, output.type, self._twiddles, *sources, output)
                RUN.set(stage, run)
                sources = [stage.result] + first * (is_needed != 1)
        return sources[0]

    def _make_chirp(self) -> ir.Value:
        """The backward roots of unity of i² steps in a circle of twice the length."""
        int64, half = ir.IntegerType.get_signless(64), _int32(self._length)
        length = _in_vectors(self._length + self._count - 1)

        def reduced(_: ir.Value, place: ir.Value) -> ir.Value:
            wide, circle = (arith.extui(int64, each) for each in (place, arith.addi(half, half)))
            return arith.trunci(place.type, arith.remui(arith.muli(wide, wide), circle))

        steps = self._table((self._correlates, length), reduced, half.type)
        row, part, place = map(ir.AffineDimExpr.get, range(3))
        return make_generic(
            [steps],
            self._empty(self._correlates, _TWO, length),
            lambda each, _: self._cosine(arith.addi(each, each), arith.subi(_int32(ZERO), _loop(1)), half),
            _maps(3, [row, place], [row, part, place]),
        )

    def _make_matrix(self) -> ir.Value:
        """The real matrix has a block for each part that goes out and each that comes in."""
        factor = _int32(self._factor)

        def entry(part: ir.Value, p: ir.Value, given: ir.Value, q: ir.Value) -> ir.Value:
            steps = arith.muli(arith.remui(arith.muli(p, q), factor), _int32(Expr.of(4)))
            return self._cosine(steps, arith.subi(part, given), factor)

        return self._table((_TWO, self._factor, _TWO, self._factor), entry, self._element)

    def _make_twiddles(self) -> ir.Value:
        shape, quarter = (_TWO, Expr.of(_RADIX), self._size // _RADIX), _int32(self._size // 4)
        return self._table(
            shape, lambda part, q, i: self._cosine(arith.muli(q, i), part, quarter), self._element
        )

    def _cosine(self, steps: ir.Value, quarters: ir.Value, quarter: ir.Value) -> ir.Value:
        """Of less than a circle, give or take a `quarter` of it, as the sine of at most a right angle."""
        half = arith.addi(quarter, quarter)
        rest = arith.subi(absi(arith.subi(arith.addi(steps, arith.muli(quarters, quarter)), half)), quarter)
        rest = arith.minsi(rest, arith.subi(half, rest))
        share = arith.divf(*(arith.sitofp(self._element, each) for each in (rest, quarter)))
        return sin(arith.mulf(share, self._number(math.pi / 2)))

    def _joined(self, real: ir.Value, imag: ir.Value) -> ir.Value:
        (rows, length), (row, part, place) = self._shapes.of(real), map(ir.AffineDimExpr.get, range(3))
        maps = _maps(3, [row, place], [row, place], [row, part, place])
        return make_generic(
            [real, imag], self._empty(rows, _TWO, length), lambda *z: _pick_part(*z[:2]), maps
        )

    def _combined(self, z: ir.Value, w: ir.Value, combine: Callable[..., Sequence[ir.Value]]) -> ir.Value:
        """Each row of `z` with the one row of `w`. `combine` takes the parts of both, and gives two."""
        row, part, place = map(ir.AffineDimExpr.get, range(3))
        parts = first, _ = [ir.AffineConstantExpr.get(each) for each in range(2)]
        maps = _maps(3, *([at, each, place] for at in (row, first) for each in parts), [row, part, place])
        output = self._empty(*self._shapes.of(z))
        return make_generic([z, z, w, w], output, lambda *terms: _pick_part(*combine(*terms[:4])), maps)

    def _if_correlating(self, yes: ir.Value, no: ir.Value) -> ir.Value:
        return arith.select(
            arith.cmpi(arith.CmpIPredicate.eq, _int32(self._correlates), _int32(ZERO)), no, yes
        )

    def _sliced(self, z: ir.Value, rows: Expr, length: Expr) -> ir.Value:
        return make_slice(z, (ZERO,) * 3, (rows, _TWO, length))

    def _padded(self, source: ir.Value, *shape: Expr) -> ir.Value:
        is_whole = self._shapes.of(source) == shape
        return source if is_whole else make_zero_padded(source, shape, self._shapes)

    def _table(self, shape: Index, entry: Callable[..., ir.Value], element: ir.Type) -> ir.Value:
        empty = make_empty(tensor_type(shape, element), shape)
        return make_generic([], empty, lambda _: entry(*map(_loop, range(len(shape)))))

    def _empty(self, *shape: Expr) -> ir.Value:
        return make_empty(tensor_type(shape, self._element), shape)

    def _number(self, number: float) -> ir.Value:
        return arith.constant(self._element, number)

    def _on_host(self, size: Expr) -> Expr:
        """Rounded, a size is one variable to the index arithmetic, and the host computes it."""
        return from_size(("floor", to_size(size)), self._shapes.symbols)


def _in_vectors(length: Expr) -> Expr:
    return ceil_div(length, _RADIX) * _RADIX


def _times(a: ir.Value, b: ir.Value, c: ir.Value, d: ir.Value) -> Sequence[ir.Value]:
    return arith.subf(arith.mulf(a, c), arith.mulf(b, d)), arith.addf(arith.mulf(a, d), arith.mulf(b, c))


def _pick_part(real: ir.Value, imag: ir.Value) -> ir.Value:
    return arith.select(arith.cmpi(arith.CmpIPredicate.eq, _loop(1), _int32(ZERO)), real, imag)


def _maps(loops: int, *indices: Sequence[ir.AffineExpr]) -> list[ir.AffineMap]:
    return [ir.AffineMap.get(loops, 0, list(index)) for index in indices]


def _int32(size: Expr) -> ir.Value:
    return arith.index_cast(ir.IntegerType.get_signless(32), make_size(size))


def _loop(loop: int) -> ir.Value:
    return arith.index_cast(ir.IntegerType.get_signless(32), linalg.IndexOp(loop).result)
