"""PyTorch's rules where a lowering is tempted to differ: wide integers, NaN, promotion, aliases, halves."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers.eager import assert_matches_eager, compile_checked, load
from xpuc import XpucError

torch.manual_seed(0)
X = torch.randn(4, 6)
EDGES = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, -1.5, 2.0, 100.0, -100.0])
WIDE = torch.tensor([2**62 + 3, -(2**53) - 1, -7, 0, -(2**63), 2**63 - 1])


def check(model, *inputs, **options):
    """These rules are settled in the front end, which is the same for every target."""
    assert_matches_eager(model, *inputs, targets=["cpu"], **options)


def test_wide_integers_stay_exact():
    check(lambda x: torch.stack([-x, x.abs(), F.hardtanh(x, -5, 2**60 + 1), 3 ** x.clamp(0, 39)]), WIDE)


def test_integers_are_spaced_out_in_float64():
    check(
        lambda: (
            torch.linspace(0, 2**40 + 1, 7, dtype=torch.int64),
            torch.logspace(0, 9, 10, dtype=torch.int32),
        )
    )


def test_nan_and_infinities():
    def model(x):
        pairs = [each(x[:, None], x) for each in (torch.floor_divide, torch.logaddexp, torch.logaddexp2)]
        return torch.stack(pairs), torch.stack([F.relu6(x), F.hardtanh(x), x.angle()])

    check(model, EDGES)


def test_a_pooled_nan_or_infinity_has_an_index():
    x = X.clone()
    x[0, 1:3], x[2:] = math.nan, -math.inf
    check(
        lambda x: (F.max_pool2d(x, 2, 1, 1, return_indices=True), F.adaptive_max_pool2d(x, 3, True)), x[None]
    )


def test_totals_in_another_dtype():
    check(
        lambda x: ((x > 0).sum(dtype=torch.int8), x.sum(0, dtype=torch.int64), x.prod(1, dtype=torch.bool)), X
    )


def test_halves_are_summed_in_float32():
    check(lambda x: (x.sum(), x.dot(x), F.avg_pool1d(x[None], 5000)), torch.rand(5000).half())


@pytest.mark.slow
def test_indices_of_a_large_triangle():
    check(lambda: (torch.triu_indices(6000, 6000)[:, -3000:], torch.tril_indices(4, 3, -1)))


def test_an_axis_that_a_scale_factor_does_not_lengthen():
    check(lambda x: F.interpolate(x, scale_factor=(1.1, 1.5), mode="bilinear"), X[None, None])


def test_a_write_through_a_view_reaches_a_result_of_any_layout():
    def model(x):
        rows, columns, tiled = x.T.softmax(0), x.T.index_put((torch.tensor([1]),), x[:, 0]), x + 1
        rows.view(-1).add_(1)
        columns.T.reshape(-1)[:5].zero_()
        columns.reshape(-1).neg_()
        tiled.unfold(1, 4, 4).mul_(2)
        return rows, columns, tiled

    check(model, X)


def test_a_write_through_windows_with_gaps_is_refused():
    with pytest.raises(XpucError, match=r"aten\.unfold .*written later"):
        compile_checked(lambda x: x.unfold(1, 2, 3).zero_(), X)


@pytest.mark.parametrize(
    ("operator", "model"),
    [
        ("cross_entropy", lambda i: F.cross_entropy(X.T, i)),
        ("one_hot", lambda i: F.one_hot(i, 4)),
        ("index_add", lambda i: X.index_add(0, i, X.T @ X)),
        ("max_unpool", lambda i: F.max_unpool1d(X[:3, :2], i.view(3, 2), 2)),
    ],
)
def test_a_label_or_an_index_out_of_range_is_an_error(operator, model):
    good = torch.tensor([0, 1, 2, 3, 1, 0])
    with load(compile_checked(model, good, targets=["cpu"]), "cpu") as run:
        for bad in (4, -1):
            with pytest.raises(XpucError, match=rf"aten\.{operator}.*out of range"):
                run(torch.tensor([bad, *good[1:]]))
