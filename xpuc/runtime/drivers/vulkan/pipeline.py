"""From a kernel's SPIR-V to a compute pipeline, with a pipeline cache of its own that lives on disk."""

from contextlib import closing, suppress
from ctypes import byref, c_size_t, c_uint32, c_void_p, create_string_buffer

from xpuc.format.spirv import Instruction, Op, assemble, instructions
from xpuc.runtime.drivers.native import Resource
from xpuc.runtime.drivers.protocol import DeviceInfo, KernelSource
from xpuc.runtime.drivers.vulkan import api as vk
from xpuc.runtime.drivers.vulkan import lavapipe, structs
from xpuc.runtime.drivers.vulkan.context import Adapter, Context
from xpuc.runtime.drivers.vulkan.structs import VkPhysicalDeviceFloatControlsProperties as FloatControls
from xpuc.support.cache import CacheEntry
from xpuc.support.errors import XpucError


def create_pipeline(
    context: Context, info: DeviceInfo, layout: c_void_p, source: KernelSource, owner: Resource
) -> c_void_p:
    spirv = fit_float_controls(source.spirv, context.adapter.float_controls)
    if context.adapter.is_faulty_lavapipe:
        spirv = lavapipe.hide_zeros(spirv)
    properties = context.adapter.properties
    driver = (*info.identity, properties.driverVersion, bytes(properties.pipelineCacheUUID))
    entry = CacheEntry(*driver, source.entry, source.subgroup_size or 0, spirv)
    saved = entry.read()
    with closing(Resource()) as scope:
        # A driver ignores saved data that it cannot use.
        cache = _create_cache(context, saved or b"", scope)
        stage = _describe_stage(source, _create_module(context, spirv, scope), context.adapter)
        request = structs.VkComputePipelineCreateInfo(stage=stage, layout=layout)
        pipeline = context.create(owner, "vkCreateComputePipelines", cache, 1, byref(request))
        if saved is None:
            with suppress(XpucError):
                entry.write(_data_of(context, cache))
    return pipeline


def _create_cache(context: Context, data: bytes, owner: Resource) -> c_void_p:
    request = structs.VkPipelineCacheCreateInfo(initialDataSize=len(data), pInitialData=data or None)
    return context.create(owner, "vkCreatePipelineCache", byref(request))


def _data_of(context: Context, cache: c_void_p) -> bytes:
    size = c_size_t()
    context.call("vkGetPipelineCacheData", cache, byref(size), None)
    data = create_string_buffer(size.value)
    context.call("vkGetPipelineCacheData", cache, byref(size), data)
    return data.raw[: size.value]


def _create_module(context: Context, spirv: bytes, owner: Resource) -> c_void_p:
    code = (c_uint32 * (len(spirv) // 4)).from_buffer_copy(spirv)
    request = structs.VkShaderModuleCreateInfo(codeSize=len(spirv), pCode=structs.ref(code))
    return context.create(owner, "vkCreateShaderModule", byref(request))


def _describe_stage(source: KernelSource, module: c_void_p, adapter: Adapter) -> structs.Chained:
    stage = structs.VkPipelineShaderStageCreateInfo(
        stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName=source.entry.encode()
    )
    if source.subgroup_size is None:
        return stage
    if source.group_size % source.subgroup_size == 0:
        stage.flags = vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
    if adapter.can_require_subgroup_size:
        size = structs.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
            requiredSubgroupSize=source.subgroup_size
        )
        stage.pNext = structs.ref(size)
    return stage


_PRESERVE, _ROUND_TO_EVEN = 4461, 4462
"""The execution modes SignedZeroInfNanPreserve and RoundingModeRTE. Each takes a width in bits."""

_CAPABILITIES = {_PRESERVE: 4466, _ROUND_TO_EVEN: 4467}
_WIDTHS = (16, 32, 64)

# The widths that must all round alike.
_TIED_WIDTHS = {
    vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: {16, 64},
    vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE: {16, 32, 64},
}


def fit_float_controls(spirv: bytes, offered: FloatControls) -> bytes:
    """The module without the float controls that the device lacks, which would make it invalid there."""
    module = list(instructions(spirv))
    asked = set(filter(None, map(_control_of, module)))
    kept = asked & _supported(offered)
    tied = {(_ROUND_TO_EVEN, width) for width in _TIED_WIDTHS.get(offered.roundingModeIndependence, ())}
    if tied & (asked - kept):
        kept -= tied
    if kept == asked:
        return spirv
    unused = _CAPABILITIES.keys() - {mode for mode, _ in kept}
    capabilities = [Instruction(Op.Capability, [_CAPABILITIES[mode]]) for mode in unused]
    dropped = asked - kept
    return assemble(
        spirv, (each for each in module if _control_of(each) not in dropped and each not in capabilities)
    )


def _control_of(instruction: Instruction) -> tuple[int, int] | None:
    match instruction.operands:
        case [_, mode, width] if mode in _CAPABILITIES and instruction.opcode == Op.ExecutionMode:
            return mode, width
    return None


def _supported(offered: FloatControls) -> set[tuple[int, int]]:
    fields = {_PRESERVE: "shaderSignedZeroInfNanPreserveFloat", _ROUND_TO_EVEN: "shaderRoundingModeRTEFloat"}
    return {
        (mode, width)
        for mode, field in fields.items()
        for width in _WIDTHS
        if getattr(offered, f"{field}{width}")
    }
