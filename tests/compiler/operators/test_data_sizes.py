"""Sizes and numbers that come from tensors' values."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.helpers.eager import TARGETS, assert_matches_eager, compile_checked, load
from xpuc import XpucError
from xpuc.format.manifest import Read, walk


def signs():
    """With some positive elements, none, all, and one."""
    one = -torch.ones(5, 7)
    one[2, 0] = 3
    return [(torch.randn(5, 7),), (-torch.ones(5, 7),), (torch.rand(5, 7) + 1,), (one,)]


def rows(*shape):
    return [(torch.randn(9, *shape), torch.randperm(9) < count) for count in (4, 0, 1, 9)]


def labels():
    return [(torch.randint(0, top, (20,)),) for top in (9, 3, 1)]


def check(model, calls, targets=("cpu",), **options):
    return assert_matches_eager(model, *calls[0], further_inputs=calls[1:], targets=targets, **options)


def kinds(artifact):
    return [each.op for each in walk(artifact.manifest.variants[0].programs["main"].instructions)]


def select(x):
    return (x > 0).nonzero(), x[x[:, 0] > 0] @ x.T, torch.where(x > 0), x.masked_select(x[0] > 0).mean()


@pytest.mark.parametrize("targets", [TARGETS, pytest.param(("dg2", "bmg"), marks=pytest.mark.slow)])
def test_selections(targets):
    check(select, signs(), targets)


def test_a_mask_may_be_larger_than_what_it_selects_from():
    check(lambda x: x[0].masked_select(x > 0), signs())


def test_distinct_values():
    def distinct(x):
        asked = {"return_inverse": True, "return_counts": True}
        return x.unique(**asked), x.unique_consecutive(**asked), (x.view(10, 2) // 3).unique(dim=0, **asked)

    check(distinct, labels())


def test_every_nan_is_distinct():
    check(lambda x: x.unique(return_counts=True), [(torch.tensor([2, torch.nan, -0.0, 2, torch.nan, 1]),)])


def test_counts_and_repeats():
    check(lambda x: (x.bincount(), x.bincount(x / 2, 4), x.float().repeat_interleave(x)), labels())


def test_numbers_are_results_and_share_a_wait():
    artifact = check(lambda x: (x.sum().item(), (x > 0).sum().item(), (x > 0).any().item()), signs())
    assert "read read read" in " ".join(kinds(artifact))


def test_a_number_that_is_no_size_stays_on_the_device():
    calls = [(torch.randn(3), torch.tensor(n)) for n in (2, -(2**40))]
    artifact = check(lambda x, n: (x * x.max().item(), n.expand(3) + n.item()), calls)
    assert "read" not in kinds(artifact)


def test_numbers_are_bounds_of_slices():
    def cut(x, n):
        return (
            x[: n.item()],
            x[n.item() :] * 2,
            x.split((n.abs() % 7 * torch.tensor([1, -1]) + ends).tolist()),
        )

    ends = torch.tensor([0, 6])
    check(cut, [(torch.randn(6, 3), torch.tensor(n)) for n in (2, 0, 6, -2, 9, -9)])


def rewrite(x):
    y = x.clone()
    y[x > 0] = x[x > 0].sin() * 2
    y[x[:, 0] > 0] += 1
    return y


def test_an_elementwise_write_under_a_mask_needs_no_count():
    assert set(kinds(check(rewrite, signs()))) == {"launch"}


def test_other_writes_under_a_mask():
    def write(x):
        y, mask, divisors = x.clone(), x > 0, x.long()
        y[mask] = x[mask].cumsum(0)
        y[:, x[0] > 0] = -x[:, x[0] > 0]
        divisors[divisors != 0] = 100 // divisors[divisors != 0]
        return y, divisors

    check(write, signs())


def test_a_mask_that_changes_on_the_way_is_counted():
    def write(x):
        y, mask = x.clone(), x > 0
        values = x[mask] * 2
        mask.copy_(mask.flip(1))
        y[mask] = values
        return y

    check(write, signs())


def test_a_count_that_the_model_asks_about_is_the_masks():
    def write(x):
        y, mask = x.clone(), x > 0
        chosen = x[mask]
        y[mask] = chosen * 2
        return y + 100 if len(chosen) > 2 else y

    check(write, signs())


def scatter(y):
    places, zeros = (y[:, 0].abs() * 2).long().clamp(max=4), torch.zeros(5, 8)
    return zeros.index_put((places,), y), zeros.index_add(0, places, y)


ON_ROWS = {
    "products": lambda y: (y.T @ y, (y @ y.T).softmax(0), F.layer_norm(y, (8,))),
    "order": lambda y: (
        y.sort(0, descending=True)[0][:3],
        y.median(),
        y.roll(1),
        y.topk(min(2, y.shape[0]), 0),
    ),
    "scatters": scatter,
    "views": lambda y: (y[1:], y[::2], y.T.reshape(2, -1), F.pad(y, (1, 1, 2, 0)), torch.cat([y, y + 1])),
    "convolution": lambda y: F.max_pool2d(
        F.conv2d(y.view(-1, 2, 2, 2), torch.ones(3, 2, 3, 3), padding=1), 2
    ),
    "again": lambda y: y[y[:, 0] > 0][:, y.sum(0) > 0],
}


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", ON_ROWS)
def test_operators_take_any_count_of_rows(name):
    check(lambda x, mask: ON_ROWS[name](x[mask]), rows(8), ("cpu", "vulkan"))


def test_a_count_of_a_dynamic_input():
    calls = [*signs(), (torch.randn(1, 7),), (torch.randn(3000, 7),)]
    check(lambda x: x[x[:, 1] > 0].T.reshape(-1), calls, dynamic_shapes=({0: Dim("n")},))


class Tally(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, n):
        self.calls += 1
        return self.function(x, n), self.calls.clone()


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda x, n: x[x < n].max(), 0, r"aten.max at .* needs n0 > 0; n0 is from aten.index at test_data"),
        (lambda x, n: x[x < n] + x[:2], 3, "the model needs n0 [<=]= 2"),
        (lambda x, n: x.new_ones(n.item()), -1, "needs n0 >= 0"),
        (lambda x, n: x.new_ones(n.item()), 2**40, "at most|too large|fit"),
        (lambda x, n: x[n.item()] + n.item(), 4, "needs"),
        (lambda x, n: (x < n).nonzero().squeeze(), 1, "squeeze .* would remove an axis"),
    ],
)
def test_a_call_that_fails_leaves_the_model_as_it_was(function, bad, message):
    x, good = torch.arange(4.0), torch.tensor(2)
    with load(compile_checked(Tally(function), x, good, targets=["cpu"]), "cpu") as run:
        with pytest.raises(XpucError, match=message):
            run(x, torch.tensor(bad))
        result, calls = run(x, good)
    np.testing.assert_array_equal(result, function(x, good))
    assert calls == 1


def test_one_mask_is_counted_once():
    def both(x):
        mask = x > 0
        return x[mask] + x.cos()[mask]

    program = check(both, signs()).manifest.variants[0].programs["main"]
    assert sum(isinstance(each, Read) for each in program.instructions) == 1
