"""Cooperative matrices with known register layouts, on lavapipe, and the targets whose layouts are unknown.

Lavapipe takes long to compile a shader with many barriers, so the tiles here are small.
"""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.helpers import matrices, vulkan
from tests.helpers.eager import assert_same, compile_checked
from tests.helpers.tiles import force_attention_tile, force_tile, launched
from tests.helpers.xmx import SideBySide, in_float64, integers, linear_layers, with_codes
from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import GpuTile, Planner
from xpuc.runtime.selection import select
from xpuc.targets.profiles import TARGETS


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(32, 72, 3), nn.Linear(72, 64)

    def forward(self, image):
        tokens = self.linear(self.conv(image).flatten(2).mT)[:, None]
        return attend(tokens, tokens, tokens, is_causal=True)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("target", ["vulkan-dg2", "vulkan-bmg", "vulkan-amd", "vulkan-nvidia"])
def test_each_vendors_target_gives_valid_modules(target, quantize):
    options = {"targets": [target], "precision": "fp16", "quantize": quantize}
    (variant,) = compile_checked(Everything(), torch.randn(2, 32, 11, 13), **options).manifest.variants
    profile = TARGETS[target]
    assert sum(kernel.schedule.endswith("matrix unit") for kernel in launched(variant)) == 3
    assert (variant.matrix, variant.subgroup_size) == (profile.matrix, profile.subgroup_size)
    assert len(variant.probes) == (2 if target == "vulkan-nvidia" else 1)
    for kernel in variant.kernels:
        assert kernel.group_size <= profile.max_group_size and kernel.local_memory <= profile.local_memory


def test_nvidias_register_layouts_are_not_tried_on_another_vendors_gpu(machine):
    model, inputs = linear_layers([(32, 32, 32)])
    manifest = compile_checked(model, *inputs, targets=["vulkan-nvidia", "vulkan"]).manifest
    unit = {
        "subgroup_sizes": {32},
        "matrix_shapes": {(16, 16, 16)},
        "features": {"float16", "int16", "int64"},
    }
    machine.install(*({"driver": "vulkan", "vendor_id": vendor, **unit} for vendor in (0x10DE, 0x1002)))
    chosen = [select(manifest, f"vulkan:{number}", None, {})[1].target for number in range(2)]
    assert chosen == ["vulkan-nvidia", "vulkan"]


@pytest.fixture
def check(monkeypatch, tmp_path):
    torch.manual_seed(0)
    matrices.simulate(TARGETS, monkeypatch.setitem)

    def run(model, inputs, target=matrices.LAID_OUT, tolerance=0, **options):
        artifact = compile_checked(model, *inputs, targets=[target], **options)
        kernels = launched(artifact.manifest.variants[0], ("GEMM", "attention"))
        assert kernels and all(kernel.schedule.endswith("matrix unit") for kernel in kernels)
        found = vulkan.run_with_matrices(artifact, inputs, tmp_path)
        assert_same(found, in_float64(model, *inputs), tolerance=tolerance)

    return run


def packed(rows, columns, depth, split_k, *patch, rounds=1):
    return GpuTile(
        rows, columns, depth, split_k, *patch, prefetch_rounds=rounds, buffers=2, direct=(False, True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 4, 8])
@pytest.mark.parametrize(
    "tile", [packed(16, 32, 32, 1, 16, 16), packed(8, 16, 64, 2, 8, 16, rounds=2)], ids=str
)
def test_packed_weights_and_codes_go_straight_to_registers(check, tile, bits, monkeypatch):
    force_tile(monkeypatch, tile)
    model, inputs = linear_layers([(20, 203, 53), (17, 128, 32)])
    check(with_codes(model, bits) if bits else model, inputs, quantize=bits and f"int{bits}")


class Chosen(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = nn.Parameter(weights)

    def forward(self, x):
        return (x[:, None] @ self.weights[(x[:, 0] > 0).long() * 2].mT,)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 4])
def test_rows_that_are_sorted_by_expert(check, bits, monkeypatch):
    force_tile(monkeypatch, packed(16, 32, 32, 1, 16, 16))
    dense, inputs = linear_layers([(50, 64, 3 * 24)])
    (weights,) = (
        each for each in (with_codes(dense, bits) if bits else dense).parameters() if each.ndim == 2
    )
    check(Chosen(weights.detach().view(3, 24, 64)), inputs, quantize=bits and f"int{bits}")


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_few_rows_go_straight_to_registers_beside_codes(check, bits, monkeypatch):
    force_tile(monkeypatch, GpuTile(16, 16, 64, 2, 16, 16, direct=(True, True)))
    model, inputs = linear_layers([(20, 203, 53), (7, 192, 32)])
    check(with_codes(model, bits), inputs, quantize=f"int{bits}")


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_a_convolution_expands_its_codes_in_registers(check, bits, monkeypatch):
    """Unless its channels end within a group. Then they are staged."""
    tiles = {True: packed(16, 32, 32, 1, 16, 16), False: GpuTile(16, 16, 32, 1, 16, 16)}
    monkeypatch.setattr(Planner, "ranked", lambda planner: [tiles[bool(planner.expanded)]])
    model = with_codes(SideBySide([nn.Conv2d(64, 20, 2, padding=1), nn.Conv2d(35, 20, 2)]), bits)
    check(model, [integers(1, 64, 3, 4), integers(1, 35, 4, 4)], quantize=f"int{bits}")


@pytest.mark.slow
@pytest.mark.parametrize("target", [matrices.LAID_OUT, "vulkan-lavapipe"])
def test_causal_and_masked_attention(check, target, monkeypatch):
    def function(query, key, value, mask):
        return attend(query, key, value, is_causal=True), attend(query, key, value, mask)

    force_attention_tile(monkeypatch, teams=2, patch_rows=8, keys=16)
    mask = torch.rand(21, 37) < 0.7
    mask[0], mask[1, :33] = False, False
    operands = [torch.randn(2, *shape).half() for shape in ((21, 20), (37, 20), (37, 12))]
    check(function, [*operands, mask], target, tolerance=2e-3)


@pytest.mark.slow
def test_opaque_matrices_take_expanded_codes_from_shared_local_memory(check):
    model, inputs = linear_layers([(20, 203, 53)])
    check(with_codes(model, 4), inputs, "vulkan-lavapipe", quantize="int4")
