/* The part of Level Zero's interface that the driver uses, under the names of its headers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    ZE_RESULT_NOT_READY = 1,
    ZE_RESULT_ERROR_DEVICE_LOST = 0x70000001,
    ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY = 0x70000002,
    ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY = 0x70000003,
    ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET = 0x70000006,
    ZE_INIT_FLAG_GPU_ONLY = 1,
    ZE_DEVICE_TYPE_GPU = 1,
    ZE_DEVICE_PROPERTY_FLAG_INTEGRATED = 1,
    ZE_DEVICE_MODULE_FLAG_FP16 = 1,
    ZE_DEVICE_MODULE_FLAG_FP64 = 2,
    ZE_INTEL_DEVICE_MODULE_EXP_FLAG_DPAS = 2,
    ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE = 1,
    ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS = 2,
    ZE_MODULE_FORMAT_IL_SPIRV = 0,
    ZE_MODULE_FORMAT_NATIVE = 1,
    ZEL_HANDLE_CONTEXT = 2,
    ZE_STRUCTURE_TYPE_DRIVER_PROPERTIES = 0x1,
    ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES = 0x3,
    ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES = 0x4,
    ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES = 0x5,
    ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES = 0x6,
    ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES = 0x7,
    ZE_STRUCTURE_TYPE_CONTEXT_DESC = 0xD,
    ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC = 0xE,
    ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC = 0xF,
    ZE_STRUCTURE_TYPE_FENCE_DESC = 0x12,
    ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC = 0x15,
    ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC = 0x16,
    ZE_STRUCTURE_TYPE_MODULE_DESC = 0x1B,
    ZE_STRUCTURE_TYPE_KERNEL_DESC = 0x1D,
    ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES = 0x1E,
    ZE_STRUCTURE_TYPE_INTEL_DEVICE_MODULE_DP_EXP_PROPERTIES = 0x30013,
};

#define CHAINED                                                                                              \
    uint32_t stype;                                                                                          \
    void *pNext

typedef struct {
    CHAINED;
    uint8_t uuid[16];
    uint32_t driverVersion;
} ze_driver_properties_t;

typedef struct {
    CHAINED;
    uint32_t type, vendorId, deviceId, flags, subdeviceId, coreClockRate;
    uint64_t maxMemAllocSize;
    uint32_t maxHardwareContexts, maxCommandQueuePriority, numThreadsPerEU, physicalEUSimdWidth;
    uint32_t numEUsPerSubslice, numSubslicesPerSlice, numSlices;
    uint64_t timerResolution;
    uint32_t timestampValidBits, kernelTimestampValidBits;
    uint8_t uuid[16];
    char name[256];
} ze_device_properties_t;

typedef struct {
    CHAINED;
    uint32_t maxTotalGroupSize, maxGroupSizeX, maxGroupSizeY, maxGroupSizeZ;
    uint32_t maxGroupCountX, maxGroupCountY, maxGroupCountZ, maxSharedLocalMemory;
    uint32_t numSubGroupSizes, subGroupSizes[8];
} ze_device_compute_properties_t;

typedef struct {
    CHAINED;
    uint32_t spirvVersionSupported, flags, fp16flags, fp32flags, fp64flags, maxArgumentsSize,
        printfBufferSize;
    uint8_t nativeKernelSupported[16];
} ze_device_module_properties_t;

typedef struct {
    CHAINED;
    uint32_t flags;
} ze_intel_device_module_dp_exp_properties_t, ze_context_desc_t, ze_fence_desc_t, ze_host_mem_alloc_desc_t;

typedef struct {
    CHAINED;
    uint32_t flags, maxClockRate, maxBusWidth;
    uint64_t totalSize;
    char name[256];
} ze_device_memory_properties_t;

typedef struct {
    CHAINED;
    uint32_t flags;
    size_t maxMemoryFillPatternSize;
    uint32_t numQueues;
} ze_command_queue_group_properties_t;

typedef struct {
    CHAINED;
    uint32_t numKernelArgs, requiredGroupSizeX, requiredGroupSizeY, requiredGroupSizeZ, requiredNumSubGroups;
    uint32_t requiredSubgroupSize, maxSubgroupSize, maxNumSubgroups, localMemSize, privateMemSize,
        spillMemSize;
    uint8_t uuid[32];
} ze_kernel_properties_t;

typedef struct {
    CHAINED;
    uint32_t ordinal, index, flags, mode, priority;
} ze_command_queue_desc_t;

typedef struct {
    CHAINED;
    uint32_t commandQueueGroupOrdinal, flags;
} ze_command_list_desc_t;

typedef struct {
    CHAINED;
    uint32_t flags, ordinal;
} ze_device_mem_alloc_desc_t;

typedef struct {
    CHAINED;
    uint32_t format;
    size_t inputSize;
    const void *pInputModule, *pBuildFlags, *pConstants;
} ze_module_desc_t;

typedef struct {
    CHAINED;
    uint32_t flags;
    const char *pKernelName;
} ze_kernel_desc_t;

typedef struct {
    uint32_t groupCountX, groupCountY, groupCountZ;
} ze_group_count_t;

#define EVENTS void *, uint32_t, void **

/* clang-format off */
#define LEVEL_ZERO_FUNCTIONS(F) \
    F(uint32_t, zeInit, uint32_t) \
    F(uint32_t, zeDriverGet, uint32_t *, void **) \
    F(uint32_t, zeDriverGetProperties, void *, ze_driver_properties_t *) \
    F(uint32_t, zeDeviceGet, void *, uint32_t *, void **) \
    F(uint32_t, zeDeviceGetProperties, void *, ze_device_properties_t *) \
    F(uint32_t, zeDeviceGetComputeProperties, void *, ze_device_compute_properties_t *) \
    F(uint32_t, zeDeviceGetModuleProperties, void *, ze_device_module_properties_t *) \
    F(uint32_t, zeDeviceGetMemoryProperties, void *, uint32_t *, ze_device_memory_properties_t *) \
    F(uint32_t, zeDeviceGetCommandQueueGroupProperties, void *, uint32_t *, \
      ze_command_queue_group_properties_t *) \
    F(uint32_t, zeContextCreate, void *, const ze_context_desc_t *, void **) \
    F(uint32_t, zeContextMakeMemoryResident, void *, void *, void *, size_t) \
    F(uint32_t, zeContextDestroy, void *) \
    F(uint32_t, zeMemAllocDevice, void *, const ze_device_mem_alloc_desc_t *, size_t, size_t, void *, void **) \
    F(uint32_t, zeMemAllocHost, void *, const ze_host_mem_alloc_desc_t *, size_t, size_t, void **) \
    F(uint32_t, zeMemFree, void *, void *) \
    F(uint32_t, zeModuleCreate, void *, void *, const ze_module_desc_t *, void **, void **) \
    F(uint32_t, zeModuleGetNativeBinary, void *, size_t *, void *) \
    F(uint32_t, zeModuleDestroy, void *) \
    F(uint32_t, zeModuleBuildLogGetString, void *, size_t *, char *) \
    F(uint32_t, zeModuleBuildLogDestroy, void *) \
    F(uint32_t, zeKernelCreate, void *, const ze_kernel_desc_t *, void **) \
    F(uint32_t, zeKernelGetProperties, void *, ze_kernel_properties_t *) \
    F(uint32_t, zeKernelSetGroupSize, void *, uint32_t, uint32_t, uint32_t) \
    F(uint32_t, zeKernelSetArgumentValue, void *, uint32_t, size_t, const void *) \
    F(uint32_t, zeKernelDestroy, void *) \
    F(uint32_t, zeCommandListCreate, void *, void *, const ze_command_list_desc_t *, void **) \
    F(uint32_t, zeCommandListAppendBarrier, void *, EVENTS) \
    F(uint32_t, zeCommandListAppendMemoryCopy, void *, void *, const void *, size_t, EVENTS) \
    F(uint32_t, zeCommandListAppendLaunchKernel, void *, void *, const ze_group_count_t *, EVENTS) \
    F(uint32_t, zeCommandListClose, void *) \
    F(uint32_t, zeCommandListDestroy, void *) \
    F(uint32_t, zeCommandQueueCreate, void *, void *, const ze_command_queue_desc_t *, void **) \
    F(uint32_t, zeCommandQueueExecuteCommandLists, void *, uint32_t, void **, void *) \
    F(uint32_t, zeCommandQueueSynchronize, void *, uint64_t) \
    F(uint32_t, zeCommandQueueDestroy, void *) \
    F(uint32_t, zeFenceCreate, void *, const ze_fence_desc_t *, void **) \
    F(uint32_t, zeFenceHostSynchronize, void *, uint64_t) \
    F(uint32_t, zeFenceReset, void *) \
    F(uint32_t, zeFenceDestroy, void *) \
    F(uint32_t, zelLoaderTranslateHandle, uint32_t, void *, void **)
/* clang-format on */

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
    LEVEL_ZERO_FUNCTIONS(DECLARE)
} LevelZero;
#undef DECLARE
