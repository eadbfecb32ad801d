import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import level_zero
from xpuc.runtime.drivers import DRIVERS
from xpuc.runtime.model import CompiledModel
from xpuc.tools import self_test


def doctor(folder, *arguments, before="", gpus="4626", **variables):
    code = f"import sys; {before or 'pass'}; import xpuc.__main__"
    command = [sys.executable, "-c", code, "doctor", *arguments]
    return subprocess.run(
        command, env=level_zero.environment(gpus) | variables, cwd=folder, capture_output=True, text=True
    )


def test_only_the_self_test_needs_the_compiler(tmp_path):
    without = "sys.modules.update(torch=None, torch_mlir=None, sympy=None)"
    plain = doctor(tmp_path, before=without, gpus="4626,5690")
    assert plain.returncode == 0 and "level_zero:1 (Intel Arc A770M) opens" in plain.stdout
    result = doctor(tmp_path, "--self-test", before=without)
    assert result.returncode == 1 and "the extra `compile`" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_driver_that_is_too_old_for_xmx_is_pointed_out(tmp_path):
    old = doctor(tmp_path, gpus="4626,5690", XPUC_TEST_DRIVER_BUILD="24595")
    assert old.returncode == 0 and old.stdout.count("the matrix unit stays unused") == 1
    assert "23.26 or later, and the driver is 1.3.24595\n    hint: install a newer driver" in old.stdout
    assert "its best target is intel-gpu" in old.stdout
    assert "stays unused" not in doctor(tmp_path, gpus="5690").stdout


def test_no_device_is_a_failure(cli, machine):
    assert "there is no device 'xpu:3'" in cli("doctor --device xpu:3", status=1).stderr
    machine.install()
    result = cli("doctor --self-test", status=1)
    assert result.stdout.count("library is missing") == len(DRIVERS) and "no usable device" in result.stderr


@pytest.mark.slow
def test_the_self_test_passes_on_a_gpu_and_reports_each_schedule(tmp_path):
    """The GPU is one that xpuc does not know, so that there is one target."""
    result = doctor(tmp_path, "--self-test", gpus="fffe")
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "xpuc-report.txt").read_text()
    assert report.count("ok for intel-gpu") == len(self_test.cases())
    for fact in (
        "id 8086:fffe, driver 1.3.39122",
        "elementwise, ",
        "reduction, ",
        "GEMM ",
        "split-K",
    ):
        assert fact in report


@pytest.mark.parametrize(
    ("spoil", "finding"), [(lambda y: y * 1.001, "error 1.0e-03"), (lambda y: y * float("nan"), "error nan")]
)
def test_the_self_test_catches_a_wrong_result_in_a_later_call(cli, monkeypatch, spoil, finding):
    level_zero.require_test_driver()
    first, call, calls = self_test.cases()[:1], CompiledModel.__call__, []

    def second_is_wrong(model, *inputs):
        calls.append(model)
        return spoil(call(model, *inputs)) if len(calls) == 2 else call(model, *inputs)

    monkeypatch.setattr(self_test, "cases", lambda: first)
    monkeypatch.setattr(CompiledModel, "__call__", second_is_wrong)
    assert "attach bug.txt" in cli("doctor --self-test --device xpu -o bug.txt", status=1).stderr
    report = Path("bug.txt").read_text()
    assert f"FAILED for dg2: {finding}" in report and "1 of 2 checks passed" in report
    assert "ok for intel-gpu" in report and "      elementwise, " in report


def test_a_report_that_cannot_be_written_is_refused(cli, machine):
    assert "cannot write" in cli("doctor --self-test -o absent/report.txt", status=1).stderr
