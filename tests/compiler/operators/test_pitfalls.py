"""Small models at which GPU back ends and ahead-of-time compilers are known to go wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager


def far_rotary_angles():
    def model(x, positions):
        angles = torch.outer(positions.double(), 1e4 ** -torch.linspace(0, 1, 8, dtype=torch.float64))
        first, second = x.chunk(2, -1)
        cos, sin = angles.cos().float(), angles.sin().float()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    return model, torch.randn(3, 5, 16), torch.tensor([0, 2, 8191, 2**20 - 1, 9_876_543])


def float64_timestep():
    def model(x, weight, step):
        phases = step * 1000 * (torch.arange(6, dtype=torch.float64) * -0.8).exp()
        waves = torch.cat([phases.cos(), phases.sin()]).float()
        return x + weight @ waves, waves

    return model, torch.randn(2, 5), torch.randn(5, 12), torch.tensor(987.654321, dtype=torch.float64)


def float64_bias_correction():
    def model(parameter, gradient, step, scale):
        gradient = gradient * scale.double().reciprocal().float()
        first, second = ((1 - beta ** step.double()).float() for beta in (0.9, 1 - 1e-7))
        mean, square = 0.1 * gradient, 1e-7 * gradient.square()
        return parameter - 0.3 * mean / first / ((square / second).sqrt() + 1e-8), mean, square

    return model, torch.randn(3, 7), torch.randn(3, 7) * 2**16, torch.tensor(1), torch.tensor(2.0**16)


def complex_rotation():
    def model(x, angles):
        turns = torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(torch.view_as_complex(x.double()) * turns).float()

    return model, torch.randn(4, 3, 2), torch.rand(4, 3, dtype=torch.float64) * 1e6


def rows_chosen_by_data():
    return lambda boxes, scores: ((scores > 0).nonzero(), boxes[scores > 0]), torch.rand(9, 4), torch.randn(9)


def variance_far_from_zero():
    return lambda x: (x.var(1), x.mean(1)), torch.randn(2, 280_000) / 2 + 1001


def python_scalars():
    def model(x, mean, variance):
        y = F.interpolate(F.batch_norm(x, mean, variance, eps=1e-3), scale_factor=1.5, mode="bilinear")
        width = y.shape[-1]
        return (F.leaky_relu(y + 0.1 * torch.arange(width), 0.3).abs() + 0.5) ** 1.5 / width**0.5

    return model, torch.randn(2, 3, 4, 6), torch.randn(3), torch.rand(3) + 0.5


def integers_beyond_32_bits():
    a = torch.tensor([2**53 + 1, -(3 * 2**34) + 5, 2**62 + 1, 9, -20, 7 * 2**32])
    b = torch.tensor([2**53, 6, 2**60, 2**33, -(2**41), 2**32 + 1])
    return lambda a, b: (a > b, a.abs() + b, a // 7, a % 999_983, a.argmax()), a, b


def activations_beyond_fp16():
    def model(x, weight):
        return F.rms_norm(x.relu() @ weight, [12], eps=1e-6)

    return model, torch.randn(5, 40) * 250, torch.randn(40, 12) * 130


def attention_rows_without_a_key():
    def model(q, k, v, padding):
        places = torch.arange(7)
        mask = (places <= places[:, None]) & (places >= padding[:, None, None, None])
        return F.scaled_dot_product_attention(q, k, v, mask)

    return model, *torch.randn(3, 2, 2, 7, 8), torch.tensor([4, 0])


def broadcast_beyond_4_gib():
    rows, columns = torch.tensor([[1, 33_099, 32_800], [33_099, 0, 17]])
    return lambda x, i, j: x[:, None].expand(-1, len(x))[i, j], torch.randn(33_100), rows, columns


def inputs_in_any_strides():
    inputs = [torch.randn(4, 3, 2).permute(2, 1, 0), torch.randn(3, 3, 9)[1:, :, 1::2]]
    inputs += [
        torch.randn(3, 1).expand(2, 3, 4),
        torch.randn(2, 3, 2, 5).to(memory_format=torch.channels_last),
    ]
    return lambda a, b, c, image: ((a * b + c).sum(-1), image.flatten(1) + 1), *inputs


def input_written_in_place():
    return lambda x, step: x.add_(step).clamp_(max=5.5).sum(0), torch.randn(4, 3), torch.full([3], 5.0)


def behaviour_outside_the_state_dict():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv1d(3, 2, 3, padding=3, dilation=3), nn.Dropout(0.4))
            self.register_buffer("unsaved", torch.randn(2, 1), persistent=False)
            self.plain = torch.randn(2, 1)

        def forward(self, x):
            return self.layers(x) * self.plain - self.unsaved

    return Model().eval(), torch.randn(2, 3, 11)


EVERYWHERE = [
    complex_rotation,
    far_rotary_angles,
    float64_timestep,
    float64_bias_correction,
    variance_far_from_zero,
    python_scalars,
    integers_beyond_32_bits,
    activations_beyond_fp16,
    attention_rows_without_a_key,
    broadcast_beyond_4_gib,
    inputs_in_any_strides,
    input_written_in_place,
    behaviour_outside_the_state_dict,
    rows_chosen_by_data,
]


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("case", EVERYWHERE)
def test_runs_everywhere(case):
    assert_matches_eager(*case())


def test_a_scale_taken_from_a_dynamic_shape():
    def model(x, weight):
        y = F.conv2d(x, weight, stride=2, padding=1).relu()
        return y, y.sum((2, 3)) / (y.shape[2] * y.shape[3])

    weight = torch.randn(4, 3, 3, 3)
    assert_matches_eager(
        model,
        *(torch.randn(2, 3, 9, 14), weight),
        dynamic_shapes=({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, None),
        further_inputs=[(torch.randn(1, 3, 16, 5), weight), (torch.randn(3, 3, 4, 33), weight)],
    )


@pytest.mark.slow
def test_a_depthwise_convolution_of_a_volume():
    def model(x, weight, bias):
        return F.conv3d(x, weight, bias, (2, 1, 2), (1, 0, 1), (2, 1, 1), 3), F.conv3d(x, weight, groups=3)

    weights = torch.randn(3, 1, 3, 2, 3), torch.randn(3)
    assert_matches_eager(
        model,
        *(torch.randn(2, 3, 9, 4, 5), *weights),
        dynamic_shapes=({0: Dim.DYNAMIC, 2: Dim.DYNAMIC}, None, None),
        further_inputs=[(torch.randn(1, 3, 6, 4, 5), *weights)],
        targets=["cpu"],
    )


def test_the_complement_of_a_wide_minimum():
    """Intel's CPU runtime miscompiles the last column, unless one of its passes is turned off."""

    def model(x):
        earlier = (torch.arange(5)[:, None] - torch.arange(5)).clamp(min=0)
        return (~x).movedim(1, 0)[earlier].amax(1)

    assert_matches_eager(model, torch.randint(-9, 9, (5, 5, 5)), targets=["cpu", "intel-gpu"])
