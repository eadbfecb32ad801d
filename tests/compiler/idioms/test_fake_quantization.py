"""Quantization-aware training: its operators, and the modules of `torch.ao`."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao

import xpuc
from tests.compiler.idioms.modules import assert_matches, assert_trains_alike, module

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

BY_CHANNEL = {
    "dtype": torch.qint8,
    "qscheme": torch.per_channel_symmetric,
    "quant_min": -128,
    "quant_max": 127,
}


def test_the_operators():
    def rounded(x, scale, zero):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
            torch.fake_quantize_per_tensor_affine(x, scale[0], zero[1], -8, 7),
            torch.fake_quantize_per_channel_affine(x, scale, zero, 0, -8, 7),
            torch.fake_quantize_per_channel_affine(x.t(), scale, zero + 0.3, 1, -8, 7),
        )

    x = torch.cat([torch.randn(3, 40), torch.arange(-10, 11).expand(3, -1) / 8], 1)
    assert_matches(rounded, x, torch.tensor([0.25, 0.1, 0.03]), torch.tensor([0, 2, -3], dtype=torch.int32))


@pytest.mark.parametrize(
    "kind", [ao.FusedMovingAvgObsFakeQuantize, pytest.param(ao.FakeQuantize, marks=pytest.mark.slow)]
)
def test_observers_follow_their_inputs(kind):
    layers = [
        kind(),
        kind(dtype=torch.qint8, qscheme=torch.per_tensor_symmetric, quant_min=-127, quant_max=127),
        kind(ao.MovingAveragePerChannelMinMaxObserver, **BY_CHANNEL),
        kind(),
        kind(),
    ]
    if kind is ao.FakeQuantize:
        layers += [kind(ao.MinMaxObserver), kind(ao.PerChannelMinMaxObserver, **BY_CHANNEL)]
    x = torch.randn(4, 9)
    x[1].abs_(), x[2].mul_(1e-4), x[3].zero_()
    for layer in layers[2:]:
        layer(x / 2)
    layers[3].disable_observer()
    layers[4].disable_fake_quant()
    model = module(lambda self, x: [layer(x) for layer in self.layers], layers=nn.ModuleList(layers))
    assert_matches(model, x, further_inputs=[(x * 3 + 1,)])


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.slow
def test_quantization_aware_training(version):
    model = nn.Sequential(ao.QuantStub(), nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    model.qconfig = ao.get_default_qat_qconfig("x86", version)
    model = ao.prepare_qat(model)
    x = torch.randn(5, 6)
    with pytest.raises(xpuc.XpucError, match="call the model before compiling it"):
        xpuc.compile(model, (x,))
    model(x)
    assert_trains_alike(model)
