"""`interpolate` and its gradient."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import is_contiguous_for_memory_format_or_false, suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions import resizing_taps
from xpuc.compiler.frontend.decompositions.resizing_taps import Axis, Taps, where_zero
from xpuc.compiler.frontend.decompositions.rules import RULES, aten, widen
from xpuc.compiler.frontend.decompositions.strides import BY_LAYOUT

_FILTERS: dict[str, tuple[resizing_taps.Filter, int]] = {
    "linear": (resizing_taps.triangle, 1),
    "cubic": (resizing_taps.cubic, 2),
    "lanczos": (resizing_taps.lanczos, 3),
}
"""For antialiasing, each with its radius."""

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_SMALL_IMAGE = 128
"""The sum of a resized image's height and width up to which PyTorch takes its kernel for channels-last."""
_MOST_FRACTION_BITS = 22


@dataclass(frozen=True)
class Resizing:
    mode: str
    """`nearest`, `nearest-exact`, or one of the filters."""
    antialias: bool
    axes: list[Axis]

    @staticmethod
    def of(
        mode: str,
        antialias: bool,
        extents: Sequence[int],
        counts: Sequence[int],
        factors: Sequence[float | None],
        align_corners: bool,
    ) -> "Resizing":
        """Factors may be missing. Older programs give a negative one for none."""
        given = [factor if factor and factor > 0 else None for factor in (*factors, *[None] * len(counts))]
        axes = [Axis(*each, align_corners) for each in zip(extents, counts, given, strict=False)]
        return Resizing(mode, antialias, axes)

    def apply(self, x: Tensor, layout: Tensor) -> Tensor:
        """`layout` lies in memory as eager's `x` does."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        if "nearest" in self.mode:
            result = _read(x, [self._nearest(axis, dtype, layout) for axis in self.axes])
        elif self.antialias or x.dtype == torch.uint8:
            result = self._axis_by_axis(x)
        else:
            result = _blend(x, [self._neighbours(axis, dtype, None) for axis in self.axes])
        return result.to(x.dtype).clone(memory_format=suggest_memory_format(layout))

    def gradient(self, grad: Tensor) -> Tensor:
        result = widen(grad)
        for dim, axis in enumerate(self.axes, 2):
            if "nearest" in self.mode and (copies := _copies(axis)):
                result = torch.unflatten(result, dim, (axis.extent, copies)).sum(dim + 1)
                continue
            indices, weights = self._gradient_taps(axis, result.dtype)
            if len(self.axes) == 1:
                # A lone axis may be too long for a matrix.
                terms = (result[..., None] * weights).flatten(2)
                result = result.new_zeros(*grad.shape[:2], axis.extent).index_add(2, indices.flatten(), terms)
            else:
                matrix = torch.where(indices[..., None] == torch.arange(axis.extent), weights[..., None], 0)
                result = (result.movedim(dim, -1) @ matrix.sum(1)).movedim(-1, dim)
        return result.to(grad.dtype)

    def _nearest(self, axis: Axis, dtype: torch.dtype, layout: Tensor) -> Tensor:
        """PyTorch has two kernels, which do not always agree. The second runs where `excess` is 0."""
        exact = self.mode == "nearest-exact"
        if not exact and dtype == torch.float32 and (not axis.factor or _copies(axis)):
            return axis.nearest(dtype, exact=exact)
        excess = 1
        if len(self.axes) == 2:
            excess = torch.sym_max(sum(each.count for each in self.axes) - _SMALL_IMAGE, 0)
        order = _CHANNELS_LAST.get(layout.ndim)
        if order and is_contiguous_for_memory_format_or_false(layout, memory_format=order):
            excess = torch.sym_min(excess, torch.sym_max(4 - layout.shape[1], 0))
        return where_zero(
            excess, lambda: axis.nearest_by_rule(exact=exact), lambda: axis.nearest(dtype, exact=exact)
        )

    def _neighbours(self, axis: Axis, dtype: torch.dtype, change: int | None) -> list[Taps]:
        return axis.linear(dtype) if self.mode == "linear" else axis.cubic(dtype, change)

    def _axis_by_axis(self, x: Tensor) -> Tensor:
        """The last first. One whose size stays is left alone, whatever its factor."""
        is_bytes, result = x.dtype == torch.uint8, widen(x)
        dtype = torch.float64 if is_bytes else result.dtype
        for dim, axis in reversed(list(enumerate(self.axes, 2))):
            if statically_known_true(axis.change == 0):
                continue
            if self.antialias:
                indices, weights = axis.antialiased(dtype, *_FILTERS[self.mode], axis.change)
                largest = weights
            else:
                (indices, weights), largest = _merged(self._neighbours(axis, dtype, axis.change))
            taken = aten.index.Tensor(result, [None] * dim + [indices])
            weights = weights.reshape(*weights.shape, *[1] * (x.ndim - dim - 1))
            if is_bytes:
                result = _sum_in_fixed_point(taken, weights, largest.amax(), dim + 1)
            else:
                result = (taken * weights).sum(dim + 1)
        return result

    def _gradient_taps(self, axis: Axis, dtype: torch.dtype) -> Taps:
        """With a column for each tap. They are not always those of the forward pass."""
        if "nearest" in self.mode:
            indices = axis.nearest_by_rule(exact=self.mode == "nearest-exact")[:, None]
            return Taps(indices, torch.ones_like(indices, dtype=dtype))
        if self.antialias:
            return axis.antialiased(dtype, *_FILTERS[self.mode], None)
        return _stacked(self._neighbours(axis, dtype, sum(each.change * each.change for each in self.axes)))


def _copies(axis: Axis) -> int | None:
    """How many times each pixel is repeated, if that is a power of two, which no rounding can disturb."""
    likely = (each for each in (1, 2, 4, 8, 16, 32) if axis.factor in (None, each))
    return next((each for each in likely if statically_known_true(axis.count == axis.extent * each)), None)


def _along(values: Tensor, axes_after: int) -> Tensor:
    return values.reshape(values.shape[0], *[1] * axes_after)


def _read(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    spread = [_along(each, len(indices) - 1 - number) for number, each in enumerate(indices)]
    taken: Tensor = aten.index.Tensor(x, [None, None, *spread])
    return taken


def _blend(x: Tensor, axes: Sequence[list[Taps]], chosen: Sequence[Tensor] = ()) -> Tensor:
    """The weighted sum over the taps of these axes, after the indices that are chosen for earlier ones."""
    if not axes:
        return widen(_read(x, chosen))
    taps, *later = axes
    terms = (_blend(x, later, [*chosen, indices]) * _along(weights, len(later)) for indices, weights in taps)
    total: Tensor = functools.reduce(operator.add, terms)
    return total


def _stacked(taps: Sequence[Taps]) -> Taps:
    return Taps(*(torch.stack(parts, 1) for parts in zip(*taps, strict=True)))


def _merged(taps: list[Taps]) -> tuple[Taps, Tensor]:
    """At an edge, the last of the taps that read one pixel s all their weight. Also the running sums."""
    sums, merged = [taps[0].weights], []
    for before, tap in itertools.pairwise(taps):
        repeats = tap.indices == before.indices
        merged.append(Taps(before.indices, torch.where(repeats, 0, sums[-1])))
        sums.append(torch.where(repeats, sums[-1] + tap.weights, tap.weights))
    return _stacked([*merged, Taps(taps[-1].indices, sums[-1])]), torch.stack(sums)


def _sum_in_fixed_point(pixels: Tensor, weights: Tensor, largest: Tensor, dim: int) -> Tensor:
    """Of bytes. The weights get as many bits of fraction as leave the largest within an int16."""
    units = 2 << torch.arange(_MOST_FRACTION_BITS, dtype=torch.int32)
    bits = (largest * units + 0.5 < 2**15).sum().int()
    whole = (weights * (1 << bits) + weights.sign() * 0.5).int()
    total = (pixels.int() * whole).sum(dim).int() + (1 << bits - 1)
    return (total >> bits).clamp(0, 255).to(torch.uint8)


def _forward(mode: str, antialias: bool, x: Tensor, layout: Tensor, size: Any, *options: Any) -> Tensor:
    """The factors come one by one after a size, or else as a list, which may stand for the size."""
    align_corners, *factors = (False, *options) if "nearest" in mode else options
    if factors and isinstance(factors[0], list | tuple):
        factors = list(factors[0])
    counts = size or upsample_compute_output_size(x.shape, None, factors)
    return Resizing.of(mode, antialias, x.shape[2:], counts, factors, align_corners).apply(x, layout)


def _backward(mode: str, antialias: bool, grad: Tensor, counts: Any, shape: Any, *options: Any) -> Tensor:
    align_corners, *factors = (False, *options) if "nearest" in mode else options
    return Resizing.of(mode, antialias, shape[2:], grad.shape[2:], factors, align_corners).gradient(grad)


_OPERATORS = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "linear",
    "_upsample_bicubic2d_aa": "cubic",
    "_upsample_lanczos2d_aa": "lanczos",
}

for _name, _mode in _OPERATORS.items():
    _packet, _kind = getattr(aten, _name), (_mode, _name.endswith("_aa"))
    BY_LAYOUT[_packet.default] = BY_LAYOUT[_packet.vec] = functools.partial(_forward, *_kind)
    RULES[getattr(aten, f"{_name}_backward").default] = functools.partial(_backward, *_kind)
