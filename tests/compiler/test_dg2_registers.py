"""What Intel's compiler makes of attention for Arc. Nothing executes."""

import pytest
import torch

import xpuc
from tests.helpers.tools import require_program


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
