/* Queues and fences: running what lists have recorded. A queue holds one submission, until the host waits. */
#include "driver.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct _ze_command_queue_handle_t {
    Object object;
    ze_device_handle_t device;
    uint32_t queue_group;
    cl_command_queue queue;
    ze_command_list_handle_t pending_list;
    ze_fence_handle_t pending_fence;
};

struct _ze_fence_handle_t {
    Object object;
    bool is_signalled;
};

/* Intel's driver asks the kernel whether the GPU has hung only when one call has waited this long. */
#define HANG_CHECK_NANOSECONDS 500000000
#define MOST_BLIND_WAITS 100

static _Atomic bool is_stalled;
static _Atomic bool is_hung;
static _Atomic int blind_waits;

/* While it is, every wait with a limit runs out, as when the GPU is busy for long. */
EXPORT void test_driver_stall(bool stalled) {
    is_stalled = stalled;
}

/* While it is, no submission finishes, and only a wait that is long enough learns why. */
EXPORT void test_driver_hang(bool hung) {
    is_hung = hung;
    blind_waits = 0;
}

static ze_result_t run_copy(ze_device_handle_t device, const Command *command) {
    size_t size = command->copy.size;
    REQUIRE(is_allocated(device, command->copy.source, size), INVALID_ARGUMENT,
            "the source is not allocated");
    REQUIRE(is_allocated(device, command->copy.destination, size), INVALID_ARGUMENT,
            "the destination is not allocated");
    memcpy(command->copy.destination, command->copy.source, size);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t run_launch(cl_command_queue queue, const Command *command) {
    ze_kernel_handle_t kernel = command->launch.kernel;
    REQUIRE_LIVE(kernel, KERNEL);
    for (uint32_t i = 0; i < kernel->entry.parameter_count; i++) {
        Parameter parameter = kernel->entry.parameters[i];
        const Argument *argument = &command->launch.arguments[i];
        cl_int status;
        if (parameter.is_pointer) {
            REQUIRE(is_allocated(kernel->device, argument->pointer, 1), INVALID_ARGUMENT,
                    "a buffer argument is not allocated");
            status = cl.clSetKernelArgSVMPointer(kernel->kernel, i, argument->pointer);
        } else {
            status = cl.clSetKernelArg(kernel->kernel, i, parameter.size, &argument->bits);
        }
        REQUIRE(status == CL_SUCCESS, UNKNOWN, "the CPU runtime refused an argument");
    }
    const size_t *global = command->launch.global, *local = command->launch.local;
    ze_event_handle_t signal = command->launch.signal;
    if (signal) {
        REQUIRE_LIVE(signal, EVENT);
        REQUIRE(!signal->is_signalled, INVALID_SYNCHRONIZATION_OBJECT, "the event was not reset");
    }
    uint64_t start = read_clock();
    cl_int status = cl.clEnqueueNDRangeKernel(queue, kernel->kernel, 3, NULL, global, local, 0, NULL, NULL);
    REQUIRE(status == CL_SUCCESS && cl.clFinish(queue) == CL_SUCCESS, UNKNOWN,
            "the CPU runtime refused a launch");
    if (signal) {
        signal->times = (ze_kernel_timestamp_data_t){start, read_clock()};
        signal->is_signalled = true;
    }
    return ZE_RESULT_SUCCESS;
}

/* A list's first run takes the commands between two barriers in reverse, which swaps every pair, so a missing
 * barrier shows at once. Later runs shuffle them, each in its own way that is the same in every process.
 */
static ze_result_t run_unordered(cl_command_queue queue, ze_command_list_handle_t list, size_t start,
                                 size_t count) {
    size_t order[count + 1];
    for (size_t i = 0; i < count; i++)
        order[i] = start + i;
    unsigned seed = list->runs * 2654435761u + start;
    for (size_t left = count; left > 0; left--) {
        size_t place = list->runs ? rand_r(&seed) % left : left - 1;
        const Command *command = &list->commands[order[place]];
        order[place] = order[left - 1];
        TRY(command->type == COPY ? run_copy(list->device, command) : run_launch(queue, command));
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t run_list(cl_command_queue queue, ze_command_list_handle_t list) {
    for (size_t start = 0, end; start < list->count; start = end + 1) {
        for (end = start; end < list->count && list->commands[end].type != BARRIER;)
            end++;
        TRY(run_unordered(queue, list, start, end - start));
    }
    list->runs++;
    REQUIRE(!repair_guards(), DEVICE_LOST, "a kernel wrote past the end of a buffer, or before its start");
    return ZE_RESULT_SUCCESS;
}

static ze_result_t drain(ze_command_queue_handle_t queue, uint64_t timeout) {
    ze_command_list_handle_t list = queue->pending_list;
    if (!list)
        return ZE_RESULT_SUCCESS;
    if (is_stalled && timeout != UINT64_MAX) {
        REQUIRE(timeout <= 1000000000, UNSUPPORTED_FEATURE, "a wait that Ctrl-C could not end");
        usleep(timeout / 1000);
        return ZE_RESULT_NOT_READY;
    }
    if (is_hung && timeout < HANG_CHECK_NANOSECONDS) {
        /* Intel's driver has no such limit, but a test must end. */
        REQUIRE(++blind_waits < MOST_BLIND_WAITS, UNSUPPORTED_FEATURE, "waits that never see the hang");
        return ZE_RESULT_NOT_READY;
    }
    if (queue->pending_fence && !is_hung)
        queue->pending_fence->is_signalled = true;
    queue->pending_list = NULL;
    queue->pending_fence = NULL;
    list->is_submitted = false;
    return is_hung ? ZE_RESULT_ERROR_DEVICE_LOST : run_list(queue->queue, list);
}

static ze_result_t create_queue(ze_context_handle_t context, ze_device_handle_t device,
                                const ze_command_queue_desc_t *description,
                                ze_command_queue_handle_t *queue) {
    TRY(ordered_failure("zeCommandQueueCreate"));
    REQUIRE_LIVE(context, CONTEXT);
    REQUIRE_STYPE(description, COMMAND_QUEUE_DESC);
    REQUIRE(description->ordinal < QUEUE_GROUPS && description->index == 0, INVALID_ARGUMENT,
            "no such engine");
    REQUIRE(description->mode != ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS, UNSUPPORTED_FEATURE,
            "a synchronous queue");
    cl_command_queue backing = cl.clCreateCommandQueueWithProperties(cl.context, cl.device, NULL, NULL);
    REQUIRE(backing, UNKNOWN, "the CPU runtime gave no queue");
    *queue = create_object(sizeof **queue, QUEUE, context);
    (*queue)->device = device;
    (*queue)->queue_group = description->ordinal;
    (*queue)->queue = backing;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_queue(ze_command_queue_handle_t queue) {
    TRY(destroy_object(queue, QUEUE));
    cl.clReleaseCommandQueue(queue->queue);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t execute(ze_command_queue_handle_t queue, uint32_t count, ze_command_list_handle_t *lists,
                           ze_fence_handle_t fence) {
    TRY(ordered_failure("zeCommandQueueExecuteCommandLists"));
    REQUIRE_LIVE(queue, QUEUE);
    REQUIRE(count == 1 && !queue->pending_list, UNSUPPORTED_FEATURE, "only one list at a time is supported");
    ze_command_list_handle_t list = lists[0];
    REQUIRE_LIVE(list, LIST);
    REQUIRE(list->is_closed, INVALID_ARGUMENT, "the list is not closed");
    REQUIRE(list->queue_group == queue->queue_group, INVALID_COMMAND_LIST_TYPE,
            "a list of another queue group");
    REQUIRE(list->object.parent == queue->object.parent, INVALID_ARGUMENT, "a list of another context");
    REQUIRE(list->device == queue->device, INVALID_ARGUMENT, "a list of another device");
    if (fence) {
        REQUIRE_LIVE(fence, FENCE);
        REQUIRE(fence->object.parent == &queue->object, INVALID_SYNCHRONIZATION_OBJECT,
                "another queue's fence");
        REQUIRE(!fence->is_signalled, INVALID_SYNCHRONIZATION_OBJECT, "the fence was not reset");
    }
    list->is_submitted = true;
    queue->pending_list = list;
    queue->pending_fence = fence;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t wait_for_queue(ze_command_queue_handle_t queue, uint64_t timeout) {
    REQUIRE_LIVE(queue, QUEUE);
    return drain(queue, timeout);
}

static ze_result_t create_fence(ze_command_queue_handle_t queue, const ze_fence_desc_t *description,
                                ze_fence_handle_t *fence) {
    TRY(ordered_failure("zeFenceCreate"));
    REQUIRE_LIVE(queue, QUEUE);
    REQUIRE_STYPE(description, FENCE_DESC);
    *fence = create_object(sizeof **fence, FENCE, queue);
    (*fence)->is_signalled = description->flags & ZE_FENCE_FLAG_SIGNALED;
    return ZE_RESULT_SUCCESS;
}

static ze_command_queue_handle_t queue_of(ze_fence_handle_t fence) {
    return (ze_command_queue_handle_t)fence->object.parent;
}

static ze_result_t reset_fence(ze_fence_handle_t fence) {
    REQUIRE_LIVE(fence, FENCE);
    REQUIRE(queue_of(fence)->pending_fence != fence, HANDLE_OBJECT_IN_USE, "nobody waited for the fence");
    fence->is_signalled = false;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_fence(ze_fence_handle_t fence) {
    TRY(reset_fence(fence));
    return destroy_object(fence, FENCE);
}

static ze_result_t wait_for_fence(ze_fence_handle_t fence, uint64_t timeout) {
    REQUIRE_LIVE(fence, FENCE);
    REQUIRE(!is_stalled || timeout != UINT64_MAX, UNSUPPORTED_FEATURE, "a wait that Ctrl-C could not end");
    if (queue_of(fence)->pending_fence == fence)
        TRY(drain(queue_of(fence), timeout));
    TRY(ordered_failure("zeFenceHostSynchronize"));
    return fence->is_signalled ? ZE_RESULT_SUCCESS : ZE_RESULT_NOT_READY;
}

EXPORT ze_result_t zeGetCommandQueueProcAddrTable(ze_api_version_t version,
                                                  ze_command_queue_dditable_t *table) {
    table->pfnCreate = create_queue;
    table->pfnDestroy = destroy_queue;
    table->pfnExecuteCommandLists = execute;
    table->pfnSynchronize = wait_for_queue;
    return ZE_RESULT_SUCCESS;
}

EXPORT ze_result_t zeGetFenceProcAddrTable(ze_api_version_t version, ze_fence_dditable_t *table) {
    table->pfnCreate = create_fence;
    table->pfnDestroy = destroy_fence;
    table->pfnHostSynchronize = wait_for_fence;
    table->pfnReset = reset_fence;
    return ZE_RESULT_SUCCESS;
}
