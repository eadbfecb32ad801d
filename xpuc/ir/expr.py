"""Integer expressions for extents and indices, kept in a normal form.

An expression is a polynomial over atoms: bounded variables, floor quotients, minima and maxima. A remainder
is written `x - d * (x // d)`, so an index that one reshape splits and the next joins cancels back to itself.
MLIR's affine expressions cannot do this job: they know no bounds and do not multiply symbols.

A size that is rounded from a float is a variable too. The host computes it, and its name is its JSON.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Literal, TypeAlias
from weakref import WeakValueDictionary

from xpuc.format.sizes import COMPARISONS, FLOAT_OPERATORS, ROUNDINGS, Size
from xpuc.format.symbols import INT32

Kind: TypeAlias = Literal["variable", "//", "min", "max"]
Monomial: TypeAlias = "tuple[Atom, ...]"
Interval: TypeAlias = tuple[float, float]

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"//": lambda a, b: a // max(b, 1), "min": min, "max": max}
_LARGE = 2**20
"""Stands in for a missing upper bound where only a plausible value is needed."""
_LARGEST_MERGED_DIVISOR = 2**24
"""`a // b // c` is `a // (b * c)`, but a kernel has 32 bits for the product and what rounding up adds."""


class Atom:
    """A factor that multiplying out cannot open. Equal atoms are one object, so they compare by identity."""

    _known: ClassVar[WeakValueDictionary[object, Atom]] = WeakValueDictionary()

    def __init__(self, kind: Kind, operands: Index, name: str) -> None:
        self.kind, self.operands, self.name = kind, operands, name
        """A variable's operands are its lower bound and, if it has one, its upper bound."""
        self.depth: int = 1 + max((atom.depth for each in operands for atom in each.atoms), default=0)
        self.key = (self.depth, name or f"{kind}({operands[0]}, {operands[1]})")
        self.variables: frozenset[Atom]
        self.samples: tuple[int, int]
        """Its value with every variable at its lower bound, and with every one at its upper bound."""
        if kind == "variable":
            lower, upper = operands[0], operands[1] if len(operands) > 1 else None
            self.variables = frozenset([self])
            self.interval: Interval = (lower.interval[0], upper.interval[1] if upper else math.inf)
            self.samples = (lower.samples[0], upper.samples[1] if upper else lower.samples[1] + _LARGE)
        else:
            left, right = operands
            low, high = map(_FUNCTIONS[kind], left.samples, right.samples)
            self.variables = left.variables | right.variables
            self.interval = _combine_intervals(kind, left.interval, right.interval)
            self.samples = (low, high)

    @property
    def is_rounded(self) -> bool:
        return self.name.startswith("[")

    @classmethod
    def expr(cls, kind: Kind, operands: Index, name: str = "") -> Expr:
        atom = cls._known.get((kind, operands, name))
        if atom is None:
            atom = cls._known[kind, operands, name] = Atom(kind, operands, name)
        return Expr({(atom,): 1})


class Expr:
    """Immutable. `==` compares normal forms, so it may miss an equality but never invents one."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = {monomial: factor for monomial, factor in terms.items() if factor}

    @staticmethod
    def of(value: Expr | int) -> Expr:
        return value if isinstance(value, Expr) else _constant(value)

    @property
    def constant(self) -> int | None:
        """The value, if it depends on nothing."""
        return None if any(self.terms) else self.offset

    @property
    def offset(self) -> int:
        return self.terms.get((), 0)

    @property
    def content(self) -> int:
        """The largest integer known to divide it. Every integer divides zero, for which this is 0."""
        return math.gcd(*self.terms.values())

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        return frozenset(atom for monomial in self.terms for atom in monomial)

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return frozenset(variable for atom in self.atoms for variable in atom.variables)

    @cached_property
    def interval(self) -> Interval:
        lower: float = 0
        upper: float = 0
        for monomial, factor in self.terms.items():
            term: Interval = (factor, factor)
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in term for b in atom.interval]
                term = (min(corners), max(corners))
            lower, upper = lower + term[0], upper + term[1]
        return lower, upper

    @cached_property
    def samples(self) -> tuple[int, int]:
        low, high = (
            sum(factor * math.prod(a.samples[end] for a in term) for term, factor in self.terms.items())
            for end in (0, 1)
        )
        return low, high

    @property
    def typical(self) -> int:
        """A value to tune for, between the bounds. It never decides what is correct."""
        if self.constant is not None:
            return self.constant
        guesses = {v: Expr.of(int(min(max(128, v.interval[0]), v.interval[1]))) for v in self.variables}
        return self.substitute(guesses).offset

    def ordered_terms(self) -> list[tuple[Monomial, int]]:
        return sorted(self.terms.items(), key=lambda term: [atom.key for atom in term[0]] or [(math.inf, "")])

    def depends_on(self, variable: Expr) -> bool:
        return not self.variables.isdisjoint(variable.variables)

    def substitute(self, values: Mapping[Atom, Expr]) -> Expr:
        if self.variables.isdisjoint(values):
            return self
        replaced = {atom: _substitute_atom(atom, values) for atom in self.atoms}
        return total(product([factor, *map(replaced.get, term)]) for term, factor in self.terms.items())  # type: ignore[list-item]

    def __add__(self, other: Expr | int) -> Expr:
        if not (added := Expr.of(other).terms):
            return self
        terms = dict(self.terms)
        for monomial, factor in added.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return Expr(terms)

    def __mul__(self, other: Expr | int) -> Expr:
        if (factors := Expr.of(other).terms) == ONE.terms:
            return self
        terms: dict[Monomial, int] = {}
        for right, b in factors.items():
            for left, a in self.terms.items():
                monomial = tuple(sorted(left + right, key=_atom_key)) if left and right else left + right
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Expr(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -other

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __floordiv__(self, divisor: Expr | int) -> Expr:
        """Floor division by a positive divisor."""
        return _quotient(self, Expr.of(divisor))

    def __mod__(self, divisor: Expr | int) -> Expr:
        return self - self // divisor * divisor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr | int) and self.terms == Expr.of(other).terms

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()) if self.constant is None else self.constant)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        terms = [
            "*".join([str(factor)] * (factor != 1 or not term) + [atom.key[1] for atom in term])
            for term, factor in self.ordered_terms()
        ]
        return " + ".join(terms) or "0"


@lru_cache(maxsize=2**12, typed=True)
def _constant(value: int) -> Expr:
    return Expr({(): value})


Index: TypeAlias = tuple[Expr, ...]

ZERO, ONE = Expr.of(0), Expr.of(1)


def variable(name: str, lower: int, upper: Expr | int | None) -> Expr:
    """A variable within inclusive bounds. Simplification trusts them."""
    if upper == lower:
        return Expr.of(lower)
    return Atom.expr("variable", tuple(Expr.of(bound) for bound in (lower, upper) if bound is not None), name)


def total(values: Iterable[Expr | int]) -> Expr:
    return Expr.of(sum(values))


def product(values: Iterable[Expr | int]) -> Expr:
    return _product(*values)


@lru_cache(maxsize=2**12)
def _product(*values: Expr | int) -> Expr:
    result = ONE
    for value in values:
        result *= value
    return result


def ceil_div(value: Expr, divisor: Expr | int) -> Expr:
    return (value + divisor - 1) // divisor


def minimum(a: Expr | int, b: Expr | int) -> Expr:
    a, b = Expr.of(a), Expr.of(b)
    return a if is_nonnegative(b - a) else b if is_nonnegative(a - b) else Atom.expr("min", (a, b))


def maximum(a: Expr | int, b: Expr | int) -> Expr:
    a, b = Expr.of(a), Expr.of(b)
    return b if is_nonnegative(b - a) else a if is_nonnegative(a - b) else Atom.expr("max", (a, b))


def linearize(index: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    flat = ZERO
    for position, extent in zip(index, shape, strict=True):
        flat = flat * extent + position
    return flat


def delinearize(flat: Expr, shape: Sequence[Expr]) -> Index:
    """The row-major index of element `flat`, which must lie within `shape`."""
    if ZERO in shape:
        return (ZERO,) * len(shape)
    index = [ZERO] * len(shape)
    dims = [dim for dim, extent in enumerate(shape) if extent != 1]
    for dim in reversed(dims[1:]):
        index[dim], flat = flat % shape[dim], flat // shape[dim]
    if dims:
        index[dims[0]] = flat
    return tuple(index)


def coarsen(value: Expr, extent: Expr) -> tuple[Expr, int, Expr]:
    """Write `value` as `coarse * step + fine`, with `0 <= fine < step` and a step that divides `extent`.

    Comparing or dividing by `extent` then concerns `coarse` alone, which is how the lanes of a vector are
    seen to stay together.
    """
    steps = {math.gcd(factor, extent.content) for monomial, factor in value.terms.items() if monomial}
    for step in sorted(steps - {1}, reverse=True):
        coarse, fine = _divide_terms(value, Expr.of(step))
        if is_nonnegative(fine) and is_nonnegative(step - 1 - fine):
            return coarse, step, fine
    return value, 1, ZERO


@lru_cache(maxsize=2**16)
def is_nonnegative(value: Expr) -> bool:
    """Whether `value >= 0` can be proved, by putting bounds in the place of one atom after another."""
    if value.interval[0] >= 0:
        return True
    if min(value.samples) < 0:
        return False
    atom = max(value.atoms, key=_atom_key)
    factor, rest = _divide_terms(value, Expr({(atom,): 1}))
    if is_nonnegative(factor):
        bounds = _bounds(atom, upper=False)
    elif is_nonnegative(-factor):
        bounds = _bounds(atom, upper=True)
    else:
        return False
    # An integer is at least zero as soon as it is above -1, hence the `scale - 1`.
    return any(is_nonnegative(factor * bound + rest * scale + scale - 1) for bound, scale in bounds)


def to_size(value: Expr) -> Size:
    def combine(operator: str, operands: list[Size], neutral: int) -> Size:
        return (operator, *operands) if len(operands) > 1 else operands[0] if operands else neutral

    def atom_size(atom: Atom) -> Size:
        if atom.is_rounded:
            return _from_json(json.loads(atom.name))
        return atom.name if atom.kind == "variable" else (atom.kind, *map(to_size, atom.operands))

    terms = [
        combine("*", [*([] if factor == 1 else [factor]), *map(atom_size, monomial)], 1)
        for monomial, factor in value.ordered_terms()
    ]
    return combine("+", terms, 0)


def from_size(size: Size, variables: Mapping[str, Expr]) -> Expr:
    if isinstance(size, int):
        return Expr.of(size)
    if isinstance(size, str):
        return variables[size]
    if size[0] in COMPARISONS:
        return variable(json.dumps(size), 0, 1)
    if size[0] in ROUNDINGS:
        ends = (max(INT32[0], min(end, INT32[-1])) for end in _float_interval(size[1], variables))
        return variable(json.dumps(size), *map(ROUNDINGS[str(size[0])], ends))
    return apply(str(size[0]), [from_size(operand, variables) for operand in size[1:]])


def apply(operator: str, operands: Sequence[Expr]) -> Expr:
    result, *others = operands
    for other in others:
        result = _OPERATORS[operator](result, other)
    return result


_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "+": Expr.__add__,
    "-": Expr.__sub__,
    "*": Expr.__mul__,
    "//": Expr.__floordiv__,
    "%": Expr.__mod__,
    "min": minimum,
    "max": maximum,
}


def _from_json(data: Any) -> Size:
    return tuple(map(_from_json, data)) if isinstance(data, list) else data


def _float_interval(size: Size, variables: Mapping[str, Expr]) -> Interval:
    """Rounding is monotonic, so the ends that float64 gives are exact bounds."""
    if isinstance(size, str) and size not in variables:
        return -math.inf, math.inf  # A float that was read from a tensor.
    if not isinstance(size, tuple) or size[0] not in FLOAT_OPERATORS:
        return from_size(size, variables).interval
    left, right = (_float_interval(operand, variables) for operand in size[1:])
    passes_zero = {"fdiv": right[0] <= 0 <= right[1], "pow": left[0] <= 0}.get(str(size[0]))
    with contextlib.suppress(OverflowError):
        corners = [] if passes_zero else [FLOAT_OPERATORS[str(size[0])](a, b) for a in left for b in right]
        if corners and not any(map(math.isnan, corners)):
            return min(corners), max(corners)
    return 0 if min(left[0], right[0]) >= 0 else -math.inf, math.inf


def _atom_key(atom: Atom) -> tuple[int, str]:
    return atom.key


def _substitute_atom(atom: Atom, values: Mapping[Atom, Expr]) -> Expr:
    if atom in values:
        return values[atom]
    if atom.variables.isdisjoint(values):
        return Expr({(atom,): 1})
    return apply(atom.kind, [operand.substitute(values) for operand in atom.operands])


def _combine_intervals(kind: Kind, left: Interval, right: Interval) -> Interval:
    if kind == "min":
        return min(left[0], right[0]), min(left[1], right[1])
    if kind == "max":
        return max(left[0], right[0]), max(left[1], right[1])
    corners = [a if math.isinf(a) else a // max(b, 1) for a in left for b in right]
    return min(corners), max(corners)


def _bounds(atom: Atom, *, upper: bool) -> list[tuple[Expr, Expr]]:
    """Fractions, as numerator and denominator, that bound the atom on one side."""
    if atom.kind == "variable":
        return [(bound, ONE) for bound in atom.operands[upper : upper + 1]]
    left, right = atom.operands
    bounds = []
    if atom.kind == "//":
        bounds = [(left if upper else left - right + 1, right)]
    elif upper == (atom.kind == "min"):
        bounds = [(left, ONE), (right, ONE)]
    end = atom.interval[upper]
    return bounds if math.isinf(end) else [*bounds, (Expr.of(int(end)), ONE)]


def _divide_terms(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """A quotient and a rest with `value == quotient * divisor + rest`, from the terms that divide evenly."""
    leading, scale = max(divisor.ordered_terms(), key=lambda term: len(term[0]))
    terms: dict[Monomial, int] = {}
    for monomial, factor in value.terms.items():
        if all(monomial.count(atom) >= leading.count(atom) for atom in leading):
            others = list(monomial)
            for atom in leading:
                others.remove(atom)
            if factor % scale == 0 or not monomial:
                terms[tuple(others)] = factor // scale
    quotient = Expr(terms)
    return quotient, value - quotient * divisor


@lru_cache(maxsize=2**16)
def _quotient(value: Expr, divisor: Expr) -> Expr:
    # Only the index of an empty tensor is divided by zero, and none is used.
    if divisor.constant in (0, 1):
        return value
    whole, rest = _divide_terms(value, divisor)
    if is_nonnegative(rest) and is_nonnegative(divisor - 1 - rest):
        return whole
    coarse, step, _ = coarsen(rest, divisor)
    if step > 1:
        return whole + coarse // (divisor // step)
    for atom in sorted(rest.atoms, key=_atom_key):
        if atom.kind == "//" and rest.terms.get((atom,)) == 1 and len(rest.terms) == 1 + (rest.offset != 0):
            inner, inner_divisor = atom.operands
            if (inner_divisor * divisor).content <= _LARGEST_MERGED_DIVISOR:
                return whole + (inner + inner_divisor * rest.offset) // (inner_divisor * divisor)
    return whole + Atom.expr("//", (rest, divisor))
