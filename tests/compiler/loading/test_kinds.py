"""Each kind of file, from saving it to the right numbers."""

import argparse
import io
import pickle
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import xpuc
from tests.compiler.loading.archives import rewrite
from tests.helpers.eager import assert_same
from xpuc.compiler.loading.load import load_model
from xpuc.support.errors import warn_once

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)
X = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))
SCRIPT = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 2, 3)
        self.drop = torch.nn.Dropout()

    def forward(self, x):
        return self.drop(self.conv(x))
"""


def network():
    """In training mode, with statistics unlike those of any batch."""
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(32, 3))
    model[1].running_mean.fill_(2)
    return model


def assert_runs_as(model, path="model.pt", x=X, **options):
    artifact = xpuc.compile(path, targets=["cpu"], **options)
    assert not any(weight.mutable for weight in artifact.manifest.weights)
    with xpuc.load_compiled(artifact, "cpu") as run:
        assert_same(run(x), model.eval()(x))


def assert_loads_as(model, path="model.pt", **options):
    assert_same(load_model(path, **options).model(X), model.eval()(X))


def from_device(device):
    return mock.patch("torch.serialization.location_tag", return_value=device)


def test_an_exported_program_from_a_gpu_in_training_mode():
    model = network()
    torch.export.save(torch.export.export(model, (X,)), "saved.pt2")
    rewrite("saved.pt2", ".json", b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0')
    assert_runs_as(model, Path("saved.pt2").rename("модель 1.bin"))


def test_dropout_that_was_decomposed_in_training_mode_is_refused():
    program = torch.export.export(nn.Sequential(nn.Dropout2d()), (X,)).run_decompositions()
    torch.export.save(program, "model.pt2")
    with pytest.raises(xpuc.XpucError, match=r"Dropout2d at .* cannot be turned off"):
        load_model("model.pt2", mode="eval")


def test_a_trace_from_a_gpu_in_training_mode_has_its_own_example():
    model = network()
    torch.jit.trace(model, X, check_trace=False).save("model.pt")
    rewrite("model.pt", ".pkl", b"X\x03\0\0\0cpu", b"X\x05\0\0\0xpu:0")
    assert_runs_as(model)


def test_a_script_says_which_flag_it_lacks(cli):
    model = network()
    torch.jit.script(model).save("model.pt")
    assert "--input 1x3x224x224" in cli("compile model.pt", status=1).stderr
    assert_runs_as(model, inputs=["n:1..4,3,6,6"])


SAVERS = {
    "module": torch.save,
    "old format": lambda model, path: torch.save(model, path, _use_new_zipfile_serialization=False),
    "protocol 5": lambda model, path: torch.save(model, path, pickle_protocol=5),
    "plain pickle": lambda model, path: Path(path).write_bytes(pickle.dumps(model)),
    "data parallel": lambda model, path: torch.save(nn.DataParallel(model), path),
    "averaged": lambda model, path: torch.save({"model": network(), "ema": model}, path),
    "checkpoint": lambda model, path: torch.save(
        {
            "ema": None,
            "classifier": model,
            "loss": nn.MSELoss(),
            "optimizer": torch.optim.SGD(model.parameters()),
            "options": argparse.Namespace(out=Path("runs")),
            "best": (np.float64(0.5), np.arange(3)),
        },
        path,
    ),
}


@pytest.mark.parametrize("device", ["cuda:0", "xpu:1"])
@pytest.mark.parametrize("kind", SAVERS)
def test_layers_of_torch_need_no_trust(kind, device):
    model = network()
    with from_device(device):
        SAVERS[kind](model, "model.pt")
    assert_loads_as(model)


def test_a_layer_may_hold_functions_and_numpy_numbers():
    model = nn.Sequential(
        nn.Flatten(np.int64(2)),
        *(nn.TransformerEncoderLayer(36, 2, 4, activation=f) for f in ("relu", "gelu")),
    )
    torch.save(model, "model.pt")
    assert_loads_as(model)


@pytest.fixture
def own_class(monkeypatch):
    """As the script `net.py` has it when it is run."""
    Path("net.py").write_text(SCRIPT)
    scope = {"__name__": "__main__"}
    exec(SCRIPT, scope)
    monkeypatch.setattr("__main__.Net", scope["Net"], raising=False)
    return scope["Net"]


def test_a_half_checkpoint_of_a_projects_own_classes(own_class, monkeypatch):
    model = own_class().half()
    torch.save({"epoch": -1, "model": model, "ema": None}, "model.pt")
    monkeypatch.delattr("__main__.Net")
    for trust in (False, True):
        with pytest.raises(xpuc.XpucError, match=r"(?s)wants .*Net.*--model SCRIPT.py:Net"):
            load_model("model.pt", trust=trust)
    assert_runs_as(model, x=X.half(), inputs=["2x3x6x6"], factory="net.py:Net")

    rewrite("model.pt", "data.pkl", b"c__main__\n", b"cnet\n")
    with pytest.raises(xpuc.XpucError, match=r"(?s)wants net.Net.*--model SCRIPT.py:Net"):
        load_model("model.pt")
    with mock.patch.dict("sys.modules"):
        assert_runs_as(model.float(), inputs=["2x3x6x6:f32"], trust=True)
    rewrite("model.pt", "data.pkl", b"cnet\n", b"cmodels.yolo\n")
    with pytest.raises(xpuc.XpucError, match="wants code that is not here: No module named 'models"):
        load_model("model.pt", trust=True)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model."])
@pytest.mark.parametrize("key", [None, "state_dict", "generator"])
def test_a_state_dict(prefix, key):
    model = network()
    state = {prefix + name: value for name, value in model.state_dict().items()}
    torch.save({key: state, "critic": {"w": X}, "loss": X.sum()} if key else state, "model.pt")
    assert_loads_as(model, factory=network)


def test_state_dicts_that_fit_equally_well_are_not_guessed_between():
    model = network()
    torch.save({"last": model.state_dict(), "best": model.state_dict()}, "model.pt")
    assert_loads_as(model, factory=network)
    torch.save({"last": network().state_dict(), "best": model.state_dict()}, "model.pt")
    with pytest.raises(xpuc.XpucError, match="fit the model equally well: last, best"):
        load_model("model.pt", network)


@pytest.mark.parametrize("factory", ["net:Net", "net.py:Net"])
def test_the_users_code_is_found_in_the_working_directory(factory, own_class):
    model = own_class()
    save_file(model.state_dict(), "weights")
    with pytest.raises(xpuc.XpucError, match=r"(?s)holds a state dict.*add --model"):
        load_model("weights")
    with mock.patch.dict("sys.modules"):
        assert_loads_as(model, "weights", factory=factory)


def test_safetensors_stores_tied_weights_once():
    def tied():
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
        model[1].weight = model[0].weight
        return model

    model = tied()
    save_model(model, "model.pt")
    assert_loads_as(model, factory=tied)


@pytest.mark.parametrize(
    ("change", "factory", "message"),
    [
        ({"conv.bias": None, "head": X}, "net.py:Net", "1 missing key: conv.bias\n  1 unexpected key: head"),
        ({"conv.bias": X[0, 0, 0]}, "net.py:Net", r"conv.bias is \[6\] in the file and \[2\] in the model"),
        ({}, "net.py:Model", "has no 'Model'\nhint: its module classes are Net"),
        ({}, "net.py", "does not name both"),
        ({}, "none.py:Net", "none.py does not exist"),
        ({}, "no_such_module:Net", "No module named 'no_such_module'"),
        ({}, "torch.nn:Linear", "it is called with no arguments"),
        ({}, "builtins:dict", "gave a dict"),
    ],
)
def test_code_that_does_not_fit_the_weights(change, factory, message, own_class):
    state = own_class().state_dict() | change
    torch.save({key: value for key, value in state.items() if value is not None}, "model.pt")
    with pytest.raises(xpuc.XpucError, match=message):
        load_model("model.pt", factory)


def saved(save, content, **options):
    stream = io.BytesIO()
    save(content, stream, **options)
    return stream.getvalue()


def zipped(**members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, text in members.items():
            archive.writestr(f"{name}.json", text)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><title>404</title>", "HTML page"),
        (b"Entry not found", "server's error message"),
        (b'{"error": "gated"}', "server's error message"),
        (b"\x1f\x8b\x08", "is compressed"),
        (bytes(100), "unfinished download"),
        (b"\x08\x08\x12\x07pytorch", "cut short"),
        (b"weights", "is not a model file"),
        (zipped(other=""), "zip archive of something else"),
        (zipped(manifest=""), "already compiled"),
        (zipped(serialized_exported_program=""), "incompatible .* 2.7 or older"),
        (saved(torch.save, {"epoch": 3}), "a dict with the keys epoch, and no module"),
        (saved(torch.save, {"a": nn.ReLU(), "b": nn.Tanh()}), "several modules: a, b"),
        (saved(torch.save, X)[:-30], "cut short"),
        (saved(torch.save, X, _use_new_zipfile_serialization=False)[:-30], "cut short"),
        (saved(torch.save, X, _use_new_zipfile_serialization=False)[:200], "cut short"),
        (b"\x40\0\0\0\0\0\0\0{", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_model_is_named(content, message):
    Path("model.pt").write_bytes(content)
    with pytest.raises(xpuc.XpucError, match=f"^model.pt .*{message}"):
        load_model("model.pt")


def test_a_missing_file_and_a_damaged_program_are_named():
    with pytest.raises(xpuc.XpucError, match=r"does not exist\n.*write hf:owner/name"):
        load_model("owner/name")
    torch.export.save(torch.export.export(nn.Linear(6, 3), (X,)), "model.pt2")
    rewrite("model.pt2", "weights_config.json", b"weight_0", b"weight_9")
    with pytest.raises(xpuc.XpucError, match="may be damaged"):
        load_model("model.pt2")


def test_files_from_another_pytorch_are_named():
    program = torch.export.export(nn.ReLU(), (X,))
    for save, member, old, new in [
        (lambda: torch.save(nn.ReLU(), "model.pt2"), "/version", b"3", b"99"),
        (lambda: torch.export.save(program, "model.pt2"), "model.json", b'"major": 8', b'"major": 99'),
        (lambda: torch.export.save(program, "model.pt2"), "model.json", b"aten.relu", b"aten.future"),
        (lambda: torch.jit.trace(nn.ReLU(), X).save("model.pt2"), ".py", b"torch.relu", b"torch.future"),
    ]:
        save()
        rewrite("model.pt2", member, old, new)
        with pytest.raises(xpuc.XpucError, match="is from a PyTorch that is incompatible"):
            load_model("model.pt2")


def test_a_hint_can_be_pasted_into_a_shell():
    Path("my model").mkdir()
    Path("my model/config.json").write_text("{}")
    save_file({"w": X}, "my model/model.safetensors")
    with pytest.raises(xpuc.XpucError) as caught:
        load_model("my model/model.safetensors")
    assert shlex.split(re.search("`(.*)`", caught.value.hint)[1]) == ["xpuc", "compile", "my model"]


def test_a_checkpoint_of_a_training_step():
    model = network()
    save_file(model.state_dict() | {"xpuc:exp_avg.0.weight": X}, "last.safetensors")
    assert_loads_as(model, "last.safetensors", factory=network)


@pytest.mark.parametrize(("rate", "training"), [(0.5, True), (0.5, False), (0.0, True)])
def test_a_module_that_was_left_in_training_mode_gets_a_warning(rate, training, caplog):
    class Forgetful(nn.Sequential):
        pass

    warn_once.cache_clear()
    xpuc.compile(Forgetful(nn.Dropout(rate)).train(training), (torch.ones(2),), targets=["cpu"])
    assert ("Forgetful is compiled with Dropout in training mode" in caplog.text) == bool(rate and training)


def test_the_kind_of_a_file_is_told_without_torch():
    code = "import sys, xpuc.compiler.loading.kinds; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
