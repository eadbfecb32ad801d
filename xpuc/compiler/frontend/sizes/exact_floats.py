"""Arithmetic on sizes in floats that gives the same as arithmetic in fractions, such as `n * 1.5`."""

import math
from typing import TypeAlias

import sympy
from torch.utils._sympy import functions

_SHORT = 2**16
"""The product of a size and a ratio of such integers fits in a float's mantissa."""

Ratio: TypeAlias = tuple[sympy.Expr, sympy.Expr]


def exact_quotient(real: sympy.Expr) -> Ratio | None:
    """As integers, if no more than a last division rounds, which never carries it across a whole number."""
    if isinstance(real, functions.IntTrueDiv | functions.FloatTrueDiv):
        top, bottom = map(exact_ratio, real.args)
        return top and bottom and (top[0] * bottom[1], top[1] * bottom[0])
    return exact_ratio(real)


def exact_ratio(real: sympy.Expr) -> Ratio | None:
    """As integers, if float64 computes it without rounding."""
    if isinstance(real, functions.ToFloat):
        return real.args[0], sympy.S.One
    if real.is_Rational:
        return sympy.Integer(real.p), sympy.Integer(real.q)
    if real.is_Float:
        ratio = float(real).as_integer_ratio()
        return (sympy.Integer(ratio[0]), sympy.Integer(ratio[1])) if max(map(abs, ratio)) <= _SHORT else None
    if isinstance(real, functions.IntTrueDiv | functions.FloatTrueDiv):
        is_by_power_of_two = real.args[1].is_Number and abs(math.frexp(real.args[1])[0]) == 0.5
        return exact_quotient(real) if is_by_power_of_two else None
    if not isinstance(real, sympy.Add | sympy.Mul):
        return (real, sympy.S.One) if real.is_integer else None
    parts = [part for part in map(exact_ratio, real.args) if part]
    if len(parts) < len(real.args):
        return None
    denominator = sympy.Mul(*(bottom for _, bottom in parts))
    if isinstance(real, sympy.Mul):
        return sympy.Mul(*(top for top, _ in parts)), denominator
    return sympy.Add(*(top * (denominator / bottom) for top, bottom in parts)), denominator
