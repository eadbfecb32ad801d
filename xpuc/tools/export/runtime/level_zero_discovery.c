/* Finds the GPUs of Level Zero. */
#include <inttypes.h>

#include "gpus.h"
#include "level_zero.h"
#include "platform.h"

enum { MOST_HANDLES = 64, SPIRV_1_2 = 0x10002 };

/* Kernels are built for stateful addressing, which stops 8 KiB short of 4 GiB. */
#define LARGEST_BUFFER ((4LL << 30) - (8 << 10))

LevelZero ze;

/* The first group of engines that run kernels, or NONE. Others only copy. */
static int find_queue_group(void *device, uint32_t *ordinal) {
    ze_command_queue_group_properties_t groups[MOST_HANDLES];
    uint32_t count = 0;
    TRY(ZE(zeDeviceGetCommandQueueGroupProperties, device, &count, NULL));
    count = (uint32_t)smaller(count, MOST_HANDLES);
    for (uint32_t i = 0; i < count; i++)
        groups[i] =
            (ze_command_queue_group_properties_t){.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES};
    TRY(ZE(zeDeviceGetCommandQueueGroupProperties, device, &count, groups));
    for (*ordinal = 0; *ordinal < count; ++*ordinal)
        if (groups[*ordinal].flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE &&
            groups[*ordinal].numQueues)
            return OK;
    *ordinal = NONE;
    return OK;
}

/* It leaves `info` without a driver if the device cannot run kernels, as an NPU cannot. */
static int describe(void *driver, void *device, DeviceInfo *info) {
    ze_device_properties_t general = {.stype = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES};
    uint32_t queue_group, memory_count = 1;
    TRY(ZE(zeDeviceGetProperties, device, &general));
    if (general.type != ZE_DEVICE_TYPE_GPU)
        return OK;
    TRY(find_queue_group(device, &queue_group));
    if (queue_group == NONE)
        return OK;

    ze_intel_device_module_dp_exp_properties_t dot_products = {
        .stype = ZE_STRUCTURE_TYPE_INTEL_DEVICE_MODULE_DP_EXP_PROPERTIES};
    ze_device_module_properties_t modules = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES,
                                             .pNext = &dot_products};
    ze_device_compute_properties_t compute = {.stype = ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES};
    ze_device_memory_properties_t memory = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES};
    ze_driver_properties_t release = {.stype = ZE_STRUCTURE_TYPE_DRIVER_PROPERTIES};
    TRY(ZE(zeDeviceGetModuleProperties, device, &modules));
    TRY(ZE(zeDeviceGetComputeProperties, device, &compute));
    TRY(ZE(zeDeviceGetMemoryProperties, device, &memory_count, &memory));
    TRY(ZE(zeDriverGetProperties, driver, &release));

    *info = (DeviceInfo){
        .driver = &LEVEL_ZERO,
        .kind = general.flags & ZE_DEVICE_PROPERTY_FLAG_INTEGRATED ? INTEGRATED : DISCRETE,
        .vendor_id = general.vendorId,
        .device_id = general.deviceId,
        .features = (modules.flags & ZE_DEVICE_MODULE_FLAG_FP16 ? FLOAT16 : 0) |
                    (modules.flags & ZE_DEVICE_MODULE_FLAG_FP64 ? FLOAT64 : 0),
        .max_group_size = smaller(compute.maxTotalGroupSize, compute.maxGroupSizeX),
        .local_memory = compute.maxSharedLocalMemory,
        .max_allocation = smaller((Size)general.maxMemAllocSize, LARGEST_BUFFER),
        .memory = larger((Size)memory.totalSize, (Size)general.maxMemAllocSize),
        .lanes = 1,
        .handle = device,
        .parent = driver,
        .queue_group = queue_group,
        .spirv_version = modules.spirvVersionSupported,
        .max_groups = {compute.maxGroupCountX, compute.maxGroupCountY, compute.maxGroupCountZ},
    };
    snprintf(info->name, sizeof info->name, "%.255s", general.name);
    /* The specification leaves the encoding open. This is Intel's. */
    uint32_t version = release.driverVersion;
    snprintf(info->version, sizeof info->version, "%" PRIu32 ".%" PRIu32 ".%" PRIu32, version >> 24,
             version >> 16 & 0xFF, version & 0xFFFF);
    for (Size i = 0; i < smaller(compute.numSubGroupSizes, COUNT(compute.subGroupSizes)); i++)
        info->subgroup_sizes |= compute.subGroupSizes[i];
    /* The query came after the work-arounds, so an answer also vouches for a driver without a version. */
    if (dot_products.flags)
        info->has_xmx = dot_products.flags & ZE_INTEL_DEVICE_MODULE_EXP_FLAG_DPAS;
    else {
        info->has_xmx = family_of(info) != NONE && MODEL.families[family_of(info)].has_xmx;
        info->is_too_old = predates_xmx(info);
    }
    return OK;
}

static int start_loader(void) {
#define NAME(result, name, ...) #name,
    static const char *const names[] = {LEVEL_ZERO_FUNCTIONS(NAME) NULL};
    void *library;
    if (!ze.zelLoaderTranslateHandle) {
        TRY(load_library(LEVEL_ZERO_LOADER, &library));
        TRY(load_functions(library, names, &ze));
    }
    if (ze.zeInit(ZE_INIT_FLAG_GPU_ONLY))
        return fail(NO_DEVICE, "Level Zero found no GPU (if there is one, `xpuc doctor` says why)");
    return OK;
}

int list_level_zero_devices(List *devices, bool is_cpu_enough) {
    (void)is_cpu_enough;
    TRY(start_loader());
    void *drivers[MOST_HANDLES], *handles[MOST_HANDLES];
    uint32_t driver_count = 0;
    int found = 0;
    TRY(ZE(zeDriverGet, &driver_count, NULL));
    driver_count = (uint32_t)smaller(driver_count, MOST_HANDLES);
    TRY(ZE(zeDriverGet, &driver_count, drivers));
    for (uint32_t d = 0; d < driver_count; d++) {
        uint32_t count = 0;
        TRY(ZE(zeDeviceGet, drivers[d], &count, NULL));
        count = (uint32_t)smaller(count, MOST_HANDLES);
        TRY(ZE(zeDeviceGet, drivers[d], &count, handles));
        for (uint32_t i = 0; i < count; i++) {
            DeviceInfo info = {0};
            TRY(describe(drivers[d], handles[i], &info));
            if (!info.driver)
                continue;
            snprintf(info.label, sizeof info.label, "level_zero:%d", found++);
            if (info.spirv_version >= SPIRV_1_2)
                TRY(append_items(devices, &info, 1, sizeof info));
        }
    }
    if (devices->count)
        return OK;
    return fail(NO_DEVICE, found ? "the driver is too old to read SPIR-V 1.2 (" NEWER_DRIVER ")"
                                 : "Level Zero found no GPU");
}
