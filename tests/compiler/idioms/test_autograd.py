"""Gradients that a model takes by itself, and weights that are computed from others."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import xpuc
from tests.compiler.idioms.modules import assert_matches, assert_trains_alike, mlp, module
from tests.helpers.eager import assert_same


def forces(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return -torch.autograd.grad(self.net(x).square().sum(), x, create_graph=self.training)[0]


def test_forces_of_an_energy_at_any_size():
    sizes, others = ({0: torch.export.Dim("rows")},), [(torch.randn(rows, 6),) for rows in (1, 9)]
    assert_matches(module(forces, net=mlp()), torch.randn(5, 6), dynamic_shapes=sizes, further_inputs=others)


@pytest.mark.slow
def test_a_second_derivative_with_autograd_left_on_by_the_caller():
    def forward(self, x):
        u = self.net(x.requires_grad_())
        (slope,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
        return u, torch.autograd.grad(slope[:, 0].sum(), x)[0]

    model, x = module(forward, net=mlp()), torch.randn(5, 6)
    with xpuc.load_compiled(xpuc.compile(model, (x,), targets=["cpu"]), "cpu") as run:
        assert_same(run(x), tuple(each.detach() for each in model(x.clone())))


@pytest.mark.slow
def test_a_saliency_map_by_backward():
    def forward(self, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            self.net(F.interpolate(x, scale_factor=1.5, mode="bilinear")).amax((1, 2, 3)).sum().backward()
        return x.grad

    net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    model, x = module(forward, net=net), torch.randn(2, 2, 6, 6)
    with xpuc.load_compiled(xpuc.compile(model, (x,), targets=["cpu"]), "cpu") as run:
        assert all(each.grad is None for each in model.parameters())
        assert_same(run(x), model(x))


@pytest.mark.slow
def test_the_transforms_of_torch_func():
    def forward(self, x):
        slope = torch.func.jvp(self.net, (x,), (torch.ones_like(x),))[1]
        return torch.func.vmap(torch.func.jacrev(self.net))(x), slope

    assert_matches(module(forward, net=mlp()), torch.randn(5, 6))


def test_vmap_and_jvp_alone():
    def forward(self, x):
        return torch.vmap(torch.dot)(x, x.sin()), torch.func.jvp(self.net, (x,), (x,))[1]

    assert_matches(module(forward, net=mlp()), torch.randn(5, 6))


@pytest.mark.slow
def test_training_on_forces():
    assert_trains_alike(module(lambda self, x: forces(self, x)[:, :3], net=mlp()))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.slow
def test_training_under_weight_norm_and_spectral_norm():
    old = nn.utils.weight_norm(nn.Linear(4, 3))
    old.weight = old.weight.detach()
    layers = [
        *(parametrizations.weight_norm(nn.Linear(6, 6), dim=dim) for dim in (0, 1, None)),
        nn.Unflatten(1, (2, 3)),
        parametrizations.weight_norm(nn.Conv1d(2, 2, 2)),
        nn.Flatten(),
        parametrizations.spectral_norm(nn.Linear(4, 4)),
        old,
    ]
    assert_trains_alike(nn.Sequential(*layers))
