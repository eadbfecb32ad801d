"""The transcendental functions, by their names in OpenCL.

OpenCL's built-ins are accurate, and the Kernel flavour calls them. GLSL's are missing, undefined on part of
their domain or good to a few digits, so the Shader flavour inlines the f32 functions of this module. Those
are within about 1e-6 of the true value, relatively, and do not count on `fma` being fused, which Vulkan does
not promise. Where there is no built-in for an f64, `softfloat` computes it.

Coefficients start with the constant term. Each set is a minimax fit of the function's relative error, and its
comment gives the interval and that error before f32 arithmetic adds its own.
"""

import math
from collections.abc import Callable, Sequence

from xpuc.compiler.codegen.math import softfloat
from xpuc.compiler.codegen.math.floats import (
    bits_of,
    copy_sign,
    divide_roughly,
    is_finite,
    is_infinite,
    split,
    sqrt,
    truncate,
)
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.targets.profiles import Target

LN2 = math.log(2)
LN2_HEAD = round(LN2 * 2**15) / 2**15
"""Short enough that its product with any f32's exponent is exact."""
LN2_TAIL = LN2 - LN2_HEAD


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def odd_series(x: Value, coefficients: Sequence[float]) -> Value:
    """`x + x**3 * P(x**2)`."""
    square = x * x
    return (square * polynomial(square, coefficients)).fma(x, x)


def at_most(x: Value, limit: float) -> Value:
    """A NaN stays one."""
    return (x > limit).select(limit, x)


def at_least(x: Value, limit: float) -> Value:
    return (x < limit).select(limit, x)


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
    return x.extended("exp2", "Exp2")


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


def exp_of_nonpositive(x: Value) -> Value:
    """On a CPU. It gives zero in place of a subnormal number, and so needs only one power of two."""
    vanishes = x < -87.3
    x = vanishes.select(0, x)
    rounded = x.fma(1 / LN2, _ROUNDER + 127)
    result = polynomial(_take_out(x, rounded - (_ROUNDER + 127)), _EXP)
    return vanishes.select(0, result * (rounded.bitcast("i32") << 23).bitcast("f32"))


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


def power(x: Value, y: Value) -> Value:
    """With the special cases of C's `pow`."""
    size = abs(x)
    result = _positive_power(size, y)
    whole = _is_whole(y)
    result = (whole & ~_is_whole(y * 0.5)).select(copy_sign(result, x), result)
    result = ((x < 0) & is_finite(x) & ~whole).select(math.nan, result)
    return (y.equals(0) | x.equals(1) | (size.equals(1) & is_infinite(y))).select(1, result)


def _positive_power(x: Value, y: Value) -> Value:
    """`exp` turns an absolute error into a relative one, so `y * log(x)` needs more bits than an f32 has."""
    log_head, log_tail = long_log(x)
    y_head, y_tail = split(y)
    rough = y * with_log_limits(x, log_head)
    in_range = abs(rough) < 128
    tail = y_tail.fma(log_head, y * log_tail)
    return exp_of_sum(in_range.select(y_head * log_head, rough), in_range.select(tail, 0))


def _is_whole(x: Value) -> Value:
    return truncate(x).equals(x)


def cbrt(x: Value) -> Value:
    """An estimate, then one step of Newton's method."""
    size = abs(x)
    root = exp(log(size) * (1 / 3))
    root = (size / (root * root) - root).fma(1 / 3, root)
    return ((size > 0) & is_finite(x)).select(copy_sign(root, x), x)


# tanh(x) = x P(x**2) / Q(x**2) for |x| <= 9, within 3e-8.
_TANH_TOP = (1, 0.1338398, 0.0034989966, 2.0661271e-05, 1.3419833e-08)
_TANH_BOTTOM = (1, 0.467173, 0.025890209, 0.00032910393, 7.8047344e-07)
# erf(x) = x P(x**2) / Q(x**2) for |x| <= 3.9, within 6e-8.
_ERF_TOP = (1.1283792, 0.17504036, 0.049539182, 0.002963208, 0.00021671188)
_ERF_BOTTOM = (1, 0.48845991, 0.1067192, 0.013167266, 0.00090709055, 2.3197119e-05, -1.2138962e-07)
# erfc(x) = exp(-x**2) P((x - 2) / (x + 2)) / (x + 2) for x from 0 to 10.5, within 8e-8.
_ERFC = (
    1.0215827,
    -0.68716097,
    0.27946958,
    -0.036435362,
    -0.021483274,
    0.006438345,
    0.0029789282,
    -0.0007563987,
    -0.00046244805,
)


def tanh(x: Value) -> Value:
    return _saturating_ratio(x, _TANH_TOP, _TANH_BOTTOM, limit=9)


def erf(x: Value) -> Value:
    return _saturating_ratio(x, _ERF_TOP, _ERF_BOTTOM, limit=3.9)


def _saturating_ratio(x: Value, top: Sequence[float], bottom: Sequence[float], limit: float) -> Value:
    """An odd function that never passes 1, and is exactly 1 beyond `limit`: GELU multiplies what is left."""
    size, square = abs(x), x * x
    ratio = _quotient(size * polynomial(square, top), polynomial(square, bottom))
    return copy_sign((size > limit).select(1, at_most(ratio, 1)), x)


def _quotient(top: Value, bottom: Value) -> Value:
    """For a divisor from 1 up. NVIDIA's division branches for rare cases, so its lanes cannot overlap."""
    if top.k.target.flavour != "shader":
        return divide_roughly(top, bottom)
    root = bottom.apply("GL.InverseSqrt")
    inverse = root * root
    rough = top * inverse
    return rough.fma(-bottom, top).fma(inverse, rough)


def erfc(x: Value) -> Value:
    size = at_most(abs(x), 10.5)
    head, tail = split(size)
    gaussian = exp_of_sum(-head * head, -tail * (size + head))
    reciprocal = 1 / (size + 2)
    result = polynomial((size - 2) * reciprocal, _ERFC) * reciprocal * gaussian
    return x.equals(0).select(1, (x < 0).select(2 - result, result))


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


_INLINE: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "sinh": sinh,
    "cosh": cosh,
    "log": log,
    "log2": log2,
    "log10": log10,
    "log1p": log1p,
    "asinh": asinh,
    "acosh": acosh,
    "atanh": atanh,
    "pow": power,
    "cbrt": cbrt,
    "tanh": tanh,
    "erf": erf,
    "erfc": erfc,
    "sin": sin,
    "cos": cos,
    "tan": tan,
    "asin": asin,
    "acos": acos,
    "atan": atan,
    "atan2": atan2,
}

_FASTER_INLINE = {"cpu": {"exp", "erf", "tanh"}, "gpu": {"tanh"}}
"""Softmax and GELU spend their time in these. A call to the CPU runtime's library is slower, and the library
of Intel's GPUs would round its division correctly."""

NAMES = tuple(_INLINE)


def has_f64_library(target: Target) -> bool:
    """GLSL has no transcendental function of an f64."""
    return target.fp64 and target.flavour == "kernel"


def call(name: str, x: Value, *others: Value) -> Value:
    target = x.k.target
    if x.type.element == "f64" and not has_f64_library(target):
        return softfloat.function(name, x.align(*others))
    faster = name in _FASTER_INLINE[target.family] and x.type.element == "f32"
    if target.flavour == "shader" or faster:
        return _INLINE[name](*x.align(*others))
    return x.apply(f"CL.{name}", *others)
