"""Weights that arrive as codes keep their values and their size, in every kind of kernel."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.helpers import matrices, vulkan
from tests.helpers.coded import KINDS, Layers, coded_weight
from tests.helpers.eager import assert_matches_eager, assert_same, compile_checked, load
from tests.helpers.tiles import launched
from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import GpuTile, Planner
from xpuc.compiler.frontend.coded_weights import CodedWeight, attach
from xpuc.targets.profiles import TARGETS

COMMON = ("4 bits in blocks", "6 bits in blocks", "4 bits with zeros")


@pytest.mark.parametrize("length", [512, 77])
@pytest.mark.parametrize("kind", KINDS)
def test_pytorch_gets_the_exact_values(kind, length):
    coded, expected = coded_weight(kind, 5, length)
    assert torch.equal(coded(), expected)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_every_code_of_every_width(bits, dtype):
    codes = (torch.randperm(768).view(3, 256) % 2**bits - dtype.is_signed * 2 ** (bits - 1)).to(dtype)
    coded = CodedWeight(codes, bits, torch.ones(()))
    assert torch.equal(coded(), codes.float())
    assert sum(each.nbytes for each in coded.parameters()) == 768 * bits // 8


def test_parts_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"its scales are \[4, 3\] instead of \[4, 2\]"):
        CodedWeight(torch.zeros(4, 64, dtype=torch.int8), 4, torch.ones(4, 3), 32)
    with pytest.raises(ValueError, match="NaN"):
        CodedWeight(torch.full((4, 64), torch.nan).to(torch.float8_e4m3fn), 8, torch.ones(()))


def test_a_kernel_gets_the_exact_values():
    class Values(nn.ModuleList):
        def forward(self, rows):
            return [nn.functional.embedding(rows, each()) for each in self]

    model = Values(coded_weight(kind, 6, 300)[0] for kind in KINDS if kind != "8 bits a row")
    assert_matches_eager(model, torch.tensor([5, 0, 3]), targets=["cpu"], tolerance=0)


@pytest.mark.parametrize(
    ("target", "kinds"),
    [
        ("cpu", COMMON),
        ("vulkan", COMMON[:1]),
        ("bmg", COMMON[1:2]),
        *(pytest.param(each, KINDS, marks=pytest.mark.slow) for each in ("cpu", "vulkan", "dg2", "bmg")),
    ],
)
def test_decoding_and_prefill(target, kinds):
    model = Layers(kinds, 512, 40)
    inputs = torch.randn(1, 512), torch.randn(19, 512)
    artifact = assert_matches_eager(model, *inputs, targets=[target])
    (variant,) = artifact.manifest.variants
    assert sum(each.schedule.startswith("GEMV") for each in launched(variant)) == len(kinds)


@pytest.mark.slow
@pytest.mark.parametrize("length", [512, 203])
@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("target", ["cpu", "vulkan", "dg2", "bmg"])
def test_other_precisions_and_ragged_sizes(target, precision, length):
    if precision or length != 512:
        inputs = torch.randn(3, length), torch.randn(37, length)
        assert_matches_eager(Layers(KINDS, length, 21), *inputs, targets=[target], precision=precision)


@pytest.mark.parametrize(
    ("target", "kinds", "length"),
    [
        ("cpu", COMMON[:2], 256),
        *(
            pytest.param(target, KINDS, length, marks=pytest.mark.slow)
            for target, length in [("cpu", 512), ("cpu", 203), ("vulkan", 256), ("dg2", 256), ("bmg", 203)]
        ),
    ],
)
def test_activations_are_rounded_and_the_codes_are_not(target, kinds, length):
    """Integers that reach 127 in each group lose nothing to the rounding."""
    model, inputs = (
        Layers(kinds, length, 40),
        [torch.randint(-127, 128, (n, length)).float() for n in (1, 19)],
    )
    for each in inputs:
        each[:, ::16] = 127
    artifact = assert_matches_eager(model, *inputs, targets=[target], quantize="w4a8")
    assert not any(each.quantization for each in artifact.manifest.weights)
    schedules = [each.schedule for each in launched(artifact.manifest.variants[0])]
    integers = [kind for kind in kinds if "float8" not in kind and "odd" not in kind]
    assert target != "cpu" or sum(each.endswith("in int8") for each in schedules) == 2 * len(integers)


@pytest.mark.parametrize("precision", ["bf16", pytest.param(None, marks=pytest.mark.slow)])
def test_a_tied_table_takes_only_the_room_of_its_codes(precision):
    model = nn.Sequential(nn.Embedding(320, 512), nn.Linear(512, 320, bias=False))
    coded, _ = coded_weight("6 bits in blocks", 320, 512)
    for layer in model:
        attach(layer, "weight", coded)
    ids, shapes = torch.tensor([7, 319]), ({0: Dim("tokens")},)
    artifact = compile_checked(model, ids, targets=["cpu"], precision=precision, dynamic_shapes=shapes)
    (variant,), nbytes = artifact.manifest.variants, 320 * 512 * 6.5625 / 8
    kept = [variant.buffers[index] for index in variant.entry_buffers()]
    assert sum(each.nbytes for each in artifact.weights.values()) == nbytes
    assert sum(each.nbytes for each in kept if each.kind in ("weight", "derived")) == nbytes
    with load(artifact, "cpu") as run:
        assert_same(run(ids), model(ids), least_tolerance=3e-2 if precision else 0)


def test_any_other_use_of_a_coded_weight():
    class Uses(nn.Module):
        def __init__(self):
            super().__init__()
            self.coded = coded_weight("5 bits with offsets", 6, 72)[0]

        def forward(self, x, image):
            weight = self.coded()
            filters = weight.view(6, 8, 3, 3)
            return x @ weight, weight.half() * 2, nn.functional.conv2d(image, filters), weight

    assert_matches_eager(Uses(), torch.randn(2, 6), torch.randn(1, 8, 5, 5), targets=["cpu"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["4 bits", "8 bits", "6 bits in blocks", "4 bits with zeros"])
def test_cooperative_matrices(kind, monkeypatch, tmp_path):
    """Plain codes are expanded in registers, and the others on their way to shared local memory."""
    matrices.simulate(TARGETS, monkeypatch.setitem)
    direct, staged = (
        GpuTile(16, 32, 32, 1, 16, 16, buffers=2, direct=(False, True)),
        GpuTile(16, 16, 32, 1, 16, 16),
    )
    monkeypatch.setattr(Planner, "ranked", lambda planner: [direct if planner.expanded else staged])
    model, x = Layers([kind], 203, 53), torch.randn(20, 203)
    artifact = compile_checked(model, x, targets=[matrices.LAID_OUT], precision="fp16")
    (kernel,) = launched(artifact.manifest.variants[0], "GEMM")
    assert kernel.schedule.endswith("matrix unit") and ("direct" in kernel.schedule) == kind.endswith("bits")
    assert_same(vulkan.run_with_matrices(artifact, [x], tmp_path), tuple(model(x)), tolerance=4e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [("5 bits with offsets", "4 bits in blocks"), ("2 bits in blocks",) * 2])
def test_a_pair_of_gemvs(kinds, monkeypatch, tmp_path):
    class Gated(Layers):
        def forward(self, x):
            gate, up = super().forward(x)
            return (gate.sigmoid() * up,)

    matrices.simulate(TARGETS, monkeypatch.setitem)
    model, x = Gated(kinds, 1024, 48), torch.randn(1, 1024)
    artifact = compile_checked(model, x, targets=[matrices.LAID_OUT])
    (kernel,) = launched(artifact.manifest.variants[0], "GEMV")
    assert kernel.schedule.endswith("a pair")
    assert_same(vulkan.run_with_matrices(artifact, [x], tmp_path), model(x))
