"""The other operators that ONNX Runtime's optimizers and quantizers leave in a file."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xpuc.compiler.frontend.coded_weights import CodedWeight
from xpuc.compiler.frontend.decompositions.rules import widen
from xpuc.compiler.loading.onnx.operators.indexing import gather
from xpuc.compiler.loading.onnx.operators.quantization import (
    by_row_and_column,
    dequantize,
    dynamic_quantize,
    matmul_integer,
    quantize,
    requantize,
    unpacked,
)
from xpuc.compiler.loading.onnx.operators.reductions import layer_norm, rms_norm
from xpuc.compiler.loading.onnx.operators.rules import MICROSOFT, Operand, rule
from xpuc.compiler.loading.onnx.values import Narrow, along, axis_of, tensor


def _microsoft(name: str) -> Callable[[Any], Any]:
    return rule(f"{MICROSOFT}.{name}", minds_types=True)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


_microsoft("BiasGelu")(lambda x, bias: F.gelu(x + bias))
_microsoft("FastGelu")(lambda x, bias=None: F.gelu(_plus(x, bias), approximate="tanh"))
_microsoft("QuickGelu")(lambda x, *, alpha=1.702: x * (alpha * x).sigmoid())
_microsoft("BiasAdd")(lambda x, bias, skip: x + bias + skip)


@_microsoft("BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = (x + bias).chunk(2, -1)
    return value * F.gelu(gate)


@_microsoft("FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = a.movedim(0, -2) if transBatchA else a, b.movedim(0, -2) if transBatchB else b
    return (a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB and b.ndim > 1 else b) * alpha


@_microsoft("SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _plus(x + skip, bias)
    return *layer_norm(total, scale, shift, epsilon=epsilon), total


@_microsoft("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> Any:
    total = _plus(x + skip, bias)
    y, inverse = rms_norm(total, scale, epsilon=epsilon)
    return y, torch.zeros_like(inverse), inverse, total


@_microsoft("EmbedLayerNormalization")
def embed_layer_norm(
    tokens: Tensor,
    segments: Tensor | None,
    of_tokens: Tensor,
    of_places: Tensor,
    of_segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    places: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    total = torch.embedding(of_tokens, tokens) + torch.embedding(
        of_places, torch.arange(tokens.shape[1]) if places is None else places
    )
    if segments is not None and of_segments is not None:
        total = total + torch.embedding(of_segments, segments)
    lengths = torch.zeros(tokens.shape[0]) if mask is None else (mask == 1).sum(1)
    return layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths.int(), total


@_microsoft("GroupNorm")
def group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    y = torch.group_norm(
        widen(x.movedim(-1, 1) if channels_last else x), groups, widen(scale), widen(shift), epsilon
    )
    y = (F.silu(y) if activation else y).to(x.dtype)
    return y.movedim(1, -1) if channels_last else y


# Quantized weights.


def _in_blocks(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, rows: int, blocks: int, bits: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The operands of `MatMulNBits`, with a row for each result and a byte for each code."""
    if zeros is None:
        zeros = torch.full((rows, blocks), 2 ** (bits - 1))
    elif not zeros.is_floating_point():
        zeros = unpacked(zeros.reshape(rows, -1), bits, blocks)
    numbers = unpacked(codes.reshape(rows, -1), bits)
    return numbers, scales.reshape(rows, blocks), zeros.reshape(rows, blocks)


def coded_weight(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> CodedWeight:
    """What a `MatMulNBits` whose operands are initializers gets in their place."""
    numbers, scales, zeros = _in_blocks(codes, scales, zeros, N, -(-K // block_size), bits)
    return CodedWeight(numbers[:, :K], bits, scales, block_size, zeros=zeros)


@rule(f"{MICROSOFT}.MatMulNBits", folds=False)
def matmul_n_bits(
    x: Tensor,
    codes: Operand,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` only allows less precision."""
    if scales is None:
        return F.linear(x, codes().to(x.dtype), bias)
    numbers, scales, zeros = _in_blocks(tensor(codes), scales, zeros, N, -(-K // block_size), bits)
    which = torch.arange(K) // block_size if groups is None else groups[:K]
    weight = (numbers[:, :K] - zeros[:, which].float()) * scales[:, which]
    return F.linear(x, weight.to(x.dtype), bias)


@_microsoft("GatherBlockQuantized")
def gather_block_quantized(
    table: Operand,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index that is out of range gives zeros."""
    codes = tensor(table)
    rows, axis = axis_of(gather_axis, codes.ndim), axis_of(quantize_axis, codes.ndim)
    if not isinstance(table, Narrow):
        codes = unpacked(codes, bits)
        usual = torch.full(scales.shape, 2 ** (bits - 1))
        zeros = usual if zeros is None else unpacked(zeros, bits, scales.shape[-1])
    whole = dequantize(codes, scales, zeros, axis=axis, block_size=block_size or codes.shape[axis])
    is_valid = (indices >= -codes.shape[rows]) & (indices < codes.shape[rows])
    found = gather(whole, torch.where(is_valid, indices, 0), axis=rows)
    return torch.where(along(is_valid, rows, codes.ndim), found, 0)


@_microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    return _plus(matmul_integer(a, b, a_zero, b_zero) * (widen(a_scale) * widen(b_scale)), bias).to(
        b_scale.dtype
    )


@_microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = dynamic_quantize(x)
    y: Tensor = matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)
    return y


@_microsoft("QGemm")
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = _plus(matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero), bias)
    factor = alpha * by_row_and_column(a_scale, b_scale)
    return sums * factor if scale is None or zero is None else requantize(sums, factor / scale, zero)


def _in_floats(function: Callable[..., Tensor], count: int, *operands: Any) -> Any:
    """Each of `count` operands comes with its scale and zero point, and then come those of the result."""
    listed: list[Any] = [*operands, *[None] * (3 * count + 2 - len(operands))]
    y = function(*(dequantize(*listed[3 * each : 3 * each + 3]) for each in range(count)))
    return quantize(y, listed[-2], operands[0].new_zeros(()) if listed[-1] is None else listed[-1])


_microsoft("QLinearAdd")(partial(_in_floats, torch.add, 2))
_microsoft("QLinearMul")(partial(_in_floats, torch.mul, 2))
_microsoft("QLinearSigmoid")(partial(_in_floats, torch.sigmoid, 1))


@_microsoft("QLinearLeakyRelu")
def quantized_leaky_relu(*operands: Tensor, alpha: float = 0.01) -> Any:
    return _in_floats(lambda x: F.leaky_relu(x, alpha), 1, *operands)


@_microsoft("QLinearGlobalAveragePool")
def quantized_global_average_pool(*operands: Tensor, channels_last: int = 0) -> Any:
    axes = range(2 - channels_last, operands[0].ndim - channels_last)
    return _in_floats(lambda x: x.mean(list(axes), keepdim=True), 1, *operands)


@_microsoft("QLinearConcat")
def quantized_concat(scale: Tensor, zero: Tensor, *operands: Tensor, axis: int) -> Any:
    return _in_floats(lambda *parts: torch.cat(parts, axis), len(operands) // 3, *operands, scale, zero)
