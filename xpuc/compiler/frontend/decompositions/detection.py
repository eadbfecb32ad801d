"""torchvision's operators, with the results of its kernels for the CPU."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpuc.compiler.frontend.decompositions.linear_algebra import wide_matmul
from xpuc.compiler.frontend.decompositions.rules import HALVES, composite_rule, gradients, rule, widen
from xpuc.compiler.frontend.primitives import checked, routine

_MOST_SHIFTED = 1000
"""Up to this many boxes, `batched_nms` moves the classes apart instead of taking them in turn."""


@rule("torchvision::nms")
def nms(boxes: Tensor, scores: Tensor, threshold: float, classes: Tensor | None = None) -> Tensor:
    order, is_kept = survivors(boxes, scores, threshold, classes)
    return order[is_kept]


@rule("xpuc::batched_nms")
def batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """torchvision's two ways differ in their rounding, and for negative coordinates."""
    is_few = torch.full((), boxes.shape[0]) <= _MOST_SHIFTED
    boxes = widen(boxes)
    largest = torch.nn.functional.pad(boxes.flatten(), (0, 1), value=-math.inf).amax()
    shifts = torch.where(is_few, classes.to(boxes.dtype) * (largest + 1), 0)
    return nms(boxes + shifts[:, None], scores, threshold, torch.where(is_few, 0, classes))


def survivors(
    boxes: Tensor, scores: Tensor, threshold: float, classes: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The boxes' numbers by falling score, and which of those are kept."""
    order = scores.sort(stable=True, descending=True).indices
    left, top, right, bottom = widen(boxes).index_select(0, order).unbind(1)
    kinds = torch.zeros_like(left) if classes is None else classes.index_select(0, order).to(left.dtype)
    table = torch.stack([left, top, right, bottom, (right - left) * (bottom - top), kinds])[None]
    # torchvision compares in float64. A float32 exceeds a number if it exceeds that number rounded down.
    if left.dtype == torch.float32 and float(rounded := np.float32(threshold)) > threshold:
        threshold = float(np.nextafter(rounded, np.float32(-math.inf)))
    results = [table, order.new_empty(1, order.shape[0], dtype=torch.int32)]
    return order, routine("suppress", [table, table.new_full((1, 1), threshold)], results)[1][0] != 0


@rule("xpuc::paste_masks")
def paste_masks(masks: Tensor, boxes: Tensor, height: int, width: int, padding: int) -> Tensor:
    """Each mask gets a border, and is resized bilinearly to its box, which grows in proportion."""
    side = masks.shape[-1]
    planes = torch.nn.functional.pad(widen(masks)[:, 0], (padding,) * 4)
    for axis, extent in ((2, width), (1, height)):
        low, high = boxes[:, 2 - axis, None], boxes[:, 4 - axis, None]
        centre, half = (high + low) * 0.5, (high - low) * 0.5 * ((side + 2 * padding) / side)
        first, last = (centre - half).int(), (centre + half).int()
        places, steps = torch.arange(extent, dtype=torch.int32), planes.shape[axis]
        scale = torch.full((), steps, dtype=planes.dtype) / (last - first + 1).clamp(min=1)
        sources = (scale * (places - first + 0.5) - 0.5).clamp(0, steps - 1).unsqueeze(3 - axis)
        shape = [extent if each == axis else size for each, size in enumerate(planes.shape)]
        before, after = (
            planes.gather(axis, (sources.long() + step).clamp(0, steps - 1).expand(shape)) for step in (0, 1)
        )
        is_inside = ((places >= first) & (places <= last)).unsqueeze(3 - axis)
        planes = torch.where(is_inside, before.lerp(after, sources.frac()), 0)
    return planes[:, None].to(masks.dtype)


@rule("torchvision::roi_align")
def roi_align(
    images: Tensor, regions: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Tensor:
    wide, grid = widen(images), (regions.shape[0], height, width)
    which, bins = _bins(widen(regions), images.shape[0], scale, height, width, samples, aligned)
    inputs = [wide, which[:, None, None].expand(grid).reshape(math.prod(grid), 1), bins.flatten(0, 2)]
    (means,) = routine(
        "average_bin", inputs, [wide.new_empty(math.prod(grid), images.shape[1])], max(samples, 0)
    )
    return means.view(*grid, images.shape[1]).permute(0, 3, 1, 2).to(images.dtype).contiguous()


@rule("torchvision::_roi_align_backward")
def roi_align_backward(grad: Tensor, regions: Tensor, scale: float, *options: Any) -> Tensor:
    *pooled, batch, channels, height, width, samples, aligned = options
    which, bins = _bins(widen(regions), batch, scale, pooled[0], pooled[1], samples, aligned)
    lines = torch.arange(batch * height, dtype=torch.int32)
    inputs = [torch.stack([lines // height, lines % height], 1), which, bins, widen(grad).permute(0, 2, 3, 1)]
    like = bins.new_empty(batch * height, width, channels)
    (sums,) = routine("spread_bins", [*inputs, bins.new_zeros(1, height)], [like], max(samples, 0))
    return sums.view(batch, height, width, channels).permute(0, 3, 1, 2).to(grad.dtype).contiguous()


def _bins(
    regions: Tensor, batch: int, scale: float, height: int, width: int, samples: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    """Each region's image, and for each of its bins and each axis the start, the size and the samples."""
    corners, grid, axes = regions[:, 1:] * scale - 0.5 * aligned, (regions.shape[0], height, width), []
    rows, columns = (torch.arange(extent, dtype=regions.dtype) for extent in (height, width))
    for axis, places, extent in ((1, rows[:, None], height), (0, columns, width)):
        start, end = corners[:, axis, None, None], corners[:, axis + 2, None, None]
        size = (end - start if aligned else (end - start).clamp(min=1)) / extent
        steps = torch.full_like(size, samples) if samples > 0 else size.ceil()
        axes += [each.expand(grid) for each in (start + places * size, size, steps)]
    which = regions[:, 0]
    which = checked(which, (which > -1) & (which < batch), "a box names no image of the batch")
    return which.int(), torch.stack(axes, -1).view(*grid, 2, 3)


@rule("torchvision::deform_conv2d")
def deform_conv2d(
    images: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *options: int
) -> Tensor:
    """Bilinear samples with the channels last, and a GEMM for each group."""
    *geometry, groups, offset_groups, uses_mask = options
    (batch, channels, height, width), (outputs, depth, *window) = images.shape, weight.shape
    grid = (batch, *offsets.shape[2:], *window, offset_groups)

    def by_sample(x: Tensor, parts: int) -> Tensor:
        return widen(x).reshape(batch, offset_groups, *window, parts, *grid[1:3]).permute(4, 0, 5, 6, 2, 3, 1)

    def numbers(axis: int) -> Tensor:
        return torch.arange(grid[axis]).view(-1, *[1] * (len(grid) - 1 - axis))

    neighbours = []
    for axis, extent in enumerate((height, width)):
        stride, padding, dilation = geometry[axis::2]
        places = (
            numbers(1 + axis) * stride - padding + numbers(3 + axis) * dilation + by_sample(offsets, 2)[axis]
        )
        low = places.floor()
        neighbours.append(
            [
                (torch.where(inside := (at >= 0) & (at < extent), at, 0).int(), inside, share)
                for at, share in ((low, 1 - (places - low)), (low + 1, places - low))
            ]
        )
    pixels = widen(images).permute(0, 2, 3, 1).unflatten(3, (offset_groups, channels // offset_groups))
    a, b, c, d = (
        torch.where(
            (has_row & has_column)[..., None],
            (down * along)[..., None] * pixels[numbers(0), y, x, numbers(5)],
            0,
        )
        for y, has_row, down in neighbours[0]
        for x, has_column, along in neighbours[1]
    )
    samples = a + b + c + d
    if uses_mask:
        samples = samples * by_sample(mask, 1)[0, ..., None]
    if images.dtype in HALVES:
        samples = samples.to(images.dtype)
    rows, taps = math.prod(grid[:3]), math.prod(window)
    left = samples.reshape(rows, taps, groups, depth).permute(2, 0, 1, 3).reshape(groups, rows, taps * depth)
    right = weight.permute(0, 2, 3, 1).reshape(groups, outputs // groups, taps * depth).mT
    sums = wide_matmul(left, right).transpose(0, 1).reshape(*grid[:3], outputs) + widen(bias)
    return sums.permute(0, 3, 1, 2).to(images.dtype).contiguous()


@composite_rule("torchvision::_deform_conv2d_backward")
def deform_conv2d_backward(grad: Tensor, *arguments: Any) -> Any:
    return gradients(lambda *tensors: deform_conv2d(*tensors, *arguments[5:]), grad, *arguments[:5])
