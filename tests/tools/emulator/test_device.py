"""The emulator as users meet it: a device for `load_compiled` and the commands."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import xpuc
from tests.helpers.eager import assert_matches_eager, assert_same
from tests.helpers.emulator import EMULATED, require_emulator
from xpuc.cli import main
from xpuc.runtime.devices import default_devices

MODEL = nn.Sequential(nn.Linear(64, 48), nn.GELU(), nn.LayerNorm(48)).eval().requires_grad_(False)
X = torch.randn(32, 64)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require_emulator()
    folder = tmp_path_factory.mktemp("emulator")
    torch.export.save(torch.export.export(MODEL, (X,)), folder / "model.pt")
    xpuc.compile(folder / "model.pt", precision="fp16").save(folder / "model.xpu")
    np.save(folder / "x.npy", X.numpy())
    return folder


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def load_elsewhere(folder, prelude="", **environment):
    code = f"import sys; {prelude}; import xpuc.__main__".replace("; ;", ";")
    command = [
        sys.executable,
        "-c",
        code,
        "run",
        folder / "model.xpu",
        folder / "x.npy",
        "--device=emulator:bmg",
    ]
    root = Path(xpuc.__file__).parents[1]
    return subprocess.run(command, capture_output=True, text=True, cwd=root, env=os.environ | environment)


@pytest.mark.parametrize("family", EMULATED)
def test_it_runs_the_variant_of_its_family(folder, family):
    with xpuc.load_compiled(folder / "model.xpu", device=f"emulator:{family}") as run:
        assert (run.device, run.target) == (f"emulator:{family}", family)
        assert_same(run(X), MODEL(X), tolerance=4e-3)


def test_it_is_never_a_default():
    assert not [device for device in default_devices([]) if device.info.driver == "emulator"]


def test_it_runs_without_pytorch(folder):
    done = load_elsewhere(folder, "sys.modules.update(torch=None, torch_mlir=None)")
    assert done.returncode == 0, done.stderr


def test_verify_works_on_it(folder):
    result = invoke("verify", folder / "model.xpu", folder / "model.pt", "--device=emulator:dg2")
    assert result.exit_code == 0 and "emulator:dg2" in result.output, result.output


@pytest.mark.parametrize(("family", "columns"), [("dg2", 8), ("bmg", 16)])
def test_a_profile_has_counts_and_no_times(folder, family, columns):
    arguments = "profile", folder / "model.xpu", f"--device=emulator:{family}"
    report = json.loads(invoke(*arguments, "--json").stdout)
    (product,) = [row for row in report["kernels"] if row["dpas"]]
    assert product["dpas"] >= 32 * 48 * 64 // (8 * columns * 16) and product["instructions"] > product["dpas"]
    blocks = {"dg2": "global block load", "bmg": "global 2D load"}[family]
    assert product["bytes"][blocks] >= 64 * 48 * 2
    assert any(row["bytes"]["global store"] == 32 * 48 * 4 for row in report["kernels"])
    assert "_us" not in json.dumps(report) and "gflops" not in json.dumps(report)
    table = invoke(*arguments).stdout
    assert f"{product['instructions']:,}" in table and blocks in table and " us" not in table
    assert "global atomic" not in table


@pytest.mark.parametrize("command", [["bench"], ["tune"], ["profile", "--trace=trace.json"]])
def test_it_refuses_to_time_anything(folder, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = invoke(*command, folder / "model.xpu", "--device=emulator:dg2")
    assert result.exit_code == 1 and "tells nothing about time" in result.output
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_or_tool_is_named(folder, tmp_path):
    assert "the extra `emulator`" in load_elsewhere(folder, "sys.modules.update(cffi=None)").stderr
    assert "no iga64 on PATH" in load_elsewhere(folder, PATH=str(tmp_path)).stderr
    (tmp_path / "iga64").symlink_to(shutil.which("iga64"))
    assert "needs a C compiler" in load_elsewhere(folder, PATH=str(tmp_path), XPUC_CACHE_DIR="off").stderr


def test_an_artifact_without_its_binaries_is_refused(monkeypatch, tmp_path):
    only_bmg = xpuc.compile(MODEL, (X,), targets=["intel-gpu", "bmg"])
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        without_ocloc = xpuc.compile(MODEL, (X,), targets=["dg2"])
    for artifact in only_bmg, without_ocloc:
        with pytest.raises(xpuc.XpucError, match=r"(?s)no native binaries for dg2.*--target dg2.*ocloc"):
            xpuc.load_compiled(artifact, device="emulator:dg2")


def test_a_bad_index_is_an_error_that_leaves_the_model_usable():
    table, ids = nn.Embedding(10, 8), torch.tensor([3, 9])
    artifact = assert_matches_eager(table, ids, targets=list(EMULATED))
    for family in EMULATED:
        with xpuc.load_compiled(artifact, device=f"emulator:{family}") as run:
            with pytest.raises(xpuc.XpucError, match="out of range"):
                run(ids + 1)
            assert_same(run(ids), table(ids).detach())


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8])
def test_integer_arithmetic_is_exact(dtype):
    a, b = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, (2, 77), dtype=dtype)

    def arithmetic(a, b):
        return torch.stack(
            [a * b, a - b, a // (b | 1), a % (b | 1), a >> (b & 7), a.abs(), ~a ^ b]
        ), a.float()

    assert_matches_eager(arithmetic, a, b, targets=list(EMULATED))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_division_and_functions(dtype):
    """dg2 has both in software, with subroutines and a table, and bmg has instructions for some."""

    def functions(a, b):
        return a / b, a.abs().sqrt(), a.erf(), a.sin(), (a * 21 / 7).floor()

    assert_matches_eager(functions, *torch.randn(2, 133, dtype=dtype) * 5, targets=list(EMULATED))
