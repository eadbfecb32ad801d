"""Export's symbolic sizes, as the manifest's symbols and size expressions."""

import contextlib
import functools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from xpuc.compiler.frontend.sizes.assumptions import exact_quotient
from xpuc.compiler.frontend.sizes.ranges import Range, noted_empty_axes, noted_ranges
from xpuc.compiler.frontend.tracing.host import DataSymbol
from xpuc.compiler.frontend.tracing.trace import user_inputs
from xpuc.format.manifest import Symbol
from xpuc.format.sizes import Size, format_size
from xpuc.support.errors import XpucError

_OPERATORS = (
    (sympy.Add, "+"),
    (sympy.Mul, "*"),
    (functions.FloorDiv, "//"),
    ((functions.Mod, functions.PythonMod, sympy.Mod), "%"),
    ((functions.Min, sympy.Min), "min"),
    ((functions.Max, sympy.Max), "max"),
)
_ROUNDINGS = (
    (functions.TruncToInt, "trunc"),
    ((functions.FloorToInt, sympy.floor), "floor"),
    ((functions.CeilToInt, sympy.ceiling), "ceil"),
    (functions.RoundToInt, "round"),
)
_FLOAT_OPERATORS = (
    (sympy.Add, "fadd"),
    (sympy.Mul, "fmul"),
    ((functions.FloatTrueDiv, functions.IntTrueDiv), "fdiv"),
    ((functions.FloatPow, sympy.Pow), "pow"),
    ((functions.Min, sympy.Min), "fmin"),
    ((functions.Max, sympy.Max), "fmax"),
)
_RESERVED = re.compile(r"d\d+")
"""The passes' names for loops, which they keep in one table with the symbols."""
_LARGEST_BOUND = 2**62
_MANTISSA_BITS, _LARGEST_EXPONENT = 53, 1023


class InexpressibleSize(Exception):
    """A size that the manifest's arithmetic on the inputs' extents does not give."""


@contextlib.contextmanager
def refusing_the_inexpressible() -> Iterator[None]:
    try:
        yield
    except InexpressibleSize as error:
        raise XpucError(
            f"the model holds only for sizes that meet a condition which cannot be checked: {error}",
            "make those dimensions static; sizes that are worked out with +, *, // and % can be checked",
        ) from None


def expression_of(value: Any) -> sympy.Expr:
    symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.expr if symbolic else sympy.sympify(value)


class Symbols:
    """Names for the symbols in a program's inputs, and for those that its trace takes from data."""

    def __init__(
        self, program: ExportedProgram, declared: Collection[str] = (), data: Sequence[DataSymbol] = ()
    ) -> None:
        """`declared` has the sizes that the user gave a lower bound, as export spells them."""
        self._ranges = program.range_constraints
        self._names: dict[sympy.Symbol, str] = {}
        self._declared: set[sympy.Symbol] = set()
        self._asked: dict[str, list[Range]] = {}
        extents = {
            (name, axis): extent
            for name, example in user_inputs(program).items()
            for axis, extent in enumerate(getattr(example, "shape", ()))
        }
        self._may_be_zero = {expression_of(extents[place]) for place in noted_empty_axes(program)}
        noted = {place: each for place, each in noted_ranges(program).items() if _is_symbol(extents[place])}
        for place, asked in noted.items():
            if asked.name:
                self._names.setdefault(expression_of(extents[place]), _unreserved(asked.name))
        for (name, axis), extent in extents.items():
            for symbol in sorted(expression_of(extent).free_symbols - set(self._names), key=str):
                shape_env = extent.node.shape_env
                sources = [source.name for source in shape_env.var_to_sources.get(symbol, ())]
                given = _given_name(symbol, sources, shape_env)
                self._add(symbol, given or f"{name}_dim{axis}")
                # A `Dim` that is an extent itself keeps its bounds as they were declared.
                from_file = not sources and symbol in self._ranges and _has_declared_top(program, symbol)
                if ((given or from_file) and expression_of(extent) == symbol) or set(sources) & set(declared):
                    self._declared.add(symbol)
        for place, asked in noted.items():
            self._asked.setdefault(self._names[expression_of(extents[place])], []).append(asked)
            if asked.lower in (0, 1):
                self._declared.discard(expression_of(extents[place]))
        self.from_data = {
            self._unused(f"{'x' if each.is_float else 'n'}{number}"): each for number, each in enumerate(data)
        }
        self._data_names = {each: name for name, own in self.from_data.items() for each in own.spellings}

    def name(self, symbol: sympy.Symbol) -> str:
        if (name := self._names.get(symbol) or self._data_names.get(symbol)) is None:
            raise InexpressibleSize(str(symbol))
        return name

    def _add(self, symbol: sympy.Symbol, name: str) -> None:
        self._names[symbol] = self._unused(_unreserved(name))

    def _unused(self, name: str) -> str:
        return self._unused(f"{name}_") if name in self._names.values() else name

    def bounds(self) -> tuple[Symbol, ...]:
        return tuple(map(self._bounds, dict.fromkeys(self._names.values())))

    def _bounds(self, name: str) -> Symbol:
        known = _narrowest(name, [self._known(symbol) for symbol in self._named(name)])
        asked = self._asked.get(name, [])
        for each in asked:
            above = each.upper and known.upper and each.upper > known.upper
            if each.required and (above or (each.lower is not None and each.lower < known.lower)):
                raise XpucError(
                    f"the range {each} is wider than the model allows, which is {known}",
                    f"give {Range(each.name, max(known.lower, each.lower or 1), known.upper or each.upper)}",
                )
        return _narrowest(name, [known, *asked])

    def _known(self, symbol: sympy.Symbol) -> Range:
        known = self._ranges.get(symbol)
        lower = int(known.lower) if known is not None and known.lower > 1 else 1
        # Export takes every size to be at least 2, and reports that as the bound where none was declared.
        if lower == 2 and symbol not in self._declared:
            lower = 1
        if symbol in self._may_be_zero and lower == 1:
            lower = 0
        bounded = known is not None and known.upper < _LARGEST_BOUND
        return Range(None, lower, int(known.upper) if bounded else None)

    def _named(self, name: str) -> list[sympy.Symbol]:
        return [symbol for symbol, each in self._names.items() if each == name]

    def sums(self) -> Iterator[tuple[str, Size]]:
        """The symbols that were declared as a sum of others, unless the model has fixed one of those."""
        for name, asked in self._asked.items():
            for terms in dict.fromkeys(each.terms for each in asked if each.terms):
                if all(isinstance(term, int) or term in self._names.values() for term in terms):
                    yield name, ("+", *terms)

    def is_required(self, symbol: sympy.Symbol) -> bool:
        """Whether the user asked for its range, rather than leaving it to the model."""
        return (
            any(each.required for each in self._asked.get(self._names[symbol], ()))
            or symbol in self._declared
        )

    def must_allow_one(self, name: str) -> bool:
        """Whether the user wrote 1 as its lower bound, rather than leaving the bound out."""
        if name in self._asked:
            return any(each.required and each.lower == 1 for each in self._asked[name])
        return any(getattr(self._ranges.get(symbol), "lower", 0) == 1 for symbol in self._named(name))

    def are_named(self, expression: sympy.Basic) -> bool:
        """Export also has symbols for strides, and for the tensors that its examples were views of."""
        return all(symbol in self._names for symbol in expression.free_symbols)

    def may_be_one(self, expression: sympy.Basic) -> list[sympy.Symbol]:
        """Those of its symbols whose range starts at 1."""
        named = (symbol for symbol in self._names if symbol in expression.free_symbols)
        return [symbol for symbol in named if self._bounds(self._names[symbol]).lower <= 1]

    def imply(self, condition: sympy.Basic, least: int = 1) -> bool:
        """Whether the condition is sure to hold within the bounds, where no symbol is below `least`."""
        ranges = {}
        for symbol in condition.free_symbols:
            bounds = self._bounds(self._names[symbol])
            upper = int_oo if bounds.upper is None else bounds.upper
            ranges[symbol] = ValueRanges(min(max(bounds.lower, least), upper), upper)
        return _holds(condition, ranges)

    def shape(self, tensor: torch.Tensor) -> tuple[Size, ...]:
        return tuple(self.size(expression_of(extent)) for extent in tensor.shape)

    def size(self, expression: sympy.Expr) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return self.name(expression)
        if isinstance(expression, sympy.Piecewise):
            (first, condition), *others = expression.args
            holds, rest = self.truth(condition), self.size(sympy.Piecewise(*others))
            return ("+", ("*", holds, self.size(first)), ("*", _negated(holds), rest))
        if isinstance(expression, sympy.Abs):
            return ("max", self.size(expression.args[0]), self.size(-expression.args[0]))
        for kinds, operator in _OPERATORS:
            if isinstance(expression, kinds) and not expression.atoms(sympy.Rational) - expression.atoms(
                sympy.Integer
            ):
                return (operator, *map(self.size, expression.args))
        if isinstance(expression, sympy.Pow | functions.PowByNatural):
            base, exponent = expression.args
            if exponent.is_Integer and exponent > 0:
                return ("*", *[self.size(base)] * int(exponent))
        for kinds, rounding in _ROUNDINGS:
            if isinstance(expression, kinds):
                return self.rounded(rounding, expression.args[0])
        raise InexpressibleSize(str(expression))

    def rounded(self, rounding: str, real: sympy.Expr) -> Size:
        """In integers where that gives the same as float64, since the passes can reason about those."""
        if (quotient := exact_quotient(real)) and quotient[1].is_positive:
            numerator, denominator = quotient
            if denominator == 1:
                return self.size(numerator)
            if rounding == "ceil":
                return ("//", self.size(numerator + denominator - 1), self.size(denominator))
            if rounding == "floor" or (rounding == "trunc" and numerator.is_nonnegative):
                return ("//", self.size(numerator), self.size(denominator))
        return (rounding, self.real(real))

    def real(self, expression: sympy.Expr) -> Size:
        """The operand of a rounding."""
        if expression.is_Number and expression.is_finite and not expression.is_Integer:
            mantissa, exponent = math.frexp(expression)
            return ("ldexp", int(mantissa * 2**_MANTISSA_BITS), exponent - _MANTISSA_BITS)
        if expression.is_integer or expression.is_Symbol:
            return self.size(expression)
        if expression in (sympy.oo, -sympy.oo):
            return ("fmul", ("ldexp", int(sympy.sign(expression)), _LARGEST_EXPONENT), 2)
        if isinstance(expression, sympy.Abs):
            return ("fmax", self.real(expression.args[0]), self.real(-expression.args[0]))
        if isinstance(expression, functions.ToFloat):
            return self.real(expression.args[0])
        if isinstance(expression, functions.OpaqueUnaryFn_sqrt):
            return ("pow", self.real(expression.args[0]), self.real(sympy.Float(0.5)))
        for kinds, operator in _FLOAT_OPERATORS:
            if isinstance(expression, kinds):
                return functools.reduce(lambda a, b: (operator, a, b), map(self.real, expression.args))
        raise InexpressibleSize(str(expression))

    def truth(self, condition: sympy.Basic) -> Size:
        """1 where the condition holds, and else 0."""
        if isinstance(condition, sympy.logic.boolalg.BooleanAtom):
            return int(bool(condition))
        if isinstance(condition, sympy.And | sympy.Or):
            return ("min" if isinstance(condition, sympy.And) else "max", *map(self.truth, condition.args))
        if isinstance(condition, sympy.Not | sympy.Ne):
            return _negated(self.truth(~condition))
        if not isinstance(condition, sympy.Rel):
            raise InexpressibleSize(str(condition))
        is_equation = isinstance(condition, sympy.Eq)
        low, high = condition.args if is_equation else (condition.lts, condition.gts)
        is_strict = isinstance(condition, sympy.Lt | sympy.Gt)
        if not _compares_integers(condition):
            less, equal = (
                ("fless", self.real(low), self.real(high)),
                ("fequal", self.real(low), self.real(high)),
            )
            return equal if is_equation else less if is_strict else ("max", less, equal)
        data = self.from_data.get(self._data_names.get(low, ""))
        if is_equation and data and data.lower == 0 and (high == 0 or high == data.upper == 1):
            return self.name(low) if high else _negated(("min", self.name(low), 1))
        if is_equation:
            return _negated(("min", self.size(sympy.Abs(high - low, evaluate=False)), 1))
        return ("min", ("max", self.size(high - low + int(not is_strict)), 0), 1)

    def relation(self, condition: sympy.Basic) -> tuple[Size, Literal["==", "!=", "<", "<="], Size]:
        """As a check states it."""
        if not isinstance(condition, sympy.Rel) or not _compares_integers(condition):
            return 0, "<", self.truth(condition)
        if isinstance(condition, sympy.Eq | sympy.Ne):
            relation: Literal["==", "!="] = "==" if isinstance(condition, sympy.Eq) else "!="
            return self.size(condition.lhs), relation, self.size(condition.rhs)
        is_strict = isinstance(condition, sympy.Lt | sympy.Gt)
        return self.size(condition.lts), "<" if is_strict else "<=", self.size(condition.gts)

    def describe(self, condition: sympy.Basic) -> str:
        if isinstance(condition, sympy.And | sympy.Or):
            word = " and " if isinstance(condition, sympy.And) else " or "
            return word.join(f"({self.describe(part)})" for part in condition.args)
        if not isinstance(condition, sympy.Rel):
            return format_size(self.truth(condition))
        left, right = (format_size(self.real(side)) for side in condition.args)
        return f"{left} {condition.rel_op} {right}"


def _compares_integers(relation: sympy.Rel) -> bool:
    return all(side.is_integer for side in relation.args)


def _negated(truth: Size) -> Size:
    match truth:
        case ("+", 1, ("*", -1, opposite)):
            return opposite
    return ("+", 1, ("*", -1, truth))


def at_one(condition: sympy.Basic, ones: Iterable[sympy.Symbol]) -> sympy.Basic:
    """What is left of it where these symbols are 1. It is false if it then has no value."""
    try:
        return condition.xreplace(dict.fromkeys(ones, sympy.S.One))
    except (ZeroDivisionError, AssertionError):  # PyTorch's `Mod` asserts that its operands are natural.
        return sympy.false


def _holds(condition: sympy.Basic, ranges: Mapping[sympy.Symbol, Any]) -> bool:
    """By interval arithmetic, which takes a symbol at 1 apart from the rest of its range if it must."""
    if not condition.free_symbols:
        return condition is sympy.true
    with contextlib.suppress(TypeError, AssertionError):  # PyTorch cannot bound some quotients and roots.
        if bound_sympy(condition, dict(ranges)).lower is sympy.true:
            return True
    for symbol in sorted(condition.free_symbols, key=str):
        if ranges[symbol].lower == 1 < ranges[symbol].upper:
            above = {**ranges, symbol: ValueRanges(2, ranges[symbol].upper)}
            return _holds(at_one(condition, [symbol]), ranges) and _holds(condition, above)
    return False


def _has_declared_top(program: ExportedProgram, symbol: sympy.Symbol) -> bool:
    """A file does not say which bounds were declared, but one that tracing found is also among its guards."""
    upper = program.range_constraints[symbol].upper
    guards = " ".join(program._guards_code)
    return bool(upper < _LARGEST_BOUND) and not re.search(rf"\b({upper}|{upper + 1})\b", guards)


def _is_symbol(extent: Any) -> bool:
    return bool(expression_of(extent).is_Symbol)


def _unreserved(name: str) -> str:
    return f"{name}_" if _RESERVED.fullmatch(name) else name


def _narrowest(name: str, ranges: Sequence[Range | Symbol]) -> Symbol:
    uppers = [each.upper for each in ranges if each.upper is not None]
    lowers = [each.lower for each in ranges if each.lower is not None]
    return Symbol(name, max(lowers), min(uppers, default=None))


def _given_name(symbol: sympy.Symbol, sources: list[str], shape_env: Any) -> str | None:
    """A `Dim` leaves its name in the shape environment, which a file does not keep."""
    names = [shape_env.source_name_to_debug_name.get(source, source) for source in sources]
    return next((name for name in names if name.isidentifier() and name != str(symbol)), None)
