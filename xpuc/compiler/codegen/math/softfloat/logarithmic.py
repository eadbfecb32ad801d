"""The logarithm of an f64, and what is made of it."""

import math
from fractions import Fraction

from xpuc.compiler.codegen.math.integers import below
from xpuc.compiler.codegen.math.softfloat import binary64
from xpuc.compiler.codegen.math.softfloat.constants import LN2, LN10
from xpuc.compiler.codegen.math.softfloat.exponential import exp2
from xpuc.compiler.codegen.math.softfloat.wide import Wide
from xpuc.compiler.codegen.math.softfloat.words import TOP, has_top_bit
from xpuc.compiler.codegen.spirv.builder import Value

# log2((1 + s) / (1 - s)) = 2 s P(s**2) for |s| <= 0.1716, by Taylor's series.
_LOG2 = [Fraction(1, power) / LN2 for power in range(1, 25, 2)]

_SQRT2 = math.isqrt(2 * TOP**2)
_ENDLESS = Fraction(2**4000)
"""Stands for an infinite logarithm. Even its product with the least f64 saturates `exp2`."""


def log2(x: Wide, excess: Wide | None = None) -> Wide:
    """Of its size. `excess` is `x - 1`, if the caller has more of its bits than `x` does."""
    exponent = x.exponent + below(x.significand.like(_SQRT2), x.significand).to("i32")
    near_one = abs(x).scaled(-exponent)
    offset = near_one - 1
    if excess is not None:
        offset = excess.where(exponent.equals(0), offset)
    s = offset / (near_one + 1)
    result = Wide.of_integer(exponent) + (s * (s * s).polynomial(_LOG2)).scaled(1)
    in_range = ~x.is_zero() & x.is_smaller(_ENDLESS)
    return result.where(in_range, x.like(_ENDLESS).with_sign(x.is_zero()))


def log(x: Wide) -> Wide:
    return log2(x) * LN2


def log10(x: Wide) -> Wide:
    return log2(x) * (LN2 / LN10)


def log1p(x: Wide) -> Wide:
    return (log2(x + 1, x) * LN2).with_sign(x.negative)


def asinh(x: Wide) -> Wide:
    square = x * x
    return log1p(abs(x) + square / ((square + 1).sqrt() + 1)).with_sign(x.negative)


def acosh(x: Wide) -> Wide:
    excess = x - 1
    return log1p(excess + (excess * (x + 1)).sqrt())


def atanh(x: Wide) -> Wide:
    return log1p(abs(x).scaled(1) / (1 - abs(x))).scaled(-1).with_sign(x.negative)


def cbrt(x: Wide) -> Wide:
    return exp2(log2(x) * Fraction(1, 3)).with_sign(x.negative)


def power(x: Value, y: Value) -> Value:
    """Of bits, with the special cases of C's `pow`."""
    fractional = binary64.has_fraction(y)
    negative = has_top_bit(x) & binary64.is_odd(y) & ~fractional
    result = exp2(Wide.unpack(y) * log2(Wide.unpack(x))).with_sign(negative).pack()
    complex_root = binary64.is_negative(x) & binary64.is_finite(x) & fractional
    result = (binary64.is_nan(x) | binary64.is_nan(y) | complex_root).select(binary64.NAN, result)
    return (binary64.is_zero(y) | x.equals(binary64.ONE)).select(binary64.ONE, result)
