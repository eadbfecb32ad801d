"""Arithmetic, comparisons, and the reductions that mix the parts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.complex_numbers.rules import Parts, complex_rule, joined, parts
from xpuc.compiler.frontend.decompositions.rules import Unsupported, aten, rule


def promoted(x: Any, y: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The parts of both, in the dtype that they have together."""
    examples = (1.0 if isinstance(each, torch.SymInt | torch.SymFloat) else each for each in (x, y))
    dtype = torch.result_type(*examples)
    return *parts(x, dtype), *parts(y, dtype)


@complex_rule(aten.add.Tensor, aten.add.Scalar)
def add(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    a, b, c, d = promoted(x, y)
    if alpha != 1:
        c, d = times(c, d, *parts(alpha, c.dtype))
    return joined(a + c, b + d)


@complex_rule(aten.sub.Tensor, aten.sub.Scalar)
def subtract(x: Any, y: Any, alpha: Any = 1) -> Any:
    a, b, c, d = promoted(x, y)
    return joined(a - c, b - d) if alpha == 1 else add(x, y, -alpha)


def times(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Parts:
    return a * c - b * d, a * d + b * c


@complex_rule(aten.mul.Tensor, aten.mul.Scalar)
def multiply(x: Any, y: Any) -> Tensor:
    return joined(*times(*promoted(x, y)))


@complex_rule(aten.div.Tensor, aten.div.Scalar)
def divide(x: Any, y: Any) -> Tensor:
    """Smith's method, which never squares the divisor."""
    a, b, c, d = promoted(x, y)
    is_wide = c.abs() >= d.abs()
    large, small = torch.where(is_wide, c, d), torch.where(is_wide, d, c)
    ratio = torch.where(small == 0, 0, small / large)
    scale = torch.where(large == 0, 0, large + small * ratio)
    real = torch.where(is_wide, a + b * ratio, a * ratio + b)
    imag = torch.where(is_wide, b - a * ratio, b * ratio - a)
    return joined(real / scale, imag / scale)


@complex_rule(aten.reciprocal.default)
def reciprocal(z: Tensor) -> Any:
    return divide(1, z)


@complex_rule(aten.abs.default)
def absolute(z: Tensor) -> Tensor:
    return torch.hypot(*parts(z))


@complex_rule(aten.angle.default)
def angle(z: Tensor) -> Tensor:
    a, b = parts(z)
    return torch.atan2(b, a)


@complex_rule(aten.sgn.default)
def direction(z: Tensor) -> Tensor:
    a, b = parts(z)
    length = torch.hypot(a, b)
    length = torch.where(length == 0, 1, length)
    return joined(a / length, b / length)


@rule(aten.polar.default)
def polar(length: Tensor, angle: Tensor) -> Tensor:
    return joined(length * angle.cos(), length * angle.sin())


@complex_rule(aten.eq.Tensor, aten.eq.Scalar)
def equal(x: Any, y: Any) -> Tensor:
    a, b, c, d = promoted(x, y)
    return (a == c) & (b == d)


@complex_rule(aten.ne.Tensor, aten.ne.Scalar)
def unequal(x: Any, y: Any) -> Any:
    return ~equal(x, y)


@complex_rule(aten.isnan.default)
def is_nan(z: Tensor) -> Tensor:
    return z != z


@complex_rule(aten.isinf.default)
def is_infinite(z: Tensor) -> Tensor:
    a, b = parts(z)
    return a.isinf() | b.isinf()


@complex_rule(aten.mm.default, aten.bmm.default)
def matrix_product(x: Tensor, y: Tensor) -> Tensor:
    """One real GEMM, with twice the K and twice the N."""
    c, d = parts(y)
    blocks = torch.cat([torch.cat([c, d], -1), torch.cat([-d, c], -1)], -2)
    return side_by_side(torch.cat(parts(x), -1) @ blocks)


def side_by_side(both: Tensor) -> Tensor:
    """The complex tensor whose rows are each stored as their real parts, then their imaginary parts."""
    halves = both.unflatten(-1, (2, both.shape[-1] // 2))
    return joined(halves.select(-2, 0).contiguous(), halves.select(-2, 1))


@complex_rule(aten.var.correction)
def variance(z: Tensor, *args: Any, **kwargs: Any) -> Any:
    a, b = (aten.var.correction(each, *args, **kwargs) for each in parts(z))
    return a + b


@complex_rule(aten.std.correction)
def deviation(z: Tensor, *args: Any, **kwargs: Any) -> Any:
    return variance(z, *args, **kwargs).sqrt()


@complex_rule(aten.var_mean.correction)
def variance_and_mean(z: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Parts:
    return variance(z, dim, correction=correction, keepdim=keepdim), z.mean(dim, keepdim)


@complex_rule(aten.std_mean.correction)
def deviation_and_mean(z: Tensor, *args: Any, **kwargs: Any) -> Parts:
    squared, mean = variance_and_mean(z, *args, **kwargs)
    return squared.sqrt(), mean


@complex_rule(aten.linalg_vector_norm.default)
def norm(x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    return aten.linalg_vector_norm(x.to(dtype or x.dtype).abs(), *args)


@complex_rule(aten.cumprod.default)
def running_product(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Each step doubles the number of factors that an element holds."""
    z = x.to(dtype or x.dtype).clone()
    length = z.shape[dim] if z.ndim else 1
    if not isinstance(length, int):
        raise Unsupported("a product of complex numbers needs an axis of a fixed length")
    for reach in (2**step for step in range(max(length - 1, 0).bit_length())):
        products = z.narrow(dim, reach, length - reach) * z.narrow(dim, 0, length - reach)
        z = torch.cat([z.narrow(dim, 0, reach), products], dim)
    return z


@complex_rule(aten.prod.default, aten.prod.dim_int)
def product(
    x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Any:
    if dim is None or not x.ndim:
        x, dim, keepdim = x.flatten(), 0, False
    if x.shape[dim] == 0:
        return x.sum(dim, keepdim, dtype=dtype) + 1
    last = x.cumprod(dim, dtype=dtype).select(dim, -1).clone()
    return last.unsqueeze(dim) if keepdim else last


def _on_truth(operator: Any, /, *args: Tensor | int | Sequence[int]) -> Any:
    return operator(*(each != 0 if isinstance(each, Tensor) else each for each in args))


for _packet in (aten.any, aten.all, aten.logical_not, aten.logical_and, aten.logical_or, aten.logical_xor):
    for _name in {"default", "dim", "dims"} & set(_packet.overloads()):
        complex_rule(getattr(_packet, _name))(functools.partial(_on_truth, getattr(_packet, _name)))
