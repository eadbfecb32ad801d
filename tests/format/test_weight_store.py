"""Weights do not follow later changes to the arrays or the files that they came from."""

import errno
import os
import pickle
import shutil
import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal, assert_equal
from safetensors.numpy import save_file

import xpuc
from tests.runtime.models import accumulator, affine, dynamic_echo
from xpuc import Artifact, XpucError, load_compiled
from xpuc.format import weight_store
from xpuc.format.manifest import Weight
from xpuc.support import files, open_files

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"
IDS = np.array([0, 1])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["small", "large", "large and old"])
def is_large(request, monkeypatch):
    """Large weights stay in files. The times of a file that was not written just now are trusted."""
    if request.param != "small":
        monkeypatch.setattr(weight_store, "MOST_IN_MEMORY", 0)
    if request.param == "large and old":
        monkeypatch.setattr(open_files, "CLOCK_TICK_NS", -(10**18))
    return request.param != "small"


def shifted(artifact):
    return replace(artifact, weights={name: each + 1 for name, each in artifact.weights.items()})


def load_from(source, artifact):
    """The model, the file that its weights are in, and a file like that with other weights."""
    for name, each in ("live", artifact), ("next", shifted(artifact)):
        each.save(name, external_weights=source == "external")
        if source == "given":
            save_file({key: array.copy() for key, array in each.weights.items()}, f"{name}.safetensors")
    suffix = "" if source == "artifact" else ".safetensors"
    os.utime(f"live{suffix}", (0, 0))
    weights = "live.safetensors" if source == "given" else None
    return load_compiled("live", weights=weights), Path(f"live{suffix}"), Path(f"next{suffix}")


SOURCES = pytest.mark.parametrize("source", ["artifact", "external", "given"])
OVERWRITES = pytest.mark.parametrize("overwrite", [shutil.copyfile, lambda _, path: path.write_bytes(b"")])


@SOURCES
@OVERWRITES
def test_reset_outlasts_an_overwritten_file(machine, is_large, source, overwrite):
    run, live, other = load_from(source, accumulator())
    first = run(IDS)
    overwrite(other, live)
    run.reset()
    assert_equal(run(IDS), first)


@SOURCES
@OVERWRITES
def test_a_weight_that_only_the_file_had_is_right_or_refused(machine, is_large, source, overwrite):
    run, live, other = load_from(source, affine())
    before = run.state_dict()
    overwrite(other, live)
    if is_large:
        with pytest.raises(XpucError, match="was overwritten while it was in use"):
            run.state_dict()
    else:
        assert_equal(run.state_dict(), before)
    assert run(np.zeros(4, "f4")).tolist() == [10, 11, 12, 13]


@SOURCES
def test_a_file_may_be_touched_rewritten_alike_or_renamed_over(machine, is_large, source):
    run, live, other = load_from(source, affine())
    before = run.state_dict()
    live.write_bytes(live.read_bytes())
    files.replace(other, live)
    assert_equal(run.state_dict(), before)


def test_a_checkpoint_loads_after_the_artifact_was_overwritten(is_large):
    path, checkpoint = (Path(shutil.copy(RELEASED / f"training.{end}", ".")) for end in ("xpu", "checkpoint"))
    with load_compiled(path, "cpu") as step:
        path.write_bytes(b"")
        step.load_checkpoint(checkpoint)
        before = step.state_dict()
        checkpoint.write_bytes(b"")
        step.reset()
        assert_equal(step.state_dict(), before)


def test_a_loaded_artifact_takes_no_weights_that_came_later(machine):
    affine().save("model", external_weights=True)
    artifact = Artifact.load("model")
    save_file({name: each.copy() for name, each in shifted(affine()).weights.items()}, "model.safetensors")
    with pytest.raises(XpucError, match="holds other weights"):
        load_compiled(artifact)


@pytest.mark.parametrize("make", [affine, accumulator])
def test_given_arrays_may_change_after_loading(machine, is_large, make):
    weights = {name: each.copy() for name, each in make().weights.items()}
    run = load_compiled(make(), weights=weights)
    for each in weights.values():
        each += 1
    run.reset()
    assert_equal(run.state_dict(), load_compiled(make()).state_dict())


def test_a_model_may_train_on_after_it_was_compiled():
    model, x = torch.nn.Linear(16, 16).requires_grad_(False), torch.ones(4, 16)
    before, want = {name: each.numpy().copy() for name, each in model.state_dict().items()}, model(x)
    artifact = xpuc.compile(model, (x,), targets=["cpu"])
    model.weight.add_(1)
    with load_compiled(artifact, "cpu") as run:
        torch.testing.assert_close(run(x), want)
        assert_equal(run.state_dict(), before)


def test_large_weights_take_the_memory_of_one_at_a_time(machine, monkeypatch):
    monkeypatch.setattr(weight_store, "MOST_IN_MEMORY", 2**20)
    monkeypatch.setattr(open_files, "_MOST_THREADS", 1)
    arrays = {f"w{i}": np.full((512, 512), i, "f4").T for i in range(16)}
    weights = tuple(Weight(name, "float32", (512, 512), "float32") for name in arrays)
    empty = dynamic_echo()
    tracemalloc.start()
    artifact = replace(empty, manifest=replace(empty.manifest, weights=weights), weights=arrays)
    artifact.save("whole")
    artifact.save("pair", external_weights=True)
    models = [load_compiled("whole"), load_compiled("pair"), load_compiled("whole", weights=arrays)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * 2**20
    for model in models:
        assert_equal(model.state_dict(), arrays)


def test_weights_are_copied_where_no_temporary_file_can_be_written(is_large, monkeypatch):
    def fail():
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", fail)
    weights = {name: each.copy() for name, each in affine().weights.items()}
    artifact = replace(affine(), weights=weights)
    weights["bias"] += 1
    assert_array_equal(artifact.weights["bias"], [0, 1, 2, 3])


def test_an_artifact_can_be_sent_to_another_process(is_large):
    affine().save("model")
    sent = pickle.dumps(Artifact.load("model"))
    assert_equal(dict(pickle.loads(sent).weights), dict(affine().weights))
