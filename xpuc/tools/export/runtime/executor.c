/* Starting a variant on a device, and running its programs. */
#include <stdlib.h>
#include <string.h>

#include "platform.h"
#include "program.h"

/* A loop's stretch ends with the iteration that reaches so many steps. */
enum { MOST_UNROLLED = 4096 };

static int begin_stretch(Executor *e) {
    e->stretch.count = 0;
    e->stretch_steps = 0;
    return APPEND(&e->stretch, Size, (intptr_t)e->program);
}

int add_steps(Executor *e, uint32_t steps, Size count, size_t value_count, const Size *values) {
    TRY(check_defined(e));
    e->stretch_steps += count;
    TRY(append_items(&e->stretch, (Size[]){steps, (Size)value_count}, 2, sizeof(Size)));
    return append_items(&e->stretch, values, value_count, sizeof(Size));
}

static int undo_updates(Executor *e) {
    TRY(add_steps(e, e->program->undo, 0, 0, NULL));
    return run_stretch(e);
}

int submit(Executor *e, bool is_last) {
    TRY(run_stretch(e));
    /* No sooner, since an input may lie in them. */
    release_joined(e);
    int32_t fault;
    memcpy(&fault, e->memory[e->outbox].host, sizeof fault);
    TRY(begin_stretch(e));
    if (!fault)
        return OK;
    e->may_hold_fault = true;
    int status = is_last && e->program->undo ? undo_updates(e) : OK;
    if (status) {
        e->is_torn = true;
        return status;
    }
    if (fault < 0 || fault > e->program->fault_count)
        return fail(MODEL_FAULT, "a kernel reported the unknown fault %d", (int)fault);
    const char *message = e->data->lists + e->program->faults;
    while (--fault)
        message += strlen(message) + 1;
    return fail(MODEL_FAULT, "%s", message);
}

int end_iteration(Executor *e) {
    return e->stretch_steps < MOST_UNROLLED ? check_defined(e) : submit(e, false);
}

static int fill_if_new(void *executor, size_t index) {
    Executor *e = executor;
    const Buffer *buffer = &e->variant->buffers[index];
    bool is_new = buffer->first_part == e->part && buffer->kind != ARENA && buffer->kind != DERIVED;
    return is_new ? fill_buffer(e, (int)index) : OK;
}

/* A buffer that this part makes takes over one of its size that the last part was done with, since fresh
 * pages cost as much as reading a weight does. The others of those are freed. */
static int exchange_buffers(Executor *e) {
    const Buffer *buffers = e->variant->buffers;
    for (int old = 0; old < e->inbox; old++) {
        if (buffers[old].last_part + 1 != e->part)
            continue;
        for (int i = 0; i < e->inbox && e->memory[old].nbytes; i++)
            if (buffers[i].first_part == e->part && buffers[i].nbytes == buffers[old].nbytes &&
                !e->memory[i].nbytes) {
                e->memory[i] = e->memory[old];
                e->memory[old] = (Memory){0};
            }
        release_buffer(e, old);
    }
    for (int i = 0; i < e->inbox; i++)
        if (buffers[i].first_part == e->part && !e->memory[i].nbytes)
            TRY(allocate_buffer(e, i, buffers[i].nbytes));
    return OK;
}

/* Most weights are read once, by the launch that packs them. Bringing each just before that and freeing it
 * just after keeps the device's peak near one copy of the model. The last part launches nothing. */
int submit_part(Executor *e) {
    TRY(exchange_buffers(e));
    /* On a processor the weights are read straight into their buffers. Otherwise all pass through the inbox.
     */
    if (e->info.threads > 1)
        TRY(run_together(fill_if_new, e, (size_t)e->inbox));
    else
        for (int i = 0; i < e->inbox; i++)
            TRY(fill_if_new(e, (size_t)i));
    TRY(submit(e, false));
    forget_recordings(e);
    e->part++;
    return OK;
}

static int begin_program(Executor *e, const Program *program) {
    e->program = program;
    e->undefined = NULL;
    return begin_stretch(e);
}

int start_executor(Executor *e, const char *code) {
    const Variant *variant = e->variant;
    e->inbox = variant->buffer_count;
    e->outbox = e->inbox + 1;
    /* A probe has one input and two results. */
    Size inputs = 1, results = 2;
    for (int i = 0; i < MODEL.entry_count; i++) {
        inputs = larger(inputs, MODEL.entries[i].input_count);
        results = larger(results, MODEL.entries[i].result_count);
    }
    e->inputs = calloc((size_t)inputs, sizeof(Tensor));
    e->results = calloc((size_t)results, sizeof(Tensor));
    e->memory = calloc((size_t)e->outbox + 1, sizeof(Memory));
    if (!e->inputs || !e->results || !e->memory)
        return lack_memory();

    Sources sources = {variant->kernels, variant->kernel_count, code,
                       !(e->info.is_too_old && variant->has_recent_natives)};
    TRY(e->info.driver->open(&e->info, &sources, &e->device));
    /* `init` has no inputs, and its arenas last from one part to the next. */
    e->has_staged_inputs = true;
    TRY(begin_program(e, &variant->programs[0]));
    return e->program->run(e);
}

void stop_executor(Executor *e) {
    if (e->device) {
        forget_recordings(e);
        for (int i = 0; i <= e->outbox; i++)
            release_buffer(e, i);
        e->info.driver->close(e->device);
    }
    release_joined(e);
    free(e->joined.items);
    free(e->memory);
    free(e->inputs);
    free(e->results);
    free(e->stretch.items);
}

/* The memory that a call lacked may be that of other shapes, so the next one starts without any. */
static void release_arenas(Executor *e) {
    forget_recordings(e);
    for (int i = 0; i < e->inbox; i++)
        if (e->variant->buffers[i].kind == ARENA)
            release_buffer(e, i);
}

int call_entry(Executor *e, const Entry *entry, const Program *program, const DLTensor *inputs,
               DLTensor *results) {
    if (e->is_torn)
        return fail(DRIVER_FAILED,
                    "the model's state is half written, because a call or a reset did not finish\n"
                    "hint: reset the model, or open it again");
    if ((!inputs && entry->input_count) || (!results && entry->result_count))
        return fail(BAD_ARGUMENT, "the inputs or the results are NULL");
    if (e->may_hold_fault && e->variant->fault != NONE)
        TRY(fill_buffer(e, e->variant->fault));
    e->may_hold_fault = false;
    e->entry = entry;
    e->has_staged_inputs = e->has_uploaded_parts = false;
    TRY(begin_program(e, program));
    TRY(take_inputs(e, inputs));
    int status = program->run(e);
    if (status == NO_MEMORY)
        release_arenas(e);
    if (!status)
        give_results(e, results);
    return status;
}

int reset_state(Executor *e) {
    e->is_torn = true;
    for (int i = 0; i < e->inbox; i++) {
        int kind = e->variant->buffers[i].kind;
        if ((kind == STATE || kind == RANDOM_STATE) && e->memory[i].nbytes)
            TRY(fill_buffer(e, i));
    }
    e->is_torn = false;
    return OK;
}
