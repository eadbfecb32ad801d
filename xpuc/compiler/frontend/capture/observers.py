"""The observers of `torch.ao`, without the branches on what they have seen.

Each of them asks whether it has run yet, so the paths through a model would double with each layer.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.ao.quantization import observer

from xpuc.compiler.frontend.capture.interception import replacing


@contextlib.contextmanager
def observing_without_branches() -> Iterator[None]:
    base = observer.UniformQuantizationObserverBase
    with (
        replacing(observer.MovingAverageMinMaxObserver, "forward", _average_range),
        replacing(observer.PerChannelMinMaxObserver, "_forward", _widen_ranges),
        replacing(observer, "check_min_max_valid", lambda low, high: low.numel() > 0 and high.numel() > 0),
        replacing(base, "_calculate_qparams", _as_tensors(base._calculate_qparams)),
    ):
        yield


def _is_unset(low: Tensor, high: Tensor) -> Tensor:
    return (low == math.inf) & (high == -math.inf)


def _average_range(self: Any, x: Tensor) -> Tensor:
    is_first = _is_unset(self.min_val, self.max_val)
    extremes = x.detach().to(self.min_val.dtype).aminmax()
    for average, now in zip((self.min_val, self.max_val), extremes, strict=True):
        average.copy_(torch.where(is_first, now, average + self.averaging_constant * (now - average)))
    return x


def _widen_ranges(self: Any, x: Tensor) -> Tensor:
    """PyTorch's own resizes its buffers in each call."""
    low, high = (
        x.detach().to(self.min_val.dtype).movedim(self.ch_axis, 0).unsqueeze(-1).flatten(1).aminmax(dim=1)
    )
    self.min_val.copy_(self.min_val.minimum(low))
    self.max_val.copy_(self.max_val.maximum(high))
    return x


def _as_tensors(calculate: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    """PyTorch reads a scale and a zero point into Python only to give them an axis."""

    def calculated(self: Any, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        if low.ndim:
            return calculate(self, low, high)
        scale, zero_point = calculate(self, low[None], high[None])
        is_unset = _is_unset(low, high)
        return scale.masked_fill(is_unset, 1), zero_point.masked_fill(is_unset, 0)

    return calculated
