"""What Intel's compiler makes of attention for Arc. Nothing executes."""

import pytest
import torch

import xpuc
from tests.helpers.tools import require_program


class Heads(torch.nn.Module):
    def forward(self, heads, bias):
        return [torch.nn.functional.scaled_dot_product_attention(*each, attn_mask=bias) for each in heads]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention_fits_the_registers_at_any_depth(dtype):
    require_program("ocloc")
    depths = 32, 64, 128
    heads = [[torch.randn(1, 12, 128, depth, dtype=dtype) for _ in "qkv"] for depth in depths]
    artifact = xpuc.compile(Heads(), (heads, torch.randn(128, 128, dtype=dtype)), targets=["dg2"])
    [variant] = artifact.manifest.variants
    kernels = [kernel for kernel in variant.kernels if kernel.schedule.startswith("attention")]
    assert [kernel.native.spill_bytes for kernel in kernels] == [0] * len(depths)
