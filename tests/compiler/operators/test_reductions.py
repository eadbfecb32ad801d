"""Reductions of every length."""

import math

import pytest
import torch
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager


def _most_groups(artifact):
    return min(max(run.groups[0] for run in v.programs["main"].launches) for v in artifact.manifest.variants)


def test_a_long_sum_is_shared_by_many_work_groups():
    artifact = assert_matches_eager(lambda x: x.sum(), torch.rand(1501, 1001), launches=2)
    assert _most_groups(artifact) > 100


def test_long_reductions_of_every_kind():
    def model(x):
        return x.amin((0, 2), keepdim=True), (x > 4).any(), (x > 0).sum(), x.flatten().half().mean()

    assert_matches_eager(model, torch.randn(30, 2, 5003) + 1)


@pytest.mark.slow
def test_a_dynamic_length_is_split_whatever_it_turns_out_to_be():
    assert_matches_eager(
        lambda x: x.sum(0),
        torch.rand(30, 12),
        dynamic_shapes=({0: Dim("rows")},),
        further_inputs=[(torch.rand(rows, 12),) for rows in (1, 8192, 8193, 2_200_000)],
        launches=2,
    )


def test_argmax_reaches_the_end_of_a_long_row():
    """Debian's lavapipe ends a work-item's loops after 65,535 steps, without a word."""
    x = torch.randn(2, 100_000)
    x[0, -1], x[1, 70_000:] = 9, 9
    assert_matches_eager(lambda x: (x.argmax(1), x.argmax()), x)


def test_of_equal_extrema_the_first_wins_and_a_nan_beats_all():
    x = torch.tensor([[1, 3, 3, 0, 0], [2, math.nan, 9, math.nan, -9], [-math.inf] * 5, [math.inf] * 5])
    assert_matches_eager(lambda x: (*x.max(1), *x.min(0, keepdim=True), x.argmin(keepdim=True)), x)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bfloat16])
def test_argmax_of_other_types(dtype):
    x = torch.randint(0, 256, (7, 40)).to(dtype)
    assert_matches_eager(lambda x: (x.argmax(1), x.argmin(0), x[0, 0].argmax()), x)


def test_any_and_all_of_rows_as_wide_as_the_widest_vector():
    assert_matches_eager(lambda x: (x.any(1), (~x).all(0)), torch.rand(32, 48) > 0.97)


@pytest.mark.slow
def test_a_scan_of_unbounded_length():
    """Its last rounds divide by numbers near 2**31."""
    assert_matches_eager(
        lambda x: x.cumsum(0),
        torch.rand(5, 4),
        dynamic_shapes=({0: Dim("length")},),
        further_inputs=[(torch.rand(1, 4),), (torch.rand(1100, 4),)],
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_scans_of_narrow_types(dtype):
    x = (torch.randint(0, 2, (3, 70)) * 2 - 1).to(dtype)
    assert_matches_eager(lambda x: (x.cumsum(1), x.cumprod(1)), x)


@pytest.mark.slow
def test_a_deep_matmul_with_a_small_result_is_split():
    artifact = assert_matches_eager(lambda x: x @ x.T, torch.ones(4, 4_500_000), tolerance=0)
    assert all(variant.programs["main"].launches[0].groups[0] > 1 for variant in artifact.manifest.variants)
