"""Elementwise operators, distances, and operators on the bits of numbers."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import HALVES, aten, composite_rule, is_integral, rule, widen

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@rule(aten.gelu.default)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    wide = widen(x)
    if approximate == "tanh":
        gate = torch.tanh((wide + wide * wide * wide * 0.044715) * math.sqrt(2 / math.pi))
    else:
        gate = torch.erf(wide * math.sqrt(0.5))
    return (wide * 0.5 * (gate + 1)).to(x.dtype)


@rule(aten.pow.Tensor_Scalar)
def power(x: Tensor, exponent: Any) -> Any:
    if not isinstance(exponent, int | float) or x.is_complex():
        return NotImplemented
    dtype = torch.result_type(x, exponent)
    base = widen(x.to(dtype))
    if exponent in (0.5, -0.5):
        return (base.sqrt() if exponent > 0 else base.rsqrt()).to(dtype)
    if not (is_integral(dtype) or exponent in range(-2, 5)):
        return NotImplemented
    product = _repeated_product(base, abs(int(exponent)))
    return (product if exponent >= 0 else 1 / product).to(dtype)


def _repeated_product(x: Tensor, count: int) -> Tensor:
    if count < 2:
        return x.clone() if count else torch.ones_like(x)
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


@rule(aten.floor_divide.default)
def floor_divide(x: Tensor, y: Any) -> Any:
    """`1.0 // 0.1` is 9, although `1.0 / 0.1` rounds to 10."""
    dtype = torch.result_type(x, y)
    if is_integral(dtype):
        return NotImplemented
    x, y = widen(x.to(dtype)), widen(y.to(dtype)) if isinstance(y, Tensor) else y
    rest, quotient = x.fmod(y), x / y
    whole = ((x - rest) / y).round() - (rest.sign() * y < 0).to(x.dtype)
    return torch.where(x.new_zeros(()) == y, quotient, whole.copysign(quotient)).to(dtype)


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(x: Tensor, y: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode == "trunc" and not is_integral(torch.result_type(x, y)):
        return (x / y).trunc()
    return floor_divide(x, y) if rounding_mode == "floor" else NotImplemented


@rule(aten.neg.default)
def negate(x: Tensor) -> Any:
    """torch-mlir's own takes an integer through float32."""
    return x * -1 if is_integral(x.dtype) else NotImplemented


@rule(aten.hardtanh.default)
def hard_tanh(x: Tensor, min_val: Any = -1, max_val: Any = 1) -> Tensor:
    """torch-mlir's own loses a NaN."""
    return x.clamp(int(min_val), int(max_val)) if is_integral(x.dtype) else x.clamp(min_val, max_val)


@rule(aten.logaddexp.default)
def log_add_exp(x: Tensor, y: Tensor, unit: float = 1) -> Tensor:
    """`unit` is the natural logarithm of the base."""
    dtype = torch.result_type(x, y)
    x, y = widen(x.to(dtype)), widen(y.to(dtype))
    gap = torch.where(x == y, 0, (x - y).abs())
    return (x.maximum(y) + (gap * -unit).exp().log1p() / unit).to(dtype)


@rule(aten.logaddexp2.default)
def log_add_exp2(x: Tensor, y: Tensor) -> Tensor:
    return log_add_exp(x, y, math.log(2))


@rule(aten.angle.default)
def angle(x: Tensor) -> Tensor:
    x = x.to(torch.result_type(x, 1.0))
    return torch.where(x.isnan(), x, x.new_full((), math.pi) * (x < 0))


@rule(aten.isnan.default)
def is_nan(x: Tensor) -> Tensor:
    return x != x


@rule(aten.isinf.default)
def is_infinite(x: Tensor) -> Tensor:
    return x.abs() == math.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


@rule(aten.fmax.default)
def larger_number(x: Tensor, y: Tensor) -> Tensor:
    """torch-mlir's own `fmax` and `fmin` never finish lowering when their operands broadcast."""
    return torch.where(y.isnan() | (x > y), x, y)


@rule(aten.fmin.default)
def smaller_number(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y.isnan() | (x < y), x, y)


@composite_rule(aten.rrelu.default)
def rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any) -> Any:
    return NotImplemented if training else torch.nn.functional.leaky_relu(x, (lower + upper) / 2)


@rule(aten._cdist_forward.default)
def distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    distance: Tensor = torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, dim=-1)
    return distance


@rule(aten._pdist_forward.default)
def distances_of_pairs(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    distance: Tensor = torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)
    return distance


@rule(aten.reciprocal.default)
def reciprocal(x: Tensor) -> Tensor:
    """torch-mlir's own asserts that no element is zero."""
    return x.new_ones(()) / x


def _scan_halves(scan: Any, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    dtype = dtype or x.dtype
    return scan(x.to(dtype).float(), dim).to(dtype) if dtype in HALVES else NotImplemented


rule(aten.cumsum.default)(partial(_scan_halves, torch.cumsum))
rule(aten.cumprod.default)(partial(_scan_halves, torch.cumprod))


@rule(aten.ldexp.Tensor)
def times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    """A whole exponent is applied in thirds, since its power may be out of range where the result is not."""
    if not x.is_floating_point() or not is_integral(exponent.dtype):
        return x * torch.pow(2.0, exponent)
    result = widen(x)
    bits, fraction, bias = (torch.int64, 52, 1023) if x.dtype == torch.float64 else (torch.int32, 23, 127)
    whole = exponent.long().clamp(-3 * (bias - 1), 3 * (bias - 1)).to(bits)
    for third in range(3):
        result = result * ((whole + third) // 3 + bias << fraction).view(result.dtype)
    return result.to(x.dtype)


@rule(aten.hypot.default)
def hypotenuse(x: Tensor, y: Tensor) -> Tensor:
    """The squares would overflow long before the result does."""
    dtype = torch.result_type(x, y)
    x, y = widen(x.to(dtype)).abs(), widen(y.to(dtype)).abs()
    longer = x.maximum(y)
    ratio = x.minimum(y) / torch.where(longer == 0, 1, longer)
    return torch.where(x.isinf() | y.isinf(), math.inf, longer * (1 + ratio * ratio).sqrt()).to(dtype)


# Operators on the representation of numbers.


def _bits(x: Tensor) -> Tensor:
    return x.view(_INTEGERS[x.itemsize])


@rule(aten.view.dtype)
def reinterpret(x: Tensor, dtype: torch.dtype) -> Any:
    """A wide element is several narrow ones along the last axis, the lowest bits first."""
    if x.itemsize == dtype.itemsize or x.is_complex() or dtype.is_complex:
        return NotImplemented
    narrow, wide = sorted((x.itemsize, dtype.itemsize))
    shifts = torch.arange(0, 8 * wide, 8 * narrow, dtype=_INTEGERS[wide], device=x.device)
    if x.itemsize == wide:
        return (_bits(x).unsqueeze(-1) >> shifts).to(_INTEGERS[narrow]).flatten(-2).view(dtype)
    parts = _bits(x).unflatten(-1, (-1, wide // narrow)).to(shifts.dtype) & (1 << 8 * narrow) - 1
    return (parts << shifts).sum(-1, dtype=shifts.dtype).view(dtype)


@rule(aten.signbit.default)
def sign_bit(x: Tensor) -> Tensor:
    return (x.new_ones(()).copysign(x) if x.is_floating_point() else x) < 0


@rule(aten.nextafter.default)
def next_after(x: Tensor, goal: Tensor) -> Tensor:
    dtype = torch.result_type(x, goal)
    x, goal = x.to(dtype), goal.to(dtype)
    moved = _half_neighbour(x, goal) if dtype in HALVES else _neighbour(x, goal)
    return torch.where(x.isnan() | goal.isnan(), math.nan, torch.where(x == goal, goal, moved))


def _neighbour(x: Tensor, goal: Tensor) -> Tensor:
    bits, sign = _bits(x), torch.iinfo(_INTEGERS[x.itemsize]).min
    stepped = torch.where((goal > x) == (bits >= 0), bits + 1, bits - 1)
    return torch.where(bits & ~sign == 0, _bits(goal) & sign | 1, stepped).view(x.dtype)


def _half_neighbour(x: Tensor, goal: Tensor) -> Tensor:
    """Kernels cannot see a half's bits. A step of just over half the spacing rounds to the next one."""
    info, wide = torch.finfo(x.dtype), x.float()
    step = (wide.abs() * (info.eps / 2 * (1 + info.eps))).clamp(min=info.smallest_normal * info.eps)
    moved = torch.where(goal > x, wide + step, wide - step)
    return torch.where(x.isinf(), wide.clamp(info.min, info.max), moved).to(x.dtype)


@rule(aten.frexp.Tensor)
def fraction_and_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = widen(x)
    info = torch.finfo(wide.dtype)
    digits, bias = -round(math.log2(info.eps)), 1 - round(math.log2(info.smallest_normal))
    is_subnormal = wide.abs() < info.smallest_normal
    bits, field = _bits(torch.where(is_subnormal, wide / info.eps, wide)), (2 * bias + 1) << digits
    exponent = ((bits & field) >> digits) - (bias - 1) - is_subnormal * digits
    fraction = (bits & ~field | (bias - 1) << digits).view(wide.dtype)
    is_plain = (wide != 0) & wide.isfinite()
    return torch.where(is_plain, fraction, wide).to(x.dtype), torch.where(is_plain, exponent, 0).int()
