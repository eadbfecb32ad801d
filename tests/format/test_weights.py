"""Weights that live outside the artifact."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_array_equal

from tests.runtime.models import affine
from xpuc import Artifact, XpucError, load_compiled

pytestmark = pytest.mark.usefixtures("machine")

X = np.arange(4, dtype="f4")


def checkpoint(**changes):
    tensors = {
        "bias": torch.ones(4),
        "narrow": torch.full((2, 3), 1.001),
        "steps": torch.tensor(1),
        **changes,
    }
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def test_weights_beside_the_artifact_are_found(tmp_path):
    affine().save(tmp_path / "model.xpu", external_weights=True)
    assert list(Artifact.load(tmp_path / "model.xpu").weights) == ["offset"]
    assert set(safetensors.torch.load_file(tmp_path / "model.xpu.safetensors")) == {"bias", "narrow", "steps"}
    assert_array_equal(load_compiled(tmp_path / "model.xpu")(X), 2 * X + 10)


def test_weights_beside_the_artifact_can_be_brought_inside(tmp_path):
    affine().save(tmp_path / "whole.xpu")
    affine().save(tmp_path / "model.xpu", external_weights=True)
    Artifact.load(tmp_path / "model.xpu").save(tmp_path / "model.xpu")
    assert (tmp_path / "model.xpu").read_bytes() == (tmp_path / "whole.xpu").read_bytes()


def test_the_weights_of_another_save_are_refused_unless_asked_for(tmp_path):
    path, beside = tmp_path / "model.xpu", tmp_path / "model.xpu.safetensors"
    first = affine()
    first.save(path, external_weights=True)
    saved = path.read_bytes(), beside.read_bytes()
    affine().save(path, external_weights=True)
    assert (path.read_bytes(), beside.read_bytes()) == saved

    replace(first, weights={**first.weights, "bias": np.ones(4, "f4")}).save(path, external_weights=True)
    path.write_bytes(saved[0])
    with pytest.raises(XpucError, match=r"model\.xpu\.safetensors holds other weights"):
        load_compiled(path)
    with pytest.raises(XpucError, match="holds other weights"):
        Artifact.load(path).save(tmp_path / "whole.xpu")
    assert_array_equal(load_compiled(path, weights=beside)(X), X + 11)


def test_a_checkpoint_without_the_mark_may_lie_beside_the_artifact(tmp_path):
    affine().save(tmp_path / "model.xpu", external_weights=True)
    safetensors.torch.save_file(checkpoint(), tmp_path / "model.xpu.safetensors", metadata={"format": "pt"})
    assert_array_equal(load_compiled(tmp_path / "model.xpu")(X), X + 11)


def test_a_program_alone_asks_for_its_weights(tmp_path):
    affine().save(tmp_path / "model.xpu", external_weights=True)
    (tmp_path / "model.xpu.safetensors").unlink()
    with pytest.raises(XpucError, match=r"model\.xpu\.safetensors does not exist"):
        load_compiled(tmp_path / "model.xpu")
    assert_array_equal(load_compiled(tmp_path / "model.xpu", weights=checkpoint())(X), X + 11)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"bias": torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16))},
        {"bias": np.ones(8, ">f4")[::2]},
        {"bias": None, "head.bias": torch.ones(4)},
        {"head.bias": torch.ones(4), "unrelated": "anything"},
    ],
)
def test_given_weights_replace_the_stored_ones(changes):
    run = load_compiled(affine(), weights=checkpoint(**changes))
    assert_array_equal(run(X), X + 11)
    assert_array_equal(run.state_dict()["narrow"], np.ones((2, 3), "f4"), strict=True)


def test_weights_come_from_a_safetensors_file(tmp_path):
    path = tmp_path / "tuned.safetensors"
    tensors = checkpoint(unrelated=torch.zeros(2, dtype=torch.float8_e4m3fn))
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    assert_array_equal(load_compiled(affine(), weights=str(path))(X), X + 11)

    for content in (path.read_bytes()[:-5], b"", b"<!DOCTYPE html>"):
        path.write_bytes(content)
        with pytest.raises(XpucError, match="not a whole safetensors file"):
            load_compiled(affine(), weights=path)


def test_every_weight_that_does_not_fit_is_listed(machine):
    weights = checkpoint(bias=torch.ones(5), narrow=None, steps=torch.tensor(0.5), narow=torch.ones(2, 3))
    with pytest.raises(XpucError) as error:
        load_compiled(affine(), weights=weights)
    assert error.value.message.splitlines() == [
        "the given weights do not fit the model",
        "  bias has shape [5] instead of [4]",
        "  steps is float32 instead of int64",
        "  1 weight missing: narrow",
        "  1 name not in the model: narow",
    ]
    assert not machine.opened


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (checkpoint(**{"head.bias": torch.zeros(4)}), "tied in the model, but differ"),
        (checkpoint(bias=np.full(4, 1e300)), "too large for float32"),
        (torch.nn.ReLU(), "weights cannot be of type ReLU"),
    ],
)
def test_weights_that_would_be_silently_wrong_are_refused(weights, message):
    with pytest.raises(XpucError, match=message):
        load_compiled(affine(), weights=weights)
