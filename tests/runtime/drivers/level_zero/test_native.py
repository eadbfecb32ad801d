"""Where a kernel's machine code comes from: the artifact, the disk cache, or a build of its SPIR-V."""

import subprocess
import textwrap
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import level_zero
from tests.helpers.tools import require_program
from tests.runtime.drivers import kernels
from tests.runtime.drivers.conformance import from_device, launch, to_device
from xpuc.runtime.drivers.protocol import NativeSource

PRELUDE = """
import io, logging
from dataclasses import replace
from pathlib import Path
from tests.runtime.drivers import kernels
from xpuc.compiler.native.ocloc import Ocloc
from xpuc.compiler.native.zebin import read_kernels
from xpuc.support.cache import CacheEntry, cache_folder
from xpuc.runtime.drivers.level_zero.driver import LevelZeroDriver
from xpuc.runtime.drivers.level_zero import abi
from xpuc.runtime.drivers.level_zero.loader import Loader
from xpuc.runtime.drivers.protocol import Dispatch, NativeSource
from xpuc.format.spirv import rename_entry_point
from xpuc.targets.profiles import find_target

log = io.StringIO()
logging.basicConfig(stream=log, level=logging.DEBUG)
calls, attempt = [], Loader.attempt

def spy(loader, function, *arguments):
    result = attempt(loader, function, *arguments)
    if function == "zeModuleCreate":
        native = arguments[2].format == abi.ZE_MODULE_FORMAT_NATIVE
        calls.append("refused" if result else "native" if native else "spirv")
    elif function == "zeModuleDestroy":
        calls.append("destroy")
    return result

Loader.attempt = spy
driver = LevelZeroDriver()
device = driver.open(driver.devices()[0])
buffer = device.allocate(1024)
plain = [kernels.affine("kernel", 32), kernels.affine("kernel", 64)]

def prebuilt(target, label):
    chip = find_target(label).ocloc
    modules = [rename_entry_point(each.spirv, each.entry, f"k{n}") for n, each in enumerate(plain)]
    binary = Ocloc(OCLOC).build(modules, find_target(target).ocloc)
    return [replace(each, native=NativeSource(binary, f"k{n}", chip)) for n, each in enumerate(plain)]

def build(sources):
    '''The modules that it takes. Each kernel is launched after the ones before it are closed.'''
    calls.clear()
    for kernel in device.build(sources):
        device.record([Dispatch(kernel, (buffer, buffer), (1, 1), (1, 1, 1))]).run([], [])
        kernel.close()
    made = sorted(call for call in calls if call != "destroy")
    assert calls.count("destroy") == len(made) - made.count("refused"), calls
    return made
"""


@pytest.fixture
def on_simulated_dg2(tmp_path, empty_cache):
    """Intel's own driver takes the modules, and nothing executes."""

    def run(script, **keys):
        text = f"OCLOC = {require_program('ocloc')!r}\n{PRELUDE}{textwrap.dedent(script)}"
        environment = level_zero.simulated_environment("dg2") | {"PYTHONPATH": str(level_zero.ROOT)} | keys
        command = [*level_zero.python_with_driver(level_zero.current_driver()), "-c", text]
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")

    return run


def test_kernels_share_the_binary_that_came_with_them(on_simulated_dg2):
    on_simulated_dg2("""
        first, second = prebuilt("dg2", "dg2")
        assert build([first, second]) == ["native"]
        assert not log.getvalue()
        lost = replace(first, native=replace(first.native, entry="absent"))
        assert build([lost, second]) == ["native", "spirv"]
        assert "DEBUG:xpuc:xpuc: using SPIR-V instead of the native code of run" in log.getvalue()
    """)


def test_another_familys_binary_never_reaches_the_driver(on_simulated_dg2):
    on_simulated_dg2('assert build(prebuilt("tgl", "tgl")) == ["spirv", "spirv"]')


def test_a_binary_that_intels_driver_refuses_costs_only_a_build(on_simulated_dg2):
    on_simulated_dg2('assert build(prebuilt("tgl", "dg2")) == ["refused", "spirv", "spirv"]')


@pytest.mark.parametrize(("device_id", "revision"), [("56a5", "5"), ("5696", "0")], ids=["g11", "g12"])
def test_another_arc_a_chip_is_not_given_the_binary_that_its_driver_would_take(
    on_simulated_dg2, device_id, revision
):
    script = """
        from xpuc.runtime.drivers.level_zero.kernel import Module

        sources = prebuilt("dg2", "dg2")
        Module(device._context, sources[0].native.binary, native=True).close()
        assert build(sources) == ["spirv", "spirv"]
        [line] = log.getvalue().splitlines()
        assert line.startswith("DEBUG:xpuc:") and "acm-g10" in line and "is another chip" in line
    """
    on_simulated_dg2(script, ForceDeviceId=device_id, OverrideRevision=revision)


def test_the_driver_refuses_tiger_lakes_binary_on_rocket_lake(on_simulated_dg2):
    script = """
        assert build(prebuilt("tgl", "tgl")) == ["refused", "spirv", "spirv"]
        assert "DEBUG:xpuc:xpuc: using SPIR-V instead of a native binary" in log.getvalue()
    """
    keys = {"ProductFamilyOverride": "rkl", "HardwareInfoOverride": "1x2x16", "OverrideRevision": "1"}
    on_simulated_dg2(script, ForceDeviceId="4c8a", **keys)


def test_what_the_driver_builds_is_cached(on_simulated_dg2):
    on_simulated_dg2('assert build(plain) == ["spirv", "spirv"]')
    on_simulated_dg2("""
        assert build(plain) == ["native", "native"]
        damaged = next(cache_folder().glob("*/*"))
        damaged.write_bytes(damaged.read_bytes()[:-1])
        assert build(plain) == ["native", "spirv"]
        CacheEntry.read = lambda _: b"from somewhere else" * 10
        assert build(plain[:1]) == ["refused", "spirv"]
    """)


def test_the_binary_holds_the_code_and_the_figures_that_the_driver_arrives_at(on_simulated_dg2):
    """This also catches a wrong stepping, which older versions of ocloc pick for the name "dg2"."""
    on_simulated_dg2("""
        from tests.helpers.ocloc import instructions
        from xpuc.runtime.drivers.level_zero.kernel import Module

        plain = [kernels.reverse_groups("kernel", 256), kernels.divide_and_root("kernel", 64)]
        for source in prebuilt("dg2", "dg2"):
            [kernel] = device.build([replace(source, native=None)])
            own = Module(kernel.context, source.spirv, native=False).native_binary()
            shipped = instructions(source.native.binary, "acm-g10", source.native.entry)
            assert len(shipped) > 10 and shipped == instructions(own, "acm-g10", source.entry)
            said = kernel.loader.query("zeKernelGetProperties", kernel.handle, abi.ze_kernel_properties_t)
            facts = read_kernels(source.native.binary)[source.native.entry]
            assert (facts.simd_width, facts.local_memory) == (said.maxSubgroupSize, said.localMemSize)
    """)


def test_a_driver_without_native_modules_gives_the_result_from_spirv(device, empty_cache):
    source = replace(kernels.affine("kernel"), native=NativeSource(b"\x7fELF" + bytes(60), "run", "acm-g10"))
    buffer = to_device(device, np.array([5], np.uint32))
    for _ in range(2):
        launch(device, source, [buffer, buffer], (2, 1))
    assert from_device(buffer, 1)[0] == 23
