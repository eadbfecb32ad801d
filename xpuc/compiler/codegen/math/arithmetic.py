"""The `arith` and `math` ops of a linalg body, on scalars and vectors alike.

Each has MLIR's meaning, and PyTorch's where MLIR leaves the result open. As in PyTorch, the maximum or
minimum of two zeros may have the sign of either.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from torch_mlir import ir

from xpuc.compiler.codegen.math import floats, functions, integers
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.ir.ops import producer

Operation: TypeAlias = Callable[..., Value]

_ELEMENTS = {"i1", "i8", "i16", "i32", "i64", "index", "bf16", "f16", "f32", "f64"}


def _convert(value: Value, element: str, *, unsigned: bool = False) -> Value:
    """Unlike in `Value.to`, an i1 is an integer of one bit: the lowest of a wider one, and -1 if signed."""
    source, target = value.type, Type(element)
    if source.element == element:
        return value
    if source.bits == 1 and not unsigned:
        return (-value.to("i32")).to(element)
    if source.is_float and not target.is_float and target.bits < 32:
        # PyTorch wraps a float that a narrow integer cannot hold.
        value = value.to("i32")
    return (value & 1 if target.bits == 1 else value).to(element, unsigned=unsigned)


def _with_bools(operation: Operation, *, unsigned: bool = False) -> Operation:
    """SPIR-V has no arithmetic on bools, so they go through int32."""

    def apply(*operands: Value) -> Value:
        if operands[0].type.bits > 1:
            return operation(*operands)
        return _convert(operation(*(_convert(each, "i32", unsigned=unsigned) for each in operands)), "i1")

    return apply


def _comparison(instruction: str) -> Operation:
    def compare(a: Value, b: Value) -> Value:
        return a.apply(instruction, b, element="i1")

    return compare


def _constant(truth: bool) -> Operation:
    def compare(a: Value, b: Value) -> Value:
        return a.k.constant(truth, Type("i1", max(a.type.lanes, b.type.lanes)))

    return compare


def _unordered(a: Value, b: Value) -> Value:
    return a.is_nan() | b.is_nan()


def _ordered(a: Value, b: Value) -> Value:
    return ~_unordered(a, b)


def _power_of_integer(base: Value, exponent: Value) -> Value:
    """PyTorch too converts the exponent first."""
    return functions.call("pow", base, _convert(exponent, base.type.element))


_SIGNED: dict[str, Operation] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": integers.divide,
    "arith.remsi": integers.remainder,
    "arith.floordivsi": integers.floor_divide,
    "arith.ceildivsi": integers.ceil_divide,
    "arith.maxsi": integers.maximum,
    "arith.minsi": integers.minimum,
    "arith.shrsi": integers.shift_right,
    "math.absi": integers.absolute,
    "math.ipowi": integers.power,
}

_UNSIGNED: dict[str, Operation] = {
    "arith.divui": integers.unsigned_divide,
    "arith.remui": integers.unsigned_remainder,
    "arith.ceildivui": integers.unsigned_ceil_divide,
    "arith.maxui": integers.unsigned_maximum,
    "arith.minui": integers.unsigned_minimum,
    "arith.shli": integers.shift_left,
    "arith.shrui": integers.unsigned_shift_right,
    "math.ctpop": integers.count_ones,
}

TRANSCENDENTAL: dict[str, Operation] = {
    **{f"math.{name}": partial(functions.call, name) for name in functions.NAMES if name != "pow"},
    "math.powf": partial(functions.call, "pow"),
    "math.fpowi": _power_of_integer,
}

OPERATIONS: dict[str, Operation] = {
    **{name: _with_bools(operation) for name, operation in _SIGNED.items()},
    **{name: _with_bools(operation, unsigned=True) for name, operation in _UNSIGNED.items()},
    **TRANSCENDENTAL,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "math.ctlz": integers.count_leading_zeros,
    "math.cttz": integers.count_trailing_zeros,
    "arith.select": Value.select,
    "arith.addf": operator.add,
    "arith.subf": operator.sub,
    "arith.mulf": operator.mul,
    "arith.negf": operator.neg,
    "arith.divf": floats.divide,
    "arith.remf": floats.remainder,
    "arith.maximumf": floats.maximum,
    "arith.minimumf": floats.minimum,
    "arith.maxnumf": floats.maximum_number,
    "arith.minnumf": floats.minimum_number,
    "math.clampf": floats.clamp,
    "math.absf": operator.abs,
    "math.copysign": floats.copy_sign,
    "math.fma": Value.fma,
    "math.floor": floats.floor,
    "math.ceil": floats.ceil,
    "math.trunc": floats.truncate,
    "math.round": floats.round_away,
    "math.roundeven": floats.round_to_even,
    "math.sqrt": floats.sqrt,
    "math.rsqrt": floats.reciprocal_sqrt,
    "math.isnan": Value.is_nan,
    "math.isinf": floats.is_infinite,
    "math.isfinite": floats.is_finite,
    "math.isnormal": floats.is_normal,
}
"""The ops that need neither an attribute nor the type of their result."""

_CASTS: dict[str, Callable[[Value, str], Value]] = {
    "arith.bitcast": Value.bitcast,
    **{
        f"arith.{name}": _convert
        for name in ("extf", "truncf", "convertf", "extsi", "trunci", "sitofp", "fptosi", "index_cast")
    },
    **{
        f"arith.{name}": partial(_convert, unsigned=True)
        for name in ("extui", "uitofp", "fptoui", "index_castui")
    },
}

_INTEGER_ORDERS = ("LessThan", "LessThanEqual", "GreaterThan", "GreaterThanEqual")
_FLOAT_ORDERS = ("Equal", "GreaterThan", "GreaterThanEqual", "LessThan", "LessThanEqual", "NotEqual")

# Each list is in the order in which MLIR numbers the predicates.
_COMPARISONS: dict[str, list[Operation]] = {
    "arith.cmpi": [
        Value.equals,
        _with_bools(_comparison("INotEqual")),
        *map(_with_bools, (operator.lt, operator.le, operator.gt, operator.ge)),
        *(_with_bools(_comparison(f"U{order}"), unsigned=True) for order in _INTEGER_ORDERS),
    ],
    "arith.cmpf": [
        _constant(False),
        *(_comparison(f"FOrd{order}") for order in _FLOAT_ORDERS),
        _ordered,
        *(_comparison(f"FUnord{order}") for order in _FLOAT_ORDERS),
        _unordered,
        _constant(True),
    ],
}


def supports(op: ir.Operation) -> bool:
    """Whether `emit` takes `op`."""
    elements = {str(value.type) for value in (*op.operands, *op.results)}
    return elements <= _ELEMENTS and any(op.name in table for table in (OPERATIONS, _CASTS, _COMPARISONS))


def emit(op: ir.Operation, operands: Sequence[Value]) -> Value:
    """The result of `op`, with as many lanes as its widest operand."""
    if op.name in _CASTS:
        return _CASTS[op.name](operands[0], Type.of(op.results[0].type).element)
    if op.name in _COMPARISONS:
        predicate: int = ir.IntegerAttr(op.attributes["predicate"]).value
        return _COMPARISONS[op.name][predicate](*operands)
    if op.name == "arith.divf" and _is_approximate(op.operands[1]):
        return floats.divide_roughly(*operands)
    return OPERATIONS[op.name](*operands)


def _is_approximate(value: ir.Value) -> bool:
    """As a sigmoid's divisor is. Rounding such a quotient correctly would cost more than all the rest."""
    op = producer(value)
    if op is not None and op.name == "arith.addf":
        return any(map(_is_approximate, op.operands))
    return op is not None and op.name == "math.exp"
