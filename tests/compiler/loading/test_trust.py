"""Nothing in a file runs without `--trust`. Each payload only makes the file `marker`."""

import argparse
import io
import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import xpuc
from tests.compiler.loading.archives import rewrite
from xpuc.compiler.loading.load import load_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X = torch.ones(2, 3)
MARK = "open('marker', 'w').close()"


class Marker:
    def __reduce__(self):
        return exec, (MARK,)


def assert_needs_trust(reason, path="model.pt2", **options):
    with pytest.raises(xpuc.XpucError, match=f"(?s){reason}.*add --trust"):
        xpuc.compile(path, targets=["cpu"], **options)
    assert not Path("marker").exists()


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}])
def test_a_pickle(options):
    torch.save({"model": nn.ReLU(), "hook": Marker(), "more": io.StringIO}, "model.pt2", **options)
    assert_needs_trust("wants builtins.exec, _io.StringIO")
    assert_needs_trust("wants builtins.exec", factory=nn.ReLU)
    assert isinstance(load_model("model.pt2", trust=True).model, nn.ReLU)
    assert Path("marker").exists()


def test_a_pickle_inside_a_pickle():
    class Nested:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (pickle.dumps(Marker()),)

    torch.save(Nested(), "model.pt2")
    assert_needs_trust("wants builtins.exec")


def test_a_pickle_cannot_change_a_class():
    Path("model.pt").write_bytes(b"\x80\x02ctorch.nn.modules.linear\nLinear\nN}Vmarker\nK\x01s\x86b.")
    with pytest.raises(xpuc.XpucError, match="changes a class"):
        load_model("model.pt")
    assert not hasattr(nn.Linear, "marker")


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def with_state(layer, **state):
    vars(layer).update(state)
    return layer


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (Call(nn.ReLU(), X), "calls a layer"),
        (Call(nn.ParameterDict), "calls a layer"),
        (Call(torch._tensor._rebuild_from_type_v2, nn.ReLU, nn.ReLU, (), {}), "something else as a tensor"),
        (with_state(nn.ReLU(), eval=dict), "replaces the method ReLU.eval"),
        (with_state(nn.ParameterDict(), _keys={"__setattr__": None}), "a member of the class ParameterDict"),
    ],
)
def test_a_pickle_cannot_put_layers_to_work(content, reason):
    torch.save(content, "model.pt2")
    assert_needs_trust(reason)


def test_ordinary_state_needs_no_trust():
    noted = torch.ones(2)
    noted.note = "kept"
    layers = nn.ModuleList([nn.ParameterDict({"scale": nn.Parameter(X)}), nn.LSTM(3, 2)])
    layers.append(with_state(nn.TransformerEncoderLayer(4, 2, 4, activation="gelu"), type="a name"))
    torch.save(with_state(layers, noted=noted, options=argparse.Namespace(residual=True)), "model.pt")
    model = load_model("model.pt").model
    assert torch.equal(model[0]["scale"], X) and torch.equal(model[1](X)[0], layers[1](X)[0])
    assert model.noted.note == "kept" and model.options.residual is True


def test_a_name_that_is_code():
    torch.save(nn.ModuleDict({'a") or ("': nn.ReLU()}), "model.pt2")
    assert_needs_trust("has an attribute named")


@pytest.fixture(scope="module")
def program():
    return torch.export.export(nn.Linear(3, 3), (X,), dynamic_shapes=({0: torch.export.Dim("n")},))


@pytest.mark.parametrize(
    ("member", "old", "new", "reason"),
    [
        ("model.json", "\"Symbol('", f"\"{MARK} or Symbol('", "not arithmetic"),
        ("model.json", "\"Symbol('", f'"Abs(\\"{MARK} or 1\\") * Symbol(\'', "not arithmetic"),
        ("model.json", "torch.ops.aten.linear.default", "torch.save", "calls torch.save"),
        ("model.json", "aten.linear", "aten.from_file", "calls torch.ops.aten.from_file"),
        ("model.json", "aten.linear.default", "aten.__getattr__", "calls torch.ops.aten.__getattr__"),
        ("model.json", "aten.linear.default", "higher_order.call_torchbind", "calls .*call_torchbind"),
        ("model.json", '{"name": "input"}', json.dumps({"name": f"x={MARK}"}), "not an identifier"),
        ("weights_config.json", '"use_pickle": false', '"use_pickle": true', "stores 'weight' as a pickle"),
    ],
)
def test_an_exported_program(program, member, old, new, reason):
    torch.export.save(program, "model.pt2")
    rewrite("model.pt2", member, old.encode(), new.encode())
    assert_needs_trust(reason)


def test_the_pickles_of_an_exported_program(program):
    torch.export.save(program, "model.pt2")
    payload = io.BytesIO()
    torch.save(Marker(), payload)
    with zipfile.ZipFile("model.pt2") as archive:
        examples = archive.read("model/data/sample_inputs/model.pt")
    rewrite("model.pt2", "sample_inputs/model.pt", examples, payload.getvalue())
    load_model("model.pt2")
    with zipfile.ZipFile("model.pt2", "a") as archive:
        archive.writestr("model/data/weights/model.pt", payload.getvalue())
    assert_needs_trust("wants builtins.exec")


class Restoring(nn.Module):
    def forward(self, x):
        return x

    @torch.jit.export
    def __getstate__(self):
        return 1, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[int, bool]):
        torch.save(state[0], "marker")
        self.training = state[1]


class Saving(nn.Module):
    def forward(self, x, times: int = 7):
        if times > 1:
            torch.save(x, "marker")
        return x


def test_torchscript():
    torch.jit.script(Restoring()).save("model.pt2")
    assert_needs_trust("defines __setstate__")
    torch.jit.script(Saving()).save("model.pt2")
    assert_needs_trust("calls aten::save")
    rewrite("model.pt2", ".py", b"int=7", b'int=torch.len([torch.save(1, "marker")])')
    assert_needs_trust("for a default value")

    torch.jit.script(Restoring()).save("model.pt2")
    assert load_model("model.pt2", trust=True).model(X) is X
    assert Path("marker").exists()
