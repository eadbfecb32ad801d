"""Which line a message names, and whether its hint asks for an edit."""

import runpy
from functools import partial

import pytest
import torch
from torch import nn

import xpuc
from tests.compiler.frontend.compiled import Function, import_model

X = torch.ones(3, 3)
LIBRARY = """import random, torch
def unsupported(x):
    return torch.binomial(x, x)
def drawn(x):
    return x * random.random()
def mistaken(x):
    return x @ x[:2]
def looked_up(x, places):
    return x[places]
def without_gradient(x):
    return torch.distributions.Gamma(x, 1.0, validate_args=False).rsample()
"""


def written_to(folder):
    folder.mkdir(parents=True)
    (folder / "helpers.py").write_text(LIBRARY)
    return runpy.run_path(str(folder / "helpers.py"))


@pytest.fixture
def installed(tmp_path):
    return written_to(tmp_path / "site-packages" / "vision")


@pytest.mark.parametrize(
    ("name", "line", "own_hint", "other_hint"),
    [
        ("unsupported", 3, "move them outside", "if you have the model as a module"),
        ("drawn", 5, "draw with torch.rand", "that line is vision's, so override"),
        ("mistaken", 7, "check that the model runs", "check that the model runs"),
    ],
)
def test_the_innermost_line_is_named(tmp_path, installed, name, line, own_hint, other_hint):
    for functions, hint in ((written_to(tmp_path / "own"), own_hint), (installed, other_hint)):
        with pytest.raises(xpuc.XpucError, match=f"helpers.py:{line} in {name}") as caught:
            import_model(Function(functions[name]), (X,))
        assert caught.value.hint.startswith(hint)


def test_a_fault_names_the_innermost_line(installed):
    artifact = xpuc.compile(Function(installed["looked_up"]), (X, torch.tensor([1])), targets=["cpu"])
    with pytest.raises(xpuc.XpucError, match=r"\(helpers\.py:9 in looked_up\)"):
        xpuc.load_compiled(artifact, "cpu")(X, torch.tensor([3]))


def test_an_entry_point_that_is_not_forward_has_its_lines(installed):
    model = nn.Module()
    model.encode = installed["mistaken"]
    with pytest.raises(xpuc.XpucError, match=r"at helpers\.py:7 in mistaken"):
        xpuc.compile(model, entries={"encode": xpuc.Entry((X,))})


@pytest.mark.slow
def test_a_step_of_the_backward_pass_has_the_line_of_its_operator(installed):
    model = nn.Sequential(nn.Linear(3, 3), nn.Sigmoid(), Function(installed["without_gradient"]))
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(xpuc.XpucError, match=r"_standard_gamma_grad .* helpers\.py:11 in without_gradient"):
        xpuc.compile_training(model, nn.MSELoss(), optimizer, (X,), X)


@pytest.mark.parametrize(
    "capture", [torch.jit.script, partial(torch.jit.trace, example_inputs=X, check_trace=False)]
)
def test_torchscript_keeps_its_lines(tmp_path, installed, capture):
    capture(installed["unsupported"]).save(str(tmp_path / "net.pt"))
    with pytest.raises(xpuc.XpucError, match=r"aten\.binomial .* helpers\.py:3"):
        xpuc.compile(tmp_path / "net.pt", inputs=["3x3"], mode="saved")


def test_no_hint_asks_for_an_edit_to_a_file_whose_source_is_elsewhere(tmp_path):
    scope = {"torch": torch}
    source = "class Net(torch.nn.Module):\n def forward(self, x):\n  return torch.binomial(x, x)"
    exec(compile(source, "/elsewhere/net.py", "exec"), scope)
    torch.export.save(torch.export.export(scope["Net"](), (X,)), tmp_path / "net.pt2")
    with pytest.raises(xpuc.XpucError, match=r"net\.py:3 in Net\.forward.*\nhint: if you have the model as"):
        xpuc.compile(tmp_path / "net.pt2")
