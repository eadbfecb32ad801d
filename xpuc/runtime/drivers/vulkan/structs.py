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
from typing import Any

from xpuc.runtime.drivers.native import Tagged, fields

U32, U64, POINTER = c_uint32, c_uint64, c_void_p


def ref(value: Any) -> c_void_p:
    """A pointer that keeps `value` alive, also once it is stored in a structure."""
    return cast(pointer(value), c_void_p)


class Chained(Tagged):
    _fields_ = fields(sType=U32, pNext=POINTER)


def chain(first: Chained, *rest: Chained) -> c_void_p:
    first.pNext = chain(*rest) if rest else None
    return ref(first)


def clear_unused(struct: Structure) -> None:
    for name, kind, *_ in struct._fields_:
        if name.startswith("_unused"):
            setattr(struct, name, kind())


class VkApplicationInfo(Chained, tag=0):
    _fields_ = fields(pApplicationName=c_char_p, _unused=U64 * 2, engineVersion=U32, apiVersion=U32)


class VkInstanceCreateInfo(Chained, tag=1):
    _fields_ = fields(flags=U32, pApplicationInfo=POINTER, _unused=U64 * 4)


class VkExtensionProperties(Structure):
    _fields_ = fields(extensionName=c_char * 256, specVersion=U32)


class VkQueueFamilyProperties(Structure):
    _fields_ = fields(queueFlags=U32, queueCount=U32, timestampValidBits=U32, _unused=U32 * 3)


class VkPhysicalDeviceLimits(Structure):
    _fields_ = fields(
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
    _fields_ = fields(
        "apiVersion driverVersion vendorID deviceID deviceType",
        deviceName=c_char * 256,
        pipelineCacheUUID=c_uint8 * 16,
        limits=VkPhysicalDeviceLimits,
        _unused_rest=U32 * 5,
    )


class VkPhysicalDeviceProperties2(Chained, tag=1000059001):
    _fields_ = fields(properties=VkPhysicalDeviceProperties)


class VkPhysicalDeviceDriverProperties(Chained, tag=1000196000):
    _fields_ = fields(driverID=U32, driverName=c_char * 256, driverInfo=c_char * 256, _unused=U32)


class VkPhysicalDeviceFloatControlsProperties(Chained, tag=1000197000):
    _fields_ = fields(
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


class VkPhysicalDeviceMaintenance3Properties(Chained, tag=1000168000):
    _fields_ = fields(maxPerSetDescriptors=U32, maxMemoryAllocationSize=U64)


class VkPhysicalDeviceMaintenance4Properties(Chained, tag=1000413001):
    _fields_ = fields(maxBufferSize=U64)


class VkPhysicalDeviceSubgroupSizeControlProperties(Chained, tag=1000225000):
    _fields_ = fields(
        "minSubgroupSize maxSubgroupSize maxComputeWorkgroupSubgroups requiredSubgroupSizeStages"
    )


class VkCooperativeMatrixPropertiesKHR(Chained, tag=1000506001):
    _fields_ = fields("MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope")


class VkPhysicalDeviceFeatures(Structure):
    _fields_ = fields(
        _unused=U32 * 39, shaderFloat64=U32, shaderInt64=U32, shaderInt16=U32, _unused_rest=U32 * 13
    )


class VkPhysicalDeviceFeatures2(Chained, tag=1000059000):
    _fields_ = fields(features=VkPhysicalDeviceFeatures)


class VkPhysicalDeviceVulkan11Features(Chained, tag=49):
    _fields_ = fields(storageBuffer16BitAccess=U32, uniformAndStorageBuffer16BitAccess=U32, _unused=U32 * 10)


class VkPhysicalDeviceVulkan12Features(Chained, tag=51):
    _fields_ = fields(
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


class VkPhysicalDeviceSubgroupSizeControlFeatures(Chained, tag=1000225002):
    _fields_ = fields("subgroupSizeControl computeFullSubgroups")


class VkPhysicalDeviceCooperativeMatrixFeaturesKHR(Chained, tag=1000506000):
    _fields_ = fields(cooperativeMatrix=U32, _unused=U32)


class VkMemoryType(Structure):
    _fields_ = fields("propertyFlags heapIndex")


class VkMemoryHeap(Structure):
    _fields_ = fields(size=U64, flags=U32)


class VkPhysicalDeviceMemoryProperties(Structure):
    _fields_ = fields(
        memoryTypeCount=U32, memoryTypes=VkMemoryType * 32, memoryHeapCount=U32, memoryHeaps=VkMemoryHeap * 16
    )


class VkPhysicalDeviceMemoryProperties2(Chained, tag=1000059006):
    _fields_ = fields(memoryProperties=VkPhysicalDeviceMemoryProperties)


class VkPhysicalDeviceMemoryBudgetPropertiesEXT(Chained, tag=1000237000):
    _fields_ = fields(heapBudget=U64 * 16, heapUsage=U64 * 16)


class VkDeviceQueueCreateInfo(Chained, tag=2):
    _fields_ = fields(flags=U32, queueFamilyIndex=U32, queueCount=U32, pQueuePriorities=POINTER)


class VkDeviceCreateInfo(Chained, tag=3):
    _fields_ = fields(
        flags=U32,
        queueCreateInfoCount=U32,
        pQueueCreateInfos=POINTER,
        _unused=U64 * 2,
        enabledExtensionCount=U32,
        ppEnabledExtensionNames=POINTER,
        pEnabledFeatures=POINTER,
    )


class VkBufferCreateInfo(Chained, tag=12):
    _fields_ = fields(flags=U32, size=U64, usage=U32, sharingMode=U32, _unused=U64 * 2)


class VkMemoryRequirements(Structure):
    _fields_ = fields(size=U64, alignment=U64, memoryTypeBits=U32)


class VkMemoryAllocateInfo(Chained, tag=5):
    _fields_ = fields(allocationSize=U64, memoryTypeIndex=U32)


class VkMappedMemoryRange(Chained, tag=6):
    _fields_ = fields(memory=POINTER, offset=U64, size=U64)


class VkMemoryAllocateFlagsInfo(Chained, tag=1000060000):
    _fields_ = fields("flags deviceMask")


class VkBufferDeviceAddressInfo(Chained, tag=1000244001):
    _fields_ = fields(buffer=POINTER)


class VkShaderModuleCreateInfo(Chained, tag=16):
    _fields_ = fields(flags=U32, codeSize=c_size_t, pCode=POINTER)


class VkPushConstantRange(Structure):
    _fields_ = fields("stageFlags offset size")


class VkPipelineLayoutCreateInfo(Chained, tag=30):
    _fields_ = fields(_unused=U64 * 2, pushConstantRangeCount=U32, pPushConstantRanges=POINTER)


class VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(Chained, tag=1000225001):
    _fields_ = fields("requiredSubgroupSize")


class VkPipelineShaderStageCreateInfo(Chained, tag=18):
    _fields_ = fields(flags=U32, stage=U32, module=POINTER, pName=c_char_p, pSpecializationInfo=POINTER)


class VkPipelineCacheCreateInfo(Chained, tag=17):
    _fields_ = fields(flags=U32, initialDataSize=c_size_t, pInitialData=c_char_p)


class VkComputePipelineCreateInfo(Chained, tag=29):
    _fields_ = fields(flags=U32, stage=VkPipelineShaderStageCreateInfo, layout=POINTER, _unused=U64 * 2)


class VkCommandPoolCreateInfo(Chained, tag=39):
    _fields_ = fields("flags queueFamilyIndex")


class VkCommandBufferAllocateInfo(Chained, tag=40):
    _fields_ = fields(commandPool=POINTER, level=U32, commandBufferCount=U32)


class VkCommandBufferBeginInfo(Chained, tag=42):
    _fields_ = fields(flags=U32, pInheritanceInfo=POINTER)


class VkBufferCopy(Structure):
    _fields_ = fields(srcOffset=U64, dstOffset=U64, size=U64)


class VkMemoryBarrier(Chained, tag=46):
    _fields_ = fields("srcAccessMask dstAccessMask")


class VkQueryPoolCreateInfo(Chained, tag=11):
    _fields_ = fields("flags queryType queryCount pipelineStatistics")


class VkFenceCreateInfo(Chained, tag=8):
    _fields_ = fields("flags")


class VkSubmitInfo(Chained, tag=4):
    _fields_ = fields(_unused=U64 * 3, commandBufferCount=U32, pCommandBuffers=POINTER, _unused_rest=U64 * 2)
