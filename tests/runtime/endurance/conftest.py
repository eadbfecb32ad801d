import contextlib

import pytest
import torch
from torch import nn

import xpuc
from tests.helpers import level_zero
from tests.helpers.vulkan import validated
from tests.runtime.endurance.ledger import TABLE

TARGETS = ["intel-gpu", "vulkan", "cpu"]


class Ledger(nn.Module):
    """State of both kinds: `calls` is written in place, and `total` is copied over when the call ends."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.tensor(TABLE))
        self.register_buffer("calls", torch.zeros(4))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, ids):
        before = self.total.flip(0)
        self.total.copy_(before + self.table[ids].sum(0))
        self.calls.add_(self.total.ge(0).float())
        return self.calls + before * 0

    def scale(self, x):
        return x * (self.table * 2).sum(0)


@pytest.fixture(scope="session")
def ledger():
    n = torch.export.Dim("n", min=1)
    entries = {"scale": xpuc.Entry((torch.ones(3, 4),), dynamic_shapes=({0: n},))}
    return xpuc.compile(Ledger(), (torch.arange(3),), None, ({0: n},), TARGETS, entries=entries)


@pytest.fixture(scope="session")
def small():
    """One kernel, for tests that load often. It halves what is negative."""
    return xpuc.compile(nn.PReLU(init=0.5), (torch.ones(3, 4),), targets=TARGETS)


@pytest.fixture(scope="session")
def trainer():
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    return xpuc.compile_training(
        model, nn.MSELoss(), optimizer, torch.ones(3, 4), torch.ones(3, 2), {}, TARGETS, tunable=True
    )


@pytest.fixture(params=["level_zero", "vulkan", "cpu"])
def device(request):
    """The test driver and Vulkan's layers check each use of a handle, and that none is left."""
    checks = {"level_zero": _strict_level_zero, "vulkan": validated, "cpu": contextlib.nullcontext}
    with checks[request.param]():
        yield request.param


@contextlib.contextmanager
def _strict_level_zero():
    controls = level_zero.controls()
    objects, rejections = controls.test_driver_live_objects(), controls.test_driver_rejections()
    yield
    assert controls.test_driver_live_objects() <= objects and controls.test_driver_rejections() == rejections
