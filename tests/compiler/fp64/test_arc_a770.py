"""Programs that failed in PyTorch on an Arc A770, where float64 came in unasked.

They run through Level Zero's test driver, which refuses a module with float64 as that GPU's driver does.
"""

import numpy as np
import pytest
import torch

from tests.helpers.eager import assert_matches_eager, load


def check(model, *inputs):
    artifact = assert_matches_eager(model, *inputs, targets=["dg2"], tolerance=0, fp64="error")
    assert "float64" not in artifact.manifest.variants[0].features
    return artifact


def test_cloning_an_int64_tensor_from_numpy():
    check(torch.clone, torch.from_numpy(np.array([1, -2, 2**53 + 1, -(2**63)])))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_halving_and_printing(dtype):
    x = torch.tensor([1, -2.5, 1e-3, 6e4], dtype=dtype)
    with load(check(lambda x: x * 0.5, x), "dg2") as run:
        assert str(run(x)) == str(x * 0.5)


def test_arange():
    check(lambda: torch.arange(10, dtype=torch.float32))


def test_ones():
    check(lambda: torch.ones(10, dtype=torch.float16))


def test_a_copy_into_empty_strided():
    check(lambda x: torch.empty_strided((2, 3), (1, 2)).copy_(x), torch.arange(6.0).view(2, 3))
