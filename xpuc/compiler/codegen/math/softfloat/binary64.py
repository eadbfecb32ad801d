"""The bits of an f64: its class, its order and its whole part, and arithmetic on it."""

from xpuc.compiler.codegen.math.integers import below
from xpuc.compiler.codegen.math.softfloat import words
from xpuc.compiler.codegen.math.softfloat.wide import Wide
from xpuc.compiler.codegen.math.softfloat.words import TOP, has_top_bit, is_set, routine, widen
from xpuc.compiler.codegen.spirv.builder import Value

HALF, ONE, INFINITY, NAN = 0x3FE << 52, 0x3FF << 52, 0x7FF << 52, 0xFFF << 51


def size_of(x: Value) -> Value:
    return x & TOP - 1


def negate(x: Value) -> Value:
    return x ^ TOP


def copy_sign(x: Value, sign: Value) -> Value:
    # The usual masks, when a select follows them, are miscompiled by lavapipe 22 on AVX-512.
    return size_of(x) + (sign & TOP)


def exceeds(x: Value, limit: int) -> Value:
    """Whether it is NaN, or larger in size than the positive f64 with the bits `limit`."""
    return below(x.like(limit), size_of(x))


def is_nan(x: Value) -> Value:
    return exceeds(x, INFINITY)


def is_finite(x: Value) -> Value:
    return below(size_of(x), INFINITY)


def is_infinite(x: Value) -> Value:
    return size_of(x).equals(INFINITY)


def is_zero(x: Value) -> Value:
    return size_of(x).equals(0)


def is_negative(x: Value) -> Value:
    """Unlike the sign bit, it is false of -0."""
    return below(x.like(TOP), x)


def rank(x: Value) -> Value:
    """A word that is ordered as the numbers are. Both zeros have the same."""
    return has_top_bit(x).select(-x, x + TOP)


def _fraction_mask(x: Value) -> Value:
    """The bits that are worth less than 1."""
    exponent = (words.high_half(x) >> 20 & 0x7FF) - 1023
    return (exponent < 0).select(
        TOP - 1, x.like(2**52 - 1).shift_in_zeros(widen(words.clamp(exponent, 0, 52)))
    )


def _whole(x: Value, away: Value) -> Value:
    """Its neighbour towards zero, or the next whole number where `away` holds."""
    mask = _fraction_mask(x)
    unit = below(size_of(x), ONE).select(ONE, mask + 1)
    return x - (x & mask) + away.select(unit, 0)


def has_fraction(x: Value) -> Value:
    return is_set(x & _fraction_mask(x))


def is_odd(x: Value) -> Value:
    """Whether its whole part is. Between 1 and 2 the units' bit is the exponent's lowest, which is set."""
    in_range = ~below(size_of(x), ONE) & below(size_of(x), ONE + (53 << 52))
    return in_range & is_set(x & _fraction_mask(x) + 1)


@routine
def truncate(x: Value) -> Value:
    return x - (x & _fraction_mask(x))


@routine
def floor(x: Value) -> Value:
    return _whole(x, has_fraction(x) & has_top_bit(x))


@routine
def ceil(x: Value) -> Value:
    return _whole(x, has_fraction(x) & ~has_top_bit(x))


@routine
def round_to_even(x: Value) -> Value:
    mask = _fraction_mask(x)
    half = below(size_of(x), ONE).select(HALF, mask.shift_in_zeros(1) + 1)
    return _whole(x, has_fraction(x) & below(half, (x & mask) + widen(is_odd(x))))


# The operations that IEEE 754 rounds correctly, on the bits of f64s. A NaN's payload is not kept.

_MARGIN = 16
"""Units by which an estimate is lowered, so that it is never too large."""


@routine
def add(a: Value, b: Value) -> Value:
    swap = below(size_of(a), size_of(b))
    large, small = swap.select(b, a), swap.select(a, b)
    (field, first), (small_field, second) = _with_headroom(large), _with_headroom(small)
    second = words.shift_right_sticky(second, field - small_field)
    opposed = has_top_bit(a ^ b)
    total = first + opposed.select(-second, second)
    negative = has_top_bit(large) & (is_set(total) | ~opposed)
    result = Wide.normalized(negative, field - 1022, total).pack()
    return is_finite(large).select(result, (a ^ b).equals(TOP).select(NAN, large))


def _with_headroom(x: Value) -> tuple[Value, Value]:
    """The exponent's field, and half the significand as a fixed number. A subnormal is left as it is."""
    field = words.clamp(words.high_half(x) >> 20 & 0x7FF, 1, 0x7FF)
    return field, size_of(x) - (widen(field - 1) << 52) << 10


def subtract(a: Value, b: Value) -> Value:
    return add(a, negate(b))


@routine
def multiply(a: Value, b: Value) -> Value:
    x, y = Wide.unpack(a), Wide.unpack(b)
    result = x * y
    lost = is_set(x.significand * y.significand)
    rounded = Wide(result.negative, result.exponent, result.significand | widen(lost)).pack()
    invalid = is_nan(a) | is_nan(b) | is_infinite(a) & is_zero(b) | is_zero(a) & is_infinite(b)
    return invalid.select(NAN, rounded)


@routine
def divide(a: Value, b: Value) -> Value:
    """An estimate of 56 bits is right or 1 short. The remainder is small, so its low word tells which."""
    x, y = Wide.unpack(a), Wide.unpack(b)
    estimate = words.multiply_high(x.significand | TOP, words.reciprocal(y.significand | TOP))
    quotient = (estimate - _MARGIN).shift_in_zeros(6)
    divisor = (y.significand | TOP).shift_in_zeros(11)
    digits = _settle(quotient, (x.significand << 45) - quotient * divisor, divisor)
    result = Wide.normalized(x.negative ^ y.negative, x.exponent - y.exponent + 6, digits).pack()
    invalid = is_nan(a) | is_nan(b) | is_infinite(a) & is_infinite(b) | is_zero(a) & is_zero(b)
    return invalid.select(NAN, result)


@routine
def sqrt(a: Value) -> Value:
    x = Wide.unpack(a)
    half = x.half_radicand()
    root = (words.half_root(half) - _MARGIN).shift_in_zeros(7)
    digits = _settle(root, (half << 48) - root * root, root * 2 + 1)
    result = Wide.normalized(x.negative, (x.exponent >> 1) + 7, digits).pack()
    return is_negative(a).select(NAN, (is_finite(a) & ~is_zero(a)).select(result, a))


def _settle(estimate: Value, remainder: Value, step: Value) -> Value:
    """The true digits and then a sticky bit. Adding 1 to `estimate` takes `step` from the remainder."""
    short = ~below(remainder, step)
    inexact = is_set(short.select(remainder - step, remainder))
    return estimate + widen(short) << 1 | widen(inexact)


@routine
def from_f32(bits: Value) -> Value:
    field = bits >> 23 & 0xFF
    significand = widen(bits & 2**23 - 1 | is_set(field).to("i32") << 23) << 40
    result = Wide.normalized(bits < 0, words.clamp(field, 1, 0xFF) - 127, significand).pack()
    return field.equals(0xFF).select(result | INFINITY, result)


@routine
def to_f32(a: Value) -> Value:
    return is_nan(a).select(0x7FC00000, Wide.unpack(a).pack_f32())


@routine
def from_unsigned(integer: Value) -> Value:
    return Wide.of_fixed(integer, 63).pack()


@routine
def from_signed(integer: Value) -> Value:
    return from_unsigned(has_top_bit(integer).select(-integer, integer)) + (integer & TOP)


@routine
def to_integer(a: Value, bits: Value) -> Value:
    """Towards zero. What needs more than `bits` beside its sign gives `2**bits`, as it does on x86."""
    x = Wide.unpack(a)
    size = words.shift_right(x.significand, 63 - x.exponent)
    return (x.exponent < bits).select(x.negative.select(-size, size), words.shift_right(a.like(1), -bits))
