"""Exported programs of models in which one tensor has two names."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export

import xpuc
from tests.helpers.eager import assert_same
from xpuc.compiler.loading.load import load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def in_a_file(program):
    torch.export.save(program, "model.pt2")
    return "model.pt2"


FORMS = pytest.mark.parametrize(
    "form",
    [in_a_file, lambda program: program, lambda program: torch.export.load(in_a_file(program))],
    ids=["file", "object", "loaded object"],
)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


class Holder(nn.Module):
    """`hold` gives the tensors that it keeps in a plain list."""

    def __init__(self, hold, function):
        super().__init__()
        self.fc, self.function = nn.Linear(4, 4), function
        self.register_buffer("total", torch.zeros(3, 4))
        self.held = hold(self)

    def forward(self, x):
        return self.function(self, x)


@FORMS
@pytest.mark.parametrize("sizes", [None, ({0: Dim("n")}, [{0: Dim("n")}])])
def test_one_example_for_two_inputs_is_refused(form, sizes):
    model = Function(lambda a, b: a.reshape(a.shape[0], 2, 2).flatten(1) - 2 * b[0])
    with pytest.raises(xpuc.XpucError, match=r"(?s)reads b_0 in the place of a\n.*x.clone"):
        xpuc.compile(form(export(model, (X, [X]), dynamic_shapes=sizes)))


def test_an_input_may_be_unused_or_a_view_of_another():
    for model, examples in (Function(lambda a, b: -b), (X, X + 1)), (Function(torch.sub), (X, X[:])):
        assert_same(load_model(in_a_file(export(model, examples))).model.module()(X, -X), model(X, -X))


@FORMS
def test_new_weights_reach_a_model_that_reads_them_from_a_list(form):
    def build():
        return Holder(lambda self: [self.fc.weight, self.fc.bias], lambda self, x: F.linear(x, *self.held))

    artifact, other = xpuc.compile(form(export(build(), (X,))), targets=["cpu"]), build()
    with xpuc.load_compiled(artifact, "cpu", weights=other.state_dict()) as run:
        assert_same(run(X), other(X))


def test_a_buffer_that_is_written_through_a_list_is_state():
    model = Holder(lambda self: [self.total], lambda self, x: self.held[0].add_(x) * 1)
    with xpuc.load_compiled(xpuc.compile(in_a_file(export(model, (X,))), targets=["cpu"]), "cpu") as run:
        assert_same([run(X), run(X)], [X, 2 * X])
        assert_same(torch.from_numpy(run.state_dict()["total"]), 2 * X)


@pytest.mark.parametrize(
    ("hold", "function"),
    [
        (lambda self: [self.fc.weight.detach().t()], lambda self, x: x @ self.held[0]),
        (lambda self: [self.fc.weight.detach()[1]], lambda self, x: x + self.held[0]),
        (lambda self: [self.fc.weight], lambda self, x: self.fc(x) @ self.held[0]),
        (lambda self: [self.total], lambda self, x: self.held[0].add_(x) + self.total),
    ],
)
def test_a_constant_that_may_be_a_weight_or_a_copy_is_refused(hold, function):
    with pytest.raises(xpuc.XpucError, match=r"test_exported_aliases.py:\d+ .*has the values of (fc|total)"):
        load_model(in_a_file(export(Holder(hold, function), (X,))))


def test_a_constant_may_equal_a_weight_by_chance():
    model = Holder(lambda _: torch.zeros(3, 4), lambda self, x: x + self.held + torch.tensor([[0.0] * 4] * 3))
    program = load_model(in_a_file(export(model, (X,)))).model
    program.state_dict["total"].add_(1)
    assert_same(program.module()(X), X)
