"""Intel's own driver, on a simulated Arc A770. Nothing executes there, so no result is compared."""

import pytest
import torch
from torch import nn

import xpuc
from benchmarks.models import seeded
from tests.helpers import level_zero
from tests.runtime.drivers.level_zero.simulation import MODELS, compile_without_ocloc, load_and_call


@pytest.fixture
def path(tmp_path):
    level_zero.current_driver()
    yield tmp_path / "model.xpu"
    (tmp_path / "model.xpu").unlink(missing_ok=True)


def small_network():
    """A convolution, pooling, attention, GEMMs and norms: the kinds of kernel that the real models have."""
    layers = [nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2)]
    model = nn.Sequential(*layers, nn.TransformerEncoderLayer(64, 2, 64, batch_first=True))
    return torch.export.export(model.eval(), (torch.ones(1, 16, 18, 18),))


@pytest.mark.parametrize("name", ["small", *(pytest.param(name, marks=pytest.mark.slow) for name in MODELS)])
def test_the_driver_builds_a_model_and_accepts_its_launches(name, path):
    program = small_network() if name == "small" else seeded(name).export()
    compile_without_ocloc(program, ["dg2"], "fp16").save(path)
    report = load_and_call(path, "dg2", level_zero.current_driver())
    assert report["device"] == "Intel Arc A770" and report["spilling_kernels"] == 0
    assert report["accepted"]["zeModuleCreate SPIR-V"] == report["accepted"]["zeKernelCreate"]


def test_the_driver_builds_nothing_when_the_artifact_has_native_binaries(path):
    model = nn.Sequential(nn.Embedding(10, 64), nn.Linear(64, 64), nn.LayerNorm(64))
    xpuc.compile(model, (torch.arange(10),), targets=["dg2"]).save(path)
    assert "zeModuleCreate SPIR-V" not in load_and_call(path, "dg2", level_zero.current_driver())["accepted"]
