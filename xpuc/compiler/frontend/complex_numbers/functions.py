"""Elementary functions of `a + bi`, with C's values at infinity and its sides of the branch cuts."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from xpuc.compiler.frontend.complex_numbers.arithmetic import promoted, times
from xpuc.compiler.frontend.complex_numbers.rules import Parts, complex_rule, joined, parts
from xpuc.compiler.frontend.decompositions.rules import aten

_Function: TypeAlias = Callable[[Tensor, Tensor], Parts]

_TANH_IS_FLAT = 20.0
_SMALL_POWERS = range(-4, 9)


def _function(operator: Any, mirrored: Any = None) -> Callable[[_Function], _Function]:
    """`mirrored` is the same function with the axes exchanged, as `sin` is of `sinh`."""

    def register(function: _Function) -> _Function:
        complex_rule(operator.default)(lambda z: joined(*function(*parts(z))))
        if mirrored:
            complex_rule(mirrored.default)(lambda z: joined(*function(*parts(z)[::-1])[::-1]))
        return function

    return register


def _scaled(size: Tensor, factor: Tensor) -> Tensor:
    """Zero where the factor is, even if the size has overflowed."""
    return torch.where(factor == 0, factor, size * factor)


def _is_infinite(a: Tensor, b: Tensor) -> Tensor:
    return a.isinf() | b.isinf()


def _turned(size: Tensor, angle: Tensor, is_extreme: Tensor) -> Tensor:
    """`size * cos(angle)`. A size that is extreme, which is zero or infinite, outweighs an unknown angle."""
    return torch.where(is_extreme & ~angle.isfinite(), size.abs(), size * angle.cos())


def _polar(size: Tensor, angle: Tensor, exponent: Tensor) -> Parts:
    """Of a size that is some number to the `exponent`."""
    is_lost = (exponent == -math.inf) & ~angle.isfinite()
    return _turned(size, angle, exponent.isinf()), _scaled(size, angle.sin()).masked_fill(is_lost, 0)


@_function(aten.exp)
def exp(a: Tensor, b: Tensor) -> Parts:
    return _polar(a.exp(), b, a)


@_function(aten.exp2)
def exp2(a: Tensor, b: Tensor) -> Parts:
    return _polar(a.exp2(), b * math.log(2), a)


@_function(aten.expm1)
def expm1(a: Tensor, b: Tensor) -> Parts:
    return a.expm1() * b.cos() - (b * 0.5).sin().square() * 2, exp(a, b)[1]


@_function(aten.log)
def log(a: Tensor, b: Tensor) -> Parts:
    """The modulus itself may overflow, and near 1 its logarithm would have few digits."""
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    ratio = torch.where(large == 0, 0, small / large)
    real = large.log() + ratio.square().log1p() * 0.5
    return real.masked_fill(_is_infinite(a, b), math.inf), torch.atan2(b, a)


@_function(aten.log2)
def log2(a: Tensor, b: Tensor) -> Parts:
    real, imag = log(a, b)
    return real / math.log(2), imag / math.log(2)


@_function(aten.log10)
def log10(a: Tensor, b: Tensor) -> Parts:
    real, imag = log(a, b)
    return real / math.log(10), imag / math.log(10)


@_function(aten.log1p)
def log1p(a: Tensor, b: Tensor) -> Parts:
    real, imag = log(a + 1, b)
    near_zero = (a * (a + 2) + b * b).log1p() * 0.5
    return torch.where(a.abs() + b.abs() < 0.5, near_zero, real), imag


@_function(aten.sqrt)
def sqrt(a: Tensor, b: Tensor) -> Parts:
    large = (a.abs() * 0.5 + torch.hypot(a * 0.5, b * 0.5)).sqrt().masked_fill(b.isinf(), math.inf)
    small = torch.where((large == 0) | b.isinf(), b.abs(), b.abs() / (large * 2))
    return torch.where(a >= 0, large, small), torch.where(a >= 0, small, large).copysign(b)


@complex_rule(aten.rsqrt.default)
def reciprocal_sqrt(z: Tensor) -> Tensor:
    return z.sqrt().reciprocal()


@complex_rule(aten.sigmoid.default)
def sigmoid(z: Tensor) -> Tensor:
    return (z.neg().exp() + 1).reciprocal()


@_function(aten.sinh, aten.sin)
def sinh(a: Tensor, b: Tensor) -> Parts:
    return _turned(a.sinh(), b, a.isinf() | (a == 0)), _scaled(a.cosh(), b.sin())


@_function(aten.cosh)
def cosh(a: Tensor, b: Tensor) -> Parts:
    imag = _scaled(a.sinh(), b.sin())
    return _turned(a.cosh(), b, a.isinf()), imag.masked_fill((a == 0) & ~b.isfinite(), 0)


@_function(aten.cos)
def cos(a: Tensor, b: Tensor) -> Parts:
    return cosh(-b, a)


# The rest follow Kahan's "Branch cuts for complex elementary functions".


@_function(aten.tanh, aten.tan)
def tanh(a: Tensor, b: Tensor) -> Parts:
    near, slope = a.clamp(-_TANH_IS_FLAT, _TANH_IS_FLAT), b.tan()
    stretched = (slope * slope + 1) * near.sinh()
    divisor = stretched * near.sinh() + 1
    real, imag = stretched * near.cosh() / divisor, slope / divisor * ((near.abs() - a.abs()) * 2).exp()
    real = torch.where(a.isinf(), a.sign(), torch.where(a == 0, a, real))
    return real, imag.masked_fill(a.isinf() & ~b.isfinite(), 0)


def _with_limit(a: Tensor, b: Tensor, finite: Parts, limit: Parts) -> Parts:
    """`limit` where the operand is infinite."""
    real, imag = (torch.where(_is_infinite(a, b), *pair) for pair in zip(limit, finite, strict=True))
    return real, imag


@_function(aten.asin, aten.asinh)
def asin(a: Tensor, b: Tensor) -> Parts:
    (p, q), (r, s) = sqrt(1 - a, -b), sqrt(a + 1, b)
    finite = torch.atan2(a, p * r - q * s), (p * s - q * r).asinh()
    return _with_limit(a, b, finite, (torch.atan2(a, b.abs()), torch.full_like(b, math.inf).copysign(b)))


@_function(aten.acos)
def acos(a: Tensor, b: Tensor) -> Parts:
    (p, q), (r, s) = sqrt(1 - a, -b), sqrt(a + 1, b)
    finite = torch.atan2(p, r) * 2, (q * r - p * s).asinh()
    return _with_limit(a, b, finite, (torch.atan2(b.abs(), a), -torch.full_like(b, math.inf).copysign(b)))


@_function(aten.acosh)
def acosh(a: Tensor, b: Tensor) -> Parts:
    (p, q), (r, s) = sqrt(a - 1, b), sqrt(a + 1, b)
    finite = (p * r + q * s).asinh(), torch.atan2(q, r) * 2
    return _with_limit(a, b, finite, (torch.full_like(a, math.inf), torch.atan2(b, a)))


@_function(aten.atanh, aten.atan)
def atanh(a: Tensor, b: Tensor) -> Parts:
    (p, q), (r, s) = log1p(a, b), log1p(-a, -b)
    right_angle = torch.where(b.isnan(), b, torch.full_like(b, math.pi / 2).copysign(b))
    return _with_limit(a, b, ((p - r) * 0.5, (q - s) * 0.5), (torch.zeros_like(a).copysign(a), right_angle))


@complex_rule(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def power(base: Any, exponent: Any) -> Tensor:
    a, b, c, d = promoted(base, exponent)
    if isinstance(exponent, int | float) and exponent in _SMALL_POWERS:
        product = (
            math.prod([base] * (abs(int(exponent)) - 1), start=base) if exponent else torch.ones_like(base)
        )
        return product.reciprocal() if exponent < 0 else product.clone()
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return torch.sqrt(base) if exponent > 0 else torch.rsqrt(base)
    real, imag = exp(*times(c, d, *log(a, b)))
    is_one, is_zero = (c == 0) & (d == 0), (a == 0) & (b == 0) & (c > 0)
    return joined(
        torch.where(is_one | is_zero, is_one.to(real.dtype), real), imag.masked_fill(is_one | is_zero, 0)
    )
