"""The device `cpu` runs a call's kernels in one launch, on as many threads as the user allows."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import xpuc
from tests.helpers.tools import require_program
from xpuc.cli import main
from xpuc.runtime.devices import named_devices
from xpuc.runtime.drivers.opencl import player
from xpuc.runtime.drivers.opencl.device import OpenCLRecording
from xpuc.runtime.drivers.opencl.driver import OpenCLDriver


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        *(each for _ in range(6) for each in (torch.nn.Linear(256, 256), torch.nn.LayerNorm(256)))
    )
    x = torch.randn(600, 256)
    return xpuc.compile(module, (x,), targets=["cpu", "intel-gpu"]), x.numpy(), module(x).detach().numpy()


@pytest.fixture
def launches(monkeypatch):
    """The work-groups of each launch that is recorded."""
    seen, launch = [], OpenCLRecording._launch

    def spy(self, instance, groups, group_size):
        seen.append(groups[0])
        launch(self, instance, groups, group_size)

    monkeypatch.setattr(OpenCLRecording, "_launch", spy)
    monkeypatch.delenv("XPUC_THREADS", raising=False)
    return seen


def pretend_processors(monkeypatch, count):
    infos = [replace(named_devices("cpu")[0].info, threads=count)]
    monkeypatch.setattr(OpenCLDriver, "devices", lambda _: infos)


@pytest.mark.parametrize(
    ("threads", "variable", "used"), [(None, "", 5), (1, "2", 1), (None, "3", 3), (99, "", 5)]
)
def test_a_call_is_one_launch_of_the_allowed_threads(case, launches, monkeypatch, threads, variable, used):
    artifact, x, wanted = case
    pretend_processors(monkeypatch, 5)
    monkeypatch.setenv("XPUC_THREADS", variable)
    with xpuc.load_compiled(artifact, "cpu", threads=threads) as run:
        first, second = run(x), run(x)
    _init, call = launches
    assert call == used
    assert np.array_equal(first, second)
    np.testing.assert_allclose(first, wanted, atol=1e-4)


def test_models_that_compete_for_the_cores_agree(case):
    artifact, x, _ = case

    def results(threads):
        with xpuc.load_compiled(artifact, "cpu", threads=threads) as run:
            return {run(x).tobytes() for _ in range(5)}

    with ThreadPoolExecutor(4) as pool:
        assert len(set().union(*pool.map(results, [None, None, None, 1]))) == 1


def test_the_command_line_sets_the_threads(case, launches, tmp_path):
    artifact, x, wanted = case
    artifact.save(model := tmp_path / "model.xpu")
    np.save(tmp_path / "x.npy", x)
    arguments = ["run", model, tmp_path / "x.npy", "-o", tmp_path / "y.npy", "--device=cpu", "--threads=1"]
    assert CliRunner().invoke(main, list(map(os.fspath, arguments))).exit_code == 0
    assert set(launches) == {1}
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), wanted, atol=1e-4)


@pytest.mark.parametrize("threads", [0, -1, 1.5, True, "all"])
def test_a_bad_number_of_threads_is_refused(case, monkeypatch, threads):
    with pytest.raises(xpuc.XpucError, match="the number of threads cannot be"):
        xpuc.load_compiled(case[0], "cpu", threads=threads)
    monkeypatch.setenv("XPUC_THREADS", str(threads))
    with pytest.raises(xpuc.XpucError, match="XPUC_THREADS cannot be"):
        xpuc.load_compiled(case[0], "cpu")


def test_a_limit_that_cannot_be_kept_is_refused(case, monkeypatch):
    pretend_processors(monkeypatch, 5)
    with pytest.raises(xpuc.XpucError, match="is for GPUs"):
        xpuc.load_compiled(case[0], "cpu", "intel-gpu", threads=2)
    with (
        xpuc.load_compiled(case[0], "cpu") as first,
        pytest.raises(xpuc.XpucError, match="share its threads"),
    ):
        xpuc.load_compiled(case[0], first, threads=1)


def test_the_shipped_player_is_its_source_assembled():
    source = Path(player.__file__).with_suffix(".spvasm")
    command = [require_program("spirv-as"), "--target-env", "spv1.2", "-o", "-", source]
    # The header names the assembler's version.
    assert subprocess.check_output(command)[12:] == player.read_module()[12:]
