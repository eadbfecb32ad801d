"""Casts, also to the types that PyTorch lacks, and quantized arithmetic."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import onnx
import torch
from onnx import TensorProto
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import widen
from xpuc.compiler.loading.onnx.operators.layers import Ints, conv
from xpuc.compiler.loading.onnx.operators.rules import MICROSOFT, RULES, Operand, choose, rule, unsupported
from xpuc.compiler.loading.onnx.values import (
    Value,
    along,
    is_narrow,
    is_same,
    tensor,
    torch_dtype,
    type_name,
    type_of,
    typed,
)

_EXACT_TERMS = 256
"""So many products of two differences of bytes add up to less than 2**24, and so are exact in float32."""
_EXPONENT = 0x7F800000


def _info(kind: int) -> Any:
    describe: Any = ml_dtypes.finfo if torch_dtype(kind).is_floating_point else ml_dtypes.iinfo
    return describe(onnx.helper.tensor_dtype_to_np_dtype(kind))


def _limits(kind: int) -> tuple[int, int]:
    info = _info(kind)
    return int(info.min), int(info.max)


def _power_below(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & _EXPONENT).view(torch.float32)


def _to_small_float(x: Tensor, kind: int, saturate: int, round_mode: str = "up") -> Tensor:
    """The nearest value of a float type with eight bits or fewer."""
    info, name, x = _info(kind), type_name(kind), x.float()
    largest, least = float(info.max), float(info.smallest_normal)
    if kind == TensorProto.FLOAT8E8M0:
        step = _power_below(x.abs()).clamp(least, largest)
        rounding = {"up": torch.ceil, "down": torch.floor, "nearest": lambda each: (each + 0.5).floor()}
        y = choose(rounding, round_mode, "round_mode")(x.abs() / step) * step
        return y.clamp(least, largest) if saturate else torch.where(y > largest, math.nan, y.clamp(min=least))
    step = _power_below(x).clamp(least, largest) * 2.0**-info.nmant
    y = (x / step).round() * step
    if not name.startswith("float8"):
        return torch.where(y.isnan(), 0, y.clamp(-largest, largest))
    y = torch.where(y == 0, 0, y) if name.endswith("uz") else y
    if saturate:
        return y.clamp(-largest, largest)
    return torch.where(y.abs() > largest, y * math.inf if kind == TensorProto.FLOAT8E5M2 else math.nan, y)


@rule("Cast", minds_types=True)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    dtype = torch_dtype(to)
    if not is_narrow(to):
        return x.to(dtype)
    if dtype.is_floating_point:
        return typed(_to_small_float(x, to, saturate, round_mode), to)
    low, high = _limits(to)
    if x.is_floating_point():
        # What is out of range is undefined, and 0 in ONNX's own reference.
        return typed(torch.where((x > low - 1) & (x < high + 1), x, 0).to(dtype), to)
    return typed((((x.long() - low) & (high - low)) + low).to(dtype), to)


@rule("CastLike", folds=False, minds_types=True)
def cast_like(x: Operand, like: Operand, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return RULES["Cast"]([x], {"to": type_of(like), "saturate": saturate, "round_mode": round_mode})[0]


@rule("BitCast")
def bit_cast(x: Operand, *, to: int) -> Tensor:
    if is_narrow(to) or is_narrow(type_of(x)):
        raise unsupported(f"BitCast from {type_name(type_of(x))} to {type_name(to)}")
    return tensor(x).view(torch_dtype(to))


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point for the whole tensor, for each place along an axis, or for each block."""
    if is_same(parameter.numel(), 1):
        return parameter.reshape(())
    if not block_size:
        return along(parameter, axis, x.ndim)
    return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])


@rule("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear", minds_types=True)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Operand = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    kind = output_dtype or (TensorProto.UINT8 if zero is None else type_of(zero))
    dtype = (
        torch_dtype(precision) if precision else scale.dtype if scale.is_floating_point() else torch.float32
    )
    steps = (x.to(dtype) / spread(scale, x, axis, block_size).to(dtype)).float()
    offset = 0 if zero is None else spread(tensor(zero), x, axis, block_size).float()
    if torch_dtype(kind).is_floating_point:
        return typed(
            _to_small_float(torch.where(torch.as_tensor(offset) == 0, steps, steps + offset), kind, saturate),
            kind,
        )
    return typed((steps.round() + offset).clamp(*_limits(kind)).to(torch_dtype(kind)), kind)


@rule("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear", minds_types=True)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = x.float() if zero is None else x.float() - spread(zero, x, axis, block_size).float()
    return (steps * widen(spread(scale, x, axis, block_size))).to(
        torch_dtype(output_dtype) if output_dtype else scale.dtype
    )


@rule("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = (-low / scale).clamp(0, 255).round().to(torch.uint8)
    return quantize(x, scale, zero), scale, zero


def _centred(codes: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    if zero is None:
        return codes.float()
    return codes.float() - (spread(zero, codes, axis) if zero.ndim < 2 else zero).float()


def _exact(product: Callable[[int, int], Tensor], depth: Any, terms: int = 1) -> Tensor:
    """A sum in int32, from parts that GEMMs in float32 compute exactly. Each step of it has `terms`."""
    if not isinstance(depth, int):
        raise unsupported("a product of integers whose inner size varies")
    parts = -(-depth // max(_EXACT_TERMS // terms, 1)) or 1
    ends = [depth * each // parts for each in range(parts + 1)]
    first, *others = (product(a, b - a).int() for a, b in itertools.pairwise(ends))
    return sum(others, first)


@rule("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    left, right, inner = _centred(a, a_zero, -2), _centred(b, b_zero, -1), max(b.ndim - 2, 0)
    if not isinstance(b.shape[inner], int):
        return left.int() @ right.int()
    return _exact(lambda *part: left.narrow(-1, *part) @ right.narrow(inner, *part), b.shape[inner])


def by_row_and_column(a_scale: Tensor, b_scale: Tensor) -> Tensor:
    rows = a_scale[:, None] if a_scale.ndim == 1 and not is_same(a_scale.numel(), 1) else a_scale
    return widen(rows) * widen(b_scale)


def requantize(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    if zero.is_floating_point():
        raise unsupported("a quantized product in an 8-bit float type")
    return ((sums * factor).round() + zero.reshape(())).clamp(*_limits(type_of(zero))).to(zero.dtype)


@rule("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    if a.is_floating_point() or b.is_floating_point():
        raise unsupported("a quantized product of 8-bit floats")
    return requantize(matmul_integer(a, b, a_zero, b_zero), by_row_and_column(a_scale, b_scale) / scale, zero)


@rule("ConvInteger")
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    groups, filters = _centred(x, x_zero, 1).unflatten(1, (group, -1)), _centred(weight, weight_zero, 0)

    def part(*channels: int) -> Tensor:
        image, some = groups.narrow(2, *channels).flatten(1, 2), filters.narrow(1, *channels)
        # Winograd's method, which some targets use, may leave a sum a little off its integer.
        return conv(
            image, some, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
        ).round()

    return _exact(part, weight.shape[1], math.prod(weight.shape[2:]))


@rule("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    sums = conv_integer(
        x,
        weight,
        x_zero,
        weight_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        pads=pads,
        strides=strides,
    )
    sums = sums if bias is None else sums + along(bias, 1, x.ndim)
    return requantize(sums, x_scale * spread(weight_scale, sums, 1) / scale, zero)


def unpacked(codes: Tensor, bits: int, count: int | None = None) -> Tensor:
    """The first `count` numbers in each row of bytes, which has them from the lowest bits up."""
    per_byte = choose({2: 4, 4: 2, 8: 1}, bits, "number of bits")
    numbers = (codes[..., None] >> torch.arange(per_byte, dtype=torch.uint8) * bits) & (2**bits - 1)
    first: Tensor = numbers.flatten(-2)[..., :count]
    return first
