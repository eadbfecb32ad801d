"""A dynamic size of 1 is served where the model treats it as any other, and refused by name elsewhere."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import xpuc
from tests.frontend.compiled import Function
from xpuc.compiler.frontend import import_model
from xpuc.compiler.loading import load_model
from xpuc.runtime.binding import bind_symbols

X = torch.zeros(4, 3)


class Model(Function):
    def forward(self, x):
        return self.function(x)


def refused(signature):
    """Of some small shapes."""
    found = []
    for shape in [(1, 1), (1, 3), (2, 3), (3, 1), (3, 3)]:
        try:
            bind_symbols(signature, [shape])
        except xpuc.XpucError:
            found.append(shape)
    return found


def quietly_squeezed(x):
    with torch.no_grad():
        return x.squeeze(0).sum(0)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: x.softmax(0) + x.sum(0), []),
        (lambda x: x if x.shape[0] == 1 else x.mean(0, keepdim=True).expand_as(x), []),
        (lambda x: x.squeeze(0).reshape(x.shape), []),
        (lambda x: x * 2 if x.shape[0] == 1 else x, [(1, 1), (1, 3)]),
        (lambda x: x.softmax(1) if x.shape[1] > 1 else x, [(1, 1), (3, 1)]),
        (lambda x: x.squeeze(), [(1, 1), (1, 3), (3, 1)]),
        (quietly_squeezed, [(1, 1), (1, 3)]),
        (lambda x: x.sum(1).squeeze()[:, None], [(1, 1), (1, 3)]),
        (lambda x: -x if x.numel() == 1 else x, [(1, 1)]),
        (lambda x: x[::2].squeeze(0), [(1, 1), (1, 3), (2, 3)]),
    ],
)
def test_what_is_refused(function, shapes):
    imported = import_model(Model(function), (X,), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    assert refused(imported.signatures["main"]) == shapes


def test_a_range_that_starts_at_one_must_hold_there():
    model = Model(lambda x: x.squeeze())
    with pytest.raises(xpuc.XpucError, match=r"(?s)where batch is 1.*start the range of batch at 2"):
        xpuc.compile(model, inputs=["batch:1..8,3"])
    with pytest.raises(xpuc.XpucError, match="where batch is 1"):
        xpuc.compile(model, (X,), dynamic_shapes=({0: Dim("batch", min=1)},))


@pytest.mark.parametrize(
    ("function", "dim", "lower"),
    [(torch.squeeze, Dim("n"), 2), (torch.relu, Dim.AUTO, 1), (torch.relu, Dim("n", min=2, max=9), 2)],
)
def test_an_exported_file(function, dim, lower, tmp_path):
    torch.export.save(
        torch.export.export(Model(function), (X,), dynamic_shapes=({0: dim},)), tmp_path / "m.pt2"
    )
    assert import_model(load_model(tmp_path / "m.pt2").model).signatures["main"].symbols[0].lower == lower


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.register_buffer("last", torch.ones(3))

    def forward(self, x):
        self.total += x.sum(0)
        self.last = x[-1] * 2
        return nn.functional.dropout(x) + self.total


def test_the_check_leaves_the_model_and_the_random_numbers_alone():
    model, state = Stateful(), torch.get_rng_state()
    imported = import_model(model, (X,), dynamic_shapes=({0: Dim("n", min=1)},))
    assert imported.signatures["main"].symbols[0].lower == 1
    assert model.total.tolist() == model.last.tolist() == [1, 1, 1]
    assert torch.equal(torch.get_rng_state(), state)
