"""What Intel's compiler makes of real models for Arc. Nothing executes."""

import functools

import pytest
import torch

import xpuc
from benchmarks.models import seeded
from tests.helpers.ocloc import disassemble
from tests.helpers.tools import require_program
from xpuc.targets.profiles import find_target

# The convolutions, and six linear layers in each of six blocks. Attention is a kernel of another kind, and
# each model's last linear layer multiplies only a vector.
MATRIX_PRODUCTS = {"resnet-50": 53, "minilm": 36}


@functools.lru_cache(maxsize=1)
def exported(name):
    return seeded(name).export()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["resnet-50", "minilm"])
def test_kernels_fit_the_registers_and_halves_use_the_matrix_unit(name, precision):
    require_program("ocloc")
    artifact = xpuc.compile(exported(name), targets=["dg2"], precision=precision)
    [variant] = artifact.manifest.variants
    assert variant.notes == ()
    assert [(kernel.module, kernel.schedule) for kernel in variant.kernels if kernel.native.spill_bytes] == []
    if precision == "fp32":
        return

    listings = {}
    for member in {kernel.native.member for kernel in variant.kernels}:
        listings |= disassemble(artifact.modules[member], find_target("dg2").ocloc)
    launched = [variant.kernels[launch.kernel] for launch in variant.programs["main"].launches]
    contractions = [kernel for kernel in launched if kernel.schedule.startswith("GEMM")]
    assert len(contractions) == MATRIX_PRODUCTS[name]
    assert [kernel.module for kernel in contractions if "dpas" not in listings[kernel.native.entry]] == []


class Heads(torch.nn.Module):
    def forward(self, heads, bias):
        return [torch.nn.functional.scaled_dot_product_attention(*each, attn_mask=bias) for each in heads]


SPILLS = pytest.mark.xfail(strict=True, raises=AssertionError, reason="ocloc 26.27 spills 256 bytes")


@pytest.mark.parametrize(
    ("dtype", "depths"),
    [
        (torch.float32, (32, 64, 128)),
        (torch.float16, (64, 128)),
        pytest.param(torch.float16, (32,), marks=SPILLS),
    ],
)
def test_attention_fits_the_registers_at_any_depth(dtype, depths):
    require_program("ocloc")
    heads = [[torch.randn(1, 12, 128, depth, dtype=dtype) for _ in "qkv"] for depth in depths]
    artifact = xpuc.compile(Heads(), (heads, torch.randn(128, 128, dtype=dtype)), targets=["dg2"])
    [variant] = artifact.manifest.variants
    kernels = [kernel for kernel in variant.kernels if kernel.schedule.startswith("attention")]
    assert [kernel.native.spill_bytes for kernel in kernels] == [0] * len(depths)
