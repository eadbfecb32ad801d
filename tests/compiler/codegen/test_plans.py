"""How the layers of a large image model are shared out on a GPU."""

import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d, scaled_dot_product_attention

from tests.helpers import matrices, vulkan
from tests.helpers.eager import TARGETS as DRIVERS
from tests.helpers.eager import assert_matches_eager, assert_same, compile_checked
from tests.helpers.filecheck import check_pass, run_pass
from tests.helpers.tiles import launched
from tests.helpers.xmx import in_float64, integers, with_integers
from xpuc.compiler.codegen.schedules.common.rows import Walk
from xpuc.compiler.codegen.schedules.common.space import likely_sizes
from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import GpuTile, Planner
from xpuc.ir.expr import variable
from xpuc.passes.normalize import Normalize
from xpuc.passes.split_k import SplitK
from xpuc.targets.profiles import TARGETS


def convolution(side, channels, filters):
    image, weight = f"tensor<2x{channels}x{side + 2}x{side + 2}xf16>", f"tensor<{filters}x{channels}x3x3xf16>"
    result = f"tensor<2x{filters}x{side}x{side}xf32>"
    return f"""
    func.func @f(%x: {image}, %w: {weight}, %bias: {result}) -> {result} {{
      %y = linalg.conv_2d_nchw_fchw ins(%x, %w : {image}, {weight}) outs(%bias : {result}) -> {result}
      return %y : {result}
    }}
    """


@pytest.mark.parametrize(("side", "pieces", "count"), [(16, "3", 3), (8, "3x3", 9)])
def test_split_k_takes_a_window_apart_and_leaves_the_filters_whole(side, pieces, count):
    checks = f"""
    // CHECK: ins(%arg0, %arg1 : {{{{.*}}}} outs({{{{.*}}}} : tensor<{pieces}x2x1280x{side}x{side}xf32>)
    // CHECK: %arg2 :
    """
    text = convolution(side, 1280, 1280) + checks
    check_pass([Normalize(), SplitK()], text, counts={"arith.addf": 1 + count})


@pytest.mark.parametrize(
    "sizes",
    [(8, 512, 512), (64, 640, 320), (8, 1288, 1280)],
    ids=["short K", "fills the device", "unaligned"],
)
def test_split_k_leaves_a_convolution_that_would_not_gain(sizes):
    text = convolution(*sizes)
    assert run_pass([Normalize(), SplitK()], text) == run_pass(Normalize(), text)


class SplitAndWhole(nn.Module):
    """The small image has too few pixels to be split, and shares the packed filters."""

    def __init__(self, channels):
        super().__init__()
        self.shared, self.strided = (nn.Conv2d(channels, 72, 3, stride, 1) for stride in (1, 2))

    def forward(self, image, small, filters):
        return self.shared(image), self.shared(small), self.strided(image), conv2d(image, filters)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [592, 784])
def test_split_convolutions_are_exact(channels, monkeypatch, tmp_path):
    torch.manual_seed(0)
    matrices.simulate(TARGETS, monkeypatch.setitem)
    batches = set()

    def small_tile(planner):
        batches.add(planner.gemm.batch.size.constant)
        return [GpuTile(16, 32, 32, 1, 16, 16, buffers=2, direct=(False, bool(planner.gemm.packed)))]

    monkeypatch.setattr(Planner, "ranked", small_tile)
    model = with_integers(SplitAndWhole(channels))
    inputs = integers(1, channels, 15, 16), integers(1, channels, 3, 3), integers(64, channels, 3, 3)
    artifact = compile_checked(model, *inputs, targets=[matrices.LAID_OUT])
    assert batches == {1, 3 if channels == 592 else 9}
    assert_same(vulkan.run_with_matrices(artifact, inputs, tmp_path), in_float64(model, *inputs), tolerance=0)


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Conv2d(4, 8, 3), nn.Conv2d(4, 16, 3), nn.GroupNorm(2, 24)

    def forward(self, image):
        return self.norm(torch.cat([self.first(image), self.second(image)], 1))


@pytest.mark.parametrize("targets", [DRIVERS, pytest.param(("dg2", "bmg"), marks=pytest.mark.slow)], ids=str)
def test_a_norm_walks_along_the_channels_of_a_concatenation(targets, monkeypatch):
    """Halfway through the channels, the first piece is over."""
    walks, find = [], Walk.of
    monkeypatch.setattr(Walk, "of", lambda dispatch: walks.append(find(dispatch)) or walks[-1])
    assert_matches_eager(Skip(), torch.randn(1, 4, 22, 20), targets=targets)
    lines = [walk.rows for walk in walks if walk.steps.size == 18]
    assert {rows.dispatch.extents[rows.dims[-1]].constant for rows in lines} == {24}


@pytest.mark.slow
@pytest.mark.parametrize("size", [40, 64])
def test_a_sub_group_of_long_attention_has_two_instructions_of_rows(size):
    inputs = [torch.zeros(1, 16, 4096, size).half()] * 3
    artifact = compile_checked(scaled_dot_product_attention, *inputs, targets=["vulkan-nvidia"])
    (kernel,) = launched(artifact.manifest.variants[0], "attention")
    assert "128 rows by 64 keys in 4 patches" in kernel.schedule


def test_the_sides_of_an_image_grow_together_but_a_batch_stays_small():
    height, width, batch = variable("height", 9, 128), variable("width", 9, 128), variable("batch", 1, 64)
    assert likely_sizes([batch * height * width]) == [(32 * 32,), (64 * 64,), (128 * 128,)]
    rows, tokens = variable("rows", 1, 1024), variable("tokens", 1, 1024)
    assert likely_sizes([rows * tokens]) == [(16,), (128,), (1024,)]
