"""`interpolate`, its gradient, and `grid_sample`."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import is_contiguous_for_memory_format_or_false, suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from xpuc.compiler.frontend.decompositions.rules import RULES, aten, composite_rule, gradients, rule, widen
from xpuc.compiler.frontend.decompositions.strides import BY_LAYOUT

Filter: TypeAlias = Callable[[Tensor], Tensor]
"""From a pixel's distance to its weight."""


_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_SMALL_IMAGE = 128
"""The sum of a resized image's height and width up to which PyTorch takes its kernel for channels-last."""
_MOST_FRACTION_BITS = 22

_NEAREST, _BICUBIC = 1, 2
_ZEROS, _BORDER, _REFLECTION = range(3)

_Tap: TypeAlias = Sequence[Any]
"""An index, whether it names a pixel, and that pixel's weight."""


# Which pixels of an axis each resized pixel reads, and with what weights.
#
# The arithmetic is that of PyTorch's kernels for the CPU, rounding for rounding, because a last bit decides
# which pixel is the nearest. PyTorch's own decompositions round otherwise, and so pick other pixels.


class _Taps(NamedTuple):
    """Each has a row for each resized pixel."""

    indices: Tensor
    weights: Tensor


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor, slope: float = -0.5) -> Tensor:
    """Keys' filter, which has this slope at a distance of 1."""
    near, far = _cubic_near(distance, slope), _cubic_far(distance, slope)
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _cubic_near(distance: Tensor, slope: float) -> Tensor:
    return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1


def _cubic_far(distance: Tensor, slope: float) -> Tensor:
    return (((distance - 5) * distance + 8) * distance - 4) * slope


def _lanczos(distance: Tensor) -> Tensor:
    return torch.where(distance < 3, distance.sinc() * (distance / 3).sinc(), 0)


def _where_zero(size: int, yes: Callable[[], Tensor], no: Callable[[], Tensor]) -> Tensor:
    """A choice by a size, which is left to the call if the size is dynamic."""
    if statically_known_true(size == 0):
        return yes()
    if isinstance(size, int):
        return no()
    return torch.where(torch.full((), size) == 0, yes(), no())


@dataclass(frozen=True)
class _ResizedAxis:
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
            return _where_zero(
                gaps, lambda: number(0), lambda: ratio(self.extent - 1, torch.sym_max(gaps, 1))
            )
        if (factor := self.factor) is None:
            return ratio(self.extent, self.count)
        return _where_zero(1 if change is None else change, lambda: number(1), lambda: number(1 / factor))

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
            scale = _where_zero(self.count - 2 * self.extent, lambda: plain.new_full((), 0.5), lambda: plain)
        return self._confined(scale * self._places(torch.float32, centred=exact))

    def linear(self, dtype: torch.dtype) -> list[_Taps]:
        first, part = self._split(self._sources(dtype, self.change).clamp(min=0))
        second = _where_zero(self.change, lambda: first, lambda: self._confined(first + 1))
        return [_Taps(first, 1 - part), _Taps(second, part)]

    def cubic(self, dtype: torch.dtype, change: int | None) -> list[_Taps]:
        first, part = self._split(self._sources(dtype, change))
        pieces = (_cubic_far, _cubic_near, _cubic_near, _cubic_far)
        return [
            _Taps(self._confined(first + step), piece((part - step).abs(), -0.75))
            for step, piece in enumerate(pieces, -1)
        ]

    def antialiased(self, dtype: torch.dtype, weigh: Filter, radius: int, change: int | None) -> _Taps:
        """With a column for each tap. When an axis shrinks, the filter is stretched to cover every pixel."""
        scale = self.scale(dtype, change=change)
        centres, stretch = (self._places(dtype, centred=True) * scale)[:, None], scale.clamp(min=1)
        first, end = (
            (centres + side * radius * stretch + 0.5).long().clamp(0, self.extent) for side in (-1, 1)
        )
        pixels = first + torch.arange(2 * radius * self._whole_scale() + 1)
        weights = torch.where(pixels < end, weigh(((pixels - centres + 0.5) / stretch).abs()), 0)
        total = weights.sum(1, keepdim=True)
        return _Taps(pixels.minimum(end - 1).clamp(min=0), weights / torch.where(total == 0, 1, total))

    def _whole_scale(self) -> int:
        """A whole number that is no less than the scale."""
        if self.factor is not None and not self.align_corners:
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


# `interpolate` and its gradient.

_FILTERS: dict[str, tuple[Filter, int]] = {
    "linear": (_triangle, 1),
    "cubic": (_cubic, 2),
    "lanczos": (_lanczos, 3),
}
"""For antialiasing, each with its radius."""


@dataclass(frozen=True)
class Resizing:
    mode: str
    """`nearest`, `nearest-exact`, or one of the filters."""
    antialias: bool
    axes: list[_ResizedAxis]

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
        given = [
            None if factor is None or factor <= 0 else factor for factor in (*factors, *[None] * len(counts))
        ]
        axes = [_ResizedAxis(*each, align_corners) for each in zip(extents, counts, given, strict=False)]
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

    def _nearest(self, axis: _ResizedAxis, dtype: torch.dtype, layout: Tensor) -> Tensor:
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
        return _where_zero(
            excess, lambda: axis.nearest_by_rule(exact=exact), lambda: axis.nearest(dtype, exact=exact)
        )

    def _neighbours(self, axis: _ResizedAxis, dtype: torch.dtype, change: int | None) -> list[_Taps]:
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

    def _gradient_taps(self, axis: _ResizedAxis, dtype: torch.dtype) -> _Taps:
        """With a column for each tap. They are not always those of the forward pass."""
        if "nearest" in self.mode:
            indices = axis.nearest_by_rule(exact=self.mode == "nearest-exact")[:, None]
            return _Taps(indices, torch.ones_like(indices, dtype=dtype))
        if self.antialias:
            return axis.antialiased(dtype, *_FILTERS[self.mode], None)
        return _stacked(self._neighbours(axis, dtype, sum(each.change * each.change for each in self.axes)))


def _copies(axis: _ResizedAxis) -> int | None:
    """How many times each pixel is repeated, if that is a power of two, which no rounding can disturb."""
    likely = (each for each in (1, 2, 4, 8, 16, 32) if axis.factor in (None, each))
    return next((each for each in likely if statically_known_true(axis.count == axis.extent * each)), None)


def _along(values: Tensor, axes_after: int) -> Tensor:
    return values.reshape(values.shape[0], *[1] * axes_after)


def _read(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    spread = [_along(each, len(indices) - 1 - number) for number, each in enumerate(indices)]
    taken: Tensor = aten.index.Tensor(x, [None, None, *spread])
    return taken


def _blend(x: Tensor, axes: Sequence[list[_Taps]], chosen: Sequence[Tensor] = ()) -> Tensor:
    """The weighted sum over the taps of these axes, after the indices that are chosen for earlier ones."""
    if not axes:
        return widen(_read(x, chosen))
    taps, *later = axes
    terms = (_blend(x, later, [*chosen, indices]) * _along(weights, len(later)) for indices, weights in taps)
    total: Tensor = functools.reduce(operator.add, terms)
    return total


def _stacked(taps: Sequence[_Taps]) -> _Taps:
    return _Taps(*(torch.stack(parts, 1) for parts in zip(*taps, strict=True)))


def _merged(taps: list[_Taps]) -> tuple[_Taps, Tensor]:
    """Merges taps that read the same edge pixel into the last of them. Also gives the cumulative weights."""
    sums, merged = [taps[0].weights], []
    for before, tap in itertools.pairwise(taps):
        repeats = tap.indices == before.indices
        merged.append(_Taps(before.indices, torch.where(repeats, 0, sums[-1])))
        sums.append(torch.where(repeats, sums[-1] + tap.weights, tap.weights))
    return _stacked([*merged, _Taps(taps[-1].indices, sums[-1])]), torch.stack(sums)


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


# `grid_sample`: images read between their pixels.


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


@composite_rule(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def sample_grid_backward(grad: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    return gradients(lambda x, grid: sample_grid(x, grid, *options[:3]), grad, x, grid)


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
        if self.padding == _ZEROS:
            return place
        confined = place.clamp(0, self.extent - 1)
        if not place.requires_grad:
            return confined
        # Unlike that of `clamp`, this gradient is zero at the very edge too.
        return torch.where((place > 0) & (place < self.extent - 1), place, confined.detach())

    def taps(self, place: Tensor, mode: int) -> list[_Tap]:
        if mode == _NEAREST:
            return [self._tap(place.round(), 1)]
        before = place.floor()
        return [self._tap(before, before + 1 - place), self._tap(before + 1, place - before)]

    def cubic_taps(self, place: Tensor) -> _Tap:
        steps = torch.arange(-1, 3, dtype=place.dtype, device=place.device).reshape(4, *[1] * place.ndim)
        pixels = place.floor() + steps
        return self._tap(self.confine(pixels), _cubic((pixels - place).abs(), -0.75))

    def _tap(self, pixel: Tensor, weight: Any) -> _Tap:
        inside = (pixel >= 0) & (pixel < self.extent)
        return torch.where(inside, pixel, 0).int(), inside, weight

    def _edges(self) -> tuple[float, int]:
        return (0.0, self.extent - 1) if self.align_corners else (-0.5, self.extent)


# `interpolate` as xpuc computes it, for captures under autograd, where PyTorch decomposes it at once.

_FILTER_OF_MODE = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


def _factors(options: dict[str, Any], count: int) -> Sequence[Any]:
    factor = options["scale_factor"]
    return factor if isinstance(factor, tuple | list) else [factor] * count


def has_dynamic_factor(options: dict[str, Any]) -> bool:
    """Never for the nearest pixel, which hangs on a last bit that a device may round otherwise."""
    is_used = not options["recompute_scale_factor"] and options["mode"] not in (
        "area",
        "nearest",
        "nearest-exact",
    )
    return is_used and any(isinstance(each, torch.SymFloat) for each in _factors(options, 1))


def interpolate(x: Tensor, **options: Any) -> Any:
    """It takes the options as PyTorch hands them to an override: all of them, by name."""
    mode = options["mode"]
    if mode == "area":
        return functional.interpolate(x, **options)
    factors = [] if options["recompute_scale_factor"] else _factors(options, x.ndim - 2)
    if has_dynamic_factor(options):
        size = [torch.sym_int(n * factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
        options |= {"size": size, "scale_factor": None}
    # PyTorch checks the options and works out the size. Nothing else of its result is used.
    counts = functional.interpolate(x.detach(), **options).shape[2:]
    resizing = Resizing.of(
        _FILTER_OF_MODE.get(mode, mode),
        options["antialias"],
        x.shape[2:],
        counts,
        factors,
        bool(options["align_corners"]),
    )
    return _WithGradient.apply(x, lambda: resizing.apply(x, x), resizing.gradient)  # type: ignore[no-untyped-call]


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, compute: Callable[[], Tensor], gradient: Callable[[Tensor], Tensor]
    ) -> Tensor:
        context.gradient = gradient
        return compute()

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return context.gradient(grads[0]), None, None
