"""How dense the machine code's loops are at large sizes. A few work-groups of each run on the emulator."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

import xpuc
from tests.helpers.emulator import require_emulator
from tests.helpers.xmx import assert_no_spills
from xpuc.tools.emulator.hot_loops import hot_loops

on_both = pytest.mark.parametrize("target", ["dg2", "bmg"])


def missed(figure, *case):
    return pytest.param(*case, marks=pytest.mark.xfail(raises=AssertionError, reason=figure))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def hottest(model, shapes, target, rows=None, **options):
    """`rows` makes the first dimension dynamic. From a module, PyTorch would compute these sizes too."""
    require_emulator()
    inputs = tuple(torch.empty(shape, dtype=torch.float16) for shape in shapes)
    dynamic = rows and ({0: Dim("rows", max=8192)},)
    program = torch.export.export(model.half().requires_grad_(False), inputs, dynamic_shapes=dynamic)
    artifact = xpuc.compile(program, targets=[target], **options)
    sizes = {each.name: rows for each in artifact.manifest.signatures["main"].symbols}
    assert_no_spills(artifact.manifest.variants[0])
    return max(hot_loops(artifact, target, sizes), key=lambda loop: loop.dpas)


@pytest.mark.sweep(every=5)
@on_both
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(3072, 2048, 5120), (5000, 1504, 3000), (8192, 768, 3072)]
)
def test_a_gemm(target, rows, depth, columns):
    loop = hottest(nn.Linear(depth, columns), [(rows, depth)], target)
    assert loop.bytes_a_dpas <= {"dg2": 104, "bmg": 192}[target]
    assert loop.instructions_a_dpas <= {"dg2": 5, "bmg": 2.5}[target]
    assert loop.registers == 256
    if target == "dg2":
        assert "dpasw" in loop.text
    else:
        assert "load_block2d" in loop.text and loop.prefetched_bytes and not loop.local_bytes


@pytest.mark.slow
@on_both
def test_no_epilogue_spills(target):
    layer = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True).eval()
    assert hottest(layer, [(8, 512, 768)], target).dpas


@pytest.mark.slow
@pytest.mark.parametrize("target", [missed("120 bytes, with both operands staged", "dg2"), "bmg"])
def test_a_gemm_of_two_inputs(target):
    loop = hottest(Function(torch.matmul), [(3072, 2048), (2048, 5120)], target)
    assert loop.bytes_a_dpas <= {"dg2": 104, "bmg": 192}[target]
    assert loop.instructions_a_dpas <= {"dg2": 5, "bmg": 2.5}[target]


@pytest.mark.slow
@pytest.mark.parametrize("target", [missed("1.28 times the instructions", "dg2"), "bmg"])
def test_a_gemm_with_a_dynamic_number_of_rows(target):
    static, dynamic = (hottest(nn.Linear(1024, 3072), [(4000, 1024)], target, rows) for rows in (None, 4000))
    assert dynamic.instructions_a_dpas <= 1.2 * static.instructions_a_dpas
    assert dynamic.bytes_a_dpas <= 1.2 * static.bytes_a_dpas


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "channels", "side", "is_first"),
    [
        *((target, *case) for target in ("dg2", "bmg") for case in [(256, 14, True), (128, 40, False)]),
        ("bmg", 128, 40, True),
        missed("8.9 instructions", "dg2", 128, 40, True),
        missed("8.8 instructions", "dg2", 64, 56, False),
        missed("7.5 instructions", "bmg", 64, 56, False),
    ],
)
def test_a_convolution(target, channels, side, is_first):
    """A model's first reads the caller's NCHW, and any other reads channels last."""
    layers = [nn.Conv2d(16, channels, 1), nn.Conv2d(channels, channels, 3, padding=1)][is_first:]
    loop = hottest(nn.Sequential(*layers), [(32, layers[0].in_channels, side, side)], target)
    assert loop.bytes_a_dpas <= {"dg2": 136, "bmg": 256}[target]
    assert loop.instructions_a_dpas <= 7


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("depth", [64, 128])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(target, depth, is_causal):
    function = Function(lambda *inputs: attend(*inputs, is_causal=is_causal, enable_gqa=True))
    loop = hottest(function, [(2, 12, 1500, depth), *[(2, 4, 1500, depth)] * 2], target)
    assert loop.instructions_a_dpas <= 40


@pytest.mark.slow
@on_both
def test_int4_prefill(target):
    loop = hottest(nn.Linear(1536, 4608), [(1500, 1536)], target, quantize="int4")
    assert loop.instructions_a_dpas <= 16


@pytest.mark.slow
@on_both
def test_int4_decoding(target):
    loop = hottest(nn.Linear(3072, 8192), [(1, 3072)], target, quantize="int4")
    assert loop.dpas and loop.instructions / (3072 * 8192 / 1024) <= {"dg2": 100, "bmg": 50}[target]
