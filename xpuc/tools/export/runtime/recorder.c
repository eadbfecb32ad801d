/* From a stretch's steps to the driver's recordings, of which the recent ones are kept. */
#include <stdlib.h>
#include <string.h>

#include "executor.h"

/* Over all recordings. A driver holds about a kilobyte for each. */
enum { MOST_COMMANDS = 128 << 10, MOST_GROUPS = 65535 };

/* An operating system resets a GPU that spends too long on one piece of work. These bound the multiply-adds
 * of a dispatch and of a submission, by the kind of device. A processor has no watchdog. */
static const double DISPATCH_BUDGETS[] = {[DISCRETE] = 0x1p35, [INTEGRATED] = 0x1p32, [CPU] = 0x1p100};
static const double SUBMISSION_BUDGETS[] = {[DISCRETE] = 0x1p37, [INTEGRATED] = 0x1p34, [CPU] = 0x1p100};

/* A stretch's commands, before there is memory for them. */
typedef struct {
    Executor *executor;
    const Size *values;
    List commands, scalars;
    /* A Batch for each submission, with only its count and its work. */
    List batches;
    size_t batch_start;
    double work;
    bool wants_barrier;
    /* The bytes needed of each buffer, or -1. */
    Size *needs;
} Draft;

static Size size_at(const Draft *draft, Word word) {
    return word >= FIRST_VALUE      ? draft->values[word - FIRST_VALUE]
           : word >= FIRST_CONSTANT ? MODEL.constants[word - FIRST_CONSTANT]
                                    : word;
}

int check_allocation(const Executor *e, Size nbytes) {
    if (nbytes > e->info.max_allocation)
        return fail(BAD_ARGUMENT,
                    "the inputs are too large: a tensor would take %lld bytes, and the device allows "
                    "%lld\nhint: split them over several calls",
                    nbytes, e->info.max_allocation);
    return OK;
}

static int need(Draft *draft, int buffer, Size nbytes) {
    if (buffer < draft->executor->inbox)
        TRY(check_allocation(draft->executor, nbytes));
    draft->needs[buffer] = larger(draft->needs[buffer], larger(nbytes, 0));
    return OK;
}

static int end_batch(Draft *draft) {
    Batch batch = {.count = draft->commands.count - draft->batch_start, .work = draft->work};
    draft->batch_start = draft->commands.count;
    draft->work = 0;
    return batch.count ? append_items(&draft->batches, &batch, 1, sizeof batch) : OK;
}

static int add_command(Draft *draft, Command command, double work) {
    if (draft->work > 0 && work > 0 && draft->work + work > SUBMISSION_BUDGETS[draft->executor->info.kind])
        TRY(end_batch(draft));
    if (draft->wants_barrier && draft->commands.count > draft->batch_start)
        TRY(APPEND(&draft->commands, Command, .kind = BARRIER));
    draft->wants_barrier = false;
    draft->work += work;
    return append_items(&draft->commands, &command, 1, sizeof command);
}

static int add_copy(Draft *draft, int source, Size from, int destination, Size to, Size nbytes) {
    TRY(need(draft, source, from + nbytes));
    TRY(need(draft, destination, to + nbytes));
    if (nbytes <= 0 || source == destination)
        return OK;
    return add_command(draft, (Command){.kind = COPY, .copy = {source, destination, from, to, nbytes}}, 0);
}

/* Each transfer has a place of its own in the host's memory, after those before it. */
static int add_transfer(Draft *draft, bool is_upload, int buffer, Size nbytes) {
    const Executor *e = draft->executor;
    TRY(need(draft, buffer, nbytes));
    Size offset = align_size(draft->needs[is_upload ? e->inbox : e->outbox]);
    return is_upload ? add_copy(draft, e->inbox, offset, buffer, 0, nbytes)
                     : add_copy(draft, buffer, 0, e->outbox, offset, nbytes);
}

static int check_counts(const Draft *draft, const Word *words, int count) {
    for (int i = 0; i < count; i++) {
        Size value = size_at(draft, words[i]);
        if (value < INT32_MIN || value > INT32_MAX)
            return fail(BAD_ARGUMENT,
                        "the inputs are too large: a kernel would have to count to %lld, which is past "
                        "int32\nhint: split them over several calls",
                        value);
    }
    return OK;
}

/* It moves `step` past the launch. A long launch is cut into slices along x. */
static int add_launch(Draft *draft, const Word **step) {
    const Word *groups = *step + 2, *buffers = *step + 7;
    int kernel = (*step)[1], buffer_count = buffers[-1], scalar_count = buffers[buffer_count];
    const Word *scalars = buffers + buffer_count + 1;
    double work = (double)larger(size_at(draft, (*step)[5]), 0);
    *step = scalars + scalar_count;
    TRY(check_counts(draft, groups, 3));
    TRY(check_counts(draft, scalars, scalar_count));
    for (int i = 0; i < buffer_count; i++)
        TRY(need(draft, buffers[i], 0));
    Size x = size_at(draft, groups[0]), y = size_at(draft, groups[1]), z = size_at(draft, groups[2]);
    if (x <= 0 || y <= 0 || z <= 0)
        return OK;

    Size slices = 1 + (Size)(work / DISPATCH_BUDGETS[draft->executor->info.kind]);
    Size width = smaller((x + slices - 1) / slices, MOST_GROUPS);
    for (Size first = 0; first < x; first += width) {
        Size count = smaller(width, x - first);
        Command command = {.kind = LAUNCH,
                           .launch = {kernel,
                                      buffer_count,
                                      scalar_count + 1,
                                      buffers,
                                      draft->scalars.count,
                                      {(uint32_t)count, (uint32_t)y, (uint32_t)z}}};
        for (int i = 0; i < scalar_count; i++)
            TRY(APPEND(&draft->scalars, int32_t, (int32_t)size_at(draft, scalars[i])));
        TRY(APPEND(&draft->scalars, int32_t, (int32_t)first));
        TRY(add_command(draft, command, work * (double)count / (double)x));
    }
    return OK;
}

static int draft_steps(Draft *draft, const Word *step) {
    while (*step != END)
        if (*step == BARRIER) {
            draft->wants_barrier = true;
            step += 1;
        } else if (*step == LAUNCH) {
            TRY(add_launch(draft, &step));
        } else if (*step == COPY) {
            TRY(add_copy(draft, step[1], 0, step[2], 0, size_at(draft, step[3])));
            step += 4;
        } else {
            Size nbytes = size_at(draft, step[2]);
            TRY(*step == NEED ? need(draft, step[1], nbytes)
                              : add_transfer(draft, *step == UPLOAD, step[1], nbytes));
            step += 3;
        }
    return OK;
}

static int draft_stretch(Draft *draft) {
    const Executor *e = draft->executor;
    for (int i = 0; i < e->inbox; i++)
        draft->needs[i] = -1;
    draft->needs[e->inbox] = 0;
    /* The fault word comes first. */
    draft->needs[e->outbox] = ALIGNMENT;
    const Size *words = e->stretch.items;
    for (size_t at = 1; at < e->stretch.count; at += 2 + (size_t)words[at + 1]) {
        draft->values = &words[at + 2];
        TRY(draft_steps(draft, (const Word *)(const void *)(e->data->lists + words[at])));
    }
    draft->wants_barrier = true;
    if (e->program->fault_count)
        TRY(add_copy(draft, e->variant->fault, 0, e->outbox, 0, sizeof(int32_t)));
    return end_batch(draft);
}

static int make_room(Executor *e, const Size *needs) {
    /* Before a call's first stretch arenas hold only parts. Inputs may lie where the last results do. */
    bool keeps_contents = e->has_staged_inputs || e->has_uploaded_parts;
    TRY(grow_buffer(e, e->inbox, needs[e->inbox], false));
    stage_inputs(e);
    for (int i = 0; i < e->inbox; i++)
        if (needs[i] >= 0 && e->variant->buffers[i].kind == ARENA)
            TRY(grow_buffer(e, i, needs[i], keeps_contents));
        else if (needs[i] > e->memory[i].nbytes)
            return fail(BAD_DATA, "the model is damaged: %lld bytes do not fit buffer %d", needs[i], i);
    return grow_buffer(e, e->outbox, needs[e->outbox], false);
}

static void forget(Executor *e, Recorded *recorded) {
    void **submissions = recorded->submissions.items;
    for (size_t i = 0; i < recorded->submissions.count; i++)
        if (submissions[i])
            e->info.driver->discard(e->device, submissions[i]);
    free(submissions);
    free(recorded->words.items);
    *recorded = e->recordings[--e->recording_count];
}

void forget_recordings(Executor *e) {
    while (e->recording_count)
        forget(e, e->recordings);
}

static void forget_oldest(Executor *e, size_t wanted_commands) {
    while (e->recording_count) {
        Recorded *oldest = e->recordings;
        size_t commands = wanted_commands;
        for (Recorded *each = e->recordings; each < e->recordings + e->recording_count; each++) {
            commands += each->command_count;
            oldest = each->last_use < oldest->last_use ? each : oldest;
        }
        if (e->recording_count < RECORDINGS_KEPT && commands <= MOST_COMMANDS)
            return;
        forget(e, oldest);
    }
}

static int record_batches(Executor *e, const Draft *draft, Recorded *recorded) {
    TRY(append_items(&recorded->words, e->stretch.items, e->stretch.count, sizeof(Size)));
    const Command *next = draft->commands.items;
    for (size_t i = 0; i < draft->batches.count; i++) {
        Batch batch = ((Batch *)draft->batches.items)[i];
        batch.commands = next;
        batch.scalars = draft->scalars.items;
        batch.memory = e->memory;
        next += batch.count;
        TRY(APPEND(&recorded->submissions, void *, NULL));
        TRY(e->info.driver->record(e->device, &batch, (void **)recorded->submissions.items + i));
    }
    return OK;
}

/* The new recording is the executor's last. */
static int record_stretch(Executor *e, uint64_t hash) {
    Draft draft = {.executor = e, .needs = malloc((size_t)(e->outbox + 1) * sizeof(Size))};
    int status = draft.needs ? draft_stretch(&draft) : lack_memory();
    if (!status)
        status = make_room(e, draft.needs);
    if (!status) {
        forget_oldest(e, draft.commands.count);
        Recorded *recorded = &e->recordings[e->recording_count++];
        *recorded = (Recorded){.hash = hash, .command_count = draft.commands.count};
        if ((status = record_batches(e, &draft, recorded)))
            forget(e, recorded);
    }
    free(draft.needs);
    free(draft.commands.items);
    free(draft.scalars.items);
    free(draft.batches.items);
    return status;
}

int run_stretch(Executor *e) {
    size_t nbytes = e->stretch.count * sizeof(Size), place = 0;
    uint64_t hash = checksum_of(e->stretch.items, nbytes);
    for (const Recorded *each; place < e->recording_count; place++)
        if ((each = &e->recordings[place])->hash == hash && each->words.count == e->stretch.count &&
            memcmp(each->words.items, e->stretch.items, nbytes) == 0)
            break;
    if (place == e->recording_count) {
        TRY(record_stretch(e, hash));
        place = e->recording_count - 1;
    }
    stage_inputs(e);

    Recorded *recorded = &e->recordings[place];
    recorded->last_use = ++e->clock;
    /* A simulated device copies nothing, and what was there could pass for a fault. */
    memset(e->memory[e->outbox].host, 0, sizeof(int32_t));
    for (size_t i = 0; i < recorded->submissions.count; i++) {
        int status = e->info.driver->run(e->device, ((void **)recorded->submissions.items)[i]);
        if (status) {
            e->is_torn |= e->program->writes_state;
            e->may_hold_fault = true;
            return status;
        }
    }
    return OK;
}

int run_copy(Executor *e, Memory source, Memory destination, Size nbytes, Size destination_offset) {
    Command command = {.kind = COPY, .copy = {0, 1, 0, destination_offset, nbytes}};
    Batch batch = {.commands = &command, .count = 1, .memory = (Memory[]){source, destination}};
    void *recording = NULL;
    int status = e->info.driver->record(e->device, &batch, &recording);
    if (!status)
        status = e->info.driver->run(e->device, recording);
    if (recording)
        e->info.driver->discard(e->device, recording);
    return status;
}
