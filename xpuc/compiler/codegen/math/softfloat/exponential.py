"""The exponential of an f64, and what is made of it. Each series is Taylor's, cut off near `2**-62`."""

from xpuc.compiler.codegen.math.softfloat import words
from xpuc.compiler.codegen.math.softfloat.constants import LN2
from xpuc.compiler.codegen.math.softfloat.wide import Wide, taylor
from xpuc.compiler.codegen.math.softfloat.words import TOP, is_set

_EXP2 = [each * LN2**power for power, each in enumerate(taylor(range(19)))]
_EXPM1 = taylor(range(1, 10))
_EXPM1_REACH = 2.0**-5

_SATURATED = 2**13
"""An exponent that is far outside the range of an f64."""


def exp2(x: Wide) -> Wide:
    x = x.where(x.is_smaller(_SATURATED), x.like(_SATURATED).with_sign(x.negative))
    whole = words.shift_right(x.significand, 63 - x.exponent).to("i32")
    fraction = x.fixed() & TOP - 1
    floor = x.negative.select(-whole - is_set(fraction).to("i32"), whole)
    return Wide.of_fixed(words.polynomial(fraction, _EXP2)).scaled(floor)


def exp(x: Wide) -> Wide:
    return exp2(x * (1 / LN2))


def expm1(x: Wide) -> Wide:
    return (x * x.polynomial(_EXPM1)).where(x.is_smaller(_EXPM1_REACH), exp(x) - 1)


def sinh(x: Wide) -> Wide:
    excess = expm1(abs(x))
    return (excess + excess / (excess + 1)).scaled(-1).with_sign(x.negative)


def cosh(x: Wide) -> Wide:
    power = exp(x)
    return (power + x.like(1) / power).scaled(-1)


def tanh(x: Wide) -> Wide:
    excess = expm1(abs(x).scaled(1))
    return (excess / (excess + 2)).with_sign(x.negative)
