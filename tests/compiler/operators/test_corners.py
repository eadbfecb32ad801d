"""Unusual types, shapes and results."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64])
def test_products_of_integers(dtype):
    a, b = torch.randint(0, 100, (2, 2, 5, 5)).to(dtype)
    assert_matches_eager(lambda a, b: (a @ b, a @ b[0]), a, b)


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 3, "padding": (1, 2)},
        {"groups": 2, "stride": (3, 2), "padding": (4, 0), "output_padding": (2, 1), "dilation": (1, 2)},
    ],
)
def test_transposed_convolutions(options):
    assert_matches_eager(torch.nn.ConvTranspose2d(6, 6, 3, **options), torch.randn(2, 6, 7, 4))


def test_results_that_are_inputs_views_duplicates_and_constants():
    def model(x, unused):
        y = x + 1
        return x, x.T, y, y, y[1], torch.ones(2), x[:0], x[0, 0]

    assert_matches_eager(model, torch.randn(3, 4), torch.randn(2))


def test_the_reciprocal_of_zero_is_infinite():
    assert_matches_eager(lambda x: (1 / x, x.long().reciprocal()), torch.tensor([0.0, -0.0, 4.0]))


def test_empty_tensors():
    def model(x, empty):
        return empty.sum(1), empty.prod(1), empty @ empty.T, torch.cat([empty, x], 1), empty.softmax(1)

    assert_matches_eager(model, torch.randn(3, 4), torch.randn(3, 0))


def test_a_slice_that_is_empty_at_some_sizes():
    assert_matches_eager(
        lambda x: F.pad(x[1:], (0, 0, 0, 1)) - x,
        torch.randn(5, 4096),
        dynamic_shapes=({0: Dim.DYNAMIC},),
        further_inputs=[(torch.randn(1, 4096),), (torch.randn(2, 4096),)],
    )
