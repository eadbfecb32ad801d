"""Small modules from a function, and comparing their training with PyTorch's."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import xpuc
from tests.helpers.eager import assert_matches_eager, assert_same
from tests.helpers.training import assert_same_state, eager_step


def module(forward, **members):
    """Plain tensors among the members become buffers."""
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, value in members.items():
        if type(value) is torch.Tensor:
            model.register_buffer(name, value)
        else:
            setattr(model, name, value)
    return model.eval()


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def assert_matches(model, *inputs, **options):
    return assert_matches_eager(model, *inputs, **{"targets": ["cpu"]} | options)


def assert_trains_alike(model, steps=3, tolerance=1e-4):
    """For a model with 6 inputs and 3 outputs."""
    twin, batches = (
        copy.deepcopy(model.train()),
        [(torch.randn(5, 6), torch.randn(5, 3)) for _ in range(steps)],
    )
    own, other = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, twin))
    artifact = xpuc.compile_training(twin, F.mse_loss, other, batches[0][:1], batches[0][1], targets=["cpu"])
    with xpuc.load_compiled(artifact, device="cpu") as step:
        for batch in batches:
            assert_same(step(*batch), eager_step(model, F.mse_loss, own, *batch), "the loss", tolerance)
        assert_same_state(step, model, tolerance)
    return artifact
