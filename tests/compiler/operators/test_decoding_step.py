"""What keeps the launches and barriers of a language model's step few."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.helpers.eager import assert_matches_eager


def launches(artifact):
    return artifact.manifest.variants[0].programs["main"].launches


class Residual(nn.Module):
    def __init__(self, rounds=False):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(32, 32), nn.RMSNorm(32), nn.Linear(32, 48)
        self.rounds = rounds
        nn.init.normal_(self.norm.weight)

    def forward(self, x, residual):
        normed = self.norm(self.first(x) + residual)
        normed = normed.bfloat16().float() if self.rounds else normed
        return self.second(normed).roll(1, -1)


@pytest.mark.parametrize(
    ("precision", "size"), [pytest.param(None, 1, marks=pytest.mark.slow), ("fp16", 1e6)]
)
def test_a_gemv_does_not_wait_for_the_norm_before_it(precision, size):
    inputs = torch.randn(1, 1, 32), torch.randn(1, 1, 32) * size
    artifact = assert_matches_eager(Residual(), *inputs, precision=precision, targets=["cpu", "vulkan"])
    assert [each.barrier for each in launches(artifact)[-3:]] == [True, False, True]


def test_a_norm_that_is_rounded_on_purpose_stays_where_it_is():
    assert_matches_eager(Residual(rounds=True), torch.randn(1, 32), torch.randn(1, 32), targets=["cpu"])


class Caches(nn.Module):
    def __init__(self, count):
        super().__init__()
        for number in range(count):
            self.register_buffer(f"cache{number}", torch.randn(2, 600, 16).half())

    def forward(self, x, places):
        for cache in self.buffers():
            cache.index_copy_(1, places + 1, x.half())
            x = attend(x.flip(-1) * 2 + x, cache[:, :100].float(), cache[:, :100].float())
        return x


@pytest.mark.parametrize("precision", [pytest.param(None, marks=pytest.mark.slow), "fp16"])
def test_a_layer_writes_its_cache_and_attends_without_a_copy_or_places_of_its_own(precision):
    def count(layers):
        tokens = Dim("tokens", max=4)
        inputs = torch.randn(2, 3, 16), torch.tensor([4, 9, 2])
        options = {"dynamic_shapes": ({1: tokens}, {0: tokens}), "precision": precision, "tolerance": 4e-3}
        return len(launches(assert_matches_eager(Caches(layers), *inputs, targets=["cpu"], **options)))

    assert count(3) - count(2) == 2
