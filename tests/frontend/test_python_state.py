"""Attributes that a call changes: refused where the next call reads them, and never left changed."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import xpuc
from tests.frontend.compiled import assert_imports, load_imported
from xpuc.compiler.frontend import import_model

X = torch.ones(1, 4)


class Keeper(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.count, self.past, self.seen = 0, None, []
        self.hidden, self.helper = torch.zeros(1, 4), SimpleNamespace(keys=[[]])
        self.register_buffer("empty", None)
        self.register_buffer("a", torch.zeros(1, 4))
        self.register_buffer("b", torch.ones(1, 4))
        self.register_buffer("cache", torch.zeros(3, 4))
        self.register_buffer("position", torch.tensor(0))

    def forward(self, x):
        return self.step(self, x)

    def decode(self, x):
        return self.step(self, x)


def counts(self, x):
    self.cache[self.count] = x[0]
    self.count += 1
    return self.cache.sum(0)


def grows(self, x):
    self.past = x if self.past is None else torch.cat([self.past, x])
    return self.past.float().mean(0)


def recurs(self, x):
    self.hidden = self.hidden / 2 + x
    return self.hidden


def appends(self, x):
    self.seen.append(x)
    return sum(self.seen)


def appends_in_a_helper(self, x):
    self.helper.keys[0].append(x)
    return torch.cat(self.helper.keys[0])


def starts_late(self, x):
    self.last = x + getattr(self, "last", 0)
    return self.last


def fills_a_buffer(self, x):
    self.empty = x if self.empty is None else self.empty + x
    return self.empty


def grows_a_buffer(self, x):
    self.a = torch.cat([self.a, x])
    return self.a.sum(0)


def warms_up(self, x):
    self.count += 1
    return x if self.count < 5000 else x * 2


def echoes(self, x):
    self.seen.append(x)
    return x + self.seen[-4] if len(self.seen) >= 4 else x


@pytest.mark.parametrize(
    ("step", "x", "name"),
    [
        (warms_up, X, "count"),
        (echoes, X, "seen"),
        (counts, X, "count"),
        (grows, X, "past"),
        (grows, torch.tensor([[7]]), "past"),
        (recurs, X * 0, "hidden"),
        (appends, X, "seen"),
        (appends_in_a_helper, X, "helper"),
        (starts_late, X, "last"),
        (fills_a_buffer, X, "empty"),
        (grows_a_buffer, X, "a"),
    ],
)
def test_state_outside_buffers_is_refused(step, x, name):
    model = nn.Sequential(Keeper(step))
    with pytest.raises(xpuc.XpucError, match=rf"(?s)changes 0\.{name} in a call.*register_buffer"):
        import_model(model, (x,))
    torch.testing.assert_close(model(x), Keeper(step)(x))


def test_it_is_refused_in_an_entry_point_too():
    model = Keeper(counts)
    with pytest.raises(xpuc.XpucError, match="Keeper changes count in a call"):
        xpuc.compile(model, entries={"decode": xpuc.Entry((X,))}, targets=["cpu"])
    assert model.count == 0


def test_tables_and_records_are_no_state():
    def step(self, x):
        if not hasattr(self, "table"):
            self.table = torch.arange(4.0)
        self.count += 1
        self.seen.append(x)
        self.cache[self.position + torch.arange(1)] = x * self.table
        self.position += 1
        return self.cache.sum(0)

    model = Keeper(step)
    eager = copy.deepcopy(model)
    with load_imported(import_model(model, (X,))) as compiled:
        for x in torch.randn(3, 1, 4):
            torch.testing.assert_close(compiled(x), eager(x))
    assert (model.count, model.seen, hasattr(model, "table")) == (0, [], False)


def assigns(self, x):
    self.a = self.a / 2 + x
    return self.a


def delays(self, x):
    oldest = self.b
    self.a, self.b = x, self.a
    return oldest


def makes_tables(self, x):
    if self.empty is None:
        self.empty, self.a = torch.arange(4.0), torch.ones(2, 4)
    return x * self.empty + self.a


@pytest.mark.parametrize("step", [assigns, delays, makes_tables])
@pytest.mark.parametrize("place", [lambda layer: layer, nn.Sequential], ids=["root", "submodule"])
def test_assigning_to_a_buffer(step, place):
    model, eager = place(Keeper(step)), Keeper(step)
    with load_imported(import_model(model, (X,))) as compiled:
        for x in torch.randn(4, 1, 4):
            torch.testing.assert_close(compiled(x.clone()), eager(x))
    torch.testing.assert_close(model(X), Keeper(step)(X))


def test_a_recurrent_layer_compiles_though_it_notes_its_weights():
    assert_imports(nn.RNN(4, 3), torch.randn(2, 1, 4))
