"""`w8a8` and `w4a8`: what a quantized weight multiplies becomes int8, in groups like the weight's."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.helpers.eager import TARGETS, assert_same, compile_checked, load
from tests.helpers.emulator import EMULATED
from tests.helpers.tiles import force_xmx_tile
from tests.helpers.xmx import SideBySide, assert_no_spills, has_integer_dpas, in_float64, listings, with_codes
from xpuc.format.quantization import GROUPS


def activations(*shape, group):
    """Groups of many sizes along axis 1. No element is near a tie between two codes."""
    values = torch.randint(-126, 127, shape) + 0.8 * torch.rand(shape) - 0.4
    values[:, ::group] = 127 * torch.randn_like(values[:, ::group]).sign()
    sizes = torch.randn_like(values[:, ::group]).exp() / 127
    return values * sizes.repeat_interleave(group, 1)[:, : shape[1]]


def rounded(x, group):
    parts = np.split(x.double().numpy(), range(group, x.shape[1], group), axis=1)
    scales = [np.maximum(abs(part).max(axis=1, keepdims=True), 1e-300) / 127 for part in parts]
    parts = [np.rint(part / scale) * scale for part, scale in zip(parts, scales, strict=True)]
    return torch.from_numpy(np.concatenate(parts, axis=1)).to(x.dtype)


def check(layers, shapes, bits, target, further_shapes=(), tolerance=None, **options):
    model, group = with_codes(SideBySide(layers), bits, torch.float32), GROUPS[bits]
    calls = [[activations(*shape, group=group) for shape in each] for each in (shapes, *further_shapes)]
    calls[0][0][0, :group] = 0
    artifact = compile_checked(model, *calls[0], targets=[target], quantize=f"w{bits}a8", **options)
    with load(artifact, target) as run:
        for inputs in calls:
            wanted = in_float64(model, *(rounded(x, group) for x in inputs))
            assert_same(run(*inputs), wanted, target, tolerance)
    if target in EMULATED:
        # A window whose channels end within a group is multiplied in floats.
        wanted = sum(each.weight.ndim == 2 or each.weight.shape[1] % group == 0 for each in layers)
        assert sum(has_integer_dpas(text, bits) for text in listings(artifact, "GEM")) >= wanted
        assert_no_spills(artifact.manifest.variants[0])


@pytest.mark.sweep(every=7)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("target", [*TARGETS, "dg2", "bmg"])
def test_a_gemm_a_gemv_and_a_convolution(target, bits):
    layers = nn.Linear(203, 53), nn.Linear(200, 37), nn.Conv2d(2 * GROUPS[bits], 20, 3, padding=1)
    check(layers, [(37, 203), (3, 200), (2, 2 * GROUPS[bits], 5, 4)], bits, target)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("target", ["cpu", "dg2", "bmg"])
def test_tiny_shapes_and_channels_that_fill_no_group(target, bits):
    layers = nn.Linear(9, 2), nn.Linear(9, 2), nn.Conv2d(35, 18, 3, padding=1, stride=2)
    check(layers, [(5, 9), (1, 9), (2, 35, 5, 4)], bits, target)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "bits"), [("dg2", 4), ("bmg", 8), ("dg2", 8), ("bmg", 4)])
@pytest.mark.parametrize(("patch", "patches"), [((4, 2), (1, 2, 2)), ((1, 1), (4, 1, 1))], ids=str)
def test_tiles_of_the_integer_dpas(target, bits, patch, patches, monkeypatch):
    force_xmx_tile(monkeypatch, patch, patches)
    check([nn.Linear(203, 53), nn.Linear(512, 80)], [(37, 203), (70, 512)], bits, target)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "bits"), [("dg2", 8), ("bmg", 4), ("vulkan", 4)])
def test_with_half_precision(target, bits):
    layers = nn.Linear(203, 53), nn.Linear(200, 37)
    check(layers, [(37, 203), (1, 200)], bits, target, tolerance=4e-3, precision="fp16")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "dg2", "bmg"])
def test_a_dynamic_number_of_rows(target):
    further, shapes = [[(rows, 100)] for rows in (1, 193)], (({0: Dim("rows", max=1000)},),)
    check([nn.Linear(100, 24)], [(9, 100)], 4, target, further, dynamic_shapes=shapes)


@pytest.mark.slow
@pytest.mark.parametrize("target", [*TARGETS, "dg2", "bmg"])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(target):
    model, x = nn.Linear(70, 20), torch.randn(9, 70)
    x[1, 3], x[4, -1], x[8, 40] = torch.nan, torch.inf, -torch.inf
    with load(compile_checked(model, x, targets=[target], quantize="w8a8"), target) as run:
        assert torch.equal(run(x).isfinite(), model(x).isfinite())
