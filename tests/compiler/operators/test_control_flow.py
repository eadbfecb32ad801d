"""`torch.cond`, `while_loop`, `scan` and `map`."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

from tests.compiler.operators.test_data_sizes import check, kinds, signs
from tests.helpers.eager import TARGETS, compile_checked, load
from xpuc import XpucError

ANY_LENGTH = {"dynamic_shapes": ({0: Dim("length")},)}
EVERYWHERE = pytest.mark.parametrize(
    "targets", [TARGETS, pytest.param(("dg2", "bmg"), marks=pytest.mark.slow)]
)


def lengths():
    return [(torch.randn(length, 7),) for length in (5, 1, 40)]


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.yes, self.no = nn.Linear(7, 16), nn.Linear(7, 16)
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: self.yes(x).relu(), lambda x: self.no(x).sin(), (x,))
        return y + self.total.add_(y.sum(0))


@EVERYWHERE
def test_a_branch_with_weights_and_state(targets):
    check(Gate(), signs(), targets)


def test_weights_in_a_branch_are_narrowed():
    weights = check(Gate(), signs(), precision="fp16").manifest.weights
    assert {each.dtype for each in weights if each.name.endswith("weight")} == {"float16"}


def test_the_sides_may_differ_in_size():
    def pick(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2].clone(), lambda x: x[x[:, 0] > 0], (x,)) * 2

    check(pick, signs())


def test_what_a_side_needs_is_not_asked_of_the_other():
    def largest(x):
        y = x[x > 0]
        return torch.cond(y.shape[0] > 0, lambda y: y.max(), lambda y: y.sum(), (y,))

    check(largest, signs())


def test_a_branch_on_an_input_size_does_not_wait():
    def pool(x):
        return torch.cond(x.shape[0] > 10, lambda x: x.sum(0), lambda x: x.amax(0), (x,))

    assert "read" not in kinds(check(pool, lengths(), **ANY_LENGTH))


@pytest.mark.parametrize("count", [0, 1])
def test_a_size_that_one_side_fixes_stays_free_before_it(count):
    def pick(x):
        y = x[x[:, 0] > 0]
        return (y.softmax(0) + 1, y.clone()) if len(y) == count else (y * 2, y)

    check(pick, signs())


def test_equal_work_in_two_branches_stays_behind_their_checks():
    def twice(table, place, first, second):
        row, y = place.item(), table[0]
        y = (y + table[row].sum() if first else y).sin()
        return y * table[row].sum() if second else y

    calls = [(1, True, True), (200_000_000, False, False), (2, False, True)]
    check(twice, [(torch.randn(4, 8), *map(torch.tensor, call)) for call in calls])


def test_a_check_may_end_a_side_and_nan_fails_it():
    def checked(x):
        if not (number := x.sum().item()) < 1:
            assert number >= 1, "no number"
            assert (x < 5).all(), "too large"
        return x * 2

    with load(check(checked, [(torch.zeros(2),), (torch.ones(2),)]), "cpu") as run:
        for value, message in ((torch.nan, "no number"), (9.0, "too large")):
            with pytest.raises(XpucError, match=message):
                run(torch.full((2,), value))


def test_a_failed_check_leaves_a_cache_usable():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(2048, 16))

        def forward(self, place, row):
            total = self.rows.index_copy_(0, place, row).sum()
            assert total < 100, "too large"
            return total

    place, row = torch.tensor([3]), torch.ones(1, 16)
    with load(compile_checked(Cache(), place, row, targets=["cpu"]), "cpu") as run:
        with pytest.raises(XpucError, match="too large"):
            run(place, row * 50)
        assert run(place, row) == 16


def test_a_side_that_is_not_taken_cannot_fault():
    def look_up(x, i):
        shared = torch.cond(i[0] < 4, lambda x, i: x.exp()[i], lambda x, i: x.exp()[:1] * 2, (x, i))
        return shared + x.exp()

    check(look_up, [(torch.randn(4), torch.tensor([i])) for i in (1, 9)])


@EVERYWHERE
def test_a_loop_whose_values_trade_places(targets):
    def fibonacci(x):
        start = torch.tensor(0), x[0].clone(), x[1].clone()
        return while_loop(
            lambda i, a, b: i < x[0, 0].relu() * 3, lambda i, a, b: (i + 1, b.clone(), a + b), start
        )

    check(fibonacci, signs(), targets)


def test_a_loop_that_the_host_counts_does_not_wait():
    def double(x):
        return while_loop(lambda i, y: i < x.shape[0], lambda i, y: (i + 1, y * 2 + i), (0, x.clone()))

    assert "read" not in kinds(check(double, lengths(), **ANY_LENGTH))


def test_a_branch_in_a_loop_that_reads_what_was_made_before_it():
    def grow(x):
        step = x.abs().softmax(1)

        def body(y):
            y = (y + step).softmax(0) + y
            return (torch.cond(y.max() > 2, lambda y: (y @ y.t()).tanh() @ y + y, lambda y: y + 1, (y,)),)

        return while_loop(lambda y: y.sum() < 500, body, (x.abs(),))

    check(grow, signs())


class Recurrence(nn.Linear):
    def forward(self, x):
        def step(state, row):
            state = (nn.functional.linear(state, self.weight) + row).tanh()
            return state, state * 2

        return scan(step, torch.zeros(7), x)


@EVERYWHERE
def test_a_scan_of_any_length(targets):
    check(Recurrence(7, 7), lengths(), targets, **ANY_LENGTH)


def test_a_map_over_rows():
    check(lambda x: map_rows(lambda row, w: row.softmax(0) * w, x, x.sum(0)), lengths(), **ANY_LENGTH)


def test_each_iteration_draws_other_numbers():
    def draw(x):
        return scan(lambda total, row: (total + 1, row + torch.rand(7)), torch.zeros(()), x)[1]

    with load(compile_checked(draw, torch.zeros(6, 7), targets=["cpu"]), "cpu") as run:
        drawn = torch.cat([run(torch.zeros(6, 7)) for _ in range(2)])
    assert drawn.unique().numel() == drawn.numel()


def test_a_question_about_a_size_in_a_side_is_not_lost():
    def ask(x):
        return torch.cond(x.sum() > 0, lambda x: x + 1 if x.shape[0] == 1 else x - 1, torch.sin, (x,))

    artifact = compile_checked(ask, torch.ones(3), targets=["cpu"], **ANY_LENGTH)
    with load(artifact, "cpu") as run, pytest.raises(XpucError, match="another branch"):
        run(torch.ones(1))
