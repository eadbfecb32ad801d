/* A recording is a list of operations with their arguments bound. The queue is in order.
 *
 * A launch on Intel's CPU runtime costs as much as a small kernel's work. So kernels that were built as
 * functions are gathered in a script, which one launch of the player runs, or else the calling thread.
 * A script is a list of waves, the dispatches between two barriers, and then a zero:
 *
 *   wave:      its words, the work-groups up to its end, its dispatches
 *   dispatch:  its words, the work-groups before it, its own, its function, that one's arguments, y, z
 */
#include <stdlib.h>
#include <string.h>

#include "opencl.h"
#include "platform.h"

/* Multiply-adds that the calling thread does in about the time that it takes to wake others and wait. */
#define BRIEF 0x1p23

/* The player has a count for each thread, and one more. Each has two cache lines, as a core fetches pairs. */
enum { COUNT_BYTES = 128 };

typedef struct {
    /* With a kernel it is a launch. With a script alone the calling thread plays it. Else it is a copy. */
    void *kernel;
    size_t items[3], group[3];
    List script;
    void *counts;
    Memory source, destination;
    size_t destination_offset, nbytes;
} Operation;

typedef struct {
    List operations;
    Size threads;
    /* Of the script that is being written, which belongs to the last operation. */
    Size groups, wave_groups, widest;
    size_t wave;
    bool has_wave;
} Recording;

static Operation *last_of(Recording *recording) {
    return (Operation *)recording->operations.items + recording->operations.count - 1;
}

/* Arguments are a kernel object's state, so each launch has its own. */
static int instantiate(OpenCLDevice *device, const OpenCLKernel *kernel, const uint32_t groups[3],
                       Operation *launch) {
    int32_t result;
    launch->kernel = device->cl->clCreateKernel(kernel->program, kernel->entry, &result);
    for (int axis = 0; axis < 3; axis++) {
        launch->group[axis] = axis ? 1 : kernel->group_size;
        launch->items[axis] = groups[axis] * launch->group[axis];
    }
    return check_opencl(result, "clCreateKernel");
}

static void end_wave(Recording *recording) {
    if (!recording->has_wave)
        return;
    List *script = &last_of(recording)->script;
    int64_t *wave = (int64_t *)script->items + recording->wave;
    wave[0] = (int64_t)(script->count - recording->wave);
    wave[1] = recording->groups;
    recording->widest = larger(recording->widest, recording->groups - recording->wave_groups);
    recording->wave_groups = recording->groups;
    recording->has_wave = false;
}

static int end_script(OpenCLDevice *device, Recording *recording) {
    if (!recording->groups)
        return OK;
    end_wave(recording);
    Operation *play = last_of(recording);
    Size threads = smaller(recording->threads, recording->widest);
    recording->groups = recording->wave_groups = recording->widest = 0;
    TRY(APPEND(&play->script, int64_t, 0));
    if (threads == 1)
        return OK;
    play->nbytes = (size_t)(1 + threads) * COUNT_BYTES;
    if (!(play->counts = malloc(play->nbytes)))
        return lack_memory();
    TRY(instantiate(device, &device->kernels[device->kernel_count - 1], (uint32_t[]){(uint32_t)threads, 1, 1},
                    play));
    int64_t arguments[] = {(intptr_t)play->script.items, (intptr_t)play->counts, yield_address(), threads};
    for (uint32_t i = 0; i < COUNT(arguments); i++)
        TRY(CL(clSetKernelArg, play->kernel, i, sizeof *arguments, &arguments[i]));
    return OK;
}

static int add_to_script(Recording *recording, const Batch *batch, const Command *command,
                         Function *function) {
    if (!recording->groups)
        TRY(APPEND(&recording->operations, Operation, 0));
    List *script = &last_of(recording)->script;
    if (!recording->has_wave) {
        recording->wave = script->count;
        recording->has_wave = true;
        TRY(append_items(script, (int64_t[2]){0}, 2, sizeof(int64_t)));
    }
    const uint32_t *groups = command->launch.groups;
    int buffers = command->launch.buffer_count, scalars = command->launch.scalar_count;
    for (int64_t y = 0; y < groups[1]; y++)
        for (int64_t z = 0; z < groups[2]; z++) {
            int64_t head[] = {6 + buffers + scalars, recording->groups, groups[0], (intptr_t)function};
            TRY(append_items(script, head, COUNT(head), sizeof *head));
            for (int i = 0; i < buffers; i++)
                TRY(APPEND(script, int64_t, (intptr_t)batch->memory[command->launch.buffers[i]].host));
            for (int i = 0; i < scalars; i++)
                TRY(APPEND(script, int64_t, batch->scalars[command->launch.first_scalar + (size_t)i]));
            TRY(append_items(script, (int64_t[]){y, z}, 2, sizeof y));
            recording->groups += groups[0];
        }
    return OK;
}

static int add_launch(OpenCLDevice *device, Recording *recording, const Batch *batch,
                      const Command *command) {
    const OpenCLKernel *kernel = &device->kernels[command->launch.kernel];
    if (kernel->function)
        return add_to_script(recording, batch, command, kernel->function);
    TRY(end_script(device, recording));
    TRY(APPEND(&recording->operations, Operation, 0));
    Operation *launch = last_of(recording);
    TRY(instantiate(device, kernel, command->launch.groups, launch));
    uint32_t place = 0;
    for (int i = 0; i < command->launch.buffer_count; i++)
        TRY(CL(clSetKernelArg, launch->kernel, place++, sizeof(void *),
               &batch->memory[command->launch.buffers[i]].handle));
    const int32_t *scalars = batch->scalars + command->launch.first_scalar;
    for (int i = 0; i < command->launch.scalar_count; i++)
        TRY(CL(clSetKernelArg, launch->kernel, place++, sizeof *scalars, &scalars[i]));
    return OK;
}

static Memory from_offset(Memory memory, Size offset) {
    if (memory.host)
        memory.host += offset;
    return memory;
}

int record_opencl(void *device, const Batch *batch, void **made) {
    Recording *recording = *made = calloc(1, sizeof *recording);
    if (!recording)
        return lack_memory();
    recording->threads = batch->work < BRIEF ? 1 : ((OpenCLDevice *)device)->info->threads;
    for (const Command *command = batch->commands; command < batch->commands + batch->count; command++)
        if (command->kind == BARRIER)
            end_wave(recording);
        else if (command->kind == LAUNCH)
            TRY(add_launch(device, recording, batch, command));
        else {
            TRY(end_script(device, recording));
            TRY(APPEND(
                &recording->operations, Operation,
                .source = from_offset(batch->memory[command->copy.source], command->copy.source_offset),
                .destination =
                    from_offset(batch->memory[command->copy.destination], command->copy.destination_offset),
                .destination_offset = (size_t)command->copy.destination_offset,
                .nbytes = (size_t)command->copy.nbytes));
        }
    return end_script(device, recording);
}

static void play_alone(const int64_t *wave) {
    for (; wave[0]; wave += wave[0])
        for (const int64_t *dispatch = wave + 2; dispatch < wave + wave[0]; dispatch += dispatch[0])
            for (int64_t x = 0; x < dispatch[2]; x++)
                ((Function *)(intptr_t)dispatch[3])(dispatch + 4, x);
}

static int enqueue(OpenCLDevice *device, const Operation *each) {
    const Memory *source = &each->source, *destination = &each->destination;
    if (each->counts)
        memset(each->counts, 0, each->nbytes);
    if (each->kernel)
        return CL(clEnqueueNDRangeKernel, device->queue, each->kernel, 3, NULL, each->items, each->group,
                  NO_EVENTS);
    if (source->host)
        return CL(clEnqueueWriteBuffer, device->queue, destination->handle, false, each->destination_offset,
                  each->nbytes, source->host, NO_EVENTS);
    if (destination->host)
        return CL(clEnqueueReadBuffer, device->queue, source->handle, false, 0, each->nbytes,
                  destination->host, NO_EVENTS);
    return CL(clEnqueueCopyBuffer, device->queue, source->handle, destination->handle, 0, 0, each->nbytes,
              NO_EVENTS);
}

int run_opencl(void *opened, void *made) {
    OpenCLDevice *device = opened;
    const List *operations = &((Recording *)made)->operations;
    bool is_busy = false;
    for (size_t i = 0; i < operations->count; i++) {
        const Operation *each = (Operation *)operations->items + i;
        if (each->kernel || !device->info->threads) {
            int status = enqueue(device, each);
            if (status) {
                device->cl->clFinish(device->queue);
                return status;
            }
            is_busy = true;
            continue;
        }
        if (is_busy)
            TRY(CL(clFinish, device->queue));
        is_busy = false;
        if (each->script.items)
            play_alone(each->script.items);
        else
            memcpy(each->destination.host, each->source.host, each->nbytes);
    }
    return is_busy ? CL(clFinish, device->queue) : OK;
}

void discard_opencl(void *device, void *made) {
    Recording *recording = made;
    for (size_t i = 0; i < recording->operations.count; i++) {
        Operation *each = (Operation *)recording->operations.items + i;
        if (each->kernel)
            ((OpenCLDevice *)device)->cl->clReleaseKernel(each->kernel);
        free(each->script.items);
        free(each->counts);
    }
    free(recording->operations.items);
    free(recording);
}
