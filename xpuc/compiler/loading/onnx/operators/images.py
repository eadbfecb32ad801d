"""Resizing, sampling, and the operators of detectors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xpuc.compiler.frontend.decompositions import rules as decompositions
from xpuc.compiler.frontend.decompositions.rules import widen
from xpuc.compiler.frontend.primitives import routine
from xpuc.compiler.loading.onnx.operators.rules import Operand, choose, computable, rule, unsupported
from xpuc.compiler.loading.onnx.values import (
    Known,
    Size,
    Value,
    along,
    as_scalar,
    as_vector,
    axis_of,
    bounded,
    is_same,
    numbers,
    require,
    tensor,
)
from xpuc.compiler.loading.onnx.values import sizes as read_sizes

_SHORT = 256
"""The product of a size and a ratio with no larger a numerator is exact in float32."""
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda places: (places - 0.5).ceil(),
    "round_prefer_ceil": lambda places: (places + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


@dataclass(frozen=True)
class _Stretch:
    """What becomes of one axis. The scale is a quotient, so that a pixel that is exactly hit stays so."""

    old: Size
    new: Size
    top: Any
    bottom: Any

    @staticmethod
    def by_scale(old: Size, scale: Any) -> "_Stretch":
        """The size is rounded from a product in float32, as ONNX Runtime's is."""
        if isinstance(scale, float):
            require(0 < scale < math.inf, "a scale of Resize is not positive")
            top, bottom = scale.as_integer_ratio()
            if top <= _SHORT:
                return _Stretch(old, old * top // bottom, top, bottom)
            if isinstance(old, int):
                return _Stretch(old, int(np.float32(old) * np.float32(scale)), scale, 1)
        (new,) = read_sizes((_real(old) * scale).long())
        return _Stretch(old, new, scale, 1)

    @property
    def factor(self) -> int | None:
        """The scale, if it is a whole number in every call."""
        if isinstance(self.top, Tensor | float):
            return None
        ratio = self.top // self.bottom
        ratio = ratio if isinstance(ratio, int) else ratio.node.maybe_as_int()
        return ratio if ratio and is_same(self.top, ratio * self.bottom) else None

    def suits_pytorch(self, mode: str) -> bool:
        """Whether `interpolate` reads the same pixels, which it finds from the two sizes alone."""
        if isinstance(self.top, Tensor | float) or not is_same(self.top * self.old, self.bottom * self.new):
            return False
        is_longer = bool(self.factor) or (isinstance(self.new, int) and self.new > 1)
        return mode in ("half_pixel", "align_corners") or (mode == "pytorch_half_pixel" and is_longer)

    def sources(self, mode: str, start: Any, end: Any) -> Tensor:
        """Where each new pixel lies among the old ones."""
        old, new, top, bottom = map(_real, (self.old, self.new, self.top, self.bottom))
        places, gaps = torch.arange(self.new).float(), (new - 1).clamp(min=1)
        centred = ((2 * places + 1) * bottom - top) / (2 * top)
        match mode:
            case "half_pixel":
                return centred
            case "pytorch_half_pixel":
                return torch.where(new > 1, centred, 0)
            case "half_pixel_symmetric":
                return centred + (old * top - new * bottom) / (2 * top)
            case "tf_half_pixel_for_nn":
                return (places + 0.5) * bottom / top
            case "asymmetric":
                return places * bottom / top
            case "align_corners":
                return places * (old - 1) / gaps
            case "tf_crop_and_resize":
                shares = torch.where(new > 1, places / gaps, 0.5)
                sources: Tensor = (start + shares * (end - start)) * (old - 1)
                return sources
        raise unsupported(f"the coordinate_transformation_mode {mode!r}")


def _real(number: Any) -> Tensor:
    return number.float() if isinstance(number, Tensor) else as_scalar(number, torch.float32)


def _is_given(value: Value) -> bool:
    return value is not None and (isinstance(value, list) or not is_same(math.prod(value.shape), 0))


def _stretches(extents: Sequence[Size], scales: Value, sizes: Value, policy: str) -> list[_Stretch]:
    if not _is_given(sizes):
        is_constant = isinstance(scales, list) or (isinstance(scales, Known) and scales.is_constant)
        factors = numbers(scales) if is_constant else tensor(scales).unbind()
        return [_Stretch.by_scale(*pair) for pair in zip(extents, factors, strict=True)]
    if policy == "stretch":
        return [_Stretch(old, new, new, old) for old, new in zip(extents, read_sizes(sizes), strict=True)]
    olds = as_vector(extents).float()
    scale = choose({"not_larger": torch.amin, "not_smaller": torch.amax}, policy, "policy")(
        tensor(sizes) / olds
    )
    news = read_sizes((scale * olds + 0.5).long())
    return [_Stretch(old, new, scale, 1) for old, new in zip(extents, news, strict=True)]


def _cubic(a: float, distances: Tensor) -> Tensor:
    near = ((a + 2) * distances - (a + 3)) * distances * distances + 1
    far = ((a * distances - 5 * a) * distances + 8 * a) * distances - 4 * a
    return torch.where(distances <= 1, near, torch.where(distances < 2, far, 0))


def _filtered(
    x: Tensor,
    axis: int,
    stretch: _Stretch,
    sources: Tensor,
    cubic: float | None,
    antialias: int,
    exclude_outside: int,
) -> Tensor:
    reach, shrink = 1 if cubic is None else 2, _real(1)
    if antialias:
        shrink = (_real(stretch.top) / _real(stretch.bottom)).clamp(max=1)
        if all(isinstance(each, int | float) for each in (stretch.top, stretch.bottom)):
            reach = math.ceil(reach * max(stretch.bottom / stretch.top, 1))
        else:
            (reach,) = read_sizes((reach / shrink).ceil().long())
    taps = sources.floor()[:, None] + (torch.arange(2 * reach) + 1 - reach)
    distances = (taps - sources[:, None]).abs() * shrink
    weights = (1 - distances).clamp(min=0) if cubic is None else _cubic(cubic, distances)
    if exclude_outside:
        weights = torch.where((taps >= 0) & (taps < stretch.old), weights, 0)
    if antialias or exclude_outside:
        weights = weights / weights.sum(1, keepdim=True)
    index: Any = *[slice(None)] * axis, taps.long().clamp(0, stretch.old - 1)
    pixels = x[index]
    weights = along(weights, axis, x.ndim)
    return torch.where(weights != 0, pixels * weights, 0).sum(axis + 1)


@rule("Resize")
def resize(
    x: Tensor,
    roi: Operand = None,
    scales: Operand = None,
    sizes: Operand = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    version: int = 11,
) -> Tensor:
    if version < 11:
        return upsample(x, roi, mode=mode)
    places, crops = coordinate_transformation_mode, coordinate_transformation_mode == "tf_crop_and_resize"
    named = [axis_of(each, x.ndim) for each in axes or range(x.ndim)]
    stretches = _stretches([x.shape[axis] for axis in named], scales, sizes, keep_aspect_ratio_policy)
    bounded([each.new for each in stretches])
    regions: Any = tensor(roi).float().view(2, -1).unbind(1) if crops else [(0, 1)] * len(named)
    cubic = choose({"nearest": None, "linear": None, "cubic": cubic_coeff_a}, mode, "mode")
    repeats = (places, nearest_mode) == ("asymmetric", "floor") or (
        "half_pixel" in places and "tf" not in places and "round" in nearest_mode
    )
    y = computable(x) if mode == "nearest" else widen(x) if x.is_floating_point() else x.float()
    changed = {axis: each for axis, each in zip(named, stretches, strict=True) if each.factor != 1}
    is_bilinear = mode == "linear" and x.ndim == 4 and changed.keys() == {2, 3} and not antialias
    if is_bilinear and x.is_floating_point() and all(each.suits_pytorch(places) for each in changed.values()):
        return F.interpolate(
            x, (changed[2].new, changed[3].new), mode="bilinear", align_corners=places == "align_corners"
        )
    for axis, stretch, (start, end) in zip(named, stretches, regions, strict=True):
        if stretch.factor == 1 and "tf" not in places:
            continue
        if mode == "nearest" and repeats and stretch.factor:
            y = (
                y.unsqueeze(axis + 1)
                .expand(*y.shape[: axis + 1], stretch.factor, *y.shape[axis + 1 :])
                .flatten(axis, axis + 1)
            )
            continue
        sources = stretch.sources(places, start, end)
        if mode == "nearest":
            nearest = choose(_ROUNDINGS, nearest_mode, "nearest_mode")(sources)
            y = y.index_select(axis, nearest.long().clamp(0, stretch.old - 1))
        else:
            y = _filtered(y, axis, stretch, sources, cubic, antialias, exclude_outside)
        if crops:
            y = y.masked_fill(
                along((sources < 0) | (sources > stretch.old - 1), axis, x.ndim), extrapolation_value
            )
    if y.is_floating_point() and not x.is_floating_point():
        y = y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return y.to(x.dtype)


@rule("Upsample")
def upsample(x: Tensor, scales: Operand, *, mode: str = "nearest") -> Tensor:
    if mode == "nearest" and isinstance(scales, Known) and scales.is_constant and min(numbers(scales)) < 1:
        raise unsupported("shrinking to the nearest pixel before opset 11")
    return resize(
        x, None, scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor"
    )


@rule("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    wide = widen(x) if x.is_floating_point() else x.float()
    return F.grid_sample(wide, grid.to(wide.dtype), mode, padding_mode, bool(align_corners)).to(x.dtype)


@rule("RoiAlign")
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    version: int,
) -> Tensor:
    """The samples lie along the axes region, row, column, sample's row, sample's column and channel."""
    is_aligned = version >= 16 and coordinate_transformation_mode != "output_half_pixel"
    corners, neighbours, used = widen(regions) * spatial_scale - 0.5 * is_aligned, [], []
    for axis, (bins, extent) in enumerate(
        zip(bounded([output_height, output_width]), x.shape[2:], strict=True)
    ):
        start, end = (along(corners[:, column - axis], 0, 6) for column in (1, 3))
        size = (end - start if is_aligned else (end - start).clamp(min=1)) / bins
        counts = torch.full_like(size, sampling_ratio) if sampling_ratio > 0 else size.ceil()
        most = (
            sampling_ratio
            if sampling_ratio > 0
            else read_sizes(F.pad(counts.flatten(), (0, 1), value=1).amax().long())[0]
        )
        steps = along(torch.arange(most), 3 + axis, 6)
        places = (
            start + along(torch.arange(bins), 1 + axis, 6) * size + (steps + 0.5) * size / counts.clamp(min=1)
        )
        is_inside, places = (places >= -1) & (places <= extent), places.clamp(0, extent - 1)
        low, share = places.long(), places.frac()
        neighbours.append(
            [(low, (1 - share) * is_inside), ((low + 1).clamp(max=extent - 1), share * is_inside)]
        )
        used.append(steps < counts)
    pixels, which, is_used = widen(x).permute(0, 2, 3, 1), along(images, 0, 5), used[0] & used[1]
    terms = [a * b * pixels[which, y[..., 0], z[..., 0]] for y, a in neighbours[0] for z, b in neighbours[1]]
    if choose({"avg": True, "max": False}, mode, "mode"):
        pooled = torch.where(is_used, sum(terms[1:], terms[0]), 0).sum((3, 4)) / is_used.sum((3, 4)).clamp(
            min=1
        )
    else:
        largest = torch.where(
            is_used, terms[0].maximum(terms[1]).maximum(terms[2].maximum(terms[3])), -math.inf
        )
        pooled = torch.where(is_used.any((3, 4)), largest.amax((3, 4)), 0)
    return pooled.permute(0, 3, 1, 2).to(x.dtype)


# Non-maximum suppression, for each image and class.


@torch.library.custom_op("xpuc::unsuppressed", mutates_args=())
def _unsuppressed(tables: Tensor, limit: Tensor) -> Tensor:
    """As the routine `suppress`: a table has rows of corners, areas and classes, the best box first."""
    kept = torch.ones(tables.shape[0], tables.shape[2], dtype=torch.bool)
    for best in range(tables.shape[2]):
        own, others = tables[..., best, None], tables[..., best + 1 :]
        shared = (
            (own[:, 2:4].minimum(others[:, 2:4]) - own[:, :2].maximum(others[:, :2])).clamp(min=0).prod(1)
        )
        kept[:, best + 1 :] &= ~(kept[:, best, None] & (shared / (own[:, 4] + others[:, 4] - shared) > limit))
    return kept


@_unsuppressed.register_fake
def _(tables: Tensor, limit: Tensor) -> Tensor:
    return tables.new_empty(tables.shape[0], tables.shape[2], dtype=torch.bool)


@decompositions.rule("xpuc::unsuppressed")
def _(tables: Tensor, limit: Tensor) -> Tensor:
    flags = tables.new_empty(tables.shape[0], tables.shape[2], dtype=torch.int32)
    return routine("suppress", [tables, limit.expand(tables.shape[0], 1)], [tables, flags])[1] != 0


@rule("NonMaxSuppression", folds=False)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if most is None:
        return torch.zeros(0, 3, dtype=torch.int64)
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (a.minimum(b), a.maximum(b))
    rows = torch.cat([low, high, (high - low).prod(2, keepdim=True), torch.zeros_like(low[..., :1])], 2)
    ranked, order = scores.sort(dim=2, descending=True, stable=True)
    is_candidate = ranked > (-math.inf if least_score is None else least_score.reshape(()))
    if least_score is not None:
        # Most boxes are below the threshold in every class, and the work grows with the square of the others.
        (count,) = read_sizes(is_candidate.any((0, 1)).sum())
        order, is_candidate = (each.index_select(2, torch.arange(count)) for each in (order, is_candidate))
    tables = rows[along(torch.arange(boxes.shape[0]), 0, 3), order].mT.flatten(0, 1)
    limit = torch.zeros(1, 1) if overlap is None else overlap.reshape(1, 1)
    is_kept = is_candidate & _unsuppressed(tables, limit).unflatten(0, scores.shape[:2])
    image, kind, rank = (is_kept & (is_kept.cumsum(2) <= most.reshape(()))).nonzero().unbind(1)
    return torch.stack([image, kind, order[image, kind, rank]], 1)
