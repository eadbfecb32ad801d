"""Running sums, products and extrema, on both sides of the lengths at which they take more steps."""

import math

import pytest
import torch
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager


def test_a_long_sum_is_accurate():
    assert_matches_eager(lambda x: x.cumsum(1), torch.rand(2, 100_003), tolerance=1e-6, targets=["cpu"])


def test_a_long_product_across_the_middle_axis():
    assert_matches_eager(lambda x: x.cumprod(1), torch.rand(2, 300, 3) / 10 + 0.95)


def test_a_product_stays_zero_however_large_the_later_factors():
    x = torch.tensor([[2, 0, 1e30, 1e30, 1e30], [0, 1e30, 1e30, math.inf, 1]])
    assert_matches_eager(lambda x: x.cumprod(1), x, targets=["cpu"])


def test_running_extrema_take_the_latest_of_equals_and_keep_nan():
    x = torch.randint(-9, 9, (3, 40)).float()
    x[1, [20, 25]], x[2, 0] = math.nan, -math.inf
    assert_matches_eager(lambda x: (x.cummax(1), x.cummin(1), x[0].long().cummin(0)), x, targets=["cpu"])


@pytest.mark.slow
def test_running_extrema_over_several_levels_of_blocks():
    def inputs(length):
        x = (torch.randn(length, 17).cumsum(0) / 3).round()
        x[length // 2, 1] = math.nan
        return (x,)

    assert_matches_eager(
        lambda x: (x.cummax(0), x[:, 1].cummin(0), x[:, 0].long().cummax(0), x[:, 0].half().cummin(0)),
        *inputs(9),
        dynamic_shapes=({0: Dim("length", max=5000)},),
        further_inputs=[inputs(length) for length in (1, 64, 65, 5000)],
        tolerance=0,
    )


def test_running_minimum_of_int64_across_the_middle_axis():
    assert_matches_eager(lambda x: x.cummin(1), torch.randint(-9, 9, (5, 5, 5)), targets=["cpu"])


def test_logcumsumexp_keeps_terms_far_below_the_largest():
    def inputs(length):
        x = torch.randn(length, 4) + torch.linspace(-500, 500, length)[:, None]
        x[0, 1], x[length // 2, 2], x[length // 2, 3] = -math.inf, math.inf, math.nan
        return (x,)

    assert_matches_eager(
        lambda x: x.logcumsumexp(0),
        *inputs(9),
        dynamic_shapes=({0: Dim("length", max=300)},),
        further_inputs=[inputs(1), inputs(300)],
        tolerance=1e-7,
        targets=["cpu"],
    )
