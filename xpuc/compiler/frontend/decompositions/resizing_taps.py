"""Which pixels of an axis each resized pixel reads, and with what weights.

The arithmetic is that of PyTorch's kernels for the CPU, rounding for rounding, because a last bit decides
which pixel is the nearest. PyTorch's own decompositions round otherwise, and so pick other pixels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

Filter: TypeAlias = Callable[[Tensor], Tensor]
"""From a pixel's distance to its weight."""


class Taps(NamedTuple):
    """Each has a row for each resized pixel."""

    indices: Tensor
    weights: Tensor


def triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def cubic(distance: Tensor, slope: float = -0.5) -> Tensor:
    """Keys' filter, which has this slope at a distance of 1."""
    near, far = _cubic_near(distance, slope), _cubic_far(distance, slope)
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _cubic_near(distance: Tensor, slope: float) -> Tensor:
    return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1


def _cubic_far(distance: Tensor, slope: float) -> Tensor:
    return (((distance - 5) * distance + 8) * distance - 4) * slope


def lanczos(distance: Tensor) -> Tensor:
    return torch.where(distance < 3, distance.sinc() * (distance / 3).sinc(), 0)


def where_zero(size: int, yes: Callable[[], Tensor], no: Callable[[], Tensor]) -> Tensor:
    """A choice by a size, which is left to the call if the size is dynamic."""
    if statically_known_true(size == 0):
        return yes()
    if isinstance(size, int):
        return no()
    return torch.where(torch.full((), size) == 0, yes(), no())


@dataclass(frozen=True)
class Axis:
    """`extent` pixels become `count`. A `factor` is the user's, which they need not match exactly."""

    extent: int
    count: int
    factor: float | None
    align_corners: bool

    def scale(self, dtype: torch.dtype, *, change: int | None = None) -> Tensor:
        """The distance between new pixels, counted in old ones. It is 1 where `change` is 0."""

        def number(value: float) -> Tensor:
            return torch.full((), value, dtype=dtype)

        def ratio(top: int, bottom: int) -> Tensor:
            is_static = isinstance(top, int) and isinstance(bottom, int)
            return number(top / bottom) if is_static else number(top) / bottom

        if self.align_corners:
            gaps = self.count - 1
            return where_zero(gaps, lambda: number(0), lambda: ratio(self.extent - 1, torch.sym_max(gaps, 1)))
        if not (factor := self.factor):
            return ratio(self.extent, self.count)
        return where_zero(1 if change is None else change, lambda: number(1), lambda: number(1 / factor))

    @property
    def change(self) -> int:
        return self.count - self.extent

    def nearest(self, dtype: torch.dtype, *, exact: bool) -> Tensor:
        """As PyTorch's general kernel finds them."""
        scale, places = self.scale(dtype), self._places(dtype, centred=exact)
        sources = scale * places
        if exact and dtype == torch.float32:
            # It takes a half off in a fused multiply-add and puts it back, which matters just below 1.
            head = (scale.view(torch.int32) & -(2**12)).view(dtype)
            fused = (head * places - 0.5) + (scale - head) * places
            sources = torch.where(sources < 1.5, fused + 0.5, sources)
        return self._confined(sources.float())

    def nearest_by_rule(self, *, exact: bool) -> Tensor:
        """As its kernels for small or channels-last images find them, and all of those for gradients."""
        scale = self.scale(torch.float32, change=None if exact else self.change)
        if self.factor and not exact:
            plain = scale
            scale = where_zero(self.count - 2 * self.extent, lambda: plain.new_full((), 0.5), lambda: plain)
        return self._confined(scale * self._places(torch.float32, centred=exact))

    def linear(self, dtype: torch.dtype) -> list[Taps]:
        first, part = self._split(self._sources(dtype, self.change).clamp(min=0))
        second = where_zero(self.change, lambda: first, lambda: self._confined(first + 1))
        return [Taps(first, 1 - part), Taps(second, part)]

    def cubic(self, dtype: torch.dtype, change: int | None) -> list[Taps]:
        first, part = self._split(self._sources(dtype, change))
        pieces = (_cubic_far, _cubic_near, _cubic_near, _cubic_far)
        return [
            Taps(self._confined(first + step), piece((part - step).abs(), -0.75))
            for step, piece in enumerate(pieces, -1)
        ]

    def antialiased(self, dtype: torch.dtype, weigh: Filter, radius: int, change: int | None) -> Taps:
        """With a column for each tap. When an axis shrinks, the filter is stretched to cover every pixel."""
        scale = self.scale(dtype, change=change)
        centres, stretch = (self._places(dtype, centred=True) * scale)[:, None], scale.clamp(min=1)
        first, end = (
            (centres + side * radius * stretch + 0.5).long().clamp(0, self.extent) for side in (-1, 1)
        )
        pixels = first + torch.arange(2 * radius * self._whole_scale() + 1)
        weights = torch.where(pixels < end, weigh(((pixels - centres + 0.5) / stretch).abs()), 0)
        total = weights.sum(1, keepdim=True)
        return Taps(pixels.minimum(end - 1).clamp(min=0), weights / torch.where(total == 0, 1, total))

    def _whole_scale(self) -> int:
        """A whole number that is no less than the scale."""
        if self.factor and not self.align_corners:
            return math.ceil(1 / self.factor)
        extent, count = self.extent - self.align_corners, torch.sym_max(self.count - self.align_corners, 1)
        whole: int = torch.sym_max((extent + count - 1) // count, 1)
        return whole

    def _places(self, dtype: torch.dtype, *, centred: bool) -> Tensor:
        places = torch.arange(self.count, dtype=dtype)
        return places + 0.5 if centred else places

    def _sources(self, dtype: torch.dtype, change: int | None) -> Tensor:
        """Where the new pixels lie among the old ones."""
        sources = self.scale(dtype, change=change) * self._places(dtype, centred=not self.align_corners)
        return sources if self.align_corners else sources - 0.5

    def _split(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        """The pixel at or before each, and the distance from it."""
        before = sources.float().floor().clamp(max=self.extent - 1)
        return before.long(), (sources - before).clamp(0, 1)

    def _confined(self, pixels: Tensor) -> Tensor:
        return pixels.long().clamp(0, self.extent - 1)
