"""What must be one kernel, and graphs that could make fusion explode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return (self.norm(self.conv(x)) + x).relu()


def test_convolution_batch_norm_residual_and_relu_are_one_launch():
    assert_matches_eager(Residual().eval(), torch.randn(2, 16, 9, 7), launches=1)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_matmul_bias_and_gelu_are_one_launch(precision):
    model = nn.Sequential(nn.Linear(70, 50), nn.GELU())
    # Narrowing the input is a launch of its own, since the product reads each element many times.
    assert_matches_eager(model, torch.randn(3, 11, 70), launches=2 if precision else 1, precision=precision)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_softmax_is_one_launch(dim):
    assert_matches_eager(nn.Softmax(dim), torch.randn(5, 12, 130), launches=1)


def test_layer_norm_is_one_launch():
    model = nn.LayerNorm(384)
    nn.init.normal_(model.weight)
    nn.init.normal_(model.bias)
    assert_matches_eager(model, torch.randn(2, 9, 384) + 3, launches=1)


@pytest.mark.slow
def test_a_transformer_layer_runs_fused_at_any_batch_and_length():
    assert_matches_eager(
        nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True).eval(),
        torch.randn(2, 19, 64),
        dynamic_shapes=({0: Dim("batch", max=64), 1: Dim("length", max=512)},),
        further_inputs=[(torch.randn(*sizes, 64),) for sizes in [(1, 1), (1, 8), (5, 1), (3, 131)]],
        launches=7,
    )


def _fibonacci(x):
    earlier = x
    for _ in range(60):
        earlier, x = x, (earlier + x) * 0.5 + 1
    return x


def _repeated(step, count):
    def model(x):
        for _ in range(count):
            x = step(x)
        return x

    return model


DEEP = {
    "shared operands": _fibonacci,
    "a long chain": _repeated(lambda x: x * 0.99 + 1, 150),
    "a stencil": _repeated(lambda x: F.pad(x[1:-1] + x[2:] + x[:-2], (1, 1)), 20),
    "rotations": _repeated(lambda x: torch.cat([x[3:], x[:3]]), 30),
    "shifts": _repeated(lambda x: F.pad(x[1:], (0, 1)), 40),
    "shuffles": _repeated(lambda x: x.reshape(6, 35).T.reshape(10, 21).T.flatten(), 16),
}


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", DEEP)
def test_kernels_stay_small_in_a_deep_graph(name):
    artifact = assert_matches_eager(DEEP[name], torch.randn(210), targets=["cpu"])
    assert max(map(len, artifact.modules.values())) < 100_000
