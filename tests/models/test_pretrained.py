"""Pretrained models, the whole way: exported file, command line, artifact, and every device.

A model is compiled once a run for each precision. `make test` takes MiniLM in fp16 and ResNet-50 in fp32.
"""

import itertools
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from filelock import FileLock

import xpuc
from benchmarks.models import CHECKPOINTS, pretrained, relative_error
from tests.helpers import level_zero, vulkan
from tests.helpers.eager import assert_valid
from tests.helpers.emulator import require_emulator
from tests.helpers.ocloc import disassemble
from xpuc.cli import main
from xpuc.targets.profiles import find_target

DRIVERS = ("cpu", "level_zero", "vulkan")
EMULATORS = ("emulator:dg2", "emulator:bmg")
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}
MOST_LAUNCHES = {"resnet-50": 70, "minilm": 80, "distilgpt2": 70, "whisper-tiny-encoder": 55}

# The convolutions, and six linear layers in each of six blocks. Attention is a kernel of another kind, and
# each model's last linear layer is a GEMV.
GEMMS = {"resnet-50": 53, "minilm": 36}

# What `make test` compiles, and the devices that it runs each on. All else is slow.
EVERY_RUN = {("minilm", "fp16"): ("level_zero", "emulator:dg2")}


def builds(names=CHECKPOINTS, precisions=TOLERANCES):
    every = itertools.product(names, precisions)
    return [pytest.param(*each, marks=[] if each in EVERY_RUN else pytest.mark.slow) for each in every]


def runs():
    for build in itertools.product(CHECKPOINTS, TOLERANCES):
        for device in DRIVERS + EMULATORS if "fp16" in build else DRIVERS:
            yield pytest.param(
                *build, device, marks=[] if device in EVERY_RUN.get(build, ()) else pytest.mark.slow
            )


@pytest.fixture
def folder(run_folder, name, precision):
    """Holds `model.xpu`, `inputs.npz`, and PyTorch's results in `eager.npz`. The first test makes them."""
    require_emulator()
    folder = run_folder / f"{name}-{precision}"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "model.xpu").exists():
            folder.mkdir(exist_ok=True)
            compile_into(folder, pretrained(name), precision)
    return folder


@pytest.fixture
def artifact(folder):
    return xpuc.Artifact.load(folder / "model.xpu")


def compile_into(folder, case, precision):
    np.savez(folder / "inputs.npz", **case.arrays)
    np.savez(folder / "eager.npz", **case.eager())
    exported = folder / "model.pt"
    torch.export.save(case.export(), exported)
    options = [] if precision == "fp32" else ["--precision", precision]
    result = CliRunner().invoke(main, ["compile", str(exported), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    # In fp16 the artifact takes about half the room.
    assert (folder / "model.xpu").stat().st_size < (0.6 if options else 1.2) * exported.stat().st_size
    exported.unlink()


def variant_of(artifact, target):
    [variant] = [each for each in artifact.manifest.variants if each.target == target]
    return variant


@pytest.mark.parametrize(("name", "precision", "device"), list(runs()))
def test_matches_eager_in_a_process_without_torch(folder, precision, device, tmp_path):
    script, outputs = Path(__file__).with_name("run_without_torch.py"), tmp_path / "outputs.npz"
    environment = level_zero.environment() if device == "level_zero" else None
    with vulkan.validated() if device == "vulkan" else nullcontext():
        command = [sys.executable, script, "model.xpu", device, "inputs.npz", outputs]
        subprocess.run(command, cwd=folder, env=environment, check=True)
    assert relative_error(np.load(outputs), np.load(folder / "eager.npz")) < TOLERANCES[precision]


@pytest.mark.parametrize(("name", "precision"), builds())
def test_kernels_are_valid_few_and_free_of_float64(artifact, name):
    assert_valid(artifact)
    for variant in artifact.manifest.variants:
        assert "float64" not in variant.features
        assert len(variant.programs["main"].launches) <= MOST_LAUNCHES[name]


@pytest.mark.parametrize(("name", "precision"), builds(GEMMS))
def test_no_kernel_spills_registers_on_arc_a(artifact):
    variant = variant_of(artifact, "dg2")
    assert variant.notes == ()
    assert [(kernel.module, kernel.schedule) for kernel in variant.kernels if kernel.native.spill_bytes] == []


@pytest.mark.parametrize(("name", "precision"), builds(GEMMS, ["fp16"]))
def test_every_gemm_uses_the_matrix_unit_on_arc_a(artifact, name):
    variant, listings = variant_of(artifact, "dg2"), {}
    for member in {kernel.native.member for kernel in variant.kernels}:
        listings |= disassemble(artifact.modules[member], find_target("dg2").ocloc)
    launched = [variant.kernels[launch.kernel] for launch in variant.programs["main"].launches]
    gemms = [kernel for kernel in launched if kernel.schedule.startswith("GEMM")]
    assert len(gemms) == GEMMS[name]
    assert [kernel.module for kernel in gemms if "dpas" not in listings[kernel.native.entry]] == []
