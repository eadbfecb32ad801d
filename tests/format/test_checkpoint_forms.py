"""`weights=` from shards, and `--weights` from a file of PyTorch's."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import xpuc
from tests.format.fuzz.mutations import fuzzed, spoiled_json
from xpuc import XpucError
from xpuc.format.weights import open_checkpoint

STATE = {"weight": torch.arange(6.0).view(2, 3), "bias": torch.ones(2)}
X, WANTED = np.ones((1, 3), np.float32), [[4, 13]]
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def artifact():
    return xpuc.compile(torch.nn.Linear(3, 2), (torch.from_numpy(X),), targets=["cpu"])


def shards(folder, **places):
    folder.mkdir(parents=True, exist_ok=True)
    for name, each in STATE.items():
        save_file({name: each}, folder / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in STATE} | places}
    (folder / INDEX).write_text(json.dumps(index), "utf-8-sig")
    return folder


def test_weights_may_be_a_folder_or_an_index(artifact, tmp_path):
    save_file(STATE, tmp_path / "model.safetensors")
    cached, blobs = shards(tmp_path / "hub/snapshots/0abc"), tmp_path / "hub/blobs"
    blobs.mkdir()
    for number, file in enumerate(list(cached.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    for weights in (tmp_path, shards(tmp_path / "a [b]"), tmp_path / "a [b]" / INDEX, cached, cached / INDEX):
        with xpuc.load_compiled(artifact, "cpu", weights=weights) as model:
            np.testing.assert_array_equal(model(X), WANTED)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("../outside.safetensors", "not inside it"),
        ("{}/outside.safetensors", "not inside it"),
        ("link", "leads out of its folder"),
        ("gone", "is missing"),
        ("pointer", "Git LFS pointer"),
        ("cut", "not a whole safetensors file"),
        ("weight.safetensors", "the shards lack tensors .*: bias"),
    ],
)
def test_a_bad_shard_is_refused(artifact, tmp_path, name, cause):
    folder = shards(tmp_path / "model", bias=name.format(tmp_path))
    save_file(STATE, outside := tmp_path / "outside.safetensors")
    (folder / "link").symlink_to(outside)
    (folder / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    (folder / "cut").write_bytes(outside.read_bytes()[:-1])
    with pytest.raises(XpucError, match=cause):
        xpuc.load_compiled(artifact, "cpu", weights=folder)


@fuzzed
@given(data=st.data())
def test_a_spoiled_index_opens_or_is_refused(tmp_path, data):
    index = shards(tmp_path) / INDEX
    index.write_bytes(data.draw(spoiled_json(index.read_bytes())))
    with contextlib.suppress(XpucError):
        assert open_checkpoint(index).keys() <= STATE.keys()


@pytest.fixture
def run(cli, artifact):
    artifact.save("model.xpu")
    np.save("x.npy", X)
    return lambda status=0: cli("run model.xpu x.npy -o y.npy --device cpu --weights w.pt", status)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "content",
    [STATE, {"epoch": 3, "loss": torch.ones(()), "model": {f"module.{k}": v for k, v in STATE.items()}}],
)
def test_a_command_takes_a_state_dict(run, content, is_zip):
    torch.save(content, "w.pt", _use_new_zipfile_serialization=is_zip)
    run()
    np.testing.assert_array_equal(np.load("y.npy"), WANTED)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({**STATE, "extra": MakesAFolder()}, "could run code\nhint: save the weights by themselves"),
        ({"first": STATE, "second": STATE}, "several state dicts"),
        ({**STATE, "bias": torch.ones(()).expand(2**50)}, "bias has shape"),
        ([1], "holds no state dict"),
    ],
)
def test_a_bad_state_dict_is_refused(run, content, cause):
    torch.save(content, "w.pt")
    assert cause in run(status=1).output
    assert not Path("ran").exists()
