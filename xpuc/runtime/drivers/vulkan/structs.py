"""Vulkan's structures, under the names of the headers. An `_unused` field stands for a run of members."""

from ctypes import (
    Structure,
    c_char,
    c_char_p,
    c_float,
    c_size_t,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
    cast,
    pointer,
)
from typing import Any, ClassVar

U32, U64, POINTER = c_uint32, c_uint64, c_void_p


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


def _words(names: str) -> list[tuple[str, Any]]:
    return [(name, U32) for name in names.split()]


def ref(value: Any) -> c_void_p:
    """A pointer that keeps `value` alive, also once it is stored in a structure."""
    return cast(pointer(value), c_void_p)


class Chained(Structure):
    TYPE: ClassVar[int]
    _fields_ = _fields(sType=U32, pNext=POINTER)

    def __init__(self, **fields: object) -> None:
        super().__init__(sType=self.TYPE, **fields)


def chain(first: Chained, *rest: Chained) -> c_void_p:
    first.pNext = chain(*rest) if rest else None
    return ref(first)


def clear_unused(struct: Structure) -> None:
    for name, kind, *_ in struct._fields_:
        if name.startswith("_unused"):
            setattr(struct, name, kind())


class VkApplicationInfo(Chained):
    TYPE = 0
    _fields_ = _fields(pApplicationName=c_char_p, _unused=U64 * 2, engineVersion=U32, apiVersion=U32)


class VkInstanceCreateInfo(Chained):
    TYPE = 1
    _fields_ = _fields(flags=U32, pApplicationInfo=POINTER, _unused=U64 * 4)


class VkExtensionProperties(Structure):
    _fields_ = _fields(extensionName=c_char * 256, specVersion=U32)


class VkQueueFamilyProperties(Structure):
    _fields_ = _fields(queueFlags=U32, queueCount=U32, timestampValidBits=U32, _unused=U32 * 3)


class VkPhysicalDeviceLimits(Structure):
    _fields_ = _fields(
        _unused=U64 * 27,
        maxComputeSharedMemorySize=U32,
        maxComputeWorkGroupCount=U32 * 3,
        maxComputeWorkGroupInvocations=U32,
        maxComputeWorkGroupSize=U32 * 3,
        _unused_more=U64 * 22,
        timestampPeriod=c_float,
        _unused_rest=U32 * 17,
        nonCoherentAtomSize=U64,
    )


class VkPhysicalDeviceProperties(Structure):
    _fields_ = _words("apiVersion driverVersion vendorID deviceID deviceType") + _fields(
        deviceName=c_char * 256,
        pipelineCacheUUID=c_uint8 * 16,
        limits=VkPhysicalDeviceLimits,
        _unused_rest=U32 * 5,
    )


class VkPhysicalDeviceProperties2(Chained):
    TYPE = 1000059001
    _fields_ = _fields(properties=VkPhysicalDeviceProperties)


class VkPhysicalDeviceDriverProperties(Chained):
    TYPE = 1000196000
    _fields_ = _fields(driverID=U32, driverName=c_char * 256, driverInfo=c_char * 256, _unused=U32)


class VkPhysicalDeviceFloatControlsProperties(Chained):
    TYPE = 1000197000
    _fields_ = _fields(
        denormBehaviorIndependence=U32,
        roundingModeIndependence=U32,
        shaderSignedZeroInfNanPreserveFloat16=U32,
        shaderSignedZeroInfNanPreserveFloat32=U32,
        shaderSignedZeroInfNanPreserveFloat64=U32,
        _unused=U32 * 6,
        shaderRoundingModeRTEFloat16=U32,
        shaderRoundingModeRTEFloat32=U32,
        shaderRoundingModeRTEFloat64=U32,
        _unused_rest=U32 * 3,
    )


class VkPhysicalDeviceMaintenance3Properties(Chained):
    TYPE = 1000168000
    _fields_ = _fields(maxPerSetDescriptors=U32, maxMemoryAllocationSize=U64)


class VkPhysicalDeviceMaintenance4Properties(Chained):
    TYPE = 1000413001
    _fields_ = _fields(maxBufferSize=U64)


class VkPhysicalDeviceSubgroupSizeControlProperties(Chained):
    TYPE = 1000225000
    _fields_ = _words(
        "minSubgroupSize maxSubgroupSize maxComputeWorkgroupSubgroups requiredSubgroupSizeStages"
    )


class VkCooperativeMatrixPropertiesKHR(Chained):
    TYPE = 1000506001
    _fields_ = _words("MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope")


class VkPhysicalDeviceFeatures(Structure):
    _fields_ = _fields(
        _unused=U32 * 39, shaderFloat64=U32, shaderInt64=U32, shaderInt16=U32, _unused_rest=U32 * 13
    )


class VkPhysicalDeviceFeatures2(Chained):
    TYPE = 1000059000
    _fields_ = _fields(features=VkPhysicalDeviceFeatures)


class VkPhysicalDeviceVulkan11Features(Chained):
    TYPE = 49
    _fields_ = _fields(storageBuffer16BitAccess=U32, uniformAndStorageBuffer16BitAccess=U32, _unused=U32 * 10)


class VkPhysicalDeviceVulkan12Features(Chained):
    TYPE = 51
    _fields_ = _fields(
        _unused_1=U32 * 2,
        storageBuffer8BitAccess=U32,
        uniformAndStorageBuffer8BitAccess=U32,
        _unused_2=U32 * 3,
        shaderFloat16=U32,
        shaderInt8=U32,
        _unused_3=U32 * 22,
        scalarBlockLayout=U32,
        _unused_4=U32 * 2,
        shaderSubgroupExtendedTypes=U32,
        _unused_5=U32 * 3,
        bufferDeviceAddress=U32,
        _unused_6=U32 * 2,
        vulkanMemoryModel=U32,
        vulkanMemoryModelDeviceScope=U32,
        _unused_7=U32 * 4,
    )


class VkPhysicalDeviceSubgroupSizeControlFeatures(Chained):
    TYPE = 1000225002
    _fields_ = _words("subgroupSizeControl computeFullSubgroups")


class VkPhysicalDeviceCooperativeMatrixFeaturesKHR(Chained):
    TYPE = 1000506000
    _fields_ = _fields(cooperativeMatrix=U32, _unused=U32)


class VkMemoryType(Structure):
    _fields_ = _words("propertyFlags heapIndex")


class VkMemoryHeap(Structure):
    _fields_ = _fields(size=U64, flags=U32)


class VkPhysicalDeviceMemoryProperties(Structure):
    _fields_ = _fields(
        memoryTypeCount=U32, memoryTypes=VkMemoryType * 32, memoryHeapCount=U32, memoryHeaps=VkMemoryHeap * 16
    )


class VkDeviceQueueCreateInfo(Chained):
    TYPE = 2
    _fields_ = _fields(flags=U32, queueFamilyIndex=U32, queueCount=U32, pQueuePriorities=POINTER)


class VkDeviceCreateInfo(Chained):
    TYPE = 3
    _fields_ = _fields(
        flags=U32,
        queueCreateInfoCount=U32,
        pQueueCreateInfos=POINTER,
        _unused=U64 * 2,
        enabledExtensionCount=U32,
        ppEnabledExtensionNames=POINTER,
        pEnabledFeatures=POINTER,
    )


class VkBufferCreateInfo(Chained):
    TYPE = 12
    _fields_ = _fields(flags=U32, size=U64, usage=U32, sharingMode=U32, _unused=U64 * 2)


class VkMemoryRequirements(Structure):
    _fields_ = _fields(size=U64, alignment=U64, memoryTypeBits=U32)


class VkMemoryAllocateInfo(Chained):
    TYPE = 5
    _fields_ = _fields(allocationSize=U64, memoryTypeIndex=U32)


class VkMappedMemoryRange(Chained):
    TYPE = 6
    _fields_ = _fields(memory=POINTER, offset=U64, size=U64)


class VkMemoryAllocateFlagsInfo(Chained):
    TYPE = 1000060000
    _fields_ = _words("flags deviceMask")


class VkBufferDeviceAddressInfo(Chained):
    TYPE = 1000244001
    _fields_ = _fields(buffer=POINTER)


class VkShaderModuleCreateInfo(Chained):
    TYPE = 16
    _fields_ = _fields(flags=U32, codeSize=c_size_t, pCode=POINTER)


class VkPushConstantRange(Structure):
    _fields_ = _words("stageFlags offset size")


class VkPipelineLayoutCreateInfo(Chained):
    TYPE = 30
    _fields_ = _fields(_unused=U64 * 2, pushConstantRangeCount=U32, pPushConstantRanges=POINTER)


class VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(Chained):
    TYPE = 1000225001
    _fields_ = _words("requiredSubgroupSize")


class VkPipelineShaderStageCreateInfo(Chained):
    TYPE = 18
    _fields_ = _fields(flags=U32, stage=U32, module=POINTER, pName=c_char_p, pSpecializationInfo=POINTER)


class VkPipelineCacheCreateInfo(Chained):
    TYPE = 17
    _fields_ = _fields(flags=U32, initialDataSize=c_size_t, pInitialData=c_char_p)


class VkComputePipelineCreateInfo(Chained):
    TYPE = 29
    _fields_ = _fields(flags=U32, stage=VkPipelineShaderStageCreateInfo, layout=POINTER, _unused=U64 * 2)


class VkCommandPoolCreateInfo(Chained):
    TYPE = 39
    _fields_ = _words("flags queueFamilyIndex")


class VkCommandBufferAllocateInfo(Chained):
    TYPE = 40
    _fields_ = _fields(commandPool=POINTER, level=U32, commandBufferCount=U32)


class VkCommandBufferBeginInfo(Chained):
    TYPE = 42
    _fields_ = _fields(flags=U32, pInheritanceInfo=POINTER)


class VkBufferCopy(Structure):
    _fields_ = _fields(srcOffset=U64, dstOffset=U64, size=U64)


class VkMemoryBarrier(Chained):
    TYPE = 46
    _fields_ = _words("srcAccessMask dstAccessMask")


class VkQueryPoolCreateInfo(Chained):
    TYPE = 11
    _fields_ = _words("flags queryType queryCount pipelineStatistics")


class VkFenceCreateInfo(Chained):
    TYPE = 8
    _fields_ = _words("flags")


class VkSubmitInfo(Chained):
    TYPE = 4
    _fields_ = _fields(_unused=U64 * 3, commandBufferCount=U32, pCommandBuffers=POINTER, _unused_rest=U64 * 2)
