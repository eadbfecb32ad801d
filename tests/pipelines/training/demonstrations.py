"""Whole networks, which take minutes: `make training`."""

import copy
import os
import sys

import numpy as np
import pytest
import torch
from torch import nn

import xpuc
from benchmarks.training_models import mlp, resnet18, resnet152
from tests.helpers.eager import assert_matches_eager, assert_valid, load
from tests.helpers.training import eager_step, torchrun
from tests.pipelines.training import networks
from xpuc.format.safetensors import read_tensors
from xpuc.format.weights import digest_of
from xpuc.torch.distributed import DataParallel

LOSS = nn.CrossEntropyLoss()


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """PyTorch's idle threads would spin while the device's work."""
    torch.manual_seed(0)
    torch.set_num_threads(1)


def test_digits():
    from sklearn.datasets import load_digits
    from sklearn.model_selection import KFold

    digits, start = load_digits(), mlp()
    x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    artifact = xpuc.compile_training(
        start, LOSS, torch.optim.Adam(start.parameters()), x[:32], y[:32], targets=["dg2"]
    )
    assert_valid(artifact)
    with load(artifact, "dg2") as step:
        for fold, (train, test) in enumerate(KFold(5, shuffle=True, random_state=0).split(x)):
            step.reset()
            model, gaps = copy.deepcopy(start), []
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(8):
                for rows in torch.tensor(train)[torch.randperm(len(train))].split(32):
                    wanted = eager_step(model, LOSS, optimizer, x[rows], y[rows])
                    gaps.append(abs(float(step(x[rows], y[rows]) - wanted)))
            ours, theirs = (
                (run(x[test]).argmax(1) == y[test]).float().mean() for run in (step.evaluate, model)
            )
            print(
                f"\nfold {fold} on {step.device}: the first 100 losses are within {max(gaps[:100]):.1e}; "
                f"accuracy {ours:.1%}, and {theirs:.1%} in eager"
            )
            assert max(gaps[:100]) < 1e-3 and abs(ours - theirs) <= 0.01 and ours > 0.9


def classifier():
    return resnet18(10), LOSS, torch.randn(4, 3, 64, 64), torch.randint(10, (4,))


@pytest.mark.parametrize(
    ("network", "target"),
    [(networks.detector, "intel-gpu"), (networks.transformer, "vulkan"), (classifier, "cpu")],
    ids=["detector", "transformer", "resnet18"],
)
def test_gradients(network, target, tmp_path):
    model, loss_fn, x, y = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)
    artifact = xpuc.compile_training(model, loss_fn, optimizer, x, y, targets=[target])
    assert_valid(artifact)
    with load(artifact, target) as step:
        losses = [float(step(x, y))]
        step.save_checkpoint(tmp_path / "first")
        losses += [float(step(x, y)) for _ in range(9)]
        result, trained = step.evaluate(x), step.state_dict()

    assert losses[0] == pytest.approx(float(eager_step(model, loss_fn, optimizer, x, y)), rel=1e-5)
    # After one step, the momentum is the gradient.
    state = read_tensors(tmp_path / "first").tensors
    errors = {
        name: np.linalg.norm(state[f"xpuc:momentum_buffer.{name}"] - each.grad.numpy())
        / float(each.grad.norm())
        for name, each in model.named_parameters()
    }
    worst = max(errors, key=errors.get)
    print(
        f"\nthe gradients are within {errors[worst]:.1e} ({worst}); loss {losses[0]:.3f} to {losses[-1]:.3f}"
    )
    assert all(error < 1e-3 for error in errors.values()) and losses[-1] < losses[0]
    model.load_state_dict({name: torch.as_tensor(each) for name, each in trained.items()})
    torch.testing.assert_close(result, model.eval()(x), rtol=1e-3, atol=1e-3)


def test_bicubic_gradient():
    backward = torch.ops.aten.upsample_bicubic2d_backward
    grad = torch.randn(2, 3, 8, 7)
    assert_matches_eager(lambda grad: backward(grad, [8, 7], [2, 3, 4, 5], True), grad, targets=["cpu"])


def test_resnet152(tmp_path):
    model, x, y = resnet152(100), torch.randn(2, 3, 64, 64), torch.randint(100, (2,))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    artifact = xpuc.compile_training(model, LOSS, optimizer, x, y, {}, targets=["cpu"], data_parallel=True)
    artifact.save(tmp_path / "resnet152.xpu")
    lines = [line.split() for line in torchrun(__file__, tmp_path / "resnet152.xpu").splitlines()]
    print("", *map(" ".join, lines), sep="\n")
    (first, second) = sorted(lines)
    assert (first[1], second[1]) == ("0", "1") and first[2:] == second[2:]


def run_rank(path):
    with DataParallel(path, device="cpu") as step:
        random, before = np.random.default_rng(step.rank), step.state_dict()
        batches = [
            (random.standard_normal((2, 3, 64, 64), np.float32), random.integers(100, size=2))
            for _ in range(2)
        ]
        losses, after = [float(step(*batch)) for batch in batches], step.state_dict()
        assert all(np.isfinite(each).all() for each in after.values())
        assert not any(np.array_equal(before[name], after[name]) for name in after if after[name].ndim > 1)
        os.write(1, f"rank {step.rank} has losses {losses} and weights {digest_of(after)[:16]}\n".encode())


if __name__ == "__main__":
    run_rank(sys.argv[1])
