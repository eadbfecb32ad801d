"""What can be read off the bits of an f64: its class, its order and its whole part."""

from xpuc.compiler.codegen.math.integers import below
from xpuc.compiler.codegen.math.softfloat import words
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
