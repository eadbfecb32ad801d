"""Each thing that cannot be imported gives one error, in the user's terms and with no noise."""

import logging

import pytest
import torch
from torch import nn

from tests.compiler.frontend.compiled import Function, import_model
from xpuc.compiler.frontend.sizes.ranges import Range, Ranges
from xpuc.passes.eliminate_fp64 import EliminateFp64
from xpuc.support.errors import XpucError
from xpuc.targets.profiles import TARGETS

X = torch.ones(3, 3)


@pytest.fixture(autouse=True)
def silent(capfd):
    yield
    assert capfd.readouterr() == ("", "")


def line_of(module, offset):
    return f"test_errors.py:{module.forward.__code__.co_firstlineno + offset} in {module.__name__}.forward"


class Whiten(nn.Module):
    def forward(self, x):
        return torch.lcm(x.int(), x.int() + 1).relu()


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Whiten(), Whiten())

    def forward(self, x):
        found = self.layers(x).nonzero().float().sum()
        return torch.gcd((x + found).int(), x.int()) + torch.binomial(x, x)


def test_unsupported_operators_are_listed_together():
    with pytest.raises(XpucError) as caught:
        import_model(Head(), (X,))
    assert caught.value.message.splitlines() == [
        "3 operators cannot be compiled",
        f"  aten.lcm       2 uses  {line_of(Whiten, 1)}",
        f"  aten.gcd       1 use   {line_of(Head, 2)}",
        f"  aten.binomial  1 use   {line_of(Head, 2)} (xpuc cannot draw from its distribution)",
    ]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Function(lambda x: [x, -x][x.argmax()]), r"cannot capture Function at test_errors.py:\d+"),
        (Function(lambda x: x.chalf().real), "aten.chalf .*complex32"),
        (Function(lambda x: x.cfloat().matrix_exp()), "aten.matrix_exp .*complex numbers"),
        (Function(lambda x: x[x.argmax()].zero_()), "aten.select .*written later"),
        (Function(lambda x: (x[x.argmax()], x[1:].zero_())), "aten.select .*written later"),
        (nn.Linear(4, 4), "cannot capture Linear"),
        (torch.relu, "cannot compile an object of type builtin_function"),
    ],
)
def test_models_that_are_refused(model, expected):
    with pytest.raises(XpucError, match=expected):
        import_model(model, (X,))


def test_bad_examples():
    program = torch.export.export(nn.ReLU(), (X,))
    for model, options, expected in [
        (nn.ReLU(), {}, "needs example inputs"),
        (nn.ReLU(), {"args": {"input": X}}, "must be a tuple"),
        (nn.Linear(3, 3, device="meta"), {"args": (X.to("meta"),)}, "the weight 'weight' has no values"),
        (program, {"args": (X[0],)}, r"exported for float32\[3, 3\], and the examples are float32\[3\]"),
        (program, {"dynamic_shapes": ({0: torch.export.Dim.AUTO},)}, "already exported"),
    ]:
        with pytest.raises(XpucError, match=expected):
            import_model(model, **options)


class Precise(nn.Module):
    def forward(self, x):
        rough = x.var(1)
        return x.double().var(1).float() + rough


def test_only_the_users_float64_is_marked():
    with pytest.raises(XpucError) as caught:
        EliminateFp64(TARGETS["intel-gpu"], "native").run(import_model(Precise(), (X,)).module)
    assert caught.value.message.splitlines()[1:] == [
        f"  aten.to   2 uses  {line_of(Precise, 2)}",
        f"  aten.var  1 use   {line_of(Precise, 2)}",
    ]


def test_compiling_leaves_the_root_logger_as_it_was(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    import_model(torch.nn.ReLU(), (X,))
    assert logging.root.handlers == []


def test_a_dynamic_dimension_with_an_example_of_one_gets_its_own_hint():
    with pytest.raises(XpucError, match="a size of 2 or more"):
        import_model(torch.nn.ReLU(), (torch.ones(1, 3),), dynamic_shapes=({0: torch.export.Dim("batch")},))


@pytest.mark.parametrize(
    ("model", "dynamic_shapes", "hint"),
    [
        (Function(lambda x: [x, -x][x.argmax()]), None, "compute with the tensor itself"),
        (Function(lambda x: sum(list(x))), (({0: torch.export.Dim("n")},),), "loop over that axis"),
        (nn.ReLU(), {"input": {0: "batch"}}, "a dict of its dynamic axes"),
        (nn.Embedding(3, 2), None, "indices an integer one"),
        (Function(lambda x: sum(list(x))), Ranges(({0: Range("n")},)), "give that size instead"),
        (torch.jit.script(nn.ReLU()), None, "torch.jit.save"),
        (Function(lambda x: slice(x)), None, "tuples, lists and dicts"),
    ],
)
def test_the_hint_suits_what_export_stopped_at(model, dynamic_shapes, hint):
    with pytest.raises(XpucError, match=hint):
        import_model(model, (X,), None, dynamic_shapes)
