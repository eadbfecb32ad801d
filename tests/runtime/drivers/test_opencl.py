import ctypes
import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest

from tests.helpers.headers import assert_matches_headers, constants_of
from tests.helpers.tools import require
from tests.runtime.drivers import kernels
from tests.runtime.drivers.conformance import Conformance, from_device, launch, to_device
from xpuc.runtime.drivers.opencl import api
from xpuc.runtime.drivers.opencl import driver as opencl
from xpuc.runtime.drivers.opencl.driver import OpenCLDriver
from xpuc.support.errors import XpucError

USE_CPU = """
import numpy as np
from tests.runtime.drivers import conformance, kernels
from xpuc.runtime.drivers.opencl.driver import OpenCLDriver
driver = OpenCLDriver()
assert [info.kind for info in driver.devices()].count("cpu") == 1
device = driver.open(driver.devices()[0])
buffer = conformance.to_device(device, np.array([5], np.uint32))
conformance.launch(device, kernels.affine("kernel"), [buffer, buffer], (2, 1))
assert conformance.from_device(buffer, 1)[0] == 11
"""

USE_TORCH = """
import torch
from torch_mlir import ir
assert (torch.ones(256, 256) @ torch.ones(256, 256)).mean() == 256
assert ir.Module.parse("module {}", ir.Context()).operation.verify()
"""


def run_silently(script, root, **variables):
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


class TestOpenCL(Conformance):
    @pytest.fixture
    def driver(self):
        require(opencl.find_library() is not None, "intel-opencl-rt")
        kernels.affine("kernel")  # Skips here, and not in a child process, where the assembler is missing.
        return OpenCLDriver()

    def test_first_device_is_the_cpu(self, device):
        assert device.info.kind == "cpu"
        assert {"float16", "float64", "int64"} <= device.info.features

    def test_kernel_may_use_half_a_mebibyte_of_stack(self, device):
        choices = np.arange(64, dtype=np.uint32) * 2080
        buffer = to_device(device, choices)
        # The calling thread runs work-groups too, and it need not be the main one.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(
                launch, device, kernels.use_scratch("kernel", 2**17), [buffer], (), (64, 1, 1)
            ).result()
        assert np.array_equal(from_device(buffer, 64), choices + np.arange(64))

    @pytest.mark.parametrize("group_size", [1, 64])
    def test_division_and_square_root_are_correctly_rounded(self, device, group_size):
        left, right = np.exp(np.random.default_rng(0).uniform(-40, 40, (2, 2**14))).astype(np.float32)
        buffers = [to_device(device, left), to_device(device, right)]
        launch(
            device, kernels.divide_and_root("kernel", group_size), buffers, (), (2**14 // group_size, 1, 1)
        )
        results = [from_device(buffer, 2**14, np.float32) for buffer in buffers]
        assert np.array_equal(results, [left / right, np.sqrt(right)])

    def test_failed_build_gives_the_log(self, device):
        good = kernels.divide_and_root("kernel")
        with pytest.raises(XpucError, match="cannot build kernel run"):
            device.build([good, replace(good, spirv=good.spirv[:4] + b"\0\x09\x09\0" + good.spirv[8:])])

    def test_close_releases_every_object(self, driver, monkeypatch, empty_cache):
        made, released = [], []
        info = driver.devices()[0]
        functions = driver._find()[0].api.functions
        for create in api.RELEASES:
            monkeypatch.setitem(functions, create, logged(functions[create], made))
        for release in set(api.RELEASES.values()):
            monkeypatch.setitem(functions, release, logged(functions[release], released))
        device = driver.open(info)
        device.build([kernels.affine("kernel")])  # The launch then takes its program from the cache.
        launch(device, kernels.affine("kernel"), [device.allocate(4)] * 2, (1, 1))
        device.close()
        assert len(made) == len(api.RELEASES)
        assert released == [api.Status.CL_SUCCESS] * len(made)

    @pytest.mark.parametrize(
        "steps",
        [pytest.param((USE_TORCH, USE_CPU), marks=pytest.mark.slow), (USE_CPU, USE_TORCH, USE_CPU)],
        ids=["after", "before"],
    )
    def test_works_beside_torch(self, driver, pytestconfig, steps):
        require(importlib.util.find_spec("torch_mlir") is not None, "torch-mlir")
        run_silently("".join(steps), pytestconfig.rootpath)

    def test_leaves_the_environment(self, driver, pytestconfig):
        # A child sees what native code has set, and `os.environ` does not.
        read = "subprocess.check_output(['env'])"
        run_silently(f"import subprocess\nold = {read}\n{USE_CPU}assert {read} == old", pytestconfig.rootpath)

    def test_registered_wheel_is_listed_once(self, driver, pytestconfig, tmp_path):
        (tmp_path / "cpu.icd").write_text(f"{opencl.find_library()}\n")
        run_silently(USE_CPU, pytestconfig.rootpath, OCL_ICD_VENDORS=str(tmp_path))

    def test_wheel_is_found_outside_the_prefix(self, driver, monkeypatch, tmp_path):
        expected = opencl.find_library()
        monkeypatch.setattr(sys, "prefix", str(tmp_path))
        assert opencl.find_library() == expected

    def test_unknown_device_is_a_clear_error(self, driver):
        with pytest.raises(XpucError, match="no device 99"):
            driver.open(replace(driver.devices()[0], index=99))


def logged(function, results):
    def call(*arguments):
        results.append(function(*arguments))
        return results[-1]

    return call


def test_nothing_installed_is_a_clear_error(monkeypatch, tmp_path):
    def absent(name):
        raise OSError(f"{name}: no such file")

    monkeypatch.setattr(metadata, "files", lambda _: None)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(ctypes, "CDLL", absent)
    with pytest.raises(XpucError, match=r"not installed; cannot load .*OpenCL.*\nhint: .*the extra `cpu`"):
        OpenCLDriver().devices()


def test_an_older_tbb_in_the_process_is_named(monkeypatch):
    def refuse(path):
        raise OSError(f"{path}: undefined symbol: _ZN3tbb6detail2r127get_thread_reference_vertexEPNS0_2d1")

    monkeypatch.setattr(opencl.ctypes, "CDLL", refuse)
    with pytest.raises(XpucError, match="needs a newer TBB"):
        opencl.load_cpu_runtime()


@pytest.mark.parametrize(
    ("version", "options"),
    [("2026.2.1", "-mine -disable-x86-scalar-to-vector"), ("2026.20.0", "-mine"), ("2025.3.0", "-mine")],
)
def test_only_a_known_release_gets_the_workarounds(monkeypatch, caplog, tmp_path, version, options):
    require(opencl.find_library() is not None, "intel-opencl-rt")
    (tmp_path / f"intel_opencl_rt-{version}.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(opencl.ctypes, "CDLL", str)
    monkeypatch.setenv("CL_CONFIG_LLVM_OPTIONS", "-mine")
    opencl.load_cpu_runtime()
    opencl.load_cpu_runtime()
    assert os.environ["CL_CONFIG_LLVM_OPTIONS"] == options
    assert ("xpuc verify" in caplog.text) == (options == "-mine")


def test_constants_match_the_headers():
    assert_matches_headers(["CL/opencl.h"], constants=constants_of(api, "CL_"))
