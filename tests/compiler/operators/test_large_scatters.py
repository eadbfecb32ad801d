"""Scatters that run in order, as on a CPU, or sort their indices, as on a GPU. Every one has duplicates."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager, assert_same, compile_checked, load
from xpuc import XpucError
from xpuc.compiler.frontend.decompositions import scatter

CPU = {"targets": ["cpu"]}
BOTH = {"targets": ["cpu", "vulkan"]}


@pytest.fixture
def as_if_large(monkeypatch):
    """Small sorts compile sooner."""
    for name in ("_FEW_PLACES", "_FEW_INDICES", "_FEW_COMPARISONS", "_FEW_WRITES", "_FUSED_COMPARISONS"):
        monkeypatch.setattr(scatter, name, 0)


def test_a_cpu_sums_in_eagers_order_with_one_pass():
    inputs = torch.randn(300), torch.randint(300, (5000,)), torch.randn(5000)
    assert_matches_eager(lambda x, i, y: x.scatter_add(0, i, y), *inputs, tolerance=0, launches=2, **CPU)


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


def test_the_last_write_wins(as_if_large):
    def model(x, index, large):
        return x.scatter(1, index, x + 9), large.index_put((index[0],), x[0, :20])

    assert_matches_eager(model, torch.randn(3, 30), torch.randint(30, (2, 20)), torch.randn(20_000), **BOTH)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_reductions(as_if_large):
    def model(x, index, values):
        return (
            x.scatter_reduce(1, index, values, "mean", include_self=False),
            x.long().scatter_reduce(1, index, values.long(), "amin"),
            x.index_reduce(1, index[0], values, "prod"),
        )

    assert_matches_eager(
        model, torch.randn(2, 12) * 3, torch.randint(11, (2, 20)), torch.randn(2, 20) * 3, **BOTH
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8, torch.bool])
def test_every_kind_of_slice_and_dtype(dtype, monkeypatch):
    def model(x, index, values):
        line = index[0, :, 0]
        return (
            x.scatter_reduce(1, index, values, "amax"),
            x.scatter_reduce(1, index[:2, :, :5], values, "amin", include_self=False),
            x.scatter_add(1, index[:, :, :1].expand_as(values), values),
            x.scatter(1, index, values),
            x.index_put((line % 3, line - 6), values[0], accumulate=True),
            x.transpose(1, 2).index_add(2, line, values.transpose(1, 2)),
        )

    monkeypatch.setattr(scatter, "_FUSED_COMPARISONS", 0)
    x, values = (torch.randint(4, (3, length, 20)).to(dtype) for length in (6, 9))
    assert_matches_eager(model, x, torch.randint(6, values.shape), values, **CPU)


@pytest.mark.slow
def test_a_gpu_writes_many_short_slices_in_order():
    inputs = torch.randn(5, 4100), torch.randint(5, (7, 4100)), torch.randn(7, 4100)
    options = {"targets": ["vulkan", "intel-gpu", "dg2"], "tolerance": 0, "launches": 2}
    assert_matches_eager(lambda x, i, y: x.scatter_add(0, i, y), *inputs, **options)


@pytest.mark.slow
def test_dynamic_sizes():
    def inputs(places, writes):
        return torch.randn(places, 19), torch.randint(places, (writes,)), torch.randn(writes, 19)

    assert_matches_eager(
        lambda x, i, y: (x.index_add(0, i, y), x[:, 0].scatter(0, i, y[:, 0]), y.histc(7, -2, 2)),
        *inputs(9, 30),
        dynamic_shapes=({0: Dim("places")}, {0: Dim("writes")}, {0: Dim("writes")}),
        further_inputs=[inputs(1, 1), inputs(700, 3), inputs(3, 700)],
        **CPU,
    )


def test_a_bad_index_leaves_the_state_that_it_would_add_to():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.zeros(20_000))

        def forward(self, index):
            return self.counts.index_add_(0, index, torch.ones(len(index)))[0].clone()

    index = torch.zeros(50, dtype=torch.int64)
    bad = torch.cat([index[1:], torch.tensor([20_000])])
    with load(compile_checked(Counter(), index, **CPU), "cpu") as run:
        for calls in range(1, 20):
            with pytest.raises(XpucError, match="out of range"):
                run(bad)
            assert run(index) == 50 * calls


def test_bags_of_one_size_and_bags_of_nothing():
    def model(index, table):
        nothing = F.embedding_bag(index[0, :0], table, torch.zeros(2, dtype=torch.int64), mode="max")
        return F.embedding_bag(index, table, mode="sum"), nothing

    assert_matches_eager(model, torch.randint(5, (4, 3)), torch.randn(5, 20), **CPU)


def test_a_sum_of_bags_is_one_kernel():
    def model(index, table, offsets):
        return F.embedding_bag(index, table, offsets, mode="sum", include_last_offset=True)

    inputs = torch.randint(5, (300,)), torch.randn(5, 20), torch.tensor([0, 2, 2, 300])
    assert_matches_eager(model, *inputs, launches=1, **CPU)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "longest"), [("cpu", None), ("vulkan", 2000), ("intel-gpu", 20_000)])
def test_bags_that_are_empty_long_or_padded(target, longest):
    def model(table, index, offsets):
        return (
            F.embedding_bag(index, table, offsets, mode="sum", per_sample_weights=table[index, 0]),
            F.embedding_bag(index, table[:, :1], offsets, mode="mean", padding_idx=2),
            F.embedding_bag(index, table, offsets, mode="max", padding_idx=-1),
        )

    def inputs(length, *offsets):
        return torch.randn(5, 20), torch.randint(5, (length,)), torch.tensor(offsets)

    assert_matches_eager(
        model,
        *inputs(9, 0, 3, 3, 4),
        dynamic_shapes=(None, {0: Dim("length", max=longest)}, {0: Dim("bags", max=500)}),
        further_inputs=[inputs(1, 0), inputs(700, 0, 0, 1, 2, 600, 700)],
        targets=[target],
    )


def test_an_example_that_was_expanded_does_not_stand_for_every_index():
    x, index = torch.randn(5, 4), torch.randint(5, (3, 4))
    assert_matches_eager(
        lambda x, index: x.scatter_add(0, index.expand(3, 4), x),
        *(x, index[:, :1].expand(3, 4)),
        further_inputs=[(x, index)],
        **CPU,
    )
