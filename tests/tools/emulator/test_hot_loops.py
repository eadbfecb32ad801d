import pytest
import torch

import xpuc
from xpuc.tools.emulator.hot_loops import hot_loops


class Products(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(64, 128, 3, bias=False)

    def forward(self, image, a, b):
        return self.convolution(image), a @ b


@pytest.fixture(scope="module")
def artifact():
    inputs = torch.zeros(4, 64, 18, 18), torch.zeros(256, 512), torch.zeros(512, 256)
    rows = {"image": None, "a": {0: torch.export.Dim("rows", max=4096)}, "b": None}
    return xpuc.compile(Products(), inputs, dynamic_shapes=rows, targets=["dg2", "bmg"], precision="fp16")


@pytest.mark.parametrize(("target", "columns"), [("dg2", 8), ("bmg", 16)])
def test_the_counts_of_nested_loops_add_up_to_the_work(artifact, target, columns):
    loops = [loop for loop in hot_loops(artifact, target, {"rows": 1024}) if loop.dpas]
    multiply_adds = sorted(loop.dpas_rows * 16 * columns for loop in loops)
    assert multiply_adds == pytest.approx([4 * 16 * 16 * 128 * 64 * 9, 1024 * 512 * 256])
    assert "EOT" not in loops[-1].text
    for loop in loops:
        assert "dpas" in loop.text
        assert loop.instructions > loop.dpas and loop.global_bytes > 0 and loop.registers in (128, 256)


def test_what_is_missing_is_named(artifact):
    with pytest.raises(xpuc.XpucError, match="depend on rows"):
        hot_loops(artifact, "dg2")
    with pytest.raises(xpuc.XpucError, match="no machine code for cpu"):
        hot_loops(artifact, "cpu")
