"""Unsigned 64-bit words, on their own and as fixed-point numbers.

A *fixed* number counts units of `2**-63`. It lies in [0, 2), or in [-1, 1) where it is said to be signed.
Counts of bits are int32, because many GPUs have to emulate 64-bit integers too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from xpuc.compiler.codegen.math import integers
from xpuc.compiler.codegen.spirv.builder import Value

TOP = 2**63
"""The highest bit, which is also 1 as a fixed number."""


def routine(body: Callable[..., Value]) -> Callable[..., Value]:
    """Make `body` a function that a module defines once. It takes and gives scalars, and no bool."""

    @functools.wraps(body)
    def call(*arguments: Value) -> Value:
        return arguments[0].k.call(f"xpuc_f64_{body.__name__.lstrip('_')}", body, *arguments)

    return call


def is_set(a: Value) -> Value:
    return a.apply("INotEqual", 0, element="i1")


def high_half(a: Value) -> Value:
    return a.shift_in_zeros(32).to("i32")


def has_top_bit(a: Value) -> Value:
    return high_half(a) < 0


def widen(a: Value) -> Value:
    """An int32 that is not negative, or a bool."""
    return a.to("i64", unsigned=True)


def clamp(count: Value, low: int, high: int) -> Value:
    return integers.minimum(integers.maximum(count, count.like(low)), count.like(high))


@routine
def shift_right(a: Value, count: Value) -> Value:
    """By any count. A negative one shifts left."""
    right, left = a.shift_in_zeros(widen(count & 63)), a << widen(-count & 63)
    return (integers.absolute(count) > 63).select(0, (count < 0).select(left, right))


@routine
def shift_right_sticky(a: Value, count: Value) -> Value:
    """The lowest bit tells whether anything was lost, which is all that rounding needs to know of it."""
    step = widen(clamp(count, 0, 63))
    kept = a.shift_in_zeros(step)
    return kept | widen(is_set(a - (kept << step)))


@routine
def leading_zeros(a: Value) -> Value:
    """At most 63, so that it is always a valid count for a shift."""
    in_low_half = high_half(a).equals(0)
    half = in_low_half.select(a.to("i32") | 1, high_half(a))
    zeros = half.apply("CL.clz") if a.k.target.flavour == "kernel" else 31 - half.apply("GL.FindUMsb")
    return in_low_half.select(zeros + 32, zeros)


@routine
def multiply_high(a: Value, b: Value) -> Value:
    """The upper word of the product."""
    a_low, b_low = a & 2**32 - 1, b & 2**32 - 1
    a_high, b_high = a.shift_in_zeros(32), b.shift_in_zeros(32)
    first = a_high * b_low + (a_low * b_low).shift_in_zeros(32)
    second = a_low * b_high + (first & 2**32 - 1)
    return a_high * b_high + first.shift_in_zeros(32) + second.shift_in_zeros(32)


@routine
def product(a: Value, b: Value) -> Value:
    """Of two fixed numbers, rounded down."""
    return multiply_high(a, b) << 1 | (a * b).shift_in_zeros(63)


@routine
def _multiply_add(a: Value, b: Value, c: Value) -> Value:
    """Of signed fixed numbers. Read as unsigned, a negative factor is too large by 2."""
    return product(a, b) - ((a >> 63 & b) + (b >> 63 & a) << 1) + c


def polynomial(x: Value, coefficients: Sequence[Fraction]) -> Value:
    """Of a signed fixed `x`, constant term first. Only Horner's last sum may reach 1, and is unsigned."""
    result, *rest = (x.like(math.floor(each * TOP)) for each in reversed(coefficients))
    for coefficient in rest:
        result = _multiply_add(result, x, coefficient)
    return result


@routine
def reciprocal(a: Value) -> Value:
    """Of a fixed number of at least 1, within 3 units. Each step of Newton's method doubles the bits."""
    result = _from_f32(1 / _to_f32(a))
    for _ in range(2):
        result = product(result, -product(a, result))
    return result


@routine
def half_root(half: Value) -> Value:
    """`sqrt(x) / 2` within 8 units, given `x / 2` as a fixed number of at least 1/2."""
    inverse = _from_f32((_to_f32(half) * 2).extended("rsqrt", "InverseSqrt"))
    for _ in range(2):
        inverse = product(inverse, 3 * TOP // 2 - product(product(half, inverse), inverse))
    return product(half, inverse)


def _to_f32(a: Value) -> Value:
    """For a first guess, of which 17 bits must be right. Every device's f32 gives 21."""
    return a.shift_in_zeros(40).to("i32").to("f32") * 2.0**-23


def _from_f32(x: Value) -> Value:
    return widen((x * 2.0**30).to("i32")) << 33
