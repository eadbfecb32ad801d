"""Sorting, selection and searching, with ties, NaN and both zeros."""

import math

import pytest
import torch
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager, assert_same, compile_checked, load
from xpuc import XpucError

CPU = {"targets": ["cpu"]}


def _awkward(*shape, dtype=torch.float32):
    """Many ties, among them every special value."""
    limits = torch.finfo(dtype)
    special = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, limits.tiny / 4, -limits.tiny / 4]
    pool = torch.cat([torch.tensor(special, dtype=dtype), torch.randn(20, dtype=dtype)])
    return pool[torch.randint(len(pool), shape)]


def _distinct(*shape):
    return torch.randperm(math.prod(shape)).reshape(shape).float() - 40


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("length", [37, 300])
def test_sort_is_stable(length):
    assert_matches_eager(
        lambda x: x.sort(dim=0, descending=True, stable=True), _awkward(length, 3), tolerance=0
    )


def test_sort_keeps_the_sign_of_zero():
    assert_matches_eager(
        lambda x: 1 / x.sort(stable=True)[0], torch.tensor([0.0, -0.0, -1, 0.0, -0.0]), **CPU
    )


def test_sort_of_every_dtype():
    wide = torch.tensor([2**63 - 1, -(2**63), 2**53 + 1, 2**53, -1, 2**63 - 1])
    inputs = (
        wide,
        wide.to(torch.uint8),
        wide > 0,
        _awkward(9, dtype=torch.float16),
        _awkward(40, dtype=torch.float64),
    )
    assert_matches_eager(lambda *xs: [x.argsort(stable=True) for x in xs], *inputs, targets=["cpu", "dg2"])


def test_sort_of_next_to_nothing():
    def model(x):
        return x[0, 0].sort(), x[:1].msort(), x[:0].sort(0), x.topk(0), x[0, 0].topk(1), x[:0].median()

    assert_matches_eager(model, torch.randn(3, 4), **CPU)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("longest", [100, 600])
def test_dynamic_length(longest):
    assert_matches_eager(
        lambda x: (x.sort(stable=True), x.nan_to_num().median(1)),
        _awkward(2, 20),
        dynamic_shapes=({0: Dim("rows"), 1: Dim("length", max=longest)},),
        further_inputs=[(_awkward(1, 1),), (_awkward(3, 65),), (_awkward(1, longest),)],
        **CPU,
    )


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(("length", "k"), [(64, 2), (64, 20), (700, 20), (700, 100)])
def test_topk(length, k):
    assert_matches_eager(lambda x: x.topk(k), _distinct(3, length), **CPU)


def test_a_small_topk_is_cheap_and_takes_the_first_of_equals():
    x = torch.tensor([[1, math.nan, 1, -math.inf, 1], [-math.inf] * 5])
    artifact = compile_checked(lambda x: x.topk(4)[1], x, **CPU)
    assert len(artifact.manifest.variants[0].programs["main"].launches) <= 2
    with load(artifact, "cpu") as run:
        assert run(x).tolist() == [[1, 0, 2, 4], [0, 1, 2, 3]]


def test_order_statistics():
    def model(x, few):
        whole = x[0].median(), x.nanmedian(), x[0].kthvalue(9), few.mode(0, keepdim=True)
        return x.median(1), x.nanmedian(1, keepdim=True), *whole

    x = _distinct(3, 12)
    x[1, [3, 7, 8]] = math.nan
    assert_matches_eager(model, x, torch.randint(4, (11, 5)), **CPU)


@pytest.mark.slow
def test_selection_in_long_rows_agrees_with_a_stable_sort():
    def model(x, wide):
        return x.nanmedian(1)[1], x.kthvalue(290)[1], wide.kthvalue(200)[1], wide.median(), x.median()

    x, wide = _awkward(3, 301), torch.tensor([2**63 - 1, -(2**63), -1, 0, 2**40]).repeat(60)
    order, middles = x.argsort(stable=True), ((x == x).sum(1, keepdim=True) - 1) // 2
    expected = (
        order.gather(1, middles)[:, 0],
        order[:, 289],
        wide.argsort(stable=True)[199],
        wide.median(),
        x.median(),
    )
    artifact = compile_checked(model, x, wide, targets=["cpu", "vulkan"])
    for target in ("cpu", "vulkan"):
        with load(artifact, target) as run:
            assert_same(run(x, wide), expected, tolerance=0)


@pytest.mark.parametrize("right", [False, True])
def test_searches(right):
    def model(rows, order, x):
        ordered = rows.gather(1, order)
        return (
            torch.searchsorted(rows, x, right=right, sorter=order),
            torch.searchsorted(ordered[0], 2.5, right=right),
            torch.bucketize(x, ordered[1], right=right, out_int32=True),
            torch.bucketize(x, ordered[1, :0]),
        )

    rows, x = (
        torch.randint(-5, 5, (2, 21)),
        torch.cat([torch.randint(-12, 12, (2, 30)) / 2, _awkward(2, 9)], 1),
    )
    assert_matches_eager(model, rows, rows.argsort(), x, **({} if right else CPU))


def test_isin_among_many():
    x, candidates = (torch.randint(900, (count,)) / 2 for count in (400, 300))
    x[0] = candidates[0] = math.nan
    assert_matches_eager(lambda x, among: torch.isin(x, among), x, candidates, **CPU)


@pytest.mark.parametrize("interpolation", ["linear", "nearest"])
def test_quantiles(interpolation):
    def model(x, q):
        return x.quantile(q, 1, interpolation=interpolation), x.nanquantile(0.3, interpolation=interpolation)

    x, q = _distinct(3, 12), torch.tensor([0, 0.35, 1])
    x[1, 3] = math.nan
    with load(compile_checked(model, x, q, **CPU), "cpu") as run:
        assert_same(run(x, q), model(x, q))
        with pytest.raises(XpucError, match=r"aten\.quantile.*between 0 and 1"):
            run(x, q + 0.01)


def test_histograms():
    def model(x):
        return x.histc(5), tuple(x.histogram(4, range=(-1, 1), weight=x.abs(), density=True))

    assert_matches_eager(model, torch.cat([torch.randn(50), torch.tensor([-1, 0, 1])]), **CPU)
