"""Quantized GEMMs and GEMVs on the CPU, against float64 products of the same codes and scales."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import xpuc
from tests.compiler.codegen.test_cpu_schedules import register_lanes
from tests.helpers.eager import assert_same, compile_checked

__all__ = ["register_lanes"]


class Layers(nn.ModuleList):
    def forward(self, inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def rounded(x, axis, group):
    """As int8 with a scale for each group, and back."""
    pieces = []
    for piece in x.split(group, axis):
        peak = piece.abs().amax(axis, keepdim=True)
        pieces.append((piece * (torch.tensor(127.0) / peak)).round().double() * peak / 127)
    return torch.cat(pieces, axis)


def check(artifact, model, inputs, quantize):
    with xpuc.load_compiled(artifact, "cpu") as run:
        twin = copy.deepcopy(model).double().requires_grad_(False)
        twin.load_state_dict({name: torch.tensor(each) for name, each in run.state_dict().items()})
        group = {"w8a8": 64, "w4a8": 32}.get(quantize)
        exact = [rounded(x, 1, group) if group else x.double() for x in inputs]
        for found, wanted in zip(run(inputs), twin(exact), strict=True):
            assert_same(found, wanted.float())


def schedules_of(artifact):
    (variant,) = artifact.manifest.variants
    used = [variant.kernels[launch.kernel].schedule for launch in variant.programs["main"].launches]
    return [each for each in used if each.startswith("GEM")]


@pytest.fixture(scope="module", params=["w4a8", "w8a8", "int4", pytest.param("int8", marks=pytest.mark.slow)])
def ragged(request):
    """GEMVs and a GEMM. No word, group, panel or strip divides the sizes, and two need several stretches."""
    torch.manual_seed(0)
    sizes = [(1, 2123, 83), (3, 45, 7), (37, 1101, 91)]
    model = Layers(nn.Linear(depth, columns) for _, depth, columns in sizes)
    inputs = [torch.randn(rows, depth) for rows, depth, _ in sizes]
    return (
        compile_checked(model, inputs, targets=["cpu"], quantize=request.param),
        model,
        inputs,
        request.param,
    )


def test_ragged_sizes(ragged, register_lanes):
    artifact, *_, quantize = ragged
    assert ["in int8" in each for each in schedules_of(artifact)] == [quantize.endswith("a8")] * 3
    check(*ragged)


@pytest.mark.parametrize("quantize", ["w4a8", "w8a8"])
def test_the_largest_sums_do_not_saturate(quantize):
    model = Layers([nn.Linear(128, 16)])
    with torch.no_grad():
        # In int4 the peak becomes -8, and the rest the largest code.
        model[0].weight[:] = -7
        model[0].weight[:, ::32] = 8
        model[0].weight[::2] = 8
    inputs = [torch.tensor([1.0, -1.0]).repeat(128, 1).T.contiguous()]
    check(compile_checked(model, inputs, targets=["cpu"], quantize=quantize), model, inputs, quantize)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["w4a8", "w8a8", "int4"])
def test_convolutions_and_dynamic_rows(quantize):
    torch.manual_seed(0)
    convolutions = [
        nn.Conv2d(64, 24, 1),
        nn.Conv2d(128, 20, 3, 2, 1),
        nn.Conv2d(64, 80, 3, padding=1),
        nn.Conv2d(9, 20, 3),
    ]
    model = Layers([nn.Linear(200, 300), *convolutions])
    images = [torch.randn(1, each.in_channels, 19, 20) for each in convolutions]
    shapes = [[{0: Dim("rows", min=1, max=500)}, *[None] * len(images)]]
    artifact = xpuc.compile(
        model, ([torch.randn(9, 200), *images],), dynamic_shapes=shapes, targets=["cpu"], quantize=quantize
    )
    for rows in (1, 6, 301):
        check(artifact, model, [torch.randn(rows, 200), *images], quantize)


RUN = """
import sys, numpy as np, xpuc
with xpuc.load_compiled(sys.argv[1], "cpu") as run:
    np.savez(sys.argv[3], *run(list(np.load(sys.argv[2]).values())))
"""


@pytest.mark.slow
def test_a_processor_without_avx_agrees(ragged, tmp_path):
    artifact, _, inputs, _ = ragged
    files = [tmp_path / name for name in ("model.xpu", "inputs.npz", "results.npz")]
    artifact.save(files[0])
    np.savez(files[1], *inputs)
    environment = os.environ | {"CL_CONFIG_CPU_TARGET_ARCH": "corei7"}
    subprocess.run([sys.executable, "-c", RUN, *files], env=environment, check=True)
    with xpuc.load_compiled(artifact, "cpu") as run:
        for found, wanted in zip(np.load(files[2]).values(), run(inputs), strict=True):
            assert_same(torch.tensor(found), wanted)
