"""Means, variances, norms, softmax and batch norm.

All compute in float32, and take a variance from the differences to the mean.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.convolution import sum_per_channel
from xpuc.compiler.frontend.decompositions.rules import (
    HALVES,
    aten,
    composite_rule,
    largest_value,
    rule,
    widen,
)

_LARGEST_WHOLE_GROUP = 4096


def _axes(x: Tensor, dim: Sequence[int] | None) -> list[int]:
    return sorted(axis % x.ndim for axis in dim or range(x.ndim)) if x.ndim else []


def _count(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the differences to it and the biased variance, each of the rank of `x`."""
    average = mean(x, axes, keepdim=True)
    centred = x - average
    return average, centred, mean(centred * centred, axes, keepdim=True)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        x = x * widen(weight)
    return x if bias is None else x + widen(bias)


def _per_channel(values: Tensor | None, x: Tensor) -> Any:
    return None if values is None else values.reshape(-1, *[1] * (x.ndim - 2))


@rule(aten.mean.default, aten.mean.dim)
def mean(
    x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    axes = _axes(x, dim)
    total = widen(x.to(dtype or x.dtype)).sum(axes, keepdim) if axes else x
    return (total / _count(x, axes)).to(dtype or x.dtype)


@rule(aten.var_mean.correction)
def var_mean(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    if x.is_complex():
        return NotImplemented
    axes, wide = _axes(x, dim), widen(x)
    average = mean(wide, axes, keepdim=True)
    centred = wide - average
    freedom = torch.sym_max(_count(x, axes) - (1 if correction is None else correction), 0)
    variance = (centred * centred).sum(axes, keepdim) / freedom
    return variance.to(x.dtype), average.reshape(variance.shape).to(x.dtype)


@rule(aten.var.correction)
def var(x: Tensor, dim: Sequence[int] | None = None, **options: Any) -> Any:
    return NotImplemented if x.is_complex() else var_mean(x, dim, **options)[0]


@rule(aten.linalg_vector_norm.default)
def vector_norm(x: Tensor, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """The powers of a half overflow long before its norm does."""
    dtype = dtype or x.dtype
    if dtype not in HALVES:
        return NotImplemented
    return aten.linalg_vector_norm(x.float(), *args, **options).to(dtype)


@rule(aten.dist.default)
def distance(x: Tensor, y: Tensor, p: float = 2) -> Tensor:
    norm: Tensor = aten.linalg_vector_norm(x - y, p)
    return norm


@rule(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    average, centred, variance = _moments(widen(x), range(-len(shape), 0))
    scale = torch.rsqrt(variance + eps)
    return _affine(centred * scale, weight, bias).to(x.dtype), average.to(x.dtype), scale.to(x.dtype)


@composite_rule(aten.rms_norm.default)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    if x.is_complex():
        return NotImplemented
    wide = widen(x)
    square = mean(wide * wide, range(-len(shape), 0), keepdim=True)
    scale = torch.rsqrt(square + (torch.finfo(wide.dtype).eps if eps is None else eps))
    return _affine(wide * scale, weight, None).to(x.dtype)


@rule(aten.native_group_norm.default)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = widen(x).reshape(batch, groups, channels // groups, *x.shape[2:])
    average, variance = _group_moments(widen(x), grouped)
    centred, scale = grouped - average, torch.rsqrt(variance + eps)
    y = _affine((centred * scale).reshape(x.shape), _per_channel(weight, x), _per_channel(bias, x))
    return y.to(x.dtype), average.reshape(batch, groups).to(x.dtype), scale.reshape(batch, groups).to(x.dtype)


def _group_moments(x: Tensor, grouped: Tensor) -> tuple[Tensor, Tensor]:
    """Groups are few, so large ones go line by line, which fills a device whether channels lie first or last.

    The variance is then the mean of the lines' variances, plus the variance of their means.
    """
    axes = range(2, grouped.ndim)
    if grouped.ndim < 4 or largest_value(_count(grouped, axes)) <= _LARGEST_WHOLE_GROUP:
        average, _, variance = _moments(grouped, axes)
        return average, variance
    means, variances = (each.reshape(*grouped.shape[:-1], 1) for each in _moments(x, [-1])[::2])
    average = mean(means, axes, keepdim=True)
    return average, mean(variances + (means - average) ** 2, axes, keepdim=True)


@composite_rule(aten.instance_norm.default)
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    if running_mean is not None and running_var is not None:
        if use_input_stats:
            return NotImplemented
        return batch_norm(x, weight, bias, running_mean, running_var, momentum, eps)[0]
    _, centred, variance = _moments(widen(x), range(2, x.ndim))
    y = _affine(centred * torch.rsqrt(variance + eps), _per_channel(weight, x), _per_channel(bias, x))
    return y.to(x.dtype)


@rule(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The scale and the shift depend on weights alone, so they are computed once, at load."""
    scale = _affine(torch.rsqrt(widen(running_var) + eps), weight, None)
    offset = widen(running_mean) * scale
    shift = -offset if bias is None else widen(bias) - offset
    y = widen(x) * _per_channel(scale, x) + _per_channel(shift, x)
    return y.to(x.dtype), x.new_zeros(0), x.new_zeros(0)


@rule(aten._softmax.default)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    powers = _below_maximum(widen(x), dim).exp()
    return (powers * powers.sum(dim, keepdim=True).reciprocal()).to(
        torch.float32 if half_to_float else x.dtype
    )


@rule(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _below_maximum(widen(x), dim)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result.to(torch.float32 if half_to_float else x.dtype)


def _below_maximum(x: Tensor, dim: int) -> Tensor:
    return (
        x if 0 in [extent for extent in x.shape if isinstance(extent, int)] else x - x.amax(dim, keepdim=True)
    )


# Batch norm on the batch's own statistics, and its gradient.


def _count_per_channel(x: Tensor) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def _across(values: Tensor, x: Tensor) -> Tensor:
    return widen(values).reshape(values.shape[0], *[1] * (x.ndim - 2))


def _channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and its sum of squared deviations. Those of the samples are found first."""
    if x.ndim == 2:
        mean = x.mean(0)
        return mean, (x - mean).square().sum(0)
    plane = list(range(2, x.ndim))
    means = x.mean(plane, keepdim=True)
    within, means = (x - means).square().sum(plane), means.flatten(1)
    mean = means.mean(0)
    return mean, (within + (means - mean).square() * math.prod(x.shape[2:])).sum(0)


@rule(aten._native_batch_norm_legit_functional.default)
def batch_norm_in_training(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    if not training:
        fixed = aten._native_batch_norm_legit_no_training(
            x, weight, bias, running_mean, running_var, momentum, eps
        )
        return (*fixed, running_mean, running_var)
    mean, squares = _channel_moments(widen(x))
    inverse_deviation = torch.rsqrt(squares / _count_per_channel(x) + eps)
    scale = inverse_deviation if weight is None else inverse_deviation * widen(weight)
    y = (widen(x) - _across(mean, x)) * _across(scale, x)
    if bias is not None:
        y = y + _across(bias, x)
    moved = [
        None if old is None else (momentum * new + (1 - momentum) * widen(old)).to(old.dtype)
        for old, new in ((running_mean, mean), (running_var, squares / (_count_per_channel(x) - 1)))
    ]
    return y.to(x.dtype), mean.to(x.dtype), inverse_deviation.to(x.dtype), *moved


@rule(aten._native_batch_norm_legit.no_stats)
def untracked_batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Any:
    return batch_norm_in_training(x, weight, bias, None, None, *options)[:3]


@rule(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    if not training:
        mean, inverse_deviation = running_mean, torch.rsqrt(widen(running_var) + eps)
    grad, inverse_deviation = widen(grad), widen(inverse_deviation)
    centred = widen(x) - _across(mean, x)
    of_bias, of_weight = sum_per_channel(grad), sum_per_channel(grad * centred) * inverse_deviation
    if training:
        slope = of_weight * inverse_deviation / _count_per_channel(x)
        grad = grad - _across(of_bias / _count_per_channel(x), x) - centred * _across(slope, x)
    of_input = grad * _across(inverse_deviation if weight is None else inverse_deviation * widen(weight), x)
    dtype = (x if weight is None else weight).dtype
    found = (of_input.to(x.dtype), of_weight.to(dtype), of_bias.to(dtype))
    return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))
