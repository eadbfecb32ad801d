"""Rounding to the levels of an integer type, as quantization-aware training does.

Each operator also gives the mask through which its gradient passes: where nothing was clipped.
"""

from typing import Any

import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import aten, rule, widen
from xpuc.compiler.frontend.primitives import checked

_LEAST_SCALE = 6.1e-5
"""The fused observer's, which is about the smallest normal float16."""
_SCALE_OF_NOTHING = 0.1


def _rounded(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    scaled = widen(x) * scale.float().reciprocal()
    levels = (scaled + zero_point).round() if zero_point.is_floating_point() else scaled.round() + zero_point
    # PyTorch clips with `fmax`, so NaN gets the lowest level.
    clipped = torch.where(levels >= low, levels, low).clamp(max=high)
    return ((clipped - zero_point) * scale.float()).to(x.dtype), (levels >= low) & (levels <= high)


def _if_enabled(is_on: Tensor, x: Tensor, rounded: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(is_on, rounded, x), mask | ~is_on


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - axis % x.ndim - 1))


@rule(aten.fake_quantize_per_tensor_affine_cachemask.default)
def per_tensor(x: Tensor, scale: float, zero_point: int, low: int, high: int) -> Any:
    return _rounded(x, torch.full((), scale), torch.full((), zero_point), low, high)


@rule(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def per_tensor_by_tensors(
    x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, low: int, high: int
) -> Any:
    rounded = _rounded(x, scale.reshape(()), zero_point.reshape(()).int(), low, high)
    return _if_enabled(enabled.reshape(()) != 0, x, *rounded)


@rule(aten.fake_quantize_per_channel_affine_cachemask.default)
def per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int) -> Any:
    if not zero_point.is_floating_point():
        is_level = (zero_point >= low) & (zero_point <= high)
        zero_point = checked(zero_point, is_level, "a zero point is not between quant_min and quant_max")
    return _rounded(x, _along(scale, axis, x), _along(widen(zero_point), axis, x), low, high)


@rule(aten._fused_moving_avg_obs_fq_helper_functional.default)
def observed(
    x: Tensor,
    observes: Tensor,
    quantizes: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    rate: float,
    low: int,
    high: int,
    axis: int,
    by_channel: bool = False,
    is_symmetric: bool = False,
) -> Any:
    """It also returns the new values of the four tensors that it keeps."""
    observes, quantizes = observes.reshape(()) != 0, quantizes.reshape(()) != 0
    rows = x.movedim(axis, 0).unsqueeze(-1).flatten(1) if by_channel else x.reshape(1, -1)

    def averaged(old: Tensor, now: Tensor) -> Tensor:
        now = now.reshape(old.shape).to(old.dtype)
        return torch.where(observes, torch.where(old.isinf(), now, old + rate * (now - old)), old)

    least, most = averaged(least, rows.amin(1)), averaged(most, rows.amax(1))
    scale, zero_point = (
        torch.where(quantizes, new.reshape(old.shape).to(old.dtype), old)
        for new, old in zip(_spanning(least, most, low, high, is_symmetric), (scale, zero_point), strict=True)
    )
    spread = [_along(each, axis, x) if by_channel else each.reshape(()) for each in (scale, zero_point)]
    rounded = _rounded(x, spread[0], spread[1], low, high)
    return *_if_enabled(quantizes, x, *rounded), least, most, scale, zero_point


def _spanning(least: Tensor, most: Tensor, low: int, high: int, is_symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and the zero point whose levels span a range, and have zero among them."""
    steps, is_centred = high - low, (least < 0) & (most > 0) & is_symmetric
    below, above = steps // 2 + 1, steps // 2
    least, most = least.clamp(max=0), most.clamp(min=0)
    centred = torch.maximum(least / -below, most / above) * ((below + above) / steps)
    scale = torch.where(is_centred, centred, (most - least) / steps)
    scale = torch.where(scale.reciprocal().isinf(), _SCALE_OF_NOTHING, scale)
    zero_point = torch.where(is_centred, (low + high) / 2, low - least / scale)
    return scale.clamp(min=_LEAST_SCALE), zero_point.clamp(low, high).round()
