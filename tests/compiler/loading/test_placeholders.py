"""NumPy arrays, paths and dates in a module that is loaded without trust."""

import argparse
import datetime
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import xpuc
from xpuc.compiler.loading.load import load_model

X = torch.ones(3)
USES = {
    "nothing": lambda held, x: x + 1,
    "array": lambda held, x: (
        x * torch.from_numpy(held["scale"]) if isinstance(held["scale"], np.ndarray) else x
    ),
    "truth": lambda held, x: x + 1 if held else x,
    "text": lambda held, x: x + 1 if "large" in f"{held}" else x,
    "equality": lambda held, x: x + 1 if held == Path("large") else x,
    "member": lambda held, x: x + len(held.name) if isinstance(held, Path) else x,
    "item": lambda held, x: x + held[0],
    "state": lambda held, x: x * held.defaults["lr"],
}


class Holder(nn.Module):
    def __init__(self, held=None, use="nothing"):
        super().__init__()
        self.held, self.use = held, use

    def forward(self, x):
        return USES[self.use](self.held, x)


def compiled(model):
    torch.save(model, "model.pt")
    return xpuc.compile("model.pt", (X,), factory=Holder, targets=["cpu"])


@pytest.fixture(autouse=True)
def _picklable(monkeypatch):
    monkeypatch.setattr(Holder, "__module__", "__main__")
    monkeypatch.setattr("__main__.Holder", Holder, raising=False)


@pytest.mark.parametrize("protocol", [2, 4])
def test_numpy_values_are_what_pickle_gives(protocol):
    table = np.arange(6.0).reshape(2, 3)
    arrays = [table, table.T, table.astype(">i2"), table > 2, np.array(1j), np.array(["cat", "dog"]), table]
    model = nn.Identity()
    model.held = {np.int64(1): (arrays,), "options": argparse.Namespace(dtype=np.dtype("f2"))}
    model.empty = np.zeros((0, 2))
    torch.save(model, "model.pt", pickle_protocol=protocol)
    loaded = load_model("model.pt").model
    (found,) = loaded.held[1]
    for one, other in zip(found, pickle.loads(pickle.dumps(arrays, protocol)), strict=True):
        np.testing.assert_array_equal(one, other)
        assert one.dtype.name == other.dtype.name and one.flags.writeable
    assert found[0] is found[-1] and loaded.empty.shape == (0, 2)
    assert loaded.held["options"].dtype == np.float16


def test_a_model_uses_its_array_and_ignores_the_rest():
    held = {"scale": np.float32([1, 2, 3]), "out": Path("runs"), "date": datetime.datetime(2024, 1, 1)}
    model = Holder(held, "array")
    model.path, model.objects, model.records = Path("a"), np.array([None]), np.zeros(2, "i4,f4")
    model.optimizer = torch.optim.SGD([X.clone()])
    with xpuc.load_compiled(compiled(model), "cpu") as run:
        assert run(X).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("held", "use", "name"),
    [
        (datetime.timedelta(0), "truth", "datetime.timedelta"),
        (Path("large"), "text", "pathlib"),
        (Path("large"), "equality", "pathlib"),
        (Path("large"), "member", "pathlib"),
        (np.array([1, None]), "item", "numpy.ndarray"),
        (torch.optim.SGD([X.clone()]), "state", "torch.optim.sgd.SGD"),
    ],
)
def test_using_what_was_not_built_asks_for_trust(held, use, name):
    with pytest.raises(xpuc.XpucError, match=rf"model.pt holds a {name}.* that the model uses") as caught:
        compiled(Holder(held, use))
    assert "--trust" in caught.value.hint
