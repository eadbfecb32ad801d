"""A training step in fp16, whose backward pass multiplies on XMX too."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import xpuc
from tests.helpers.eager import assert_same, assert_valid, load
from tests.helpers.training import eager_step
from tests.helpers.xmx import assert_no_spills, listings


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 16, 1, bias=False), nn.Conv2d(16, 24, 3, padding=1, bias=False)
        self.project = nn.Linear(24, 3 * 32, bias=False)

    def forward(self, image):
        tokens = self.conv(self.stem(image)).flatten(2).mT
        heads = self.project(tokens * 4).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(*heads, is_causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["dg2", "bmg"])
def test_every_product_of_a_step_holds_dpas_and_the_gradients_are_right(target):
    model, image, wanted = Attending(), torch.randn(2, 3, 5, 7), torch.randn(2, 2, 35, 16)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), copy.deepcopy(model.state_dict())
    arguments = model, functional.mse_loss, optimizer
    artifact = xpuc.compile_training(*arguments, (image,), wanted, targets=[target], precision="fp16")
    assert_valid(artifact)
    with load(artifact, target) as step:
        assert_same(
            torch.as_tensor(step(image, wanted)), eager_step(*arguments, image, wanted), tolerance=4e-3
        )
        for name, after in step.state_dict().items():
            found, gradient = before[name] - torch.as_tensor(after), before[name] - model.state_dict()[name]
            assert (found - gradient).norm() < 4e-3 * gradient.norm(), name
    texts = listings(artifact, ("GEM", "attention"))
    # Four forward, two for each weight but the first, which needs one, and at least four for attention.
    assert len(texts) >= 4 + 5 + 4 and all("dpas" in text for text in texts)
    assert_no_spills(artifact.manifest.variants[0])
