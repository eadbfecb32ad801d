"""Images read between their pixels."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager


@pytest.mark.slow
def test_antialiased_interpolation():
    def model(x):
        return (
            F.interpolate(x, (4, 15), mode="bilinear", antialias=True),
            F.interpolate(x, (5, 2), mode="bicubic", antialias=True, align_corners=True),
            F.interpolate(x, scale_factor=0.45, mode="lanczos", antialias=True),
        )

    assert_matches_eager(model, torch.randn(1, 2, 13, 9), targets=["cpu"])


def test_antialiased_interpolation_from_a_dynamic_size():
    assert_matches_eager(
        lambda x: F.interpolate(x, (4, 4), mode="bicubic", antialias=True),
        torch.randn(1, 2, 13, 9),
        dynamic_shapes=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},),
        further_inputs=[(torch.randn(1, 2, 3, 40),)],
        targets=["cpu"],
    )


@pytest.mark.slow
def test_sampling_a_volume():
    def model(x, grid):
        settings = itertools.product(("border", "reflection"), (False, True))
        nearest = [F.grid_sample(x, grid, "nearest", padding, aligned) for padding, aligned in settings]
        return *nearest, F.grid_sample(x, grid, align_corners=False)

    assert_matches_eager(model, torch.randn(2, 2, 3, 4, 5), torch.randn(2, 2, 3, 2, 3), targets=["cpu"])
