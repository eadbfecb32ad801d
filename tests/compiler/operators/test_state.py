"""Buffers that a call updates."""

import copy

import pytest
import torch
from torch import nn

import xpuc
from tests.helpers.eager import TARGETS, assert_matches_eager, assert_same, compile_checked, load
from xpuc import XpucError


class Cache(nn.Module):
    """Attends to all the tokens that it has seen."""

    def __init__(self, capacity):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.register_buffer("keys", torch.zeros(2, capacity, 8))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    def forward(self, token):
        self.keys[:, self.count] = self.project(token)
        self.count += 1
        scores = token @ self.keys.mT
        seen = torch.arange(self.keys.shape[1]) < self.count
        return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ self.keys, self.count


class Swap(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("a", torch.randn(5, 5))
        self.register_buffer("b", torch.randn(5, 5))

    def forward(self, x):
        old = self.a.clone()
        self.a.copy_(self.b.T)
        self.b.copy_(old + x)
        return old


def test_each_call_sees_those_before_it():
    first, *others = [(torch.randn(2, 1, 8),) for _ in range(5)]
    assert_matches_eager(Cache(16), *first, further_inputs=others)


def test_every_update_reads_the_old_state():
    assert_matches_eager(Swap(), torch.randn(5), further_inputs=[(torch.randn(5),)] * 2)


def test_batch_norm_in_training_keeps_its_statistics():
    model, x = nn.BatchNorm2d(3), torch.randn(4, 3, 5, 5) + 2
    with load(assert_matches_eager(model, x), "cpu") as run:
        run(x), model(x)
        for name, value in model.state_dict().items():
            assert_same(run.state_dict()[name], value, name)


@pytest.mark.parametrize("target", TARGETS)
def test_a_full_cache_is_an_error_that_changes_nothing_and_reset_empties_it(target):
    tokens = torch.randn(2, 2, 1, 8)
    with load(compile_checked(Cache(2), tokens[0], targets=[target]), target) as run:
        results = [run(token) for token in tokens]
        full = run.state_dict()
        with pytest.raises(XpucError, match="out of range"):
            run(tokens[0])
        assert all((value == full[name]).all() for name, value in run.state_dict().items())
        run.reset()
        assert_same([run(token) for token in tokens], results, tolerance=0)


class LargeCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 48)
        self.register_buffer("keys", torch.randn(2, 200, 48))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens, places):
        self.keys.index_copy_(1, places, self.embed(tokens).expand(2, -1, -1))
        self.calls += self.keys.mean()
        return self.keys.sum(1), self.calls


def _copied_states(artifact):
    return [u for v in artifact.manifest.variants for u in v.programs["main"].updates if u.source != u.state]


class Moves(nn.Module):
    """Both move rows within a buffer. The rows that `kept` had are also a result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("moved", torch.randn(400, 48))
        self.register_buffer("kept", torch.randn(400, 48))

    def forward(self, sources, targets):
        self.moved[targets] = self.moved[sources] + self.moved[:3]
        self.kept[targets] = rows = self.kept[sources]
        return rows, self.moved.sum(1), self.kept.sum(1)


def test_rows_move_within_a_large_buffer_without_a_copy_of_it():
    artifact = assert_matches_eager(Moves(), torch.tensor([0, 1, 2]), torch.tensor([1, 2, 0]))
    assert len(_copied_states(artifact)) == len(TARGETS)


def test_a_large_cache_is_written_in_place_and_a_fault_leaves_it_alone():
    length = {0: torch.export.Dim("length", max=64)}
    tokens, places = torch.tensor([1, 2, 3]), torch.tensor([199, 4, 0])
    further = [(tokens[:1], places[1:2] + 1), (torch.arange(40) % 10, torch.arange(40) * 3)]
    artifact = assert_matches_eager(
        LargeCache(), tokens, places, dynamic_shapes=(length, length), further_inputs=further
    )
    assert not _copied_states(artifact)
    for variant in artifact.manifest.variants:
        with load(artifact, variant.target) as run:
            before = run.state_dict()
            with pytest.raises(XpucError, match=r"index_copy_.*out of range"):
                run(tokens, places + 1)
            assert_same(run.state_dict(), {name: torch.from_numpy(each) for name, each in before.items()})


class ReadsThenWrites(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(3, 100, 70))

    def forward(self, rows, columns, x):
        old = self.table.clone()
        self.table[rows, :, columns] = x
        self.table[rows[:1], :, columns[:1]] = 2 * x[:1]
        return old, self.table, old.index_put((rows[:2],), x[:2, :, None])


def test_a_scatter_keeps_an_old_value_that_is_still_needed():
    rows, columns = torch.tensor([0, -1, 0]), torch.tensor([5, -3, 5])
    assert_matches_eager(ReadsThenWrites(), rows, columns, torch.randn(3, 100))


def test_state_is_updated_in_its_own_buffer_once_the_old_value_is_dead():
    class Descent(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randn(24, 20))

        def forward(self, x):
            y = x @ self.weight
            self.weight -= 0.01 * x.T @ y
            return y

    assert not _copied_states(assert_matches_eager(Descent(), torch.randn(8, 24)))


def test_a_position_of_no_axes_may_be_assigned_to():
    class Ring(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(2, 3, 4))
            self.register_buffer("place", torch.tensor(-1))

        def forward(self, x):
            self.rows[:, self.place] = x
            self.rows[1, self.place - 1, 1:] = 7
            self.rows[self.place, ..., self.place + 1] = x[None, :3]
            self.place += 1
            return self.rows.clone()

    assert_matches_eager(Ring(), torch.randn(4), targets=["cpu"])


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        cache = torch.randn(2, 3, 5)
        self.register_buffer("keys", cache[0])
        self.register_buffer("cache", cache)
        self.register_buffer("columns", cache[:, 1:, ::2].permute(2, 0, 1))
        self.register_buffer("corner", cache[1, 2, 4], persistent=False)
        self.diagonal = cache[1].diagonal()

    def forward(self, x):
        self.keys.add_(x)
        before = self.columns.sum(0)
        self.cache.mul_(0.5)
        self.columns[1] = self.corner
        return before, self.cache.sum(0), self.diagonal * 1

    def peek(self, x):
        return self.keys + x


@pytest.mark.parametrize("exported", [False, True])
def test_buffers_that_are_views_of_each_other(exported):
    model, x = Views(), torch.randn(5)
    entries = None if exported else {"peek": xpuc.Entry((x,))}
    source = torch.export.export(model, (x,)) if exported else model
    with load(xpuc.compile(source, (x,), entries=entries, targets=["cpu"]), "cpu") as run:
        eager = copy.deepcopy(model)
        for x in torch.randn(3, 5):
            assert_same(run(x), eager(x))
        assert_same(run.state_dict(), dict(eager.state_dict()))
        if entries:
            assert_same(run.entry("peek")(x), eager.peek(x))


def test_windows_that_overlap_without_a_whole_are_refused():
    model, memory = Swap(), torch.zeros(30)
    model.a, model.b = memory[:25].view(5, 5), memory[5:].view(5, 5)
    with pytest.raises(XpucError, match="'a' and 'b' share memory"):
        xpuc.compile(model, (torch.ones(5),), targets=["cpu"])
