"""Quantized operands. An *expansion* is an inline generic that computes each element from its code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from torch_mlir import ir
from torch_mlir.dialects import arith, linalg

from xpuc.ir.coding import FLOAT_CODES, Coding, Part
from xpuc.ir.dialect import CODING, INLINE
from xpuc.ir.element_types import convert_scalar
from xpuc.ir.expr import Expr, Index
from xpuc.ir.generics import Generic, make_generic
from xpuc.ir.ops import create, producer
from xpuc.ir.shapes import Shapes, make_empty, tensor_type
from xpuc.ir.views import Read, is_view, trace

_SHORTEST_RUN = 16
"""Of the elements that share a scale, for a kernel to take their codes in words."""


def make_expansion(
    codes: ir.Value, scales: ir.Value, shape: Index, axis: int, bits: int, group: int, scales_axis: int
) -> ir.Value:
    """Of codes that have only scales."""
    return make_coded([codes, scales], shape, Coding(bits, axis, group), scales_axis)


def make_coded(
    tensors: Sequence[ir.Value], shape: Index, coding: Coding, groups_axis: int | None = None
) -> ir.Value:
    """An f32 tensor, from its planes and parts. These count the groups along `groups_axis`, if given."""
    f32, i32, axis = ir.F32Type.get(), ir.IntegerType.get_signless(32), coding.axis
    loops = [ir.AffineDimExpr.get(dim) for dim in range(len(shape))]

    def one_for_every(count: int) -> ir.AffineExpr:
        return ir.AffineExpr.get_floor_div(loops[axis], count)

    def reading(at: ir.AffineExpr, place: int | None = None) -> ir.AffineMap:
        index = [*loops[:axis], *loops[axis + 1 :]]
        index.insert(axis if place is None else place, at)
        return ir.AffineMap.get(len(loops), 0, index)

    inputs, count = list(tensors), len(coding.planes)
    maps = [
        reading(
            one_for_every(32 // width) * 4 + loops[axis] % 4
            if coding.has_planes
            else one_for_every(8 // width)
        )
        for width, _ in coding.planes
    ]
    maps += [reading(one_for_every(coding.sharing(part)), groups_axis) for part in coding.parts]
    if coding.bits == 4:
        # What shifts each half of a byte to the top of a word. Looked up by index, it folds to a constant.
        pair = ir.RankedTensorType.get([2], i32)
        shifts = ir.DenseElementsAttr.get([ir.IntegerAttr.get(i32, shift) for shift in (28, 24)], pair)
        inputs.append(create("arith.constant", pair, value=shifts).result)
        maps.append(ir.AffineMap.get(len(loops), 0, [loops[axis] % 2]))

    def compute(*scalars: ir.Value) -> ir.Value:
        code, *lower = (arith.extsi(i32, byte) for byte in scalars[:count])
        if coding.has_planes:
            code = _joined([code, *lower], coding)
        elif coding.bits == 4:
            code = arith.shrsi(arith.shli(code, scalars[len(tensors)]), _integer(28))
        number = _float_of(code, coding.float_type) if coding.float_type else arith.sitofp(f32, code)
        return _scaled(number, dict(zip(coding.parts, map(_widened, scalars[count:]), strict=False)), coding)

    empty = make_empty(tensor_type(shape, f32), shape)
    expansion = make_generic(inputs, empty, compute, [*maps, reading(loops[axis])])
    CODING.set(expansion.owner, coding)
    return make_inline(expansion)


def _integer(number: int) -> ir.Value:
    return arith.constant(ir.IntegerType.get_signless(32), number)


def _widened(scalar: ir.Value) -> ir.Value:
    f32 = ir.F32Type.get()
    if isinstance(scalar.type, ir.IntegerType):
        return arith.sitofp(f32, scalar)
    return scalar if scalar.type == f32 else convert_scalar(scalar, f32)


def _joined(planes: Sequence[ir.Value], coding: Coding) -> ir.Value:
    """The code whose bits lie in these bytes."""
    quad = arith.shrui(arith.index_cast(planes[0].type, linalg.IndexOp(coding.axis).result), _integer(2))
    fields = []
    for byte, (width, lowest) in zip(planes, coding.planes, strict=True):
        shift = arith.andi(arith.muli(quad, _integer(width)), _integer(7))
        field = arith.andi(arith.shrui(byte, shift), _integer(2**width - 1))
        fields.append(arith.shli(field, _integer(32 - coding.bits + lowest)))
    return arith.shrsi(reduce(arith.ori, fields), _integer(32 - coding.bits))


def _float_of(code: ir.Value, float_type: str) -> ir.Value:
    """Its fields move into an f32's. That is right for all but a subnormal, which has no leading one."""
    f32, (mantissa, bias) = ir.F32Type.get(), FLOAT_CODES[float_type]
    fields = arith.shli(arith.andi(code, _integer(0x7F)), _integer(23 - mantissa))
    normal = arith.bitcast(f32, arith.addi(fields, _integer(127 - bias << 23)))
    subnormal = arith.subf(arith.addf(normal, normal), arith.constant(f32, 2.0 ** (1 - bias)))
    magnitude = arith.minsi(*(arith.bitcast(code.type, each) for each in (normal, subnormal)))
    return arith.bitcast(f32, arith.ori(magnitude, arith.andi(code, _integer(-(2**31)))))


def _scaled(number: ir.Value, parts: Mapping[Part, ir.Value], coding: Coding) -> ir.Value:
    def product(*names: Part) -> ir.Value:
        return reduce(arith.mulf, (parts[name] for name in names if name in parts))

    if coding.bias:
        number = arith.addf(number, arith.constant(number.type, float(coding.bias)))
    if "zeros" in parts:
        number = arith.subf(number, parts["zeros"])
    number = arith.mulf(number, product("scales", "block_scales"))
    return arith.addf(number, product("offsets", "block_offsets")) if "offsets" in parts else number


def make_inline(tensor: ir.Value) -> ir.Value:
    INLINE.set(tensor.owner, True)
    return tensor


@dataclass(frozen=True)
class Expansion:
    """One element of an expansion."""

    generic: Generic
    index: Index

    @staticmethod
    def behind(read: Read, shapes: Shapes) -> Expansion | None:
        """The one that `read` shows, if only views and an inline narrowing lie between them."""
        op = producer(read.source)
        if op is None:
            return None
        if CODING.is_on(op):
            return Expansion(shapes.generic(op), read.index)
        if not INLINE.is_on(op) and (not is_view(op, shapes) or op.name == "tensor.pad"):
            return None
        inner = trace([read], lambda value: value != read.source, shapes)
        return Expansion.behind(next(inner), shapes)

    @cached_property
    def coding(self) -> Coding:
        return CODING.of(self.generic.op)

    @property
    def planes(self) -> list[Read]:
        """The bytes that hold its code."""
        return [self._read(place) for place in range(len(self.coding.planes))]

    @property
    def parts(self) -> dict[Part, Read]:
        places = enumerate(self.coding.parts, len(self.coding.planes))
        return {part: self._read(place) for place, part in places}

    def is_grouped_along(self, loop: Expr) -> bool:
        """Whether `loop` counts through whole runs of its coding, from the start of one."""
        others, run = list(self.index), self.coding.run
        start = others.pop(self.coding.axis) - loop
        is_whole = run >= _SHORTEST_RUN and start.content % run == 0
        return is_whole and not any(at.depends_on(loop) for at in (start, *others))

    def _read(self, place: int) -> Read:
        return Read(self.generic.operands[place], self.generic.index(place, self.index))
