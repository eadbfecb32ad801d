"""Size expressions as C, over the checked arithmetic of `runtime/program.h`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import reduce

from xpuc.format.manifest import Check, Instruction, Let, Read, walk
from xpuc.format.sizes import (
    DEVICE_LANES,
    INT64,
    Number,
    Size,
    UndefinedSizeError,
    evaluate,
    is_float,
    symbols_in,
)
from xpuc.tools.export import syntax

_FOLDS = {
    "+": "add(e, {}, {})",
    "*": "multiply(e, {}, {})",
    "//": "divide(e, {}, {})",
    "%": "modulo(e, {}, {})",
    "min": "smaller({}, {})",
    "max": "larger({}, {})",
}
_ON_REALS = {
    "trunc": "to_size(e, trunc({}))",
    "floor": "to_size(e, floor({}))",
    "ceil": "to_size(e, ceil({}))",
    "round": "to_size(e, nearbyint({}))",
    "fless": "real_less({}, {})",
    "fequal": "real_equal({}, {})",
    "fadd": "({} + {})",
    "fmul": "real_multiply({}, {})",
    "fdiv": "real_divide(e, {}, {})",
    "fmin": "real_min({}, {})",
    "fmax": "real_max({}, {})",
    "pow": "real_power(e, {}, {})",
    "ldexp": "real_scale(e, {}, {})",
}


def constant_of(size: Size) -> int | None:
    """Its value, if it has one in int64 whatever the symbols are."""
    if not symbols_in(size):
        with suppress(UndefinedSizeError):
            return value if (value := evaluate(size, {})) in INT64 else None
    return None


def substituted(size: Size, name: str, value: int) -> Size:
    if isinstance(size, tuple):
        return (size[0], *(substituted(operand, name, value) for operand in size[1:]))
    return value if size == name else size


def real_symbols(instructions: Iterable[Instruction]) -> set[str]:
    """Those that some instruction sets to a float64."""
    every = list(walk(instructions))
    lets = [each for each in every if isinstance(each, Let)]
    reals = {each.symbol for each in every if isinstance(each, Read) and "float" in each.dtype}
    while more := {each.symbol for each in lets if is_float(each.value) or each.value in reals} - reals:
        reals |= more
    return reals


class Scope:
    """A program's symbols, as members of a struct that `s` points to. The executor is `e`."""

    def __init__(self, members: Mapping[str, str], reals: set[str]) -> None:
        self._members, self.reals = members, reals

    def symbol(self, name: str) -> str:
        return "e->info.lanes" if name == DEVICE_LANES else f"s->{self._members[name]}"

    def size(self, size: Size) -> str:
        if (value := constant_of(size)) is not None:
            return syntax.integer(value)
        if not isinstance(size, tuple):
            return self.symbol(str(size))
        name, *operands = size
        if name in _FOLDS:
            return reduce(_FOLDS[str(name)].format, map(self.size, operands))
        return _ON_REALS[str(name)].format(*map(self.real, operands))

    def real(self, number: Number) -> str:
        if isinstance(number, tuple) and is_float(number):
            return _ON_REALS[str(number[0])].format(*map(self.real, number[1:]))
        return self.symbol(str(number)) if number in self.reals else f"(double){self.size(number)}"

    def condition(self, check: Check) -> str:
        return f"compare({self.size(check.left)}, {self.size(check.right)}) {check.relation} 0"

    def failure(self, status: str, before: str, names: Iterable[str] = (), after: str = "") -> str:
        """A call of `fail`, whose message has the values of some symbols between two texts."""
        names = list(names)
        values = ", ".join(
            f"{name.replace('%', '%%')} = {'%g' if name in self.reals else '%lld'}" for name in names
        )
        format = before.replace("%", "%%") + values + after.replace("%", "%%")
        arguments = [status, syntax.string(format or "a check failed"), *map(self.symbol, names)]
        return f"fail({', '.join(arguments)})"
