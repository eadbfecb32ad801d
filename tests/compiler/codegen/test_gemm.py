"""Every tile and every way of multiplying, on sizes that fill no tile."""

import dataclasses
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.helpers import vulkan
from tests.helpers.eager import assert_matches_eager, assert_same, compile_checked
from tests.helpers.tiles import force_tile, launched
from xpuc.compiler.codegen.schedules.gpu import gemm_tiles
from xpuc.format.sizes import evaluate
from xpuc.runtime.drivers.opencl import driver as opencl
from xpuc.targets.tuning import read_tuning


class Products(nn.Module):
    """Packed weights, a padded window, and operands that lie either way in memory."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, stride=2, padding=1)
        self.conv = nn.Conv2d(32, 36, 3, padding=1)
        self.linear = nn.Linear(301, 83)

    def forward(self, image, rows, left, right):
        return self.conv(self.stem(image).relu()), self.linear(rows), left.mT @ right.mT


def example():
    torch.manual_seed(0)
    inputs = torch.randn(2, 3, 13, 9), torch.randn(151, 301), torch.randn(2, 44, 72), torch.randn(2, 52, 44)
    return Products().eval(), inputs


def schedules(artifact):
    return [kernel.schedule for variant in artifact.manifest.variants for kernel in launched(variant)]


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("tile", gemm_tiles.VECTOR_TILES, ids=str)
def test_gpu_tile(tile, monkeypatch):
    force_tile(monkeypatch, tile)
    model, inputs = example()
    artifact = assert_matches_eager(model, *inputs, targets=["intel-gpu", "vulkan"], launches=4)
    assert schedules(artifact).count(f"GEMM {tile}") == 8


@pytest.mark.parametrize("lanes", [8, 16])
def test_cpu_register_tile(lanes, monkeypatch):
    describe = opencl._describe
    monkeypatch.setattr(
        opencl, "_describe", lambda *each: dataclasses.replace(describe(*each), vector_lanes=lanes)
    )
    model, inputs = example()
    assert_matches_eager(model, *inputs, targets=["cpu"], launches=4)


@pytest.mark.sweep(every=13)
@pytest.mark.parametrize("tile", [*gemm_tiles.MATRIX_TILES, *gemm_tiles.PACKED_TILES], ids=str)
def test_cooperative_matrix_tile_is_valid(tile, monkeypatch):
    force_tile(monkeypatch, tile)
    model, inputs = example()
    artifact = compile_checked(model, *inputs, targets=["vulkan-nvidia"], precision="fp16")
    assert schedules(artifact).count(f"GEMM {tile}, matrix unit") == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "tile",
    [
        gemm_tiles.GpuTile(32, 32, 32, 1, 16, 16),
        gemm_tiles.GpuTile(48, 16, 32, 2, 8, 16, down=2, prefetch_rounds=3, buffers=2),
    ],
    ids=str,
)
def test_cooperative_matrices_give_the_product(tile, monkeypatch, tmp_path):
    force_tile(monkeypatch, tile)
    model, inputs = example()
    artifact = compile_checked(model, *inputs, targets=["vulkan-lavapipe"], precision="fp16")
    assert sum("matrix unit" in schedule for schedule in schedules(artifact)) == 4
    with torch.no_grad():
        assert_same(vulkan.run_with_matrices(artifact, inputs, tmp_path), model(*inputs), tolerance=4e-3)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_deep_product_is_split_and_summed_in_the_norm_after_it(quantize, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(2304, 70), nn.LayerNorm(70)), torch.randn(2, 33, 2304)
    # Codes hold these weights exactly: each group of a scale has the largest.
    model[0].weight.data = torch.randint(-127, 128, (70, 2304)) / 2**12
    model[0].weight.data[:, ::64] = 127 / 2**12
    artifact = compile_checked(model, x, targets=["vulkan-lavapipe"], precision="fp16", quantize=quantize)
    *_, product, norm = artifact.manifest.variants[0].programs["main"].launches
    assert [nbytes for _, nbytes in product.writes] == [3 * 66 * 70 * 4]
    assert "aten.layer_norm" in norm.operators
    with torch.no_grad():
        assert_same(vulkan.run_with_matrices(artifact, [x], tmp_path), (model(x),), tolerance=4e-3)


def test_products_that_share_the_device_get_larger_tiles():
    def groups(count):
        layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(count))
        layers.forward = lambda x: [layer(x) for layer in layers]
        artifact = compile_checked(layers, torch.randn(256, 512), targets=["vulkan-nvidia"], precision="fp16")
        return artifact.manifest.variants[0].programs["main"].launches[-1].groups[0]

    assert groups(4) < groups(1)


def test_every_tile_in_a_tuning_file_of_version_1_is_found():
    tuning = read_tuning(Path(__file__).parents[2] / "released" / "0.2.0" / "tuning.gpu.json")
    tiles = {tile for targets in tuning.values() for tile in targets.values()}
    assert {tile for tile in tiles if "keys" not in tile} <= set(map(str, gemm_tiles.MATRIX_TILES))
    assert "16 rows by 128 keys in 8 patches" in tiles


def test_dynamic_sizes_on_every_side():
    sizes = {name: torch.export.Dim(name, min=1, max=600) for name in "mnk"}
    further = [(torch.randn(m, k), torch.randn(k, n)) for m, n, k in [(1, 1, 1), (300, 17, 5), (3, 290, 513)]]
    shapes = ({0: sizes["m"], 1: sizes["k"]}, {0: sizes["k"], 1: sizes["n"]})
    assert_matches_eager(
        torch.mm,
        torch.randn(20, 33),
        torch.randn(33, 40),
        dynamic_shapes=shapes,
        further_inputs=further,
        launches=1,
    )


def test_infinity_stays_in_its_own_row_and_column():
    """Tiles are filled up by reading the last row or step again, and that must not reach any result."""
    left, right = torch.rand(7, 21) + 1, torch.rand(21, 19) + 1
    left[-1, -1], right[-1, -1] = float("inf"), float("inf")
    assert_matches_eager(torch.mm, left, right)


def test_a_call_with_few_rows_gets_narrower_blocks():
    shapes, further = (
        ({0: torch.export.Dim("rows", min=1, max=600)},),
        [(torch.randn(n, 9),) for n in (1, 150, 600)],
    )
    options = {"dynamic_shapes": shapes, "further_inputs": further, "targets": ["cpu"]}
    artifact = assert_matches_eager(nn.Linear(9, 1500), torch.randn(16, 9), **options)
    (launch,) = artifact.manifest.variants[0].programs["main"].launches
    assert evaluate(launch.groups[0], {"rows": 16}) >= 8
