"""What the driver uses of `ze_api.h`, `ze_loader.h` and Intel's `ze_intel_gpu.h`, under their names."""

from ctypes import POINTER, Structure, c_char, c_char_p, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any, ClassVar

ZE_INIT_FLAG_GPU_ONLY = 1
ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2 = 0x20006
ZE_DEVICE_TYPE_GPU = 1
ZE_DEVICE_PROPERTY_FLAG_INTEGRATED = 1
ZE_DEVICE_MODULE_FLAG_FP16 = 1
ZE_DEVICE_MODULE_FLAG_FP64 = 2
ZE_INTEL_DEVICE_MODULE_EXP_FLAG_DPAS = 2
ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE = 1
ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS = 2
ZE_EVENT_POOL_FLAG_HOST_VISIBLE = 1
ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP = 4
ZE_MODULE_FORMAT_IL_SPIRV = 0
ZE_MODULE_FORMAT_NATIVE = 1
ZEL_HANDLE_CONTEXT = 2


class Result(IntEnum):
    """`ze_result_t`, without the prefix `ZE_RESULT_`."""

    SUCCESS = 0
    NOT_READY = 1
    ERROR_DEVICE_LOST = 0x70000001
    ERROR_OUT_OF_HOST_MEMORY = 0x70000002
    ERROR_OUT_OF_DEVICE_MEMORY = 0x70000003
    ERROR_MODULE_BUILD_FAILURE = 0x70000004
    ERROR_MODULE_LINK_FAILURE = 0x70000005
    ERROR_DEVICE_REQUIRES_RESET = 0x70000006
    ERROR_DEVICE_IN_LOW_POWER_STATE = 0x70000007
    ERROR_INSUFFICIENT_PERMISSIONS = 0x70010000
    ERROR_NOT_AVAILABLE = 0x70010001
    ERROR_DEPENDENCY_UNAVAILABLE = 0x70020000
    ERROR_UNINITIALIZED = 0x78000001
    ERROR_UNSUPPORTED_VERSION = 0x78000002
    ERROR_UNSUPPORTED_FEATURE = 0x78000003
    ERROR_INVALID_ARGUMENT = 0x78000004
    ERROR_INVALID_NULL_HANDLE = 0x78000005
    ERROR_HANDLE_OBJECT_IN_USE = 0x78000006
    ERROR_INVALID_NULL_POINTER = 0x78000007
    ERROR_INVALID_SIZE = 0x78000008
    ERROR_UNSUPPORTED_SIZE = 0x78000009
    ERROR_UNSUPPORTED_ALIGNMENT = 0x7800000A
    ERROR_INVALID_SYNCHRONIZATION_OBJECT = 0x7800000B
    ERROR_INVALID_ENUMERATION = 0x7800000C
    ERROR_UNSUPPORTED_ENUMERATION = 0x7800000D
    ERROR_UNSUPPORTED_IMAGE_FORMAT = 0x7800000E
    ERROR_INVALID_NATIVE_BINARY = 0x7800000F
    ERROR_INVALID_GLOBAL_NAME = 0x78000010
    ERROR_INVALID_KERNEL_NAME = 0x78000011
    ERROR_INVALID_FUNCTION_NAME = 0x78000012
    ERROR_INVALID_GROUP_SIZE_DIMENSION = 0x78000013
    ERROR_INVALID_GLOBAL_WIDTH_DIMENSION = 0x78000014
    ERROR_INVALID_KERNEL_ARGUMENT_INDEX = 0x78000015
    ERROR_INVALID_KERNEL_ARGUMENT_SIZE = 0x78000016
    ERROR_INVALID_KERNEL_ATTRIBUTE_VALUE = 0x78000017
    ERROR_INVALID_MODULE_UNLINKED = 0x78000018
    ERROR_INVALID_COMMAND_LIST_TYPE = 0x78000019
    ERROR_OVERLAPPING_REGIONS = 0x7800001A
    ERROR_UNKNOWN = 0x7FFFFFFE


class Tagged(Structure):
    """A structure that starts with its type's tag, which a new instance already holds."""

    STYPE: ClassVar[int]

    def __init__(self, **fields: Any) -> None:
        super().__init__(stype=self.STYPE, **fields)


_TAG = (("stype", c_uint32), ("pNext", c_void_p))
_UUID = c_uint8 * 16
_NAME = c_char * 256


class ze_driver_properties_t(Tagged):
    STYPE = 0x1
    _fields_ = (*_TAG, ("uuid", _UUID), ("driverVersion", c_uint32))


class ze_device_properties_t(Tagged):
    STYPE = 0x3
    _fields_ = (
        *_TAG,
        ("type", c_uint32),
        ("vendorId", c_uint32),
        ("deviceId", c_uint32),
        ("flags", c_uint32),
        ("subdeviceId", c_uint32),
        ("coreClockRate", c_uint32),
        ("maxMemAllocSize", c_uint64),
        ("maxHardwareContexts", c_uint32),
        ("maxCommandQueuePriority", c_uint32),
        ("numThreadsPerEU", c_uint32),
        ("physicalEUSimdWidth", c_uint32),
        ("numEUsPerSubslice", c_uint32),
        ("numSubslicesPerSlice", c_uint32),
        ("numSlices", c_uint32),
        ("timerResolution", c_uint64),
        ("timestampValidBits", c_uint32),
        ("kernelTimestampValidBits", c_uint32),
        ("uuid", _UUID),
        ("name", _NAME),
    )


class ze_device_compute_properties_t(Tagged):
    STYPE = 0x4
    _fields_ = (
        *_TAG,
        ("maxTotalGroupSize", c_uint32),
        ("maxGroupSizeX", c_uint32),
        ("maxGroupSizeY", c_uint32),
        ("maxGroupSizeZ", c_uint32),
        ("maxGroupCountX", c_uint32),
        ("maxGroupCountY", c_uint32),
        ("maxGroupCountZ", c_uint32),
        ("maxSharedLocalMemory", c_uint32),
        ("numSubGroupSizes", c_uint32),
        ("subGroupSizes", c_uint32 * 8),
    )


class ze_device_module_properties_t(Tagged):
    STYPE = 0x5
    _fields_ = (
        *_TAG,
        ("spirvVersionSupported", c_uint32),
        ("flags", c_uint32),
        ("fp16flags", c_uint32),
        ("fp32flags", c_uint32),
        ("fp64flags", c_uint32),
        ("maxArgumentsSize", c_uint32),
        ("printfBufferSize", c_uint32),
        ("nativeKernelSupported", _UUID),
    )


class ze_intel_device_module_dp_exp_properties_t(Tagged):
    STYPE = 0x30013
    _fields_ = (*_TAG, ("flags", c_uint32))


class ze_device_memory_properties_t(Tagged):
    STYPE = 0x7
    _fields_ = (
        *_TAG,
        ("flags", c_uint32),
        ("maxClockRate", c_uint32),
        ("maxBusWidth", c_uint32),
        ("totalSize", c_uint64),
        ("name", _NAME),
    )


class ze_command_queue_group_properties_t(Tagged):
    STYPE = 0x6
    _fields_ = (*_TAG, ("flags", c_uint32), ("maxMemoryFillPatternSize", c_size_t), ("numQueues", c_uint32))


class ze_kernel_properties_t(Tagged):
    STYPE = 0x1E
    _fields_ = (
        *_TAG,
        ("numKernelArgs", c_uint32),
        ("requiredGroupSizeX", c_uint32),
        ("requiredGroupSizeY", c_uint32),
        ("requiredGroupSizeZ", c_uint32),
        ("requiredNumSubGroups", c_uint32),
        ("requiredSubgroupSize", c_uint32),
        ("maxSubgroupSize", c_uint32),
        ("maxNumSubgroups", c_uint32),
        ("localMemSize", c_uint32),
        ("privateMemSize", c_uint32),
        ("spillMemSize", c_uint32),
        ("uuid", _UUID * 2),
    )


class ze_context_desc_t(Tagged):
    STYPE = 0xD
    _fields_ = (*_TAG, ("flags", c_uint32))


class ze_command_queue_desc_t(Tagged):
    STYPE = 0xE
    _fields_ = (
        *_TAG,
        ("ordinal", c_uint32),
        ("index", c_uint32),
        ("flags", c_uint32),
        ("mode", c_uint32),
        ("priority", c_uint32),
    )


class ze_command_list_desc_t(Tagged):
    STYPE = 0xF
    _fields_ = (*_TAG, ("commandQueueGroupOrdinal", c_uint32), ("flags", c_uint32))


class ze_event_pool_desc_t(Tagged):
    STYPE = 0x10
    _fields_ = (*_TAG, ("flags", c_uint32), ("count", c_uint32))


class ze_event_desc_t(Tagged):
    STYPE = 0x11
    _fields_ = (*_TAG, ("index", c_uint32), ("signal", c_uint32), ("wait", c_uint32))


class ze_fence_desc_t(Tagged):
    STYPE = 0x12
    _fields_ = (*_TAG, ("flags", c_uint32))


class ze_device_mem_alloc_desc_t(Tagged):
    STYPE = 0x15
    _fields_ = (*_TAG, ("flags", c_uint32), ("ordinal", c_uint32))


class ze_host_mem_alloc_desc_t(Tagged):
    STYPE = 0x16
    _fields_ = (*_TAG, ("flags", c_uint32))


class ze_module_desc_t(Tagged):
    STYPE = 0x1B
    _fields_ = (
        *_TAG,
        ("format", c_uint32),
        ("inputSize", c_size_t),
        ("pInputModule", c_char_p),
        ("pBuildFlags", c_char_p),
        ("pConstants", c_void_p),
    )


class ze_kernel_desc_t(Tagged):
    STYPE = 0x1D
    _fields_ = (*_TAG, ("flags", c_uint32), ("pKernelName", c_char_p))


class ze_group_count_t(Structure):
    _fields_ = (("groupCountX", c_uint32), ("groupCountY", c_uint32), ("groupCountZ", c_uint32))


class ze_kernel_timestamp_data_t(Structure):
    _fields_ = (("kernelStart", c_uint64), ("kernelEnd", c_uint64))


class ze_kernel_timestamp_result_t(Structure):
    _fields_ = (("global", ze_kernel_timestamp_data_t), ("context", ze_kernel_timestamp_data_t))


_HANDLE = c_void_p
_HANDLES = POINTER(c_void_p)
_COUNT = POINTER(c_uint32)
_EVENTS = (_HANDLE, c_uint32, _HANDLES)

FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "zeInit": (c_uint32,),
    "zeDriverGet": (_COUNT, _HANDLES),
    "zeDriverGetProperties": (_HANDLE, POINTER(ze_driver_properties_t)),
    "zeDeviceGet": (_HANDLE, _COUNT, _HANDLES),
    "zeDeviceGetProperties": (_HANDLE, POINTER(ze_device_properties_t)),
    "zeDeviceGetComputeProperties": (_HANDLE, POINTER(ze_device_compute_properties_t)),
    "zeDeviceGetModuleProperties": (_HANDLE, POINTER(ze_device_module_properties_t)),
    "zeDeviceGetMemoryProperties": (_HANDLE, _COUNT, POINTER(ze_device_memory_properties_t)),
    "zeDeviceGetCommandQueueGroupProperties": (_HANDLE, _COUNT, POINTER(ze_command_queue_group_properties_t)),
    "zeContextCreate": (_HANDLE, POINTER(ze_context_desc_t), _HANDLES),
    "zeContextMakeMemoryResident": (_HANDLE, _HANDLE, c_void_p, c_size_t),
    "zeContextDestroy": (_HANDLE,),
    "zeMemAllocDevice": (_HANDLE, POINTER(ze_device_mem_alloc_desc_t), c_size_t, c_size_t, _HANDLE, _HANDLES),
    "zeMemAllocHost": (_HANDLE, POINTER(ze_host_mem_alloc_desc_t), c_size_t, c_size_t, _HANDLES),
    "zeMemFree": (_HANDLE, c_void_p),
    "zeModuleCreate": (_HANDLE, _HANDLE, POINTER(ze_module_desc_t), _HANDLES, _HANDLES),
    "zeModuleGetNativeBinary": (_HANDLE, POINTER(c_size_t), c_void_p),
    "zeModuleDestroy": (_HANDLE,),
    "zeModuleBuildLogGetString": (_HANDLE, POINTER(c_size_t), c_char_p),
    "zeModuleBuildLogDestroy": (_HANDLE,),
    "zeKernelCreate": (_HANDLE, POINTER(ze_kernel_desc_t), _HANDLES),
    "zeKernelGetProperties": (_HANDLE, POINTER(ze_kernel_properties_t)),
    "zeKernelSetGroupSize": (_HANDLE, c_uint32, c_uint32, c_uint32),
    "zeKernelSetArgumentValue": (_HANDLE, c_uint32, c_size_t, c_void_p),
    "zeKernelDestroy": (_HANDLE,),
    "zeCommandListCreate": (_HANDLE, _HANDLE, POINTER(ze_command_list_desc_t), _HANDLES),
    "zeCommandListAppendBarrier": (_HANDLE, *_EVENTS),
    "zeCommandListAppendMemoryCopy": (_HANDLE, c_void_p, c_void_p, c_size_t, *_EVENTS),
    "zeCommandListAppendLaunchKernel": (_HANDLE, _HANDLE, POINTER(ze_group_count_t), *_EVENTS),
    "zeCommandListClose": (_HANDLE,),
    "zeCommandListReset": (_HANDLE,),
    "zeCommandListDestroy": (_HANDLE,),
    "zeCommandQueueCreate": (_HANDLE, _HANDLE, POINTER(ze_command_queue_desc_t), _HANDLES),
    "zeCommandQueueExecuteCommandLists": (_HANDLE, c_uint32, _HANDLES, _HANDLE),
    "zeCommandQueueSynchronize": (_HANDLE, c_uint64),
    "zeCommandQueueDestroy": (_HANDLE,),
    "zeEventPoolCreate": (_HANDLE, POINTER(ze_event_pool_desc_t), c_uint32, _HANDLES, _HANDLES),
    "zeEventPoolDestroy": (_HANDLE,),
    "zeEventCreate": (_HANDLE, POINTER(ze_event_desc_t), _HANDLES),
    "zeEventHostReset": (_HANDLE,),
    "zeEventQueryKernelTimestamp": (_HANDLE, POINTER(ze_kernel_timestamp_result_t)),
    "zeEventDestroy": (_HANDLE,),
    "zeFenceCreate": (_HANDLE, POINTER(ze_fence_desc_t), _HANDLES),
    "zeFenceHostSynchronize": (_HANDLE, c_uint64),
    "zeFenceReset": (_HANDLE,),
    "zeFenceDestroy": (_HANDLE,),
    "zelLoaderTranslateHandle": (c_uint32, _HANDLE, _HANDLES),
}
"""The argument types of each function. All return a `Result`."""
