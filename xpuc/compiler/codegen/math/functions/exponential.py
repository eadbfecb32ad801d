"""The exponential of an f32, and what is made of it."""

from xpuc.compiler.codegen.math.floats import copy_sign
from xpuc.compiler.codegen.math.functions.series import (
    LN2,
    LN2_HEAD,
    LN2_TAIL,
    at_least,
    at_most,
    odd_series,
    polynomial,
)
from xpuc.compiler.codegen.spirv.builder import Value

# exp(x) for |x| <= 0.35, within 5e-9.
_EXP = (1, 1, 0.49999994, 0.16666515, 0.041668456, 0.00836941, 0.0013813161)
# expm1(x) / x for |x| <= 1, within 3e-8.
_EXPM1 = (1, 0.5, 0.16666667, 0.041666783, 0.008333283, 0.001388447, 1.9847693e-4, 2.5412162e-5, 2.7570525e-6)
# sinh(x) for |x| <= 1, within 3e-8.
_SINH = (0.16666718, 0.008330211, 0.00020377405)

_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small number to an integer, and leaves that in the low bits of the sum."""


def exp(x: Value) -> Value:
    return _exp_by_polynomial(x) if x.k.target.family == "cpu" else exp_of_sum(x, None)


def exp2(x: Value) -> Value:
    return x.apply("GL.Exp2")


def exp_of_sum(head: Value, tail: Value | None) -> Value:
    """`exp(head + tail)` for a small `tail`, by the GPU's own `exp2`.

    Given all of `head / ln 2`, that would turn the quotient's rounding into an error of up to 5e-6. The rest
    is large only where the exponent is cut off, and then `exp2` overflows or underflows as it should.
    """
    rounded = (head * (1 / LN2)).apply("GL.FClamp", -126, 127) + _ROUNDER
    rest = _take_out(head, rounded - _ROUNDER)
    if tail is not None:
        rest += tail
    return exp2(rest * (1 / LN2)) * _power_of_two(rounded.bitcast("i32"))


def _exp_by_polynomial(x: Value) -> Value:
    # Masked scores are common, and x86 is slow to underflow, so what would end as zero is never computed.
    vanishes = x < -104
    x = vanishes.select(0, at_most(x, 89))
    rounded = x.fma(1 / LN2, _ROUNDER)
    result = polynomial(_take_out(x, rounded - _ROUNDER), _EXP)
    # The exponent may lie outside an f32's range, but its halves do not.
    exponent = rounded.bitcast("i32")
    half = exponent >> 1
    return vanishes.select(0, result * _power_of_two(half) * _power_of_two(exponent - half))


def _take_out(x: Value, exponent: Value) -> Value:
    """`x - exponent * ln 2`."""
    return exponent.fma(-LN2_TAIL, exponent.fma(-LN2_HEAD, x))


def _power_of_two(exponent: Value) -> Value:
    """Only the low nine bits of `exponent` count."""
    return (exponent + 127 << 23).bitcast("f32")


def expm1(x: Value) -> Value:
    return (abs(x) < 1).select(x * polynomial(x, _EXPM1), exp(x) - 1)


def sinh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return (abs(x) < 1).select(odd_series(x, _SINH), copy_sign(half - 0.25 / half, x))


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return at_least(half + 0.25 / half, 1)


def _half_exp(x: Value) -> Value:
    """`exp(x) / 2`, which is finite for longer than `exp(x)`."""
    return exp_of_sum(x, x.like(-LN2))
