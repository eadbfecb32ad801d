"""Kernels that a card refuses, or that choose their sub-group size."""

from tests.runtime.drivers.kernels import assemble
from xpuc.runtime.drivers.protocol import KernelSource


def square(bits=32, *, subgroup_size=None, version="1.2"):
    """Squares the first float of its buffer, in a type of `bits` bits."""
    mode = f"OpExecutionMode %run SubgroupSize {subgroup_size}" if subgroup_size else ""
    text = f"""
        OpCapability Addresses
        OpCapability Kernel
        OpCapability Float16
        OpCapability Float64
        OpCapability SubgroupDispatch
        OpMemoryModel Physical64 OpenCL
        OpEntryPoint Kernel %run "square"
        {mode}
        %void = OpTypeVoid
        %float = OpTypeFloat {bits}
        %pointer = OpTypePointer CrossWorkgroup %float
        %signature = OpTypeFunction %void %pointer
        %run = OpFunction %void None %signature
        %buffer = OpFunctionParameter %pointer
        %entry = OpLabel
        %value = OpLoad %float %buffer
        %result = OpFMul %float %value %value
        OpStore %buffer %result
        OpReturn
        OpFunctionEnd
    """
    return KernelSource(assemble(text, f"spv{version}"), "square", 1, subgroup_size)
