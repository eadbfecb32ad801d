"""The transcendental functions of an f64, by their names in OpenCL.

Unless a comment says otherwise, each series is Taylor's, cut off near `2**-60`.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from itertools import pairwise

from xpuc.compiler.codegen.math.integers import below
from xpuc.compiler.codegen.math.softfloat import binary64, words
from xpuc.compiler.codegen.math.softfloat.binary64 import NAN, ONE, exceeds, is_finite, is_nan, is_negative
from xpuc.compiler.codegen.math.softfloat.wide import Wide, taylor
from xpuc.compiler.codegen.math.softfloat.words import TOP, has_top_bit, is_set, widen
from xpuc.compiler.codegen.spirv.builder import Value

_BITS = 1300
"""Of the constants. Reducing the largest angle takes 1,200."""


def _arctangent_series(inverse: int, sign: int) -> Fraction:
    """`atan(1 / inverse)` if `sign` is -1, and `atanh(1 / inverse)` if it is 1."""
    total, power, degree = 0, (1 << _BITS) // inverse, 1
    while power:
        total += sign ** (degree // 2) * (power // degree)
        power, degree = power // inverse**2, degree + 2
    return Fraction(total, 1 << _BITS)


PI = 16 * _arctangent_series(5, -1) - 4 * _arctangent_series(239, -1)
SQRT_PI = Fraction(math.isqrt(math.floor(PI * 4**_BITS)), 1 << _BITS)
LN2 = 2 * _arctangent_series(3, 1)
LN10 = 3 * LN2 + 2 * _arctangent_series(9, 1)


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


# erf(x) = x P(x**2) for |x| < 1, by Taylor's series.
_ERF = [each / (2 * power + 1) * 2 / SQRT_PI for power, each in enumerate(taylor(range(19), -1))]

# erfc(x) = exp(-x**2) P((x - 4) / (x + 4)) * 4 / (x + 4) for x from 1 to 28, as fixed numbers. P takes the
# true values at the 20 Chebyshev nodes of [-0.6, 0.75], and is within 3e-18.
ERFC_COEFFICIENTS = (
    2527193933046524026, -2251768060107668855, 1782897880781494238, -1247124025940133575, 762891820995428398,
    -401241903158338347, 176123782195492615, -60805203211977044, 14093440698824395, -647846294822075,
    -1049279392288035, 407697554519204, -8383866135004, -43469286530512, 10823270566557,
    3231892587051, -1931656565890, -103069126575, 241581389360, -38839119733,
)  # fmt: skip

_VANISHES = 28
"""From here on `erfc` rounds to zero."""


def erf(x: Wide) -> Wide:
    return _near_zero(x).where(x.is_smaller(1), (1 - _tail(x)).with_sign(x.negative))


def erfc(x: Wide) -> Wide:
    tail = _tail(x)
    return (1 - _near_zero(x)).where(x.is_smaller(1), (2 - tail).where(x.negative, tail))


def _near_zero(x: Wide) -> Wide:
    return x * (x * x).polynomial(_ERF)


def _tail(x: Wide) -> Wide:
    """`erfc(abs(x))`, where that is at least 1 from zero."""
    x = abs(x).where(x.is_smaller(_VANISHES), _VANISHES)
    inverse = x.like(4) / (x + 4)
    fit = (1 - inverse.scaled(1)).polynomial([Fraction(each, TOP) for each in ERFC_COEFFICIENTS])
    return exp(-(x * x)) * fit * inverse


_SIN, _COS = taylor(range(1, 21, 2), -1), taylor(range(0, 20, 2), -1)
_ATAN = [Fraction((-1) ** place, 2 * place + 1) for place in range(22)]
_ATAN_REACH = math.tan(math.pi / 8)

_TWO_OVER_PI = [math.floor(2 / PI * 2 ** (9 + 64 * place)) % 2**64 for place in range(20)]
"""In words, the highest first."""


def sin(x: Wide) -> Wide:
    result = _turned_sine(*_reduce(x))
    return result.with_sign(result.negative ^ x.negative)


def cos(x: Wide) -> Wide:
    quarters, angle = _reduce(x)
    return _turned_sine(quarters + 1, angle)


def tan(x: Wide) -> Wide:
    quarters, angle = _reduce(x)
    sine, cosine = _sine_and_cosine(angle)
    odd = is_set(quarters & 1)
    return (cosine.where(odd, sine) / sine.where(odd, cosine)).with_sign(sine.negative ^ odd ^ x.negative)


def _sine_and_cosine(angle: Wide) -> tuple[Wide, Wide]:
    square = angle * angle
    return angle * square.polynomial(_SIN), square.polynomial(_COS)


def _turned_sine(quarters: Value, angle: Wide) -> Wide:
    """`sin(quarters * pi / 2 + angle)`."""
    sine, cosine = _sine_and_cosine(angle)
    result = cosine.where(is_set(quarters & 1), sine)
    return result.with_sign(result.negative ^ is_set(quarters & 2))


def _reduce(x: Wide) -> tuple[Value, Wide]:
    """`abs(x)` as a count of quarter turns, modulo 4, and an angle of at most `pi / 4`."""
    high, low = _quarter_turns(x)
    quarters = (high + 2**61).shift_in_zeros(62)
    high -= quarters << 62
    sign = high >> 63
    rest = Wide.of_fixed(high ^ sign, 1) + Wide.of_fixed(low ^ sign, -63)
    angle = rest.with_sign(has_top_bit(high)) * (PI / 2)
    small = x.exponent < -1
    return small.select(0, quarters.to("i32")), abs(x).where(small, angle)


def _quarter_turns(x: Wide) -> tuple[Value, Value]:
    """`abs(x) * 2 / pi` modulo 4 as two words, in units of `2**-126`, for any f64 of at least 1/2.

    No f64 is nearer than `2**-62` to a quarter turn, so that leaves 64 bits. The exponent picks 192 bits of
    `2 / pi`: those before them add whole turns, and those after too little.
    """
    place = words.clamp(x.exponent + 1, 0, 1024)
    shift, significand = widen(place & 63), x.significand.shift_in_zeros(11)
    table = [significand.like(word) for word in _TWO_OVER_PI]
    for step in (16, 8, 4, 2, 1):
        skips = is_set(place & 64 * step)
        table = [skips.select(table[min(at + step, len(table) - 1)], table[at]) for at in range(step + 3)]
    first, second, third = (
        left << shift | right.shift_in_zeros(1).shift_in_zeros(63 - shift) for left, right in pairwise(table)
    )
    part = significand * second
    low = part + words.multiply_high(significand, third)
    return significand * first + words.multiply_high(significand, second) + widen(below(low, part)), low


def atan2(y: Wide, x: Wide) -> Wide:
    angle = _acute_angle(abs(y), abs(x))
    return (PI - angle).where(x.negative, angle).with_sign(y.negative)


def atan(x: Wide) -> Wide:
    return _acute_angle(abs(x), x.like(1)).with_sign(x.negative)


def asin(x: Wide) -> Wide:
    return _acute_angle(abs(x), _other_leg(x)).with_sign(x.negative)


def acos(x: Wide) -> Wide:
    return atan2(_other_leg(x), x)


def _other_leg(x: Wide) -> Wide:
    return ((1 - x) * (x + 1)).sqrt()


def _acute_angle(rise: Wide, run: Wide) -> Wide:
    """It is measured from the nearest multiple of `pi / 4`."""
    steep = run.is_smaller(rise)
    short, long = run.where(steep, rise), rise.where(steep, run)
    diagonal = (long * _ATAN_REACH).is_smaller(short)
    slope = (short - long).where(diagonal, short) / (short + long).where(diagonal, long)
    angle = slope * (slope * slope).polynomial(_ATAN) + rise.like(PI / 4).where(diagonal, 0)
    return (PI / 2 - angle).where(steep, angle)


def _rounded(
    function: Callable[..., Wide], undefined: Callable[[Value], Value] = is_nan
) -> Callable[..., Value]:
    """`function` of bits. It gives NaN for a NaN, and wherever `undefined` holds of an operand."""

    def compute(*operands: Value) -> Value:
        result = function(*map(Wide.unpack, operands)).pack()
        for operand in operands:
            result = (is_nan(operand) | undefined(operand)).select(NAN, result)
        return result

    return compute


def _is_endless(x: Value) -> Value:
    return ~is_finite(x)


def _is_beyond_one(x: Value) -> Value:
    return exceeds(x, ONE)


def _is_below_one(x: Value) -> Value:
    return has_top_bit(x) | below(x, ONE)


def _is_below_minus_one(x: Value) -> Value:
    return below(x.like(TOP + ONE), x)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": _rounded(exp),
    "exp2": _rounded(exp2),
    "expm1": _rounded(expm1),
    "sinh": _rounded(sinh),
    "cosh": _rounded(cosh),
    "tanh": _rounded(tanh),
    "log": _rounded(log, is_negative),
    "log2": _rounded(log2, is_negative),
    "log10": _rounded(log10, is_negative),
    "log1p": _rounded(log1p, _is_below_minus_one),
    "asinh": _rounded(asinh),
    "acosh": _rounded(acosh, _is_below_one),
    "atanh": _rounded(atanh, _is_beyond_one),
    "cbrt": _rounded(cbrt),
    "pow": power,
    "erf": _rounded(erf),
    "erfc": _rounded(erfc),
    "sin": _rounded(sin, _is_endless),
    "cos": _rounded(cos, _is_endless),
    "tan": _rounded(tan, _is_endless),
    "asin": _rounded(asin, _is_beyond_one),
    "acos": _rounded(acos, _is_beyond_one),
    "atan": _rounded(atan),
    "atan2": _rounded(atan2),
}
