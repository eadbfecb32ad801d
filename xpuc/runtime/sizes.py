"""Size expressions: extents, byte counts and grids that depend on a call's symbolic dimensions.

An expression is data: an integer, a symbol's name, or a tuple of an operator and its operands, such as
`("*", 4, "batch", ("+", "tokens", 1))`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from xpuc.runtime.errors import XpucError

Size: TypeAlias = "int | str | tuple[Size, ...]"

DEVICE_LANES = "device.lanes"
"""A name that a launch's scalars may use besides the symbols: how many float32 a vector register holds."""

OPERATORS: dict[str, Callable[[Sequence[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "//": lambda operands: operands[0] // operands[1],
    "%": lambda operands: operands[0] % operands[1],
    "min": min,
    "max": max,
}


class _DivisionByZeroError(XpucError, ZeroDivisionError):
    """For users where nothing catches it, and for callers that can say more."""


def evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    if isinstance(size, str):
        return symbols[size]
    operator, *operands = size
    values = [evaluate(operand, symbols) for operand in operands]
    try:
        return OPERATORS[str(operator)](values)
    except ZeroDivisionError:
        raise _DivisionByZeroError(f"the model's size {format_size(size)} divides by zero") from None


def symbols_in(size: Size) -> set[str]:
    if isinstance(size, int):
        return set()
    if isinstance(size, str):
        return {size}
    return {name for operand in size[1:] for name in symbols_in(operand)}


def format_size(size: Size) -> str:
    """The expression as a person would write it."""
    if not isinstance(size, tuple):
        return str(size)
    operator, *operands = size
    if operator in ("min", "max"):
        return f"{operator}({', '.join(map(format_size, operands))})"
    terms = [f"({format_size(term)})" if isinstance(term, tuple) else str(term) for term in operands]
    return f" {operator} ".join(terms)
