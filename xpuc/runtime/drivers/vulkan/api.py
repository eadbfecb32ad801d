"""Vulkan's constants and functions, under the names of the headers."""

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from xpuc.runtime.drivers.native import DEVICE_LOST_HINT
from xpuc.support.errors import XpucError

VK_API_VERSION_1_2 = 1 << 22 | 2 << 12
VK_API_VERSION_1_3 = 1 << 22 | 3 << 12
VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU = 1
VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU = 2
VK_PHYSICAL_DEVICE_TYPE_CPU = 4
VK_QUEUE_GRAPHICS_BIT = 0x1
VK_QUEUE_COMPUTE_BIT = 0x2
VK_MEMORY_HEAP_DEVICE_LOCAL_BIT = 0x1
VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT = 0x1
VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT = 0x2
VK_MEMORY_PROPERTY_HOST_COHERENT_BIT = 0x4
VK_MEMORY_PROPERTY_HOST_CACHED_BIT = 0x8
VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT = 0x2
VK_BUFFER_USAGE_TRANSFER_SRC_BIT = 0x1
VK_BUFFER_USAGE_TRANSFER_DST_BIT = 0x2
VK_BUFFER_USAGE_STORAGE_BUFFER_BIT = 0x20
VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT = 0x20000
VK_SHADER_STAGE_COMPUTE_BIT = 0x20
VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT = 0x2
VK_PIPELINE_BIND_POINT_COMPUTE = 1
VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT = 0x800
VK_PIPELINE_STAGE_TRANSFER_BIT = 0x1000
VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT = 0x2000
VK_PIPELINE_STAGE_HOST_BIT = 0x4000
VK_ACCESS_SHADER_READ_BIT = 0x20
VK_ACCESS_SHADER_WRITE_BIT = 0x40
VK_ACCESS_TRANSFER_READ_BIT = 0x800
VK_ACCESS_TRANSFER_WRITE_BIT = 0x1000
VK_ACCESS_HOST_READ_BIT = 0x2000
VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT = 0x2
VK_QUERY_TYPE_TIMESTAMP = 2
VK_QUERY_RESULT_64_BIT = 0x1
VK_QUERY_RESULT_WAIT_BIT = 0x2
VK_COMPONENT_TYPE_FLOAT16_KHR = 0
VK_COMPONENT_TYPE_FLOAT32_KHR = 1
VK_SCOPE_SUBGROUP_KHR = 3
VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY = 0
VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE = 2


class Result(IntEnum):
    VK_SUCCESS = 0
    VK_NOT_READY = 1
    VK_TIMEOUT = 2
    VK_ERROR_OUT_OF_HOST_MEMORY = -1
    VK_ERROR_OUT_OF_DEVICE_MEMORY = -2
    VK_ERROR_INITIALIZATION_FAILED = -3
    VK_ERROR_DEVICE_LOST = -4
    VK_ERROR_MEMORY_MAP_FAILED = -5
    VK_ERROR_LAYER_NOT_PRESENT = -6
    VK_ERROR_EXTENSION_NOT_PRESENT = -7
    VK_ERROR_FEATURE_NOT_PRESENT = -8
    VK_ERROR_INCOMPATIBLE_DRIVER = -9
    VK_ERROR_TOO_MANY_OBJECTS = -10
    VK_ERROR_UNKNOWN = -13


_HINTS: dict[int, str] = {
    Result.VK_ERROR_OUT_OF_HOST_MEMORY: "free some memory or use a smaller batch",
    Result.VK_ERROR_OUT_OF_DEVICE_MEMORY: "free some device memory, or use a smaller batch or precision",
    Result.VK_ERROR_DEVICE_LOST: DEVICE_LOST_HINT,
}

_RESULT, _U32, _U64, _P = c_int32, c_uint32, c_uint64, c_void_p
_CREATE = (_RESULT, _P, _P, _P, _P)
_DESTROY = (None, _P, _P, _P)

# The result's type, then those of the arguments.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "vkCreateInstance": (_RESULT, _P, _P, _P),
    "vkDestroyInstance": (None, _P, _P),
    "vkEnumeratePhysicalDevices": (_RESULT, _P, _P, _P),
    "vkEnumerateDeviceExtensionProperties": (_RESULT, _P, _P, _P, _P),
    "vkGetPhysicalDeviceProperties": (None, _P, _P),
    "vkGetPhysicalDeviceProperties2": (None, _P, _P),
    "vkGetPhysicalDeviceFeatures2": (None, _P, _P),
    "vkGetPhysicalDeviceMemoryProperties": (None, _P, _P),
    "vkGetPhysicalDeviceMemoryProperties2": (None, _P, _P),
    "vkGetPhysicalDeviceQueueFamilyProperties": (None, _P, _P, _P),
    "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR": (_RESULT, _P, _P, _P),
    "vkCreateDevice": _CREATE,
    "vkDestroyDevice": (None, _P, _P),
    "vkGetDeviceProcAddr": (_P, _P, _P),
    "vkGetDeviceQueue": (None, _P, _U32, _U32, _P),
    "vkCreateBuffer": _CREATE,
    "vkDestroyBuffer": _DESTROY,
    "vkGetBufferMemoryRequirements": (None, _P, _P, _P),
    "vkAllocateMemory": _CREATE,
    "vkFreeMemory": _DESTROY,
    "vkBindBufferMemory": (_RESULT, _P, _P, _P, _U64),
    "vkMapMemory": (_RESULT, _P, _P, _U64, _U64, _U32, _P),
    "vkFlushMappedMemoryRanges": (_RESULT, _P, _U32, _P),
    "vkInvalidateMappedMemoryRanges": (_RESULT, _P, _U32, _P),
    "vkGetBufferDeviceAddress": (_U64, _P, _P),
    "vkCreateShaderModule": _CREATE,
    "vkDestroyShaderModule": _DESTROY,
    "vkCreatePipelineLayout": _CREATE,
    "vkDestroyPipelineLayout": _DESTROY,
    "vkCreatePipelineCache": _CREATE,
    "vkDestroyPipelineCache": _DESTROY,
    "vkGetPipelineCacheData": (_RESULT, _P, _P, _P, _P),
    "vkCreateComputePipelines": (_RESULT, _P, _P, _U32, _P, _P, _P),
    "vkDestroyPipeline": _DESTROY,
    "vkCreateCommandPool": _CREATE,
    "vkDestroyCommandPool": _DESTROY,
    "vkAllocateCommandBuffers": (_RESULT, _P, _P, _P),
    "vkFreeCommandBuffers": (None, _P, _P, _U32, _P),
    "vkResetCommandBuffer": (_RESULT, _P, _U32),
    "vkBeginCommandBuffer": (_RESULT, _P, _P),
    "vkEndCommandBuffer": (_RESULT, _P),
    "vkCmdBindPipeline": (None, _P, _U32, _P),
    "vkCmdPushConstants": (None, _P, _P, _U32, _U32, _U32, _P),
    "vkCmdDispatch": (None, _P, _U32, _U32, _U32),
    "vkCmdCopyBuffer": (None, _P, _P, _P, _U32, _P),
    "vkCmdPipelineBarrier": (None, _P, _U32, _U32, _U32, _U32, _P, _U32, _P, _U32, _P),
    "vkCreateQueryPool": _CREATE,
    "vkDestroyQueryPool": _DESTROY,
    "vkCmdResetQueryPool": (None, _P, _P, _U32, _U32),
    "vkCmdWriteTimestamp": (None, _P, _U32, _P, _U32),
    "vkGetQueryPoolResults": (_RESULT, _P, _P, _U32, _U32, c_size_t, _P, _U64, _U32),
    "vkCreateFence": _CREATE,
    "vkDestroyFence": _DESTROY,
    "vkResetFences": (_RESULT, _P, _U32, _P),
    "vkGetFenceStatus": (_RESULT, _P, _P),
    "vkWaitForFences": (_RESULT, _P, _U32, _P, _U32, _U64),
    "vkQueueSubmit": (_RESULT, _P, _U32, _P, _P),
    "vkQueueWaitIdle": (_RESULT, _P),
}

RELEASES = {
    "vkCreateBuffer": "vkDestroyBuffer",
    "vkAllocateMemory": "vkFreeMemory",
    "vkCreateShaderModule": "vkDestroyShaderModule",
    "vkCreatePipelineLayout": "vkDestroyPipelineLayout",
    "vkCreatePipelineCache": "vkDestroyPipelineCache",
    "vkCreateComputePipelines": "vkDestroyPipeline",
    "vkCreateCommandPool": "vkDestroyCommandPool",
    "vkCreateQueryPool": "vkDestroyQueryPool",
    "vkCreateFence": "vkDestroyFence",
}


def check(result: int | None, function: str) -> None:
    """Only a negative result is an error."""
    if result is not None and result < 0:
        name = next((known.name for known in Result if known == result), f"error {result}")
        raise XpucError(f"Vulkan's {function} failed with {name}", _HINTS.get(result))


class Api(dict[str, Any]):
    """The functions of an instance or a device, each looked up when it is first used."""

    def __init__(self, look_up: Callable[[bytes], int | None]) -> None:
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        address = self._look_up(name.encode())
        if not address:
            raise XpucError(f"Vulkan has no function {name}", "update the GPU's driver and the Vulkan loader")
        self[name] = CFUNCTYPE(*SIGNATURES[name])(address)
        return self[name]

    def call(self, name: str, *arguments: object) -> None:
        check(self[name](*arguments), name)
