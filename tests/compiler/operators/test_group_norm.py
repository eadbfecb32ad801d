"""Group norms over large images, and the transposes that come with them."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager


def test_large_groups_go_line_by_line_and_keep_a_small_variance_beside_a_large_mean():
    norm = nn.GroupNorm(2, 44)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    x = torch.randn(2, 44, 13, 19) + torch.randn(2, 44, 13, 1) + 300
    model = nn.Sequential(norm, nn.SiLU(), nn.Conv2d(44, 3, 3))
    artifact = assert_matches_eager(model, x, launches=4, tolerance=2e-4)
    assert "lines at once" in " ".join(kernel.schedule for kernel in artifact.manifest.variants[-1].kernels)


@pytest.mark.slow
def test_dynamic_images_between_convolutions():
    model = nn.Sequential(nn.Conv2d(3, 24, 3, padding=1), nn.GroupNorm(4, 24), nn.Conv2d(24, 3, 3, padding=1))
    assert_matches_eager(
        model,
        torch.randn(2, 3, 30, 31),
        dynamic_shapes=({2: Dim("height", max=64), 3: Dim("width", max=64)},),
        further_inputs=[(torch.randn(2, 3, 2, 5),)],
    )


def test_transposes_with_ragged_edges():
    def function(x, y):
        return x.transpose(1, 2).exp(), y.permute(2, 0, 1) + 1

    inputs = [(torch.randn(3, 37, n), torch.randn(3, 12, 70)) for n in (130, 1, 67)]
    shapes = {2: Dim("n")}, None
    assert_matches_eager(function, *inputs[0], dynamic_shapes=shapes, further_inputs=inputs[1:])
