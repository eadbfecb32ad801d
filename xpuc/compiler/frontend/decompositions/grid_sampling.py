"""`grid_sample`: images read between their pixels."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.resizing_taps import cubic
from xpuc.compiler.frontend.decompositions.rules import aten, rule, widen

_NEAREST, _BICUBIC = 1, 2
_ZEROS, _BORDER, _REFLECTION = range(3)

_Tap: TypeAlias = Sequence[Any]
"""An index, whether it names a pixel, and that pixel's weight."""


@rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def sample_grid(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    axes = [_Axis(extent, padding, align_corners) for extent in x.shape[2:]]
    # The grid's last axis lists the innermost coordinate first.
    places = [axis.place(widen(grid[:, None, ..., -1 - number])) for number, axis in enumerate(axes)]
    batches = torch.arange(x.shape[0], device=x.device).reshape(-1, *[1] * (x.ndim - 1))
    channels = torch.arange(x.shape[1], device=x.device).reshape(-1, *[1] * (x.ndim - 2))

    def read(taps: Sequence[_Tap]) -> Tensor:
        indices, insides, weights = zip(*taps, strict=True)
        values = widen(aten.index.Tensor(x, [batches, channels, *indices]))
        inside, weight = functools.reduce(torch.logical_and, insides), functools.reduce(operator.mul, weights)
        return torch.where(inside, values * weight, 0)

    if mode == _BICUBIC:
        # The taps lie along two new axes in front. Sixteen reads in one kernel would be slow to build.
        rows, columns = (axis.cubic_taps(place) for axis, place in zip(axes, places, strict=True))
        return read([[part.unsqueeze(1) for part in rows], columns]).sum((0, 1)).to(x.dtype)
    taps = [axis.taps(axis.confine(place), mode) for axis, place in zip(axes, places, strict=True)]
    return functools.reduce(torch.add, map(read, itertools.product(*taps))).to(x.dtype)


@dataclass(frozen=True)
class _Axis:
    extent: int
    padding: int
    align_corners: bool

    def place(self, coordinate: Tensor) -> Tensor:
        """From -1 and 1 at the image's edges to a number of pixels."""
        start, span = self._edges()
        return (coordinate + 1) * (span / 2) + start

    def confine(self, place: Tensor) -> Tensor:
        if self.padding == _REFLECTION:
            start, span = self._edges()
            folded = (place - start).abs().fmod(2 * torch.sym_max(span, 1))
            place = torch.minimum(folded, 2 * span - folded) + start
        return place if self.padding == _ZEROS else place.clamp(0, self.extent - 1)

    def taps(self, place: Tensor, mode: int) -> list[_Tap]:
        if mode == _NEAREST:
            return [self._tap(place.round(), 1)]
        before = place.floor()
        return [self._tap(before, before + 1 - place), self._tap(before + 1, place - before)]

    def cubic_taps(self, place: Tensor) -> _Tap:
        steps = torch.arange(-1, 3, dtype=place.dtype, device=place.device).reshape(4, *[1] * place.ndim)
        pixels = place.floor() + steps
        return self._tap(self.confine(pixels), cubic((pixels - place).abs(), -0.75))

    def _tap(self, pixel: Tensor, weight: Any) -> _Tap:
        inside = (pixel >= 0) & (pixel < self.extent)
        return torch.where(inside, pixel, 0).int(), inside, weight

    def _edges(self) -> tuple[float, int]:
        return (0.0, self.extent - 1) if self.align_corners else (-0.5, self.extent)
