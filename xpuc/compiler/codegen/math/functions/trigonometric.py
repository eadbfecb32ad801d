"""The circular functions of an f32, and their inverses."""

import math

from xpuc.compiler.codegen.math.floats import bits_of, copy_sign, is_finite, sqrt
from xpuc.compiler.codegen.math.functions.series import odd_series, polynomial
from xpuc.compiler.codegen.spirv.builder import Value

# sin(x), cos(x) and atan(x) for |x| <= 1, within 3e-8, 2e-8 and 4e-8.
_SIN = (-0.16666616, 0.008330317, -0.00019318618)
_COS = (1, -0.49999997, 0.04166646, -0.0013882959, 2.4118643e-05)
_ATAN = (
    -0.33333153,
    0.19993773,
    -0.14211054,
    0.10666003,
    -0.0755221,
    0.043211818,
    -0.016367901,
    2.9206853e-3,
)

_TWO_OVER_PI = (0x517CC1B727, 0x220A94FE13ABE8FA, 0x9A6EE06DB14ACC9E, 0x21C820FF28B1D5EF)
"""`2 / pi * 2**231` in words of 64 bits, the highest first."""


def sin(x: Value) -> Value:
    quarters, angle = _reduce(x)
    return _flip_sign(_turned_sine(quarters, angle), bits_of(x))


def cos(x: Value) -> Value:
    quarters, angle = _reduce(x)
    return _turned_sine(quarters + 1, angle)


def tan(x: Value) -> Value:
    quarters, angle = _reduce(x)
    sine, cosine = _sine_and_cosine(angle)
    even = (quarters & 1).equals(0)
    return _flip_sign(even.select(sine, -cosine) / even.select(cosine, sine), bits_of(x))


def _sine_and_cosine(angle: Value) -> tuple[Value, Value]:
    return odd_series(angle, _SIN), polynomial(angle * angle, _COS)


def _turned_sine(quarters: Value, angle: Value) -> Value:
    """`sin(quarters * pi / 2 + angle)`."""
    return _flip_sign((quarters & 1).equals(0).select(*_sine_and_cosine(angle)), quarters << 30)


def _flip_sign(x: Value, by: Value) -> Value:
    """`-x` where the integer `by` is negative."""
    return (bits_of(x) ^ by & 2**31).bitcast("f32")


def _reduce(x: Value) -> tuple[Value, Value]:
    """`abs(x)` as a count of quarter turns, modulo 4, and an angle of at most 1."""
    size = abs(x)
    turns = _quarter_turns(bits_of(size))
    quarters = (turns + 2**61 >> 62).to("i32")
    angle = (turns << 2).to("f32") * (math.pi / 2 / 2**64)
    small = size < 1
    return small.select(0, quarters), small.select(size, is_finite(x).select(angle, math.nan))


def _quarter_turns(bits: Value) -> Value:
    """`x * 2 / pi` modulo 4 in units of `2**-62`, from the bits of any `x` of at least 1.

    The exponent picks 96 bits of `2 / pi`: those before them add whole turns, and those after too little.
    """
    significand = (bits & 2**23 - 1 | 2**23).to("i64")
    exponent = (bits >> 23) - 127
    shift, early = (exponent & 63).to("i64"), exponent < 64
    first, second, third = (early.select(shift.like(_TWO_OVER_PI[i]), _TWO_OVER_PI[i + 1]) for i in range(3))
    high, low = _window(first, second, shift), _window(second, third, shift).shift_in_zeros(32)
    return significand * high + (significand * low >> 32)


def _window(left: Value, right: Value, shift: Value) -> Value:
    """64 bits from two words. A single shift by 64 would be undefined."""
    return left << shift | right.shift_in_zeros(1).shift_in_zeros(63 - shift)


def atan(x: Value) -> Value:
    return copy_sign(_acute_angle(abs(x), x.like(1)), x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    # Vulkan does not define division by more than 2**126.
    scale = (rise + run > 2.0**126).select(x.like(0.25), 1)
    angle = _acute_angle(rise * scale, run * scale)
    angle = rise.equals(run).select(rise.equals(0).select(0, x.like(math.pi / 4)), angle)
    return copy_sign((bits_of(x) < 0).select(math.pi - angle, angle), y)


def asin(x: Value) -> Value:
    return copy_sign(_acute_angle(abs(x), _other_leg(x)), x)


def acos(x: Value) -> Value:
    angle = _acute_angle(_other_leg(x), abs(x))
    return (x < 0).select(math.pi - angle, angle)


def _other_leg(x: Value) -> Value:
    return (abs(x) > 1).select(math.nan, sqrt((1 - x) * (1 + x)))


def _acute_angle(rise: Value, run: Value) -> Value:
    steep = rise > run
    angle = odd_series(steep.select(run, rise) / steep.select(rise, run), _ATAN)
    return steep.select(math.pi / 2 - angle, angle)
