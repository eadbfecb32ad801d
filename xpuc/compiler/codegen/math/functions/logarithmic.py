"""The logarithm of an f32, and what is made of it."""

import math

from xpuc.compiler.codegen.math.floats import copy_sign, is_finite, split, sqrt
from xpuc.compiler.codegen.math.functions.series import LN2, LN2_HEAD, LN2_TAIL, polynomial
from xpuc.compiler.codegen.spirv.builder import Value

# log((1 + s) / (1 - s)) = 2 s + s**3 * P(s**2) for |s| <= 0.1716, within 9e-10.
_LOG = (0.66666776, 0.39977527, 0.29872155)

_SQRT_HALF_BITS = 0x3F3504F3

_HUGE = 2.0**30
"""From here on 1 is lost beside `x * x`, well before that overflows."""


def log(x: Value) -> Value:
    exponent, fraction = _decompose(x)
    return with_log_limits(x, exponent.fma(LN2, _log_near_one(fraction)))


def log2(x: Value) -> Value:
    exponent, fraction = _decompose(x)
    return with_log_limits(x, _log_near_one(fraction).fma(1 / LN2, exponent))


def log10(x: Value) -> Value:
    """Rounded once from a longer logarithm, so that powers of ten give whole numbers."""
    head, tail = long_log(x)
    factor = math.log10(math.e)
    factor_head = round(factor * 2**13) / 2**13
    return with_log_limits(x, head.fma(factor_head, head.fma(factor - factor_head, tail * factor)))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return rounded.equals(1).select(x, log(rounded) + (abs(lost) < 1).select(lost, 0))


def long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive, finite `x` to 28 bits, as a head of 12 bits and a tail."""
    exponent, fraction = _decompose(x)
    reciprocal = 1 / (fraction + 2)
    s_head, _ = split(fraction * reciprocal)
    residual = fraction - s_head * 2
    for part in split(-fraction):
        residual = s_head.fma(part, residual)
    s_tail = residual * reciprocal
    large, middle = exponent * LN2_HEAD, s_head * 2
    small = exponent.fma(LN2_TAIL, s_tail.fma(2, _higher_terms(s_head + s_tail)))
    head, _ = split(large + middle + small)
    return head, large - head + middle + small


def with_log_limits(x: Value, logarithm: Value) -> Value:
    """`logarithm` where `x` is positive and finite, and what any logarithm gives elsewhere."""
    return (x > 0).select(is_finite(x).select(logarithm, x), x.equals(0).select(x.like(-math.inf), math.nan))


def _decompose(x: Value) -> tuple[Value, Value]:
    """`e` and `f` such that `x = 2**e * (1 + f)`, with `1 + f` between the roots of 1/2 and 2."""
    bits = x.bitcast("i32")
    subnormal = bits < 2**23
    bits = subnormal.select(bits.to("f32").bitcast("i32"), bits)
    exponent = bits - _SQRT_HALF_BITS >> 23
    fraction = (bits - (exponent << 23)).bitcast("f32") - 1
    return subnormal.select(exponent - 149, exponent).to("f32"), fraction


def _log_near_one(fraction: Value) -> Value:
    # 2 s = f - f s, and in that form the division's error touches only the smaller term.
    s = fraction / (fraction + 2)
    return fraction + s.fma(-fraction, _higher_terms(s))


def _higher_terms(s: Value) -> Value:
    square = s * s
    return s * square * polynomial(square, _LOG)


def asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    return copy_sign(_log1p_or_log_of_twice(size + square / (sqrt(square + 1) + 1), size), x)


def acosh(x: Value) -> Value:
    excess = x - 1
    return (x < 1).select(math.nan, _log1p_or_log_of_twice(excess + sqrt(excess * (x + 1)), x))


def _log1p_or_log_of_twice(argument: Value, x: Value) -> Value:
    """`log1p(argument)`, where `argument` tends to `2 * x` and may have overflowed on the way."""
    huge = x > _HUGE
    return log1p(huge.select(x, argument)) + huge.select(x.like(LN2), 0)


def atanh(x: Value) -> Value:
    size = abs(x)
    inside = log1p(size * 2 / (1 - size)) * 0.5
    return copy_sign((size < 1).select(inside, size.equals(1).select(x.like(math.inf), math.nan)), x)
