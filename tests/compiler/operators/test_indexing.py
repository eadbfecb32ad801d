"""Reads and writes through indices, and what a bad index does."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.helpers.eager import TARGETS, assert_matches_eager, assert_same, compile_checked, load
from xpuc import XpucError

torch.manual_seed(0)
X, CUBE = torch.randn(5, 8), torch.randn(3, 4, 6)
REPEATED = torch.tensor([[4, 0, 4], [1, 1, 3]])


def _assign(x, index, values):
    x = x.clone()
    x[index] = values
    return x


WRITES = {
    "scatter from a larger source": (lambda x, i, y: x.scatter(1, i, y), X, REPEATED, X + 1),
    "scatter a number": (lambda x, i: x.scatter(0, i, 2.5), X, REPEATED),
    "scatter into a scalar": (lambda x, i: x.scatter(0, i, 2.0), X[0, 0], torch.tensor(0)),
    "scatter nothing": (lambda x, i: x.scatter(0, i, 2.0), X, REPEATED[:0]),
    "scatter bools": (lambda x, i: x.scatter(1, i, True), X > 1, REPEATED),
    "scatter add": (lambda x, i, y: x.scatter_add(-1, i, y), X, REPEATED, X + 1),
    "index copy": (lambda x, i, y: x.index_copy(1, i, y), CUBE, torch.tensor([3, 0]), CUBE[:, :2] + 1),
    "index add": (lambda x, i, y: x.index_add(0, i, y, alpha=2), X, REPEATED[0], X[:3] + 1),
    "index fill": (lambda x, i: x.index_fill(1, i, -1), X, REPEATED[1]),
    "from the end": (lambda x, i, y: _assign(x, i, y), X, torch.tensor([-1, 1]), X[0] + 1),
    "adjacent axes": (
        lambda x, i, j, y: _assign(x, (slice(None), i[:, None], j), y),
        *(CUBE, torch.tensor([3, 1]), torch.tensor([0, 5, 2]), torch.randn(3, 2, 3)),
    ),
    "separate axes": (
        lambda x, i, j, y: _assign(x, (i, slice(None), j), y),
        *(CUBE, torch.tensor([2, 0]), torch.tensor([1, 5]), torch.randn(2, 4)),
    ),
    "accumulate": (lambda x, i, y: x.index_put((i,), y, accumulate=True), X, REPEATED, X[0]),
}


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", WRITES)
def test_writes(name):
    assert_matches_eager(*WRITES[name])


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_scatter_reduce(reduce):
    def model(x, n, i):
        return x.scatter_reduce(1, i, x + 1, reduce), n.scatter_reduce(
            0, i, n - 3, reduce, include_self=False
        )

    assert_matches_eager(model, X, (X * 5).long(), REPEATED)


def test_writes_with_dynamic_sizes():
    def inputs(length, tokens):
        return torch.randn(2, length, 4), torch.randperm(length)[:tokens], torch.randn(2, tokens, 4)

    assert_matches_eager(
        lambda cache, places, new: cache.index_copy(1, places, new),
        *inputs(9, 3),
        dynamic_shapes=({1: Dim("length")}, {0: Dim("tokens", max=200)}, {1: Dim("tokens", max=200)}),
        further_inputs=[inputs(1, 1), inputs(70, 33)],
    )


LOOKUPS = {
    "aten.embedding": lambda x, i: F.embedding(i, x),
    "aten.gather": lambda x, i: x.gather(0, i[:, None].expand(-1, 8)),
    "aten.index_select": lambda x, i: x.index_select(0, i),
    "aten.index": lambda x, i: x[i].softmax(1) @ x.T,
    "aten.scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "aten.index_copy": lambda x, i: x.index_copy(0, i, x[:3] * 2),
}


@pytest.mark.parametrize("operator", LOOKUPS)
def test_a_bad_index_is_an_error_and_the_model_stays_usable(operator):
    good = torch.tensor([4, 0, 2])
    artifact = compile_checked(LOOKUPS[operator], X, good)
    counts_from_end = operator in ("aten.index", "aten.index_copy")
    for target in TARGETS:
        with load(artifact, target) as run:
            for bad in (5, -6 if counts_from_end else -1, 2**32, 2**32 + 1, -(2**63)):
                with pytest.raises(XpucError, match=rf"{operator}\b.*out of range"):
                    run(X, torch.tensor([4, 0, bad]))
                assert_same(run(X, good), LOOKUPS[operator](X, good))


def test_an_index_is_checked_against_the_size_of_this_call():
    index = torch.tensor([3, 0])
    artifact = compile_checked(lambda x, i: x[i], X, index, dynamic_shapes=({0: Dim("rows")}, None))
    for target in TARGETS:
        with load(artifact, target) as run:
            assert_same(run(X[:4], index), X[index])
            with pytest.raises(XpucError, match="out of range"):
                run(X[:3], index)


def test_padding_around_a_lookup_raises_nothing():
    assert_matches_eager(lambda x, i: F.pad(torch.cat([x[i], x]), (1, 2, 3, 0)), X, REPEATED[0])


@pytest.mark.parametrize("target", TARGETS)
def test_the_first_bad_index_is_the_one_reported(target):
    def twice(table, ids):
        picked = torch.nn.functional.embedding(ids, table).softmax(dim=0)
        return picked.sum(dim=1).index_select(0, ids)

    table = torch.randn(5, 8)
    artifact = compile_checked(twice, table, torch.arange(3), targets=[target])
    with load(artifact, target) as run, pytest.raises(XpucError, match=r"aten\.embedding"):
        run(table, torch.tensor([0, 9, 1]))


def test_lists_as_indices():
    assert_matches_eager(lambda x: x[[4, 0, 2]] + x[:3, [7, 1, 1, 0, 2, 3, 6, 5]], X)


def test_neighbouring_remainders_of_negative_integers():
    """`roll` computes its indices so."""
    assert_matches_eager(lambda i: ((i - 5) % 272, (i - 5).fmod(272) + 272), torch.arange(272))
