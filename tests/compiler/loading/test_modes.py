"""Dropout and batch statistics are turned off only if a file shows that it was saved in training mode."""

import ast
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xpuc
from tests.helpers.eager import assert_same
from xpuc.compiler.loading import modes
from xpuc.compiler.loading.load import load_model

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::UserWarning",
    "ignore::torch.jit.TracerWarning",
)
X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)) * 3 + 5
SAVERS = {
    "export": lambda model: torch.export.save(torch.export.export(model, (X,)), "model.pt"),
    "trace": lambda model: torch.jit.trace(model, X, check_trace=False).save("model.pt"),
    "script": lambda model: torch.jit.script(model).save("model.pt"),
    "pickle": lambda model: torch.save(model, "model.pt"),
}


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, training=True)


class DropsByDefault(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5)


class DropsInTraining(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, training=self.training)


class Style(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, x):
        return F.batch_norm(x, self.mean.repeat(2), self.mean.repeat(2) + 1, None, None, True)


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class Averages(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.level.add_(x.mean(0))
        return x - self.level


class Head(nn.Module):
    def forward(self, x):
        x = x * 2
        return x if self.training else x.softmax(-1)


def norm():
    return nn.BatchNorm1d(4)


def kept_on(*layers):
    """In eval mode, but for the last layer."""
    model = nn.Sequential(*layers).eval()
    model[-1].train()
    return model


# What an exported program, a trace, a script and a pickle of each model become.
CASES = {
    "training": (lambda: nn.Sequential(norm(), nn.Dropout(), nn.RReLU()), "eval eval eval eval"),
    "only dropout in training": (lambda: nn.Sequential(nn.Dropout()), "refused eval eval eval"),
    "own dropout in training": (DropsInTraining, "eval eval eval eval"),
    "frozen norm in training": (lambda: nn.Sequential(norm().eval(), nn.Dropout()), "refused eval eval eval"),
    "eval": (lambda: nn.Sequential(norm(), nn.Dropout()).eval(), "saved saved saved saved"),
    "monte carlo": (lambda: kept_on(norm(), nn.Dropout()), "refused saved saved saved"),
    "adapting norm": (lambda: kept_on(nn.Dropout(), norm()), "refused saved saved saved"),
    "wrapped monte carlo": (lambda: nn.Sequential(kept_on(nn.Dropout())), "refused refused refused refused"),
    "always": (lambda: AlwaysDrops().eval(), "saved saved saved saved"),
    "always, wrapped": (lambda: nn.Sequential(AlwaysDrops().eval()), "saved saved saved saved"),
    "by default": (lambda: DropsByDefault().eval(), "refused saved saved saved"),
    "style": (lambda: Style().eval(), "refused saved saved saved"),
    "style in training": (lambda: nn.Sequential(norm(), Style()), "refused refused eval eval"),
    "noise in training": (lambda: nn.Sequential(norm(), Noisy()), "refused refused eval eval"),
    "branch in training": (lambda: nn.Sequential(norm(), Head()), "refused refused eval eval"),
    "branch in eval": (lambda: nn.Sequential(norm(), Head()).eval(), "saved saved saved saved"),
    "state in training": (lambda: nn.Sequential(norm(), Averages()), "refused refused eval eval"),
}


def assert_loads_as(model, **options):
    loaded, results = load_model("model.pt", trust=True, **options).model, []
    for each in (loaded if isinstance(loaded, nn.Module) else loaded.module(), copy.deepcopy(model)):
        torch.manual_seed(0)
        results.append((each(X), dict(each.state_dict())))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("name", CASES)
def test_what_a_file_becomes(name, kind):
    build, outcomes = CASES[name]
    model, outcome = build(), dict(zip(SAVERS, outcomes.split(), strict=True))[kind]
    with torch.no_grad():
        SAVERS[kind](model)
    if outcome == "refused":
        with pytest.raises(xpuc.XpucError, match=r"(?s)does not show whether.*--mode eval.*--mode saved"):
            load_model("model.pt", trust=True)
        assert_loads_as(model, mode="saved")
    else:
        assert_loads_as(model.eval() if outcome == "eval" else model)


@pytest.mark.parametrize("kind", ["export", "trace"])
@pytest.mark.parametrize("layer", [Noisy, Averages])
def test_signs_of_a_branch_need_no_source(kind, layer, monkeypatch):
    monkeypatch.setattr(modes, "_parse", lambda _: ast.parse(""))
    SAVERS[kind](nn.Sequential(norm(), layer()))
    with pytest.raises(xpuc.XpucError, match=r"does not show whether (aten\W+randn_like|the write to)"):
        load_model("model.pt")


@pytest.mark.parametrize("kind", SAVERS)
def test_the_flag_turns_everything_off(kind):
    model = kept_on(norm(), nn.Dropout())
    SAVERS[kind](model)
    assert_loads_as(model.eval(), mode="eval")


@pytest.mark.parametrize("kind", ["export", "script", "pickle"])
def test_what_the_source_keeps_on_stays_on_in_a_file_from_training(kind):
    model = nn.Sequential(norm(), nn.Dropout(), AlwaysDrops())
    SAVERS[kind](model)
    assert_loads_as(model.eval())


@pytest.mark.parametrize("kind", ["export", "trace"])
def test_attention_shows_training_mode(kind):
    model = nn.TransformerEncoderLayer(4, 2, 4)
    SAVERS[kind](model)
    assert_loads_as(model.eval())


def test_eval_on_a_trace_from_training_is_honoured():
    model = nn.Sequential(norm(), nn.Dropout(), DropsInTraining())
    torch.jit.trace(model, X, check_trace=False).eval().save("model.pt")
    assert_loads_as(model.eval())


@pytest.mark.parametrize("model", [lambda x: F.dropout(x), kept_on(norm(), nn.Dropout())])
def test_a_traced_function_shows_no_mode_and_neither_does_dropout_before_eval(model):
    trace = torch.jit.trace(model, X, check_trace=False)
    (trace.eval() if isinstance(model, nn.Module) else trace).save("model.pt")
    with pytest.raises(xpuc.XpucError, match="does not show"):
        load_model("model.pt")


def test_a_state_dict_shows_no_mode():
    model = kept_on(norm(), nn.Dropout())
    torch.save(model.state_dict(), "model.pt")
    with pytest.raises(xpuc.XpucError, match="does not show"):
        load_model("model.pt", lambda: model)
    assert_loads_as(model, factory=lambda: kept_on(norm(), nn.Dropout()), mode="saved")


def test_a_decomposed_program_from_training():
    model = nn.Sequential(norm(), nn.Dropout())
    torch.export.save(torch.export.export(model, (X,)).run_decompositions(), "model.pt")
    with xpuc.load_compiled(xpuc.compile("model.pt", targets=["cpu"]), "cpu") as run:
        assert_same([run(X), run(X)], [model.eval()(X)] * 2)
        assert run.state_dict()["0.num_batches_tracked"] == 0


@pytest.mark.parametrize("kind", ["export", "trace", "script"])
def test_kernels_keep_dropout_and_batch_statistics_on(kind):
    model = kept_on(nn.Identity(), nn.Sequential(norm(), Style(), nn.Dropout()))
    SAVERS[kind](model)
    artifact = xpuc.compile("model.pt", inputs=["6x4"], targets=["cpu"], mode="saved")
    with xpuc.load_compiled(artifact, "cpu") as run:
        first, second = run(X), run(X)
    assert not torch.equal(first, second)
    assert_same(first, torch.where(first == 0, 0, 2 * model[1][:2](X)))


def test_the_commands_take_the_flag(cli):
    SAVERS["export"](nn.Sequential(nn.Linear(4, 4), nn.Dropout()))
    assert "Dropout at" in cli("compile model.pt", status=1).stderr
    assert "choose from eval, saved" in cli("compile model.pt --mode train", status=1).stderr
    cli("compile model.pt --mode eval --target cpu")
    cli("verify model.xpu model.pt --mode eval --device cpu")
    with pytest.raises(xpuc.XpucError, match="a mode is for a model file"):
        xpuc.compile(nn.ReLU(), (X,), mode="eval")
