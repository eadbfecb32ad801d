"""On a step with every kind of state: moments, statistics, a loss scale and a random generator."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import xpuc
from tests.helpers.level_zero import ROOT
from xpuc.format.safetensors import read_tensors, write_tensors
from xpuc.pipelines.training.model import write_checkpoint

X = np.random.default_rng(0).standard_normal((16, 6), np.float32)
Y = np.arange(16) % 3

KILLED_WHILE_SAVING = """
import os, signal, sys
sys.modules.update(torch=None, torch_mlir=None)
import numpy as np, xpuc

step = xpuc.load_compiled("train.xpu", device="cpu")
step.load_checkpoint("saved")
print(step(np.load("x.npy"), np.load("y.npy")).tobytes().hex(), flush=True)
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
step.save_checkpoint("saved")
"""


@pytest.fixture(scope="module")
def artifact():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3))
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    return xpuc.compile_training(
        model, nn.CrossEntropyLoss(), optimizer, X, Y, targets=["cpu"], precision="fp16"
    )


@pytest.fixture
def step(artifact):
    with xpuc.load_compiled(artifact, device="cpu", seed=1) as step:
        yield step


def losses(step, count, **options):
    return [float(step(X, Y, **options)) for _ in range(count)]


@pytest.mark.slow
def test_masks_are_fresh_and_follow_the_seed(artifact, step):
    first = losses(step, 3, lr=0)
    assert len(set(first)) == 3
    step.reset()
    assert losses(step, 3, lr=0) == first
    with xpuc.load_compiled(artifact, device="cpu", seed=2) as other:
        assert losses(other, 3, lr=0) != first
    assert np.array_equal(step.evaluate(X), step.evaluate(X))


def test_fp16_skips_an_overflow_and_keeps_wide_weights(step):
    before = step.state_dict()["3.weight"]
    step(X * np.float32(np.inf), Y)
    assert step.loss_scale == 2**15 and np.array_equal(step.state_dict()["3.weight"], before)
    step.reset()
    frozen = step.state_dict()["0.weight"]
    assert not np.array_equal(frozen.astype(np.float16), frozen)
    first, *_, last = losses(step, 40)
    weight = step.state_dict()["3.weight"]
    assert last < 0.8 * first and not np.array_equal(weight.astype(np.float16), weight)


def test_the_variance_of_one_sample_is_refused_as_in_eager(step):
    with pytest.raises(xpuc.XpucError, match="more than 1 value per channel"):
        step(X[:1], Y[:1])
    assert step.evaluate(X[:1]).shape == (1, 3)


def test_a_rate_given_by_position_is_explained(step):
    with pytest.raises(xpuc.XpucError, match=r"takes 2 arguments by position .* got 3\nhint: .*lr=1e-3"):
        step(X, Y, 1e-3)


def test_resuming_continues_bit_for_bit(artifact, step, tmp_path):
    losses(step, 3)
    step(X * np.float32(np.inf), Y)
    step.save_checkpoint(tmp_path / "saved")
    scale, wanted = step.loss_scale, losses(step, 4)
    assert scale < 2**16
    others = {name: each * 2 for name, each in step.state_dict().items()}
    with xpuc.load_compiled(artifact, device="cpu", weights=others) as resumed:
        resumed.load_checkpoint(tmp_path / "saved")
        assert resumed.loss_scale == scale and losses(resumed, 4) == wanted
        np.testing.assert_equal(resumed.state_dict(), step.state_dict())
    xpuc.load_compiled(artifact, device="cpu", weights=tmp_path / "saved").close()


def test_a_process_without_torch_resumes_and_is_killed_while_saving(artifact, step, tmp_path):
    artifact.save(tmp_path / "train.xpu")
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    losses(step, 2)
    step.save_checkpoint(tmp_path / "saved")
    saved = (tmp_path / "saved").read_bytes()
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{KILLED_WHILE_SAVING}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == -9, done.stderr
    assert done.stdout.strip() == step(X, Y).tobytes().hex()
    assert (tmp_path / "saved").read_bytes() == saved


def rewrite(path, arrays, metadata):
    with path.open("wb") as file:
        write_tensors(file, arrays, metadata)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path, arrays, notes: None, "does not exist"),
        (lambda path, arrays, notes: path.write_bytes(b"PK" * 9), "not a whole safetensors file"),
        (lambda path, arrays, notes: rewrite(path, arrays, {}), "was not written by save_checkpoint"),
        (
            lambda path, arrays, notes: rewrite(path, arrays, notes | {"xpuc.checkpoint_version": "2"}),
            "format 2",
        ),
        (lambda path, arrays, notes: rewrite(path, arrays | {"3.bias": X[0, :3]}, notes), "is damaged"),
        (
            lambda path, arrays, notes: write_checkpoint(path, "AdamW", arrays),
            "with AdamW, and this step has Adam",
        ),
        (
            lambda path, arrays, notes: write_checkpoint(path, "Adam", arrays | {"3.bias": X[0]}),
            r"of another model.*\n  3.bias has shape \[6\] instead of \[3\]",
        ),
        (
            lambda path, arrays, notes: write_checkpoint(path, "Adam", arrays | {"4.bias": X[0]}),
            r"of another model.*\n  this step has no 4.bias",
        ),
    ],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(step, tmp_path, spoil, message):
    step.save_checkpoint(tmp_path / "good")
    spoil(tmp_path / "bad", *read_tensors(tmp_path / "good"))
    step(X, Y)
    before = step.state_dict()
    with pytest.raises(xpuc.XpucError, match=message):
        step.load_checkpoint(tmp_path / "bad")
    np.testing.assert_equal(step.state_dict(), before)
