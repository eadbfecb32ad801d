"""Intel's own drivers on simulated GPUs, through Level Zero and OpenCL. Nothing executes."""

import re
from dataclasses import replace

import pytest
import torch

import xpuc
from tests.helpers import level_zero
from tests.helpers.ocloc import disassemble
from tests.runtime.drivers.level_zero.simulation import load_and_call
from xpuc.targets.intel_gpus import family_of


@pytest.fixture(scope="module")
def artifact():
    level_zero.current_driver()
    model = torch.nn.Linear(32, 8)
    return xpuc.compile(model, (torch.ones(16, 32),), targets=["intel-gpu", "dg2"], precision="fp16")


@pytest.fixture
def on_driver(run):
    def on_driver(root, family, script, **keys):
        variables = level_zero.simulated_environment(family) | level_zero.opencl_variables(root) | keys
        return run(script, variables, level_zero.python_with_driver(root)).splitlines()

    return on_driver


@pytest.fixture
def old_driver(on_driver):
    level_zero.simulated_dg2_environment()
    [version] = on_driver(None, "dg2", "print(OpenCLDriver().devices()[1].driver_version)")
    if not family_of(0x8086, 0x56A0).xmx_problem("the driver", version):
        pytest.skip("the system's driver is not an old one")


@pytest.mark.usefixtures("old_driver")
def test_an_old_driver_is_never_given_xmx_code(artifact, on_driver, tmp_path):
    artifact.save(tmp_path / "model.xpu")
    script = """
        import logging, sys
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        for device in ("xpu", "opencl:1"):
            with xpuc.load_compiled("model.xpu", device) as model:
                assert model.target == "intel-gpu"
            with pytest.raises(XpucError, match="(?s)dg2 needs a newer driver.*leave out the target"):
                xpuc.load_compiled("model.xpu", device, "dg2")
    """
    level_zero_warning, opencl_warning = on_driver(None, "dg2", script)
    assert "23.26 or later, and the driver is 1.3." in level_zero_warning
    assert "23.26 or later, and the driver is 2" in opencl_warning


@pytest.mark.usefixtures("old_driver")
def test_an_old_driver_is_not_given_a_current_oclocs_binaries(on_driver, tmp_path):
    xpuc.compile(torch.nn.Linear(32, 8), (torch.ones(4, 32),), targets=["dg2"]).save(tmp_path / "model.xpu")
    script = """
        with xpuc.load_compiled("model.xpu", "xpu") as model:
            print(model.target)
    """
    assert on_driver(None, "dg2", script) == ["dg2"]


def test_a_current_driver_builds_xmx_code_through_opencl(artifact, on_driver, tmp_path):
    artifact.save(tmp_path / "model.xpu")
    script = """
        from pathlib import Path
        from xpuc.runtime.drivers.opencl.device import ProgramBuilder

        binaries, binary_of = [], ProgramBuilder._binary_of
        ProgramBuilder._binary_of = lambda *each: binaries.append(binary_of(*each)) or b""
        xpuc.load_compiled("model.xpu", "opencl:1", "dg2").close()
        for number, binary in enumerate(binaries):
            Path(f"{number}.zebin").write_bytes(binary)
    """
    on_driver(level_zero.current_driver(), "dg2", script)
    listings = [disassemble(path.read_bytes(), "acm-g10") for path in tmp_path.glob("*.zebin")]
    assert any("dpas" in text for listing in listings for text in listing.values())


@pytest.mark.parametrize("tools", [{"ocloc": "22.43.24595"}, {}], ids=["old", "unknown"])
def test_a_current_driver_builds_anew_what_an_old_ocloc_has_built(artifact, tmp_path, tools):
    assert all(kernel.native for kernel in artifact.manifest.variants[1].kernels)
    replace(artifact, manifest=replace(artifact.manifest, tools=tools)).save(tmp_path / "model.xpu")
    accepted = load_and_call(tmp_path / "model.xpu", "dg2", level_zero.current_driver())["accepted"]
    assert accepted["zeModuleCreate SPIR-V"] and "zeModuleCreate native" not in accepted


@pytest.mark.parametrize(("family", "width"), [("dg2", 8), ("mtl", None), ("arl-h", 8), ("nvl-p", 16)])
def test_the_driver_says_which_gpus_have_a_matrix_unit(on_driver, family, width):
    """Without the table of families, as for a GPU that is newer than it."""
    script = """
        from xpuc.targets import intel_gpus

        intel_gpus._BY_ID.clear()
        for info in (LevelZeroDriver().devices()[0], OpenCLDriver().devices()[1]):
            print(sorted(info.matrix_shapes), info.matrix_problem)
    """
    shapes = [(8, width, 16)] if width else []
    assert on_driver(level_zero.current_driver(), family, script) == [f"{shapes} None"] * 2


def test_iris_xe_divides_through_opencl_as_it_does_through_level_zero(on_driver, tmp_path):
    """It does not advertise correct rounding there. The plain division is a few instructions."""
    script = """
        from pathlib import Path
        from xpuc.runtime.drivers.level_zero.kernel import Module
        from xpuc.runtime.drivers.opencl import api

        spirv = kernels.divide_and_root("kernel", 64).spirv
        opencl, level_zero = OpenCLDriver(), LevelZeroDriver()
        config = opencl._find()[1].number(api.CL_DEVICE_SINGLE_FP_CONFIG)
        assert not config & api.CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT
        device = opencl.open(opencl.devices()[1])
        Path("opencl").write_bytes(device.programs._binary_of(device.programs.build(spirv, device)))
        device = level_zero.open(level_zero.devices()[0])
        Path("level_zero").write_bytes(Module(device._context, spirv, native=False).native_binary())
    """
    on_driver(level_zero.current_driver(), "tgl", script)
    first, second = (
        re.findall(r"\bmath\.\w+|\bmadm?\b", disassemble((tmp_path / name).read_bytes(), "tgllp")["run"])
        for name in ("opencl", "level_zero")
    )
    assert sorted(first) == sorted(second) and "mad" in first
