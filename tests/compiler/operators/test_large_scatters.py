"""Scatters that sort their indices. Every one has duplicates."""

import pytest
import torch

from tests.helpers.eager import assert_matches_eager, assert_same, compile_checked, load
from xpuc import XpucError
from xpuc.compiler.frontend.decompositions import scatter

CPU = {"targets": ["cpu"]}


@pytest.fixture
def always_sorting(monkeypatch):
    """Small sorts compile sooner."""
    for name in ("_FEW_PLACES", "_FEW_INDICES", "_FEW_COMPARISONS"):
        monkeypatch.setattr(scatter, name, 0)
    monkeypatch.setattr(scatter, "_FEW_WRITES", 0)


@pytest.mark.slow
def test_a_sum_with_more_pairs_than_an_index_can_count():
    def model(x, index, values):
        return x.scatter_add(0, index[:, None].expand_as(values), values)

    x, index, values = torch.randn(300_000, 4), torch.randint(300_000, (2000,)), torch.randn(2000, 4)
    index[::3] = 7
    with load(compile_checked(model, x, index, values, **CPU), "cpu") as run:
        assert_same(run(x, index, values), model(x, index, values))
        index[5] = len(x)
        with pytest.raises(XpucError, match=r"aten\.scatter_add\b.*out of range"):
            run(x, index, values)


def test_the_last_write_wins(always_sorting):
    def model(x, index, large):
        return x.scatter(1, index, x + 9), large.index_put((index[0],), x[0, :20])

    assert_matches_eager(model, torch.randn(3, 30), torch.randint(30, (2, 20)), torch.randn(20_000), **CPU)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_reductions(always_sorting):
    def model(x, index, values):
        return (
            x.scatter_reduce(1, index, values, "mean", include_self=False),
            x.long().scatter_reduce(1, index, values.long(), "amin"),
            x.index_reduce(1, index[0], values, "prod"),
        )

    assert_matches_eager(
        model, torch.randn(2, 12) * 3, torch.randint(11, (2, 20)), torch.randn(2, 20) * 3, **CPU
    )


def test_an_example_that_was_expanded_does_not_stand_for_every_index():
    x, index = torch.randn(5, 4), torch.randint(5, (3, 4))
    assert_matches_eager(
        lambda x, index: x.scatter_add(0, index.expand(3, 4), x),
        *(x, index[:, :1].expand(3, 4)),
        further_inputs=[(x, index)],
        **CPU,
    )
