"""Floats taken apart, with 11 bits more than an f64 and an exponent that does not overflow.

A function is computed in these and rounded once, so it needs neither scaling nor compensated sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeAlias

from xpuc.compiler.codegen.math import integers
from xpuc.compiler.codegen.math.integers import below
from xpuc.compiler.codegen.math.softfloat import words
from xpuc.compiler.codegen.math.softfloat.words import TOP, has_top_bit, is_set, routine, widen
from xpuc.compiler.codegen.spirv.builder import Value

Number: TypeAlias = "Wide | Fraction | float"

_ZERO_EXPONENT = -(2**20)
_INFINITE_EXPONENT = 2**16


@dataclass(frozen=True)
class Wide:
    """`significand * 2**exponent`. The significand is a fixed number of at least 1, or else zero.

    There is no NaN. An infinity is a very large number and zero has a very low exponent, so that most limits
    come out by themselves. Arithmetic rounds towards zero.
    """

    negative: Value
    exponent: Value
    significand: Value

    @staticmethod
    def normalized(negative: Value, exponent: Value, fixed: Value) -> Wide:
        zeros = words.leading_zeros(fixed)
        return Wide(negative, is_set(fixed).select(exponent - zeros, _ZERO_EXPONENT), fixed << widen(zeros))

    @staticmethod
    def of_fixed(fixed: Value, exponent: int = 0) -> Wide:
        count = words.high_half(fixed)
        return Wide.normalized((count < 0).like(False), count.like(exponent), fixed)

    @staticmethod
    def of_integer(integer: Value) -> Wide:
        """Of a signed int32."""
        return replace(Wide.of_fixed(widen(integers.absolute(integer)), 63), negative=integer < 0)

    @staticmethod
    def unpack(bits: Value) -> Wide:
        """The bits of an f64. A NaN counts as an infinity."""
        field = words.high_half(bits) >> 20 & 0x7FF
        exponent = field.equals(0x7FF).select(_INFINITE_EXPONENT, words.clamp(field, 1, 0x7FF) - 1023)
        fraction = bits << 11
        return Wide.normalized(has_top_bit(bits), exponent, is_set(field).select(fraction | TOP, fraction))

    def pack(self) -> Value:
        """The bits of the nearest f64."""
        return _round_to_f64(self.exponent, self.significand) | widen(self.negative) << 63

    def pack_f32(self) -> Value:
        size = _round(self.exponent, self.significand, fraction_bits=23, bias=127)
        return size.to("i32") | self.negative.to("i32") << 31

    def like(self, number: Number) -> Wide:
        if isinstance(number, Wide):
            return number
        size = abs(Fraction(number))
        exponent = size.numerator.bit_length() - size.denominator.bit_length()
        if size < Fraction(2) ** exponent:
            exponent -= 1
        return Wide(
            self.negative.like(number < 0),
            self.exponent.like(exponent if size else _ZERO_EXPONENT),
            self.significand.like(round(size * Fraction(2) ** (63 - exponent))),
        )

    def where(self, condition: Value, other: Number) -> Wide:
        """This where `condition` holds and `other` elsewhere."""
        other = self.like(other)
        return Wide(
            condition.select(self.negative, other.negative),
            condition.select(self.exponent, other.exponent),
            condition.select(self.significand, other.significand),
        )

    def is_zero(self) -> Value:
        return self.significand.equals(0)

    def is_smaller(self, other: Number) -> Value:
        """Whatever the signs."""
        other = self.like(other)
        tied = self.exponent.equals(other.exponent)
        return (self.exponent < other.exponent) | tied & below(self.significand, other.significand)

    def scaled(self, exponent: Value | int) -> Wide:
        return replace(self, exponent=self.exponent + exponent)

    def with_sign(self, negative: Value) -> Wide:
        return replace(self, negative=negative)

    def __neg__(self) -> Wide:
        return self.with_sign(~self.negative)

    def __abs__(self) -> Wide:
        return self.with_sign(self.negative.like(False))

    def __add__(self, other: Number) -> Wide:
        other = self.like(other)
        swap = self.is_smaller(other)
        large, small = other.where(swap, self), self.where(swap, other)
        term = words.shift_right(small.significand, large.exponent - small.exponent)
        opposed = large.negative ^ small.negative
        total = large.significand + opposed.select(-term, term)
        carry = ~opposed & below(total, term)
        total = carry.select(total.shift_in_zeros(1) | TOP, total)
        return Wide.normalized(large.negative & is_set(total), large.exponent + carry.to("i32"), total)

    def __sub__(self, other: Number) -> Wide:
        return self + -self.like(other)

    def __rsub__(self, other: Fraction | float) -> Wide:
        return -self + other

    def __mul__(self, other: Number) -> Wide:
        other = self.like(other)
        high = words.multiply_high(self.significand, other.significand)
        carry = has_top_bit(high)
        significand = carry.select(
            high, high << 1 | (self.significand * other.significand).shift_in_zeros(63)
        )
        exponent = is_set(high).select(self.exponent + other.exponent + carry.to("i32"), _ZERO_EXPONENT)
        return Wide(self.negative ^ other.negative, exponent, significand)

    def __truediv__(self, other: Wide) -> Wide:
        inverse = Wide.normalized(other.negative, -other.exponent, words.reciprocal(other.significand | TOP))
        return self * inverse

    def sqrt(self) -> Wide:
        """Of its size."""
        root = Wide.of_fixed(words.half_root(self.half_radicand()), 1).scaled(self.exponent >> 1)
        return root.where(~self.is_zero(), 0)

    def half_radicand(self) -> Value:
        """Half of what is left beside an even power of two, as a fixed number."""
        return (self.significand | TOP).shift_in_zeros(widen(~self.exponent & 1))

    def fixed(self) -> Value:
        """As a signed fixed number, if it is smaller than 1."""
        size = words.shift_right(self.significand, -self.exponent)
        return self.negative.select(-size, size)

    def polynomial(self, coefficients: Sequence[Fraction]) -> Wide:
        """See `words.polynomial` for the limits."""
        return Wide.of_fixed(words.polynomial(self.fixed(), coefficients))


def taylor(powers: range, sign: int = 1) -> list[Fraction]:
    """The reciprocals of the factorials of `powers`. They alternate if `sign` is -1."""
    return [Fraction(sign**place, math.factorial(power)) for place, power in enumerate(powers)]


@routine
def _round_to_f64(exponent: Value, significand: Value) -> Value:
    return _round(exponent, significand, fraction_bits=52, bias=1023)


def _round(exponent: Value, significand: Value, fraction_bits: int, bias: int) -> Value:
    """To nearest, ties to even. The leading bit adds 1 to the exponent's field, as does a carry."""
    dropped = 63 - fraction_bits
    significand = words.shift_right_sticky(significand, 1 - bias - exponent)
    kept, rest = significand.shift_in_zeros(dropped), significand & 2**dropped - 1
    rounded = kept + (rest + (kept & 1) + (2 ** (dropped - 1) - 1)).shift_in_zeros(dropped)
    field = widen(words.clamp(exponent + (bias - 1), 0, 2 * bias))
    return (exponent > bias).select(2 * bias + 1 << fraction_bits, (field << fraction_bits) + rounded)
