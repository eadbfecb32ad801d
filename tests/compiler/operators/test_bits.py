"""Operators that see signs, neighbours and representations."""

import math

import pytest
import torch

from tests.helpers.eager import assert_matches_eager

EDGES = [0.0, -0.0, 1.0, -2.0, 0.3, -1e4, 6e4, math.inf, -math.inf, math.nan]


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("dtype", "targets"),
    [(torch.float32, ["cpu", "vulkan"]), (torch.float64, ["intel-gpu"]), (torch.float16, ["cpu"])],
)
def test_signs_neighbours_and_exponents(dtype, targets):
    def model(x):
        signed = x[:, None].copysign(x[:-1])
        return signed, signed[:-1].signbit(), x[:-3, None].nextafter(x), *x.frexp()

    assert_matches_eager(model, torch.tensor(EDGES, dtype=dtype), targets=targets, tolerance=0)


def test_a_hypotenuse_does_not_overflow_early():
    x = torch.tensor([0, 3e-30, -4e-30, 3e30, math.inf, math.nan])
    assert_matches_eager(lambda x: x.hypot(x[:, None]).log(), x, targets=["cpu"])


def test_views_as_other_dtypes():
    def model(x, packed):
        return x.view(torch.int32), x.view(torch.uint8), packed.view(torch.int64), packed.view(torch.int8)

    assert_matches_eager(model, torch.randn(2, 3), torch.randint(256, (2, 16), dtype=torch.uint8))
