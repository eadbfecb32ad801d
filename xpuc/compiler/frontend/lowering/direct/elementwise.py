"""Conversions, arithmetic and comparisons, with PyTorch's rules for promotion, signs and NaN."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.dialects import arith, cf, math

from xpuc.compiler.frontend.decompositions.rules import HALVES, aten
from xpuc.compiler.frontend.lowering.direct.builder import (
    Builder,
    broadcast_loops,
    example_of,
    lowers,
    shape_of,
)
from xpuc.compiler.frontend.sizes.symbols import expression_of

Binary: TypeAlias = Callable[[ir.Value, ir.Value], ir.Value]
_Float, _Int = arith.CmpFPredicate, arith.CmpIPredicate


@dataclass(frozen=True)
class _ByKind:
    """One operation in each kind of type. Bool counts as unsigned unless it has an entry of its own."""

    real: Binary | None
    signed: Binary
    unsigned: Binary
    boolean: Binary | None = None

    def pick(self, dtype: torch.dtype) -> Binary | None:
        if dtype.is_floating_point:
            return self.real
        if dtype == torch.bool and self.boolean:
            return self.boolean
        return self.signed if dtype.is_signed else self.unsigned


def _comparing(real: Any, signed: Any, unsigned: Any) -> _ByKind:
    return _ByKind(
        functools.partial(arith.cmpf, real),
        functools.partial(arith.cmpi, signed),
        functools.partial(arith.cmpi, unsigned),
    )


def _like(value: ir.Value, number: int) -> ir.Value:
    return arith.constant(value.type, float(number) if isinstance(value.type, ir.FloatType) else number)


def _equals(value: ir.Value, number: int) -> ir.Value:
    return arith.cmpi(_Int.eq, value, _like(value, number))


def _nonzero_divisor(divisor: ir.Value) -> ir.Value:
    """Dividing by zero would stop a CPU, so the fault is raised and the division goes on with 1."""
    cf.assert_(arith.cmpi(_Int.ne, divisor, _like(divisor, 0)), "integer division by zero")
    return arith.select(_equals(divisor, 0), _like(divisor, 1), divisor)


def _quotient(x: ir.Value, y: ir.Value) -> ir.Value:
    # The smallest integer over -1 stops a CPU too.
    negates = _equals(y, -1)
    quotient = arith.divsi(x, arith.select(negates, _like(y, 1), _nonzero_divisor(y)))
    return arith.select(negates, arith.subi(_like(x, 0), x), quotient)


def _fmod(x: ir.Value, y: ir.Value) -> ir.Value:
    return arith.subi(x, arith.muli(_quotient(x, y), y))


def _rounded_up(rest: ir.Value, y: ir.Value) -> ir.Value:
    """Whether a division towards zero that left `rest` ended above the true quotient."""
    if isinstance(y.type, ir.FloatType):
        differs, below = functools.partial(arith.cmpf, _Float.ONE), functools.partial(arith.cmpf, _Float.OLT)
    else:
        differs, below = functools.partial(arith.cmpi, _Int.ne), functools.partial(arith.cmpi, _Int.slt)
    zero = _like(y, 0)
    return arith.andi(differs(rest, zero), arith.xori(below(rest, zero), below(y, zero)))


def _floor_quotient(x: ir.Value, y: ir.Value) -> ir.Value:
    quotient = _quotient(x, y)
    return arith.select(_rounded_up(_fmod(x, y), y), arith.subi(quotient, _like(x, 1)), quotient)


def _remainder(x: ir.Value, y: ir.Value) -> ir.Value:
    rest, add = (
        (arith.remf(x, y), arith.addf) if isinstance(x.type, ir.FloatType) else (_fmod(x, y), arith.addi)
    )
    return arith.select(_rounded_up(rest, y), add(rest, y), rest)


def _unsigned_quotient(x: ir.Value, y: ir.Value) -> ir.Value:
    return arith.divui(x, _nonzero_divisor(y))


def _unsigned_remainder(x: ir.Value, y: ir.Value) -> ir.Value:
    return arith.remui(x, _nonzero_divisor(y))


def _logical_shift(shift: Binary, x: ir.Value, y: ir.Value) -> ir.Value:
    """A shift by the width or more gives 0 in PyTorch, and anything at all in SPIR-V."""
    return arith.select(arith.cmpi(_Int.ult, y, _like(y, y.type.width)), shift(x, y), _like(x, 0))


def _arithmetic_shift(x: ir.Value, y: ir.Value) -> ir.Value:
    return arith.shrsi(x, arith.minui(y, _like(y, y.type.width - 1)))


def _unsigned_power(x: ir.Value, y: ir.Value) -> ir.Value:
    wide = ir.IntegerType.get_signless(64)
    if x.type == wide:
        return math.ipowi(x, y)
    return arith.trunci(x.type, math.ipowi(arith.extui(wide, x), arith.extui(wide, y)))


_SHIFT_LEFT = functools.partial(_logical_shift, arith.shli)
_SHIFT_RIGHT = functools.partial(_logical_shift, arith.shrui)
_ARITHMETIC: dict[Any, _ByKind] = {
    aten.add: _ByKind(arith.addf, arith.addi, arith.addi, arith.ori),
    aten.sub: _ByKind(arith.subf, arith.subi, arith.subi),
    aten.mul: _ByKind(arith.mulf, arith.muli, arith.muli, arith.andi),
    aten.div: _ByKind(arith.divf, _quotient, _unsigned_quotient),
    aten.floor_divide: _ByKind(None, _floor_quotient, _unsigned_quotient),
    aten.fmod: _ByKind(arith.remf, _fmod, _unsigned_remainder),
    aten.remainder: _ByKind(_remainder, _remainder, _unsigned_remainder),
    aten.pow: _ByKind(math.powf, math.ipowi, _unsigned_power),
    aten.maximum: _ByKind(arith.maximumf, arith.maxsi, arith.maxui, arith.ori),
    aten.minimum: _ByKind(arith.minimumf, arith.minsi, arith.minui, arith.andi),
    aten.bitwise_and: _ByKind(None, arith.andi, arith.andi),
    aten.bitwise_or: _ByKind(None, arith.ori, arith.ori),
    aten.bitwise_xor: _ByKind(None, arith.xori, arith.xori),
    aten.bitwise_left_shift: _ByKind(None, _SHIFT_LEFT, _SHIFT_LEFT),
    aten.bitwise_right_shift: _ByKind(None, _arithmetic_shift, _SHIFT_RIGHT),
}
_ARITHMETIC |= {
    aten.__lshift__: _ARITHMETIC[aten.bitwise_left_shift],
    aten.__rshift__: _ARITHMETIC[aten.bitwise_right_shift],
}
_COMPARISONS: dict[Any, _ByKind] = {
    aten.eq: _comparing(_Float.OEQ, _Int.eq, _Int.eq),
    aten.ne: _comparing(_Float.UNE, _Int.ne, _Int.ne),
    aten.lt: _comparing(_Float.OLT, _Int.slt, _Int.ult),
    aten.le: _comparing(_Float.OLE, _Int.sle, _Int.ule),
    aten.gt: _comparing(_Float.OGT, _Int.sgt, _Int.ugt),
    aten.ge: _comparing(_Float.OGE, _Int.sge, _Int.uge),
}


def _binary_overloads(table: dict[Any, _ByKind]) -> list[Any]:
    names = ("default", "Tensor", "Scalar", "Tensor_Scalar", "Scalar_Tensor", "Tensor_Tensor")
    return [getattr(packet, name) for packet in table for name in names if name in packet.overloads()]


@lowers(*_binary_overloads(_ARITHMETIC))
def _arithmetic(b: Builder, node: fx.Node, x: Any, y: Any, alpha: Any = 1) -> ir.Value | None:
    return _binary(b, node, _ARITHMETIC[getattr(node.target, "overloadpacket", None)], x, y, alpha)


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(b: Builder, node: fx.Node, x: Any, y: Any, rounding_mode: str | None) -> ir.Value | None:
    """A decomposition rounds the quotients of floats."""
    return _binary(b, node, _ARITHMETIC[aten.floor_divide if rounding_mode == "floor" else aten.div], x, y)


def _binary(b: Builder, node: fx.Node, operation: _ByKind, x: Any, y: Any, alpha: Any = 1) -> ir.Value | None:
    common = example_of(node).dtype
    dtype = torch.float32 if common in HALVES else common
    combine, multiply = operation.pick(dtype), _ARITHMETIC[aten.mul].pick(dtype)
    if not combine or not multiply:
        return None
    # A tensor of integers is rounded to a half type on its way to float32. A lone number is not.
    operands = [(each, common if getattr(example_of(each), "ndim", 0) else dtype) for each in (x, y)]
    operands += [] if alpha == 1 else [(alpha, dtype)]

    def apply(*values: ir.Value) -> ir.Value:
        left, right, *factor = (
            _convert(b, value, given, dtype) for value, (_, given) in zip(values, operands, strict=True)
        )
        return combine(left, multiply(right, *factor) if factor else right)

    return _map_elements(b, node, operands, apply, dtype)


@lowers(*_binary_overloads(_COMPARISONS))
def _compare(b: Builder, node: fx.Node, x: Any, y: Any) -> ir.Value | None:
    dtype = torch.result_type(_of_same_kind(x), _of_same_kind(y))
    compare = _COMPARISONS[getattr(node.target, "overloadpacket", None)].pick(dtype)
    return compare and _map_elements(b, node, [(x, dtype), (y, dtype)], compare, torch.bool)


def _of_same_kind(operand: Any) -> Any:
    """Something that promotes as the operand does, without asking for a symbol's value."""
    example = example_of(operand)
    return (
        example.node.pytype(1)
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool)
        else example
    )


@lowers(aten.clamp.default, aten.clamp.Tensor)
def _clamp(b: Builder, node: fx.Node, x: fx.Node, min: Any = None, max: Any = None) -> ir.Value | None:
    dtype = example_of(node).dtype
    pairs = [
        (bound, packet) for bound, packet in ((min, aten.maximum), (max, aten.minimum)) if bound is not None
    ]

    def clamp(value: ir.Value, *bounds: ir.Value) -> ir.Value:
        for bound, (_, packet) in zip(bounds, pairs, strict=True):
            limit = _ARITHMETIC[packet].pick(dtype)
            value = limit and limit(value, bound)
        return value

    return _map_elements(b, node, [(x, dtype), *((bound, dtype) for bound, _ in pairs)], clamp, dtype)


@lowers(aten.where.self)
def _where(b: Builder, node: fx.Node, condition: fx.Node, x: fx.Node, y: fx.Node) -> ir.Value | None:
    dtype = example_of(node).dtype
    return _map_elements(b, node, [(condition, torch.bool), (x, dtype), (y, dtype)], arith.select, dtype)


@lowers(aten._to_copy.default, torch.ops.prims.convert_element_type.default)
def _to(b: Builder, node: fx.Node, x: Any, *_: Any, **__: Any) -> ir.Value | None:
    dtype = example_of(node).dtype
    if getattr(example_of(x), "dtype", None) == dtype:
        return b.tensor(x)
    return _map_elements(b, node, [(x, dtype)], lambda value: value, dtype)


@lowers(aten.scalar_tensor.default)
def _scalar_tensor(b: Builder, node: fx.Node, value: Any, **_: Any) -> ir.Value | None:
    return _to(b, node, value)


@lowers(aten.full.default, aten.full_like.default)
def _full(b: Builder, node: fx.Node, shape: Any, value: Any, **_: Any) -> ir.Value | None:
    return _to(b, node, value)


@lowers(aten.copy.default)
def _copy(
    b: Builder, node: fx.Node, target: fx.Node, source: Any, non_blocking: bool = False
) -> ir.Value | None:
    if isinstance(source, fx.Node) and shape_of(source) == shape_of(node):
        return _to(b, node, source)
    return _map_elements(
        b, node, [(source, example_of(node).dtype)], lambda value: value, example_of(node).dtype
    )


def _map_elements(
    b: Builder,
    node: fx.Node,
    operands: Sequence[tuple[Any, torch.dtype]],
    body: Callable[..., ir.Value],
    gives: torch.dtype,
) -> ir.Value | None:
    """Apply `body`, whose result has the dtype `gives`, to operands converted to the dtypes beside them."""
    examples = [example_of(node), *(example_of(operand) for operand, _ in operands)]
    if not all(map(_is_plain, examples)):
        return None
    shape, dtype = shape_of(node), example_of(node).dtype
    is_tensor = [isinstance(example, torch.Tensor) for example in examples[1:]]
    tensors = [pair for pair, wanted in zip(operands, is_tensor, strict=True) if wanted]
    numbers = [_number(b, *pair) for pair, wanted in zip(operands, is_tensor, strict=True) if not wanted]

    def convert_and_apply(*elements: ir.Value) -> ir.Value:
        loaded = (
            _convert(b, e, example_of(x).dtype, to) for e, (x, to) in zip(elements, tensors, strict=False)
        )
        given = iter(numbers)
        return _convert(b, body(*(next(loaded if wanted else given) for wanted in is_tensor)), gives, dtype)

    inputs = [(b.tensor(x), broadcast_loops(shape_of(x), shape)) for x, _ in tensors]
    output = (b.empty(shape, b.element(dtype)), range(len(shape)))
    return b.generic([*inputs, output], len(shape), convert_and_apply)


def _is_plain(example: Any) -> bool:
    if isinstance(example, torch.Tensor):
        return not example.is_complex() and (example.itemsize > 1 or not example.is_floating_point())
    return isinstance(example, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def _number(b: Builder, operand: Any, dtype: torch.dtype) -> ir.Value:
    number = example_of(operand)
    if isinstance(number, torch.SymInt):
        return _convert(b, b.number(expression_of(number)), torch.int64, dtype)
    if isinstance(number, torch.SymBool):
        return _convert(b, b.truth(expression_of(number)), torch.bool, dtype)
    if isinstance(number, torch.SymFloat):
        return _convert(b, b.real(expression_of(number)), torch.float64, dtype)
    element = b.element(dtype)
    if dtype.is_floating_point:
        return arith.constant(element, float(number))
    half_range = 2 ** (element.width - 1)
    whole = int(bool(number) if dtype == torch.bool else number)
    return arith.constant(element, (whole + half_range) % (2 * half_range) - half_range)


def _convert(b: Builder, value: ir.Value, source: torch.dtype, target: torch.dtype) -> ir.Value:
    element = b.element(target)
    if value.type == element:
        return value
    if target == torch.bool:
        differs = _COMPARISONS[aten.ne].pick(source)
        return differs and differs(value, _like(value, 0))
    if source.is_floating_point and target.is_floating_point:
        if source in HALVES and target in HALVES:
            return arith.truncf(element, arith.extf(ir.F32Type.get(), value))
        return (arith.extf if element.width > value.type.width else arith.truncf)(element, value)
    if target.is_floating_point:
        return (arith.sitofp if source.is_signed else arith.uitofp)(element, value)
    if source.is_floating_point:
        # PyTorch goes through a wider integer, so a number out of a narrow type's range wraps.
        if element.width < 32:
            return arith.trunci(element, arith.fptosi(b.element(torch.int32), value))
        return (arith.fptosi if target.is_signed else arith.fptoui)(element, value)
    if element.width < value.type.width:
        return arith.trunci(element, value)
    return (arith.extsi if source.is_signed else arith.extui)(element, value)


# Operators that see a float's bits and not its value.


@lowers(aten.copysign.Tensor, aten.copysign.Scalar)
def _copy_sign(b: Builder, node: fx.Node, x: fx.Node, sign: fx.Node | float) -> ir.Value | None:
    dtype = example_of(node).dtype
    return _map_elements(b, node, [(x, dtype), (sign, dtype)], math.copysign, dtype)


@lowers(aten.view.dtype)
def _reinterpret(b: Builder, node: fx.Node, x: fx.Node, dtype: torch.dtype) -> ir.Value | None:
    """Between types of one width. A decomposition brings the other cases to that."""
    source, element = example_of(x).dtype, b.element(dtype)
    if source.itemsize != dtype.itemsize:
        return None
    if b.element(source) == element:
        return b.tensor(x)
    if torch.bool in (source, dtype):
        return _map_elements(b, node, [(x, dtype)], lambda value: value, dtype)
    return _map_elements(b, node, [(x, source)], lambda value: arith.bitcast(element, value), dtype)


# torch-mlir lacks `erfc`, and `1 - erf` would lose its tail.


@lowers(aten.erfc.default)
def _erfc(b: Builder, node: fx.Node, x: fx.Node) -> ir.Value:
    loops, output = range(len(shape_of(x))), b.empty(shape_of(x), b.type_of(x).element_type)
    return b.generic([(b.tensor(x), loops), (output, loops)], len(loops), lambda value, _: math.erfc(value))
