"""Intel's own driver, on a simulated Arc A770. Nothing executes there, so no result is compared."""

import pytest
import torch

import xpuc
from benchmarks.models import seeded
from tests.helpers import level_zero
from tests.runtime.drivers.level_zero.simulation import MODELS, compile_without_ocloc, load_and_call


@pytest.fixture
def path(tmp_path):
    level_zero.current_driver()
    yield tmp_path / "model.xpu"
    (tmp_path / "model.xpu").unlink(missing_ok=True)


@pytest.mark.parametrize("name", MODELS)
def test_the_driver_builds_a_real_model_and_accepts_its_launches(name, path):
    compile_without_ocloc(seeded(name).export(), ["dg2"], "fp16").save(path)
    report = load_and_call(path, "dg2", level_zero.current_driver())
    assert report["device"] == "Intel Arc A770" and report["spilling_kernels"] == 0
    assert report["accepted"]["zeModuleCreate SPIR-V"] == report["accepted"]["zeKernelCreate"]


def test_the_driver_builds_nothing_when_the_artifact_has_native_binaries(path):
    model = torch.nn.Sequential(torch.nn.Embedding(10, 64), torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))
    xpuc.compile(model, (torch.arange(10),), targets=["dg2"]).save(path)
    assert "zeModuleCreate SPIR-V" not in load_and_call(path, "dg2", level_zero.current_driver())["accepted"]
