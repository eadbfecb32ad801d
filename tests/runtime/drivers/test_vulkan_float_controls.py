import subprocess
from contextlib import closing

import pytest

from tests.helpers.tools import require_program
from tests.helpers.vulkan import validated
from tests.runtime.drivers.kernels import assemble
from xpuc.runtime.drivers.protocol import KernelSource
from xpuc.runtime.drivers.vulkan import pipeline
from xpuc.runtime.drivers.vulkan.driver import VulkanDriver
from xpuc.runtime.drivers.vulkan.pipeline import FloatControls, fit_float_controls

PRESERVE, ROUND = "SignedZeroInfNanPreserve", "RoundingModeRTE"
ALL = [(mode, width) for mode in (PRESERVE, ROUND) for width in (16, 32, 64)]
ONLY_32_BITS_APART, ALL_APART, NONE_APART = range(3)


def shader(controls):
    text = f"""
        OpCapability Shader
        {" ".join(f"OpCapability {mode}" for mode in dict(controls))}
        OpMemoryModel Logical GLSL450
        OpEntryPoint GLCompute %run "run"
        OpExecutionMode %run LocalSize 1 1 1
        {" ".join(f"OpExecutionMode %run {mode} {width}" for mode, width in controls)}
        %void = OpTypeVoid
        %signature = OpTypeFunction %void
        %run = OpFunction %void None %signature
        %entry = OpLabel
        OpReturn
        OpFunctionEnd
    """
    return assemble(text, "vulkan1.2")


def without(*lacking):
    return [control for control in ALL if control not in lacking]


def device_with(controls, independence=ALL_APART):
    fields = {f"shader{mode}Float{width}": True for mode, width in controls}
    return FloatControls(roundingModeIndependence=independence, **fields)


@pytest.mark.parametrize("offered", [ALL, [], ALL[:3], ALL[3:], without((PRESERVE, 64), (ROUND, 16))])
def test_a_device_is_asked_for_what_it_has(offered):
    assert fit_float_controls(shader(ALL), device_with(offered)) == shader(offered)


@pytest.mark.parametrize(
    ("independence", "asked", "kept"),
    [
        (ONLY_32_BITS_APART, ALL, without((ROUND, 16), (ROUND, 64))),
        (NONE_APART, ALL, ALL[:3]),
        (NONE_APART, without((ROUND, 64)), without((ROUND, 64))),
    ],
)
def test_widths_that_must_round_alike_do(independence, asked, kept):
    assert fit_float_controls(shader(asked), device_with(without((ROUND, 64)), independence)) == shader(kept)


def test_the_driver_builds_the_fitted_module(monkeypatch):
    built, create_module = [], pipeline._create_module

    def spy(context, spirv, owner):
        built.append(spirv)
        return create_module(context, spirv, owner)

    monkeypatch.setattr(pipeline, "_create_module", spy)
    with validated(), closing((driver := VulkanDriver()).open(driver.devices()[0])) as device:
        # The layers know what the device really has.
        device.build([KernelSource(shader(ALL), "run", 1)])
        device.context.adapter.float_controls = device_with([])
        device.build([KernelSource(shader(ALL), "run", 1)])
    assert built[1] == shader([])
    listing = subprocess.run([require_program("spirv-dis")], input=built[0], capture_output=True).stdout
    assert f"{PRESERVE} 32".encode() in listing
