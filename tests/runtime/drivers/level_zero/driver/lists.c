/* Recording regular command lists. */
#include "driver.h"

#include <stdlib.h>
#include <string.h>

static ze_result_t create_list(ze_context_handle_t context, ze_device_handle_t device,
                               const ze_command_list_desc_t *description, ze_command_list_handle_t *list) {
    TRY(ordered_failure("zeCommandListCreate"));
    REQUIRE_LIVE(context, CONTEXT);
    REQUIRE_STYPE(description, COMMAND_LIST_DESC);
    REQUIRE(description->commandQueueGroupOrdinal < QUEUE_GROUPS, INVALID_ARGUMENT, "no such queue group");
    *list = create_object(sizeof **list, LIST, context);
    (*list)->device = device;
    (*list)->queue_group = description->commandQueueGroupOrdinal;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t reset_list(ze_command_list_handle_t list) {
    REQUIRE_LIVE(list, LIST);
    REQUIRE(!list->is_submitted, HANDLE_OBJECT_IN_USE, "the list was submitted and nobody waited for it");
    for (size_t i = 0; i < list->count; i++)
        free(list->commands[i].launch.arguments);
    free(list->commands);
    list->commands = NULL;
    list->count = 0;
    list->runs = 0;
    list->is_closed = false;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_list(ze_command_list_handle_t list) {
    TRY(reset_list(list));
    return destroy_object(list, LIST);
}

static ze_result_t close_list(ze_command_list_handle_t list) {
    REQUIRE_LIVE(list, LIST);
    list->is_closed = true;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t check_append(ze_command_list_handle_t list, ze_event_handle_t signal,
                                uint32_t wait_count) {
    REQUIRE_LIVE(list, LIST);
    REQUIRE(!list->is_closed, INVALID_ARGUMENT, "the list is closed");
    REQUIRE(!signal && wait_count == 0, UNSUPPORTED_FEATURE, "only a launch may signal an event");
    return ZE_RESULT_SUCCESS;
}

static ze_result_t append(ze_command_list_handle_t list, Command command) {
    Command *commands = realloc(list->commands, (list->count + 1) * sizeof command);
    if (!commands)
        return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    list->commands = commands;
    list->commands[list->count++] = command;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t append_barrier(ze_command_list_handle_t list, ze_event_handle_t signal,
                                  uint32_t wait_count, ze_event_handle_t *waits) {
    TRY(check_append(list, signal, wait_count));
    return append(list, (Command){.type = BARRIER});
}

static ze_result_t append_copy(ze_command_list_handle_t list, void *destination, const void *source,
                               size_t size, ze_event_handle_t signal, uint32_t wait_count,
                               ze_event_handle_t *waits) {
    TRY(check_append(list, signal, wait_count));
    uintptr_t to = (uintptr_t)destination, from = (uintptr_t)source;
    REQUIRE(to + size <= from || from + size <= to, OVERLAPPING_REGIONS, "the two ranges overlap");
    return append(list, (Command){.type = COPY, .copy = {destination, source, size}});
}

static ze_result_t append_launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                                 const ze_group_count_t *groups, ze_event_handle_t signal,
                                 uint32_t wait_count, ze_event_handle_t *waits) {
    TRY(ordered_failure("zeCommandListAppendLaunchKernel"));
    TRY(check_append(list, NULL, wait_count));
    REQUIRE_LIVE(kernel, KERNEL);
    if (signal) {
        REQUIRE_LIVE(signal, EVENT);
        REQUIRE(signal->object.parent->parent == list->object.parent, INVALID_SYNCHRONIZATION_OBJECT,
                "an event of another context");
    }
    REQUIRE(list->queue_group == COMPUTE_GROUP, INVALID_COMMAND_LIST_TYPE, "this queue group only copies");
    REQUIRE(kernel->object.parent->parent == list->object.parent, INVALID_ARGUMENT,
            "a kernel of another context");
    REQUIRE(kernel->device == list->device, INVALID_ARGUMENT, "a kernel of another device");
    REQUIRE(kernel->group_size[0], INVALID_GROUP_SIZE_DIMENSION, "the group size was not set");
    uint32_t argument_count = kernel->entry.parameter_count;
    for (uint32_t i = 0; i < argument_count; i++)
        REQUIRE(kernel->is_set[i], INVALID_ARGUMENT, "an argument was not set");

    Command command = {.type = LAUNCH, .launch.kernel = kernel, .launch.signal = signal};
    const uint32_t counts[3] = {groups->groupCountX, groups->groupCountY, groups->groupCountZ};
    for (int axis = 0; axis < 3; axis++) {
        REQUIRE(counts[axis] > 0, INVALID_ARGUMENT, "a group count is zero");
        command.launch.local[axis] = kernel->group_size[axis];
        command.launch.global[axis] = (size_t)kernel->group_size[axis] * counts[axis];
    }
    command.launch.arguments = calloc(argument_count + 1, sizeof(Argument));
    memcpy(command.launch.arguments, kernel->arguments, argument_count * sizeof(Argument));
    return append(list, command);
}

EXPORT ze_result_t zeGetCommandListProcAddrTable(ze_api_version_t version,
                                                 ze_command_list_dditable_t *table) {
    table->pfnCreate = create_list;
    table->pfnDestroy = destroy_list;
    table->pfnClose = close_list;
    table->pfnReset = reset_list;
    table->pfnAppendBarrier = append_barrier;
    table->pfnAppendMemoryCopy = append_copy;
    table->pfnAppendLaunchKernel = append_launch;
    return ZE_RESULT_SUCCESS;
}
