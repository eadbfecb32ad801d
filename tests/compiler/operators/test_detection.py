"""The rules for torchvision's operators, against plain definitions, since tests run without torchvision."""

import itertools
import math

import pytest
import torch
from torch import Tensor
from torch.export import Dim
from torch.nn import functional

from tests.helpers.eager import assert_matches_eager
from xpuc.compiler.frontend.decompositions import detection
from xpuc.compiler.frontend.decompositions.rules import rule


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@torch.library.custom_op("xpuc_tests::is_kept", mutates_args=())
def is_kept(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    order = scores.sort(stable=True, descending=True).indices
    starts, ends, classes = boxes[order, :2], boxes[order, 2:], classes[order]
    shared = (ends.minimum(ends[:, None]) - starts.maximum(starts[:, None])).clamp(min=0).prod(2)
    areas = (ends - starts).prod(1)
    drops = ((shared / (areas + areas[:, None] - shared)).double() > threshold) & (
        classes == classes[:, None]
    )
    kept = torch.ones(len(boxes), dtype=torch.bool)
    for best, row in enumerate(drops.triu(1)):
        kept &= ~(row & kept[best])
    return kept


@torch.library.custom_op("xpuc_tests::roi_align", mutates_args=())
def roi_align(
    x: Tensor, regions: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Tensor:
    def weights(start, end, bins, extent):
        size = (end - start if aligned else max(end - start, 1)) / bins
        count = samples if samples > 0 else max(math.ceil(size), 0)
        places = start + (torch.arange(bins)[:, None] + (torch.arange(count) + 0.5) / count) * size
        hats = (1 - (places.clamp(0, extent - 1)[..., None] - torch.arange(extent)).abs()).clamp(min=0)
        return (hats * ((places >= -1) & (places <= extent))[..., None]).sum(1) / max(count, 1)

    corners = (regions[:, 1:] * scale - 0.5 * aligned).tolist()
    return torch.stack(
        [
            weights(top, bottom, height, x.shape[2])
            @ x[int(image)]
            @ weights(left, right, width, x.shape[3]).T
            for image, (left, top, right, bottom) in zip(regions[:, 0], corners, strict=True)
        ]
    )


@torch.library.custom_op("xpuc_tests::roi_gradient", mutates_args=())
def roi_gradient(grad: Tensor, regions: Tensor, samples: int) -> Tensor:
    """For two images of 5 by 6. The operator is linear, so each pixel's own response gives its gradient."""
    pixels = torch.eye(60).view(60, 2, 5, 6).transpose(0, 1)
    responses = roi_align(pixels, regions, 0.2, *grad.shape[2:], samples, True)
    return torch.einsum("kpij,kcij->pc", responses, grad).view(2, 5, 6, -1).permute(0, 3, 1, 2).contiguous()


@torch.library.custom_op("xpuc_tests::deform", mutates_args=())
def deform(x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor) -> Tensor:
    """With the options `DEFORMING`."""
    extents, taps = torch.tensor(x.shape[2:]), []
    places = torch.stack(torch.meshgrid(*map(torch.arange, offsets.shape[2:]), indexing="ij"), -1)
    for number, (group, i, j) in enumerate(itertools.product(x.chunk(3, 1), range(3), range(2))):
        moved = places * torch.tensor([2, 1]) + torch.tensor([2 * i - 1, j])
        moved = moved + offsets[:, 2 * number : 2 * number + 2].movedim(1, -1)
        grid = (moved / (extents - 1) * 2 - 1).flip(-1)
        taps.append(functional.grid_sample(group, grid, align_corners=True) * mask[:, number, None])
    columns = torch.stack(taps, 1).unflatten(1, (3, 6)).transpose(2, 3).flatten(1, 3)
    return functional.conv2d(columns, weight.flatten(1)[..., None, None], bias, groups=2)


DEFORMING = (2, 1, 1, 0, 2, 1, 2, 3, True)

is_kept.register_fake(lambda boxes, scores, *_: torch.empty_like(scores, dtype=torch.bool))
roi_align.register_fake(lambda x, regions, _, *size: x.new_empty(regions.shape[0], x.shape[1], *size[:2]))
roi_gradient.register_fake(lambda grad, *_: grad.new_empty(2, grad.shape[1], 5, 6))
deform.register_fake(lambda x, weight, offsets, *_: x.new_empty(len(x), len(weight), *offsets.shape[2:]))
rule("xpuc_tests::is_kept")(lambda b, scores, kinds, limit: detection.survivors(b, scores, limit, kinds)[1])
rule("xpuc_tests::roi_align")(detection.roi_align)
rule("xpuc_tests::deform")(lambda *tensors: detection.deform_conv2d(*tensors, *DEFORMING))


@rule("xpuc_tests::roi_gradient")
def _(grad, regions, samples):
    return detection.roi_align_backward(
        grad, regions, 0.2, *grad.shape[2:], 2, grad.shape[1], 5, 6, samples, True
    )


def boxes(count):
    """Whole numbers, so that many overlaps equal the threshold."""
    starts = torch.randint(30, (count, 2)).float()
    return torch.cat([starts, starts + torch.randint(12, (count, 2))], 1)


def regions(count):
    return torch.cat([torch.randint(2, (count, 1)), boxes(count) * 1.3 - 9 + torch.rand(count, 4)], 1)


def test_suppression_with_ties():
    def case(count):
        return boxes(count), torch.randint(9, (count,)).float(), torch.randint(2, (count,))

    options = {"dynamic_shapes": [{0: Dim("count", max=1200)}] * 3, "further_inputs": [case(1), case(1100)]}
    assert_matches_eager(lambda *each: is_kept(*each, 0.2), *case(40), targets=["cpu", "vulkan"], **options)


@torch.library.custom_op("xpuc_tests::nms", mutates_args=())
def nms(boxes: Tensor, scores: Tensor) -> Tensor:
    order = scores.sort(stable=True, descending=True).indices
    return order[is_kept(boxes, scores, torch.zeros_like(order), 0.5)]


@nms.register_fake
def _(boxes, scores):
    """As torchvision declares it."""
    return boxes.new_empty(torch.library.get_ctx().create_unbacked_symint(), dtype=torch.int64)


rule("xpuc_tests::nms")(lambda boxes, scores: detection.nms(boxes, scores, 0.5))


def test_one_box_or_none_may_be_kept():
    found, scores = boxes(9), torch.arange(9.0)
    further = [(found, scores - 7), (found, -scores)]
    assert_matches_eager(
        lambda b, s: nms(b[s > 0], s[s > 0]), found, scores, further_inputs=further, targets=["cpu"]
    )


def test_roi_align():
    def pooled(x, regions):
        return roi_align(x, regions, 0.4, 3, 2, 2, False), roi_align(x, regions, 0.4, 3, 2, 0, True)

    x, odd = torch.randn(2, 21, 12, 15), torch.tensor([[0, -101.0, -93, 140, 160], [1, 10, 10, 5, 5]])
    options = {"dynamic_shapes": [{}, {0: Dim("count")}], "further_inputs": [(x, odd)], "tolerance": 1e-4}
    assert_matches_eager(pooled, x, regions(9), **options)


@pytest.mark.slow
def test_the_gradient_of_roi_align():
    inputs = torch.randn(7, 5, 2, 3), regions(7)
    assert_matches_eager(lambda *each: [roi_gradient(*each, samples) for samples in (0, 2)], *inputs)


def test_deformable_convolution():
    tensors = map(torch.randn, [(2, 6, 7, 6), (4, 3, 3, 2), (2, 36, 3, 5), (2, 18, 3, 5), (4,)])
    assert_matches_eager(lambda *each: deform(*each), *tensors, targets=["cpu"])
