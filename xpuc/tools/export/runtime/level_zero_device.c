/* An open GPU: its queue, its memory, and command lists that are recorded once and replayed. */
#include <inttypes.h>
#include <stdlib.h>

#include "level_zero.h"

#define NO_EVENTS NULL, 0, NULL

/* Intel's driver looks for a hung GPU only once one call has waited 500 ms. */
#define WAIT_NANOSECONDS 550000000

int check_level_zero(uint32_t result, const char *function) {
    switch (result) {
    case 0:
        return OK;
    case ZE_RESULT_ERROR_DEVICE_LOST:
    case ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET:
        return fail(DEVICE_LOST,
                    "the GPU was lost (%s returned %#" PRIx32
                    ")\nhint: a likely cause is the operating system's "
                    "watchdog; open the model again, in a new process if need be, and try smaller inputs",
                    function, result);
    case ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY:
        return lack_memory();
    case ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY:
        return fail(NO_MEMORY,
                    "the GPU is out of memory in %s\nhint: close other models, or use a smaller batch",
                    function);
    default:
        return fail(DRIVER_FAILED, "Level Zero's %s returned %#" PRIx32 "\nhint: update the GPU's driver",
                    function, result);
    }
}

static int open_device(const DeviceInfo *info, const Sources *sources, void **opened) {
    LevelZeroDevice *device = *opened = calloc(1, sizeof *device);
    if (!device)
        return lack_memory();
    device->info = info;
    ze_context_desc_t context = {.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC};
    ze_command_queue_desc_t queue = {.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                     .ordinal = info->queue_group,
                                     .mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS};
    ze_fence_desc_t fence = {.stype = ZE_STRUCTURE_TYPE_FENCE_DESC};
    TRY(ZE(zeContextCreate, info->parent, &context, &device->context));
    TRY(ZE(zeCommandQueueCreate, device->context, info->handle, &queue, &device->queue));
    TRY(ZE(zeFenceCreate, device->queue, &fence, &device->fence));
    return build_level_zero_kernels(device, sources);
}

static void close_device(void *opened) {
    LevelZeroDevice *device = opened;
    destroy_level_zero_kernels(device);
    if (device->fence)
        ze.zeFenceDestroy(device->fence);
    if (device->queue)
        ze.zeCommandQueueDestroy(device->queue);
    if (device->context)
        ze.zeContextDestroy(device->context);
    free(device);
}

static int allocate(void *opened, Size nbytes, bool is_for_transfers, Memory *memory) {
    LevelZeroDevice *device = opened;
    if (is_for_transfers) {
        ze_host_mem_alloc_desc_t description = {.stype = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
        TRY(ZE(zeMemAllocHost, device->context, &description, (size_t)nbytes, ALIGNMENT, &memory->handle));
        memory->host = memory->handle;
        return OK;
    }
    /* Intel's driver grants more than the GPU has, and fails only when the memory is used. */
    if (device->allocated + nbytes > device->info->memory)
        return fail(NO_MEMORY, "the GPU is out of memory: %lld bytes are needed, and %s has %lld",
                    device->allocated + nbytes, device->info->name, device->info->memory);
    ze_device_mem_alloc_desc_t description = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    void *gpu = device->info->handle;
    TRY(ZE(zeMemAllocDevice, device->context, &description, (size_t)nbytes, ALIGNMENT, gpu, &memory->handle));
    device->allocated += nbytes;
    /* A submission makes it resident anyway. Asking now shows a shortage, and another refusal does no harm.
     */
    int status = ZE(zeContextMakeMemoryResident, device->context, gpu, memory->handle, (size_t)nbytes);
    return status == NO_MEMORY ? status : OK;
}

static void release(void *opened, Memory *memory) {
    LevelZeroDevice *device = opened;
    if (!memory->handle)
        return;
    ze.zeMemFree(device->context, memory->handle);
    device->allocated -= memory->host ? 0 : memory->nbytes;
}

/* The list takes a copy of the arguments that the kernel has now. */
static int append_launch(LevelZeroDevice *device, void *list, const Batch *batch, const Command *command) {
    void *kernel = device->kernels[command->launch.kernel].handle;
    const uint32_t *groups = command->launch.groups;
    for (int axis = 0; axis < 3; axis++)
        if (groups[axis] > device->info->max_groups[axis])
            return fail(BAD_ARGUMENT,
                        "the inputs are too large: a kernel needs %" PRIu32 " work-groups along an axis, "
                        "and the limit is %" PRIu32,
                        groups[axis], device->info->max_groups[axis]);
    uint32_t place = 0;
    for (int i = 0; i < command->launch.buffer_count; i++)
        TRY(ZE(zeKernelSetArgumentValue, kernel, place++, sizeof(void *),
               &batch->memory[command->launch.buffers[i]].handle));
    const int32_t *scalars = batch->scalars + command->launch.first_scalar;
    for (int i = 0; i < command->launch.scalar_count; i++)
        TRY(ZE(zeKernelSetArgumentValue, kernel, place++, sizeof *scalars, &scalars[i]));
    ze_group_count_t count = {groups[0], groups[1], groups[2]};
    return ZE(zeCommandListAppendLaunchKernel, list, kernel, &count, NO_EVENTS);
}

static int append_copy(void *list, const Batch *batch, const Command *command) {
    char *source = batch->memory[command->copy.source].handle;
    char *destination = batch->memory[command->copy.destination].handle;
    return ZE(zeCommandListAppendMemoryCopy, list, destination + command->copy.destination_offset,
              source + command->copy.source_offset, (size_t)command->copy.nbytes, NO_EVENTS);
}

static int record(void *opened, const Batch *batch, void **list) {
    LevelZeroDevice *device = opened;
    ze_command_list_desc_t description = {.stype = ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC,
                                          .commandQueueGroupOrdinal = device->info->queue_group};
    TRY(ZE(zeCommandListCreate, device->context, device->info->handle, &description, list));
    for (const Command *command = batch->commands; command < batch->commands + batch->count; command++)
        TRY(command->kind == LAUNCH ? append_launch(device, *list, batch, command)
            : command->kind == COPY ? append_copy(*list, batch, command)
                                    : ZE(zeCommandListAppendBarrier, *list, NO_EVENTS));
    return ZE(zeCommandListClose, *list);
}

/* Of the ways to wait, a fence is the one that the specification says leaves host memory coherent. */
static int run(void *opened, void *list) {
    LevelZeroDevice *device = opened;
    TRY(ZE(zeFenceReset, device->fence));
    TRY(ZE(zeCommandQueueExecuteCommandLists, device->queue, 1, &list, device->fence));
    uint32_t result;
    do
        result = ze.zeFenceHostSynchronize(device->fence, WAIT_NANOSECONDS);
    while (result == ZE_RESULT_NOT_READY);
    /* The list may still be running, and what it uses may be freed next. */
    while (result && ze.zeCommandQueueSynchronize(device->queue, WAIT_NANOSECONDS) == ZE_RESULT_NOT_READY)
        continue;
    return check_level_zero(result, "zeFenceHostSynchronize");
}

static void discard(void *device, void *list) {
    (void)device;
    ze.zeCommandListDestroy(list);
}

const Driver LEVEL_ZERO = {
    .name = "level_zero",
    .list = list_level_zero_devices,
    .open = open_device,
    .close = close_device,
    .allocate = allocate,
    .release = release,
    .record = record,
    .run = run,
    .discard = discard,
};
