"""Arithmetic, logic, activations and random numbers."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import widen
from xpuc.compiler.loading.onnx.operators.rules import (
    MICROSOFT,
    Operand,
    choose,
    computable,
    from_ordered,
    ordered,
    rule,
    unsupported,
)
from xpuc.compiler.loading.onnx.values import Known, bounded, number, require, tensor, torch_dtype

_SAME_NAMES = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Expm1"),
    *("Floor", "Log", "Log1p", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sin", "Sinh", "Sqrt", "Tan"),
    "Tanh",
)
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAMES},
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Sum": lambda *terms: reduce(torch.add, terms),
    "Mean": lambda *terms: reduce(torch.add, terms) / len(terms),
    "Sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "Not": torch.logical_not,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "BitwiseNot": torch.bitwise_not,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "HardSwish": F.hardswish,
    "Mish": F.mish,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
}
_COMPARISONS: dict[str, Callable[..., Tensor]] = {
    "Equal": torch.eq,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "IsNaN": torch.isnan,
}


def _in_own_type(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return function(*map(computable, operands)).to(operands[0].dtype)


def _compare(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return function(*map(ordered, operands))


def _extremum(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return from_ordered(reduce(function, map(ordered, operands)), operands[0].dtype)


for _name, _function in _FUNCTIONS.items():
    rule(_name)(partial(_in_own_type, _function))
for _name, _function in _COMPARISONS.items():
    rule(_name)(partial(_compare, _function))
rule("Max")(partial(_extremum, torch.maximum))
rule("Min")(partial(_extremum, torch.minimum))


def _unsigned_quotient(a: Tensor, b: Tensor) -> Tensor:
    """Of uint64, from that of half the dividend, which is off by no more than one."""
    x, y = a.long(), b.long()
    guess = torch.where(y < 0, 0, ((x >> 1) & (2**63 - 1)) // y * 2)
    return guess + ((x - guess * y) ^ -(2**63) >= ordered(b))


@rule("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.uint64:
        return _unsigned_quotient(a, b).to(a.dtype)
    return _in_own_type(partial(torch.div, rounding_mode=None if a.is_floating_point() else "trunc"), a, b)


@rule("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if a.dtype == torch.uint64:
        return (a.long() - _unsigned_quotient(a, b) * b.long()).to(a.dtype)
    rest = _in_own_type(torch.fmod if fmod else torch.remainder, a, b)
    return rest.copysign(b) if a.is_floating_point() and not fmod else rest


@rule("Pow")
def power(x: Tensor, exponent: Operand) -> Tensor:
    is_number = isinstance(exponent, Known) and exponent.is_constant and exponent.array.size == 1
    if is_number and x.is_floating_point() and len(exponent.shape) <= x.ndim:
        return x ** float(number(exponent))
    y = computable(tensor(exponent))
    if y.is_floating_point() and not x.is_floating_point():
        return (x.double() ** y.double()).to(x.dtype)
    return (widen(x) ** y.to(widen(x).dtype)).to(x.dtype)


@rule("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    value, count, bits = computable(x), computable(y), 8 * x.element_size()
    is_within = (count >= 0) & (count < bits)
    count = torch.where(is_within, count, bits - 1)
    if choose({"LEFT": True, "RIGHT": False}, direction, "direction"):
        return torch.where(is_within, value << count, 0).to(x.dtype)
    if x.dtype.is_signed:
        return value >> count
    shifted = value >> count
    if x.dtype == torch.uint64:
        shifted = shifted & ~((torch.full_like(count, -1) << (bits - 1 - count)) << 1)
    return torch.where(is_within, shifted, 0).to(x.dtype)


@rule("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == math.inf) & bool(detect_positive)) | ((x == -math.inf) & bool(detect_negative))


@rule("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, computable(a), computable(b)).to(a.dtype)


@rule("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    y = ordered(x)
    for bound, limit in ((min, torch.clamp_min), (max, torch.clamp_max)):
        if bound is not None:
            y = limit(y, ordered(bound.reshape(())) if isinstance(bound, Tensor) else bound)
    return from_ordered(y, x.dtype)


# Activations.


@rule("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@rule("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@rule("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@rule("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * F.elu(x, alpha)


@rule("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@rule("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@rule("Gelu", f"{MICROSOFT}.Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


# Random numbers. A seed only names a runtime's own sequence, so it is that of `load_compiled` that counts.


@rule("RandomNormal", folds=False)
def normal(*, shape: Any, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0) -> Tensor:
    return torch.randn(bounded(shape), dtype=torch_dtype(dtype)) * scale + mean


@rule("RandomUniform", folds=False)
def uniform(*, shape: Any, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float = 0) -> Tensor:
    return torch.rand(bounded(shape), dtype=torch_dtype(dtype)) * (high - low) + low


@rule("RandomNormalLike", folds=False)
def normal_like(
    x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0
) -> Tensor:
    return torch.randn(x.shape, dtype=torch_dtype(dtype) if dtype else x.dtype) * scale + mean


@rule("RandomUniformLike", folds=False)
def uniform_like(
    x: Tensor, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = 0
) -> Tensor:
    return torch.rand(x.shape, dtype=torch_dtype(dtype) if dtype else x.dtype) * (high - low) + low


@rule("Bernoulli", folds=False)
def bernoulli(p: Tensor, *, dtype: int = 0, seed: float = 0) -> Tensor:
    return (torch.rand(p.shape) < p).to(torch_dtype(dtype) if dtype else p.dtype)


@rule("Multinomial", folds=False)
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float = 0) -> Tensor:
    ends = widen(logits).softmax(1).cumsum(1)[:, None, :-1]
    draws = torch.rand(bounded([logits.shape[0], sample_size, 1]))
    return (draws >= ends).sum(2).to(torch_dtype(dtype))


@rule("Dropout", folds=False)
def dropout(x: Tensor, ratio: Any = None, training: Operand = None, *, seed: int = 0, version: int) -> Any:
    if version < 7:
        raise unsupported("Dropout before opset 7")
    if training is None or (isinstance(training, Known) and number(training) is False):
        return x, torch.ones(x.shape, dtype=torch.bool if version >= 10 else x.dtype)
    share = torch.where(tensor(training), 0.5 if ratio is None else ratio, 0.0).reshape(())
    require((share >= 0) & (share < 1), "the ratio of a dropout is not from 0 to below 1")
    is_kept = torch.rand(x.shape) >= share
    return (x * is_kept / (1 - share)).to(x.dtype), is_kept
