"""The circular functions of an f64, and their inverses. Each series is Taylor's, cut off near `2**-60`."""

import math
from fractions import Fraction
from itertools import pairwise

from xpuc.compiler.codegen.math.integers import below
from xpuc.compiler.codegen.math.softfloat import words
from xpuc.compiler.codegen.math.softfloat.constants import PI
from xpuc.compiler.codegen.math.softfloat.wide import Wide, taylor
from xpuc.compiler.codegen.math.softfloat.words import has_top_bit, is_set, widen
from xpuc.compiler.codegen.spirv.builder import Value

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
