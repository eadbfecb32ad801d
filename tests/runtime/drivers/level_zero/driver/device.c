/* The driver, its devices, and contexts. */
#include "driver.h"

#include <stdio.h>

static struct _ze_driver_handle_t {
    char unused;
} the_driver;

/* Answers the two-step query for a count and then the items, and returns how many items to write. */
static uint32_t offer(uint32_t available, uint32_t *count, const void *items) {
    if (*count == 0 || *count > available) {
        bool is_asking_for_count = *count == 0;
        *count = available;
        if (is_asking_for_count)
            return 0;
    }
    return items ? *count : 0;
}

static ze_result_t init(ze_init_flags_t flags) {
    return !flags || (flags & ZE_INIT_FLAG_GPU_ONLY) ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_UNINITIALIZED;
}

static ze_result_t get_drivers(uint32_t *count, ze_driver_handle_t *drivers) {
    if (offer(1, count, drivers))
        drivers[0] = &the_driver;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_api_version(ze_driver_handle_t driver, ze_api_version_t *version) {
    *version = ZE_API_VERSION_1_3;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_driver_properties(ze_driver_handle_t driver, ze_driver_properties_t *properties) {
    REQUIRE_STYPE(properties, DRIVER_PROPERTIES);
    *properties = (ze_driver_properties_t){properties->stype, properties->pNext,
                                           .driverVersion = 0x01030000 + driver_build()};
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_extensions(ze_driver_handle_t driver, uint32_t *count,
                                  ze_driver_extension_properties_t *extensions) {
    *count = 0;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_devices(ze_driver_handle_t driver, uint32_t *count, ze_device_handle_t *devices) {
    uint32_t available;
    ze_device_handle_t gpus = visible_gpus(&available);
    uint32_t wanted = offer(available, count, devices);
    for (uint32_t i = 0; i < wanted; i++)
        devices[i] = &gpus[i];
    return ZE_RESULT_SUCCESS;
}

/* From the extension ZE_extension_device_usablemem_size_properties, which is newer than Debian 12's headers. */
enum { USABLE_MEMORY_PROPERTIES = 0x20041 };
typedef struct {
    ze_base_properties_t base;
    uint64_t nbytes;
} UsableMemory;

static ze_result_t get_device_properties(ze_device_handle_t device, ze_device_properties_t *properties) {
    bool wants_rate = properties && properties->stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2;
    if (!wants_rate)
        REQUIRE_STYPE(properties, DEVICE_PROPERTIES);
    *properties = (ze_device_properties_t){
        properties->stype,
        properties->pNext,
        .type = ZE_DEVICE_TYPE_GPU,
        .vendorId = 0x8086,
        .deviceId = device->profile.id,
        .flags = device->profile.is_integrated ? ZE_DEVICE_PROPERTY_FLAG_INTEGRATED : 0,
        .maxMemAllocSize = device->memory < MAX_ALLOCATION ? device->memory : MAX_ALLOCATION,
        .timerResolution = wants_rate ? TICKS_PER_SECOND : 1000000000 / TICKS_PER_SECOND,
        .kernelTimestampValidBits = TIMESTAMP_BITS,
    };
    /* What Intel's driver calls a GPU whose name it does not know. */
    snprintf(properties->name, sizeof properties->name, "Intel(R) Graphics [0x%04x]", device->profile.id);
    for (ze_base_properties_t *extension = properties->pNext; extension; extension = extension->pNext)
        if ((int)extension->stype == USABLE_MEMORY_PROPERTIES && knows_usable_memory())
            ((UsableMemory *)extension)->nbytes = device->memory - device->allocated;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_compute_properties(ze_device_handle_t device,
                                          ze_device_compute_properties_t *properties) {
    REQUIRE_STYPE(properties, DEVICE_COMPUTE_PROPERTIES);
    const Profile *profile = &device->profile;
    *properties = (ze_device_compute_properties_t){
        properties->stype,
        properties->pNext,
        .maxTotalGroupSize = profile->max_group_size,
        .maxGroupSizeX = profile->max_group_size,
        .maxGroupSizeY = profile->max_group_size,
        .maxGroupSizeZ = profile->max_group_size,
        .maxGroupCountX = UINT32_MAX,
        .maxGroupCountY = UINT32_MAX,
        .maxGroupCountZ = UINT32_MAX,
        .maxSharedLocalMemory = profile->local_memory,
    };
    for (uint32_t size = profile->least_subgroup; size <= 32; size *= 2)
        properties->subGroupSizes[properties->numSubGroupSizes++] = size;
    return ZE_RESULT_SUCCESS;
}

/* From Intel's ze_intel_gpu.h, which is not among Level Zero's headers. */
enum { DOT_PRODUCT_PROPERTIES = 0x30013, DP4A = 1, DPAS = 2 };
typedef struct {
    ze_base_properties_t base;
    uint32_t flags;
} DotProducts;

static ze_result_t get_module_properties(ze_device_handle_t device,
                                         ze_device_module_properties_t *properties) {
    REQUIRE_STYPE(properties, DEVICE_MODULE_PROPERTIES);
    *properties = (ze_device_module_properties_t){
        properties->stype,
        properties->pNext,
        .spirvVersionSupported = device->spirv_version,
        .flags = ZE_DEVICE_MODULE_FLAG_FP16 | ZE_DEVICE_MODULE_FLAG_INT64_ATOMICS,
        .maxArgumentsSize = MAX_ARGUMENT_BYTES,
    };
    if (device->profile.has_fp64)
        properties->flags |= ZE_DEVICE_MODULE_FLAG_FP64;
    for (ze_base_properties_t *extension = properties->pNext; extension; extension = extension->pNext)
        if ((int)extension->stype == DOT_PRODUCT_PROPERTIES && knows_dot_products())
            ((DotProducts *)extension)->flags = DP4A | (device->profile.has_xmx ? DPAS : 0);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_memory_properties(ze_device_handle_t device, uint32_t *count,
                                         ze_device_memory_properties_t *memory) {
    if (offer(1, count, memory)) {
        REQUIRE_STYPE(memory, DEVICE_MEMORY_PROPERTIES);
        *memory = (ze_device_memory_properties_t){memory->stype, memory->pNext, .totalSize = device->memory};
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_queue_groups(ze_device_handle_t device, uint32_t *count,
                                    ze_command_queue_group_properties_t *groups) {
    uint32_t wanted = offer(QUEUE_GROUPS, count, groups);
    for (uint32_t ordinal = 0; ordinal < wanted; ordinal++) {
        ze_command_queue_group_properties_t *group = &groups[ordinal];
        REQUIRE_STYPE(group, COMMAND_QUEUE_GROUP_PROPERTIES);
        group->flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
        if (ordinal == COMPUTE_GROUP)
            group->flags |= ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
        group->maxMemoryFillPatternSize = 1;
        group->numQueues = 1;
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t create_context(ze_driver_handle_t driver, const ze_context_desc_t *description,
                                  ze_context_handle_t *context) {
    TRY(ordered_failure("zeContextCreate"));
    REQUIRE_STYPE(description, CONTEXT_DESC);
    REQUIRE(load_opencl(), DEPENDENCY_UNAVAILABLE, "Intel's CPU runtime for OpenCL did not start");
    *context = create_object(sizeof(Object), CONTEXT, NULL);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_context(ze_context_handle_t context) {
    return destroy_object(context, CONTEXT);
}

static ze_result_t make_resident(ze_context_handle_t context, ze_device_handle_t device, void *address,
                                 size_t size) {
    TRY(ordered_failure("zeContextMakeMemoryResident"));
    REQUIRE_LIVE(context, CONTEXT);
    REQUIRE(is_allocated(device, address, size), INVALID_ARGUMENT, "the range is not within an allocation");
    return ZE_RESULT_SUCCESS;
}

EXPORT ze_result_t zeGetGlobalProcAddrTable(ze_api_version_t version, ze_global_dditable_t *table) {
    table->pfnInit = init;
    return ZE_RESULT_SUCCESS;
}

EXPORT ze_result_t zeGetDriverProcAddrTable(ze_api_version_t version, ze_driver_dditable_t *table) {
    table->pfnGet = get_drivers;
    table->pfnGetApiVersion = get_api_version;
    table->pfnGetProperties = get_driver_properties;
    table->pfnGetExtensionProperties = get_extensions;
    return ZE_RESULT_SUCCESS;
}

EXPORT ze_result_t zeGetDeviceProcAddrTable(ze_api_version_t version, ze_device_dditable_t *table) {
    table->pfnGet = get_devices;
    table->pfnGetProperties = get_device_properties;
    table->pfnGetComputeProperties = get_compute_properties;
    table->pfnGetModuleProperties = get_module_properties;
    table->pfnGetMemoryProperties = get_memory_properties;
    table->pfnGetCommandQueueGroupProperties = get_queue_groups;
    return ZE_RESULT_SUCCESS;
}

EXPORT ze_result_t zeGetContextProcAddrTable(ze_api_version_t version, ze_context_dditable_t *table) {
    table->pfnCreate = create_context;
    table->pfnDestroy = destroy_context;
    table->pfnMakeMemoryResident = make_resident;
    return ZE_RESULT_SUCCESS;
}
