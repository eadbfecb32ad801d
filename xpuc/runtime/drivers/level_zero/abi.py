"""What the driver uses of `ze_api.h`, `ze_loader.h` and Intel's `ze_intel_gpu.h`, under their names."""

from ctypes import POINTER, Structure, c_char, c_char_p, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from xpuc.runtime.drivers.native import Tagged, fields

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


_UUID = c_uint8 * 16
_NAME = c_char * 256


class Chained(Tagged):
    _fields_ = fields(stype=c_uint32, pNext=c_void_p)


class ze_driver_properties_t(Chained, tag=0x1):
    _fields_ = fields(uuid=_UUID, driverVersion=c_uint32)


class ze_device_properties_t(Chained, tag=0x3):
    _fields_ = fields(
        "type vendorId deviceId flags subdeviceId coreClockRate",
        maxMemAllocSize=c_uint64,
        maxHardwareContexts=c_uint32,
        maxCommandQueuePriority=c_uint32,
        numThreadsPerEU=c_uint32,
        physicalEUSimdWidth=c_uint32,
        numEUsPerSubslice=c_uint32,
        numSubslicesPerSlice=c_uint32,
        numSlices=c_uint32,
        timerResolution=c_uint64,
        timestampValidBits=c_uint32,
        kernelTimestampValidBits=c_uint32,
        uuid=_UUID,
        name=_NAME,
    )


class ze_device_usablemem_size_ext_properties_t(Chained, tag=0x20041):
    _fields_ = fields(currUsableMemSize=c_uint64)


class ze_device_compute_properties_t(Chained, tag=0x4):
    _fields_ = fields(
        "maxTotalGroupSize maxGroupSizeX maxGroupSizeY maxGroupSizeZ maxGroupCountX maxGroupCountY",
        "maxGroupCountZ maxSharedLocalMemory numSubGroupSizes",
        subGroupSizes=c_uint32 * 8,
    )


class ze_device_module_properties_t(Chained, tag=0x5):
    _fields_ = fields(
        "spirvVersionSupported flags fp16flags fp32flags fp64flags maxArgumentsSize printfBufferSize",
        nativeKernelSupported=_UUID,
    )


class ze_intel_device_module_dp_exp_properties_t(Chained, tag=0x30013):
    _fields_ = fields("flags")


class ze_device_memory_properties_t(Chained, tag=0x7):
    _fields_ = fields("flags maxClockRate maxBusWidth", totalSize=c_uint64, name=_NAME)


class ze_command_queue_group_properties_t(Chained, tag=0x6):
    _fields_ = fields("flags", maxMemoryFillPatternSize=c_size_t, numQueues=c_uint32)


class ze_kernel_properties_t(Chained, tag=0x1E):
    _fields_ = fields(
        "numKernelArgs requiredGroupSizeX requiredGroupSizeY requiredGroupSizeZ requiredNumSubGroups",
        "requiredSubgroupSize maxSubgroupSize maxNumSubgroups localMemSize privateMemSize spillMemSize",
        uuid=_UUID * 2,
    )


class ze_context_desc_t(Chained, tag=0xD):
    _fields_ = fields("flags")


class ze_command_queue_desc_t(Chained, tag=0xE):
    _fields_ = fields("ordinal index flags mode priority")


class ze_command_list_desc_t(Chained, tag=0xF):
    _fields_ = fields("commandQueueGroupOrdinal flags")


class ze_event_pool_desc_t(Chained, tag=0x10):
    _fields_ = fields("flags count")


class ze_event_desc_t(Chained, tag=0x11):
    _fields_ = fields("index signal wait")


class ze_fence_desc_t(Chained, tag=0x12):
    _fields_ = fields("flags")


class ze_device_mem_alloc_desc_t(Chained, tag=0x15):
    _fields_ = fields("flags ordinal")


class ze_host_mem_alloc_desc_t(Chained, tag=0x16):
    _fields_ = fields("flags")


class ze_module_desc_t(Chained, tag=0x1B):
    _fields_ = fields(
        "format", inputSize=c_size_t, pInputModule=c_char_p, pBuildFlags=c_char_p, pConstants=c_void_p
    )


class ze_kernel_desc_t(Chained, tag=0x1D):
    _fields_ = fields("flags", pKernelName=c_char_p)


class ze_group_count_t(Structure):
    _fields_ = fields("groupCountX groupCountY groupCountZ")


class ze_kernel_timestamp_data_t(Structure):
    _fields_ = fields(kernelStart=c_uint64, kernelEnd=c_uint64)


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
