"""Size expressions: extents, byte counts and grids that depend on a call's symbolic dimensions.

An expression is data: an integer, a symbol's name, or a tuple of an operator and its operands, such as
`("*", 4, "batch", ("+", "tokens", 1))`. Where a model rounds a float to get a size, the one operand of that
rounding is an expression in float64, such as `("floor", ("fdiv", "height", 3))`. So are the two operands of a
comparison, which makes 0 or 1.
"""

import contextlib
import functools
import math
import operator
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from xpuc.format.schema import custom_type
from xpuc.support.errors import XpucError

if TYPE_CHECKING:
    Size: TypeAlias = "int | str | tuple[Size, ...]"
    Number: TypeAlias = Size
    """A size, or an expression in float64."""
else:
    Size = custom_type("Size", lambda data: _decode(data)[0])
    Number = custom_type("Number", lambda data: _decode_float(data))

Symbols: TypeAlias = dict[str, Any]
"""Their values: ints, and floats for those that stand only where a float64 does."""

DEVICE_LANES = "device.lanes"
"""A name that a launch's scalars may use besides the symbols: how many float32 a vector register holds."""

_OPERATORS: dict[str, Callable[[Sequence[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "//": lambda operands: operands[0] // operands[1],
    "%": lambda operands: operands[0] % operands[1],
    "min": min,
    "max": max,
}
ROUNDINGS: dict[str, Callable[[float], int]] = {
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
}
COMPARISONS: dict[str, Callable[[float, float], bool]] = {"fless": operator.lt, "fequal": operator.eq}
FLOAT_OPERATORS: dict[str, Callable[[float, float], float]] = {
    "fadd": operator.add,
    "fmul": operator.mul,
    "fdiv": operator.truediv,
    "fmin": min,
    "fmax": max,
    "pow": math.pow,
    "ldexp": lambda mantissa, exponent: math.ldexp(mantissa, int(exponent)),
}

INT64 = range(-(2**63), 2**63)
LONG_INTEGER = re.compile(rb"[0-9]{19}")
"""JSON without a match has no integer beyond int64."""

_SYMBOL_BITS, _ROUNDED_BITS = 32, 64
"""The most that a symbol and a rounded float have."""
_MOST_BITS = 960
"""Whatever its symbols are, a size from a file stays quick to compute and within the range of a float."""
_INFIX = {"fadd": "+", "fmul": "*", "fdiv": "/", "pow": "**", "fless": "<", "fequal": "=="}


class UndefinedSizeError(XpucError, ZeroDivisionError):
    """A size has no value for these symbols: it divides by zero, or rounds an infinity or a NaN."""


def evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    if isinstance(size, str):
        return symbols[size]
    name, *operands = size
    try:
        if name in _OPERATORS:
            return _OPERATORS[name]([evaluate(operand, symbols) for operand in operands])
        if name in COMPARISONS:
            return int(COMPARISONS[name](*(_evaluate_float(operand, symbols) for operand in operands)))
        rounded = _round(str(name), operands[0], tuple(symbols.items()))
        if rounded in INT64:
            return rounded
    except ZeroDivisionError:
        raise UndefinedSizeError(f"the model's size {format_size(size)} divides by zero") from None
    except (OverflowError, ValueError):
        pass
    raise UndefinedSizeError(f"the model's size {format_size(size)} is too large, or not a number")


class SizeValues(dict[Size, int]):
    """Evaluates each size once. The launches of a program repeat few."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self.symbols = symbols

    def __missing__(self, size: Size) -> int:
        value = self[size] = evaluate(size, self.symbols)
        return value


def evaluate_number(number: Number, symbols: Mapping[str, int]) -> int | float:
    if not is_float(number):
        return evaluate(number, symbols)
    try:
        return _evaluate_float(number, symbols)
    except (ArithmeticError, ValueError) as error:
        raise UndefinedSizeError(f"the model's float {format_size(number)} has no value: {error}") from None


def is_float(number: Number) -> bool:
    """Whether its outermost operator is one of float64."""
    return isinstance(number, tuple) and number[0] in FLOAT_OPERATORS


@functools.lru_cache(256)
def _round(rounding: str, size: Size, symbols: tuple[tuple[str, int], ...]) -> int:
    """Kept, since a program may repeat a long one in the size of every buffer and launch."""
    return ROUNDINGS[rounding](_evaluate_float(size, dict(symbols)))


def _evaluate_float(size: Size, symbols: Mapping[str, int]) -> float:
    if isinstance(size, tuple) and size[0] in FLOAT_OPERATORS:
        return FLOAT_OPERATORS[str(size[0])](*(_evaluate_float(operand, symbols) for operand in size[1:]))
    return float(evaluate(size, symbols))


def evaluate_or_zero(size: Size, symbols: Mapping[str, int]) -> int:
    """For symbols at their bounds, where a size may be undefined because the checks allow no such call.

    A symbol without a value, as one that depends on the data is before a call, counts as 0.
    """
    try:
        return evaluate(size, {name: symbols.get(name, 0) for name in symbols_in(size)})
    except UndefinedSizeError:
        return 0


def symbols_in(size: Size) -> set[str]:
    if isinstance(size, int):
        return set()
    if isinstance(size, str):
        return {size}
    return {name for operand in size[1:] for name in symbols_in(operand)}


def integers_in(number: Number) -> set[str]:
    """The symbols that stand where a float64 may not, if the whole must be a size."""
    if not isinstance(number, tuple):
        return symbols_in(number)
    operands = [each for each in number[1:] if number[0] in _OPERATORS or not isinstance(each, str)]
    return {name for operand in operands for name in integers_in(operand)}


def format_size(size: Size) -> str:
    """The expression as a person would write it."""
    if not isinstance(size, tuple):
        return str(size)
    name, *operands = size
    if name == "ldexp" and not symbols_in(size):
        with contextlib.suppress(OverflowError, UndefinedSizeError):
            return str(_evaluate_float(size, {}))
    sign = _INFIX.get(str(name), str(name))
    if sign.isalpha():
        return f"{sign}({', '.join(map(format_size, operands))})"
    terms = [f"({format_size(term)})" if _is_compound(term) else format_size(term) for term in operands]
    return f" {sign} ".join(terms)


def _is_compound(size: Size) -> bool:
    return isinstance(size, tuple) and size[0] != "ldexp"


def with_int64_constants(node: Any) -> Any:
    """A copy of a manifest's JSON in which each constant size beyond int64 is an expression."""
    match node:
        case int() if node not in INT64 and node.bit_length() <= _MOST_BITS:
            high, low = divmod(node, 2**62)
            return ["+", ["*", with_int64_constants(high), 2**62], low]
        case list():
            return list(map(with_int64_constants, node))
        case {"kind": "constant"} | {"upper": int()}:
            return node
        case dict():
            others = ("options", "keys")
            return {key: item if key in others else with_int64_constants(item) for key, item in node.items()}
    return node


def _decode(data: Any) -> tuple[Size, float]:
    """The expression that a piece of JSON stands for, and a bound on the bits of its value."""
    size: Size
    bits: float
    match data:
        case str():
            return data, _SYMBOL_BITS
        case int() if not isinstance(data, bool) and data in INT64:
            size, bits = data, data.bit_length()
        case [str(name), operand] if name in ROUNDINGS:
            size, bits = (name, _decode_float(operand)), _ROUNDED_BITS
        case [str(name), left, right] if name in COMPARISONS:
            size, bits = (name, _decode_float(left), _decode_float(right)), 1
        case [str(name), _, *others] if name in _OPERATORS and (name not in ("//", "%") or len(others) == 1):
            operands, widths = zip(*map(_decode, data[1:]), strict=True)
            size = (name, *operands)
            bits = sum(widths) if name == "*" else max(widths) + (name == "+") * math.log2(len(widths))
        case _:
            raise ValueError(f"a size cannot be {reprlib.repr(data)}")
    if bits > _MOST_BITS:
        raise ValueError(f"the size could exceed 2**{_MOST_BITS}")
    return size, bits


def _decode_float(data: Any) -> Size:
    match data:
        case [str(name), left, right] if name in FLOAT_OPERATORS:
            return name, _decode_float(left), _decode_float(right)
    return _decode(data)[0]
