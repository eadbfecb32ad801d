"""Pretrained models, the whole way: exported file, command line, artifact, and a process without torch."""

import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import xpuc
from benchmarks.models import CHECKPOINTS, pretrained, relative_error
from tests.helpers import level_zero, vulkan
from tests.helpers.eager import assert_valid
from tests.helpers.emulator import require_emulator

MOST_LAUNCHES = {"resnet-50": 70, "minilm": 80, "distilgpt2": 70, "whisper-tiny-encoder": 55}
DEVICES = ["cpu", "level_zero", "vulkan"]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def compile_file(folder, *options):
    command = [sys.executable, "-m", "xpuc", "compile", "model.pt", *options]
    subprocess.run(command, cwd=folder, check=True)
    return xpuc.Artifact.load(folder / "model.xpu")


def run_without_torch(folder, device):
    script = Path(__file__).with_name("run_without_torch.py")
    environment = level_zero.environment() if device == "level_zero" else None
    with vulkan.validated() if device == "vulkan" else nullcontext():
        command = [sys.executable, script, "model.xpu", device, "inputs.npz", "outputs.npz"]
        subprocess.run(command, cwd=folder, env=environment, check=True)
    return dict(np.load(folder / "outputs.npz"))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "minilm" else pytest.mark.slow) for name in CHECKPOINTS]
)
def test_matches_eager_through_every_driver(name, folder):
    require_emulator()
    case = pretrained(name)
    wanted = case.eager()
    torch.export.save(case.export(), folder / "model.pt")
    np.savez(folder / "inputs.npz", **case.arrays)

    sizes = []
    half = ["--precision", "fp16"], [*DEVICES, "emulator:dg2", "emulator:bmg"], 1e-2
    for options, devices, tolerance in ([], DEVICES, 1e-4), half:
        artifact = compile_file(folder, *options)
        assert_valid(artifact)
        for variant in artifact.manifest.variants:
            assert "float64" not in variant.features
            assert len(variant.programs["main"].launches) <= MOST_LAUNCHES[name]
        for device in devices:
            assert relative_error(run_without_torch(folder, device), wanted) < tolerance, (device, options)
        sizes.append((folder / "model.xpu").stat().st_size)
    assert sizes[1] < 0.6 * sizes[0]


def test_resnet_matches_eager_on_the_cpu():
    case = pretrained("resnet-50")
    artifact = xpuc.compile(case.export(), targets=["cpu"])
    assert len(artifact.manifest.variants[0].programs["main"].launches) <= MOST_LAUNCHES["resnet-50"]
    with xpuc.load_compiled(artifact, "cpu") as run:
        assert relative_error(run(**case.arrays), case.eager()) < 1e-4
