/* An open model. Threads may share it, and take turns. */
#include "session.h"

#include <stdlib.h>
#include <string.h>

#include "executor.h"
#include "platform.h"
#include "selection.h"

struct Session {
    Executor executor;
    DataFile data;
    Mutex *turn;
    long process;
    bool is_lost;
};

static int open_data(const char *folder, DataFile *data) {
    Size nbytes;
    append_text(data->path, "%s/%s", *folder ? folder : ".", MODEL.data_name);
    if (open_file(data->path, &data->file, &nbytes))
        return fail(BAD_DATA, "%s\nhint: pass the folder that `xpuc export` wrote, or a copy of it",
                    last_message());
    if (nbytes != MODEL.data_bytes)
        return fail(BAD_DATA,
                    "%s is damaged, or belongs to another export: it has %lld bytes instead of %lld\n"
                    "hint: copy it again, or export the model again and rebuild the library",
                    data->path, nbytes, MODEL.data_bytes);
    return OK;
}

/* Drivers build XMX code without complaint for GPUs that lack the unit, so only a result is evidence. */

static int count_wrong(const DLTensor *result, const char *code, Span wanted) {
    const float *values = result->data, *answers = (const float *)(const void *)(code + wanted.offset);
    int wrong = 0;
    for (size_t i = 0; i < wanted.nbytes / sizeof(float); i++)
        wrong += values[i] != answers[i];
    return wrong;
}

/* `is_all_wrong` is set if a plain kernel fails too, as on a simulated device. */
static int run_probe(const Session *session, const Probe *probe, char *code, bool *is_all_wrong) {
    Executor *e = calloc(1, sizeof *e);
    if (!e)
        return lack_memory();
    e->info = session->executor.info;
    e->variant = probe->variant;
    e->data = &session->data;
    DLTensor left = {code + probe->left.offset,
                     {kDLCPU, 0},
                     2,
                     probe->entry->inputs[0].dtype,
                     (int64_t[]){probe->rows, probe->depth},
                     NULL,
                     0};
    DLTensor results[2];
    int status = start_executor(e, code), wrong;
    if (!status)
        status = call_entry(e, probe->entry, &probe->variant->programs[1], &left, results);
    if (status)
        fail(status, "the %s test does not run: %s", probe->dtype, last_message());
    else if ((*is_all_wrong = count_wrong(&results[1], code, probe->widened)))
        status = fail(NO_DEVICE, "even a plain copy is wrong, as on a simulated device");
    else if ((wrong = count_wrong(&results[0], code, probe->product)))
        status = fail(NO_DEVICE, "%d elements of a %s product are wrong", wrong, probe->dtype);
    stop_executor(e);
    free(e);
    return status;
}

/* Replaces the variant if it needs a matrix unit that fails its test on this device. */
static int settle_variant(Session *session, char *code) {
    Executor *e = &session->executor;
    int status = OK;
    bool is_all_wrong = false;
    for (int i = 0; !status && i < e->variant->probe_count; i++)
        status = run_probe(session, &e->variant->probes[i], code, &is_all_wrong);
    if (status == OK || status == BAD_DATA)
        return status;
    char problem[MESSAGE_BYTES] = "";
    append_text(problem, "%s (%s) fails the matrix unit's test for the variant %s: %s", e->info.label,
                e->info.name, e->variant->target, last_message());
    const Variant *portable = find_portable_variant(&e->info);
    if (portable) {
        print_warning("%s; using the slower variant %s instead", problem, portable->target);
        e->variant = portable;
    } else if (is_all_wrong)
        print_warning("%s; DO NOT TRUST any result from this device", problem);
    else
        return fail(NO_DEVICE, "%s\nhint: update the GPU's driver, or compile with --target intel-gpu too",
                    problem);
    return OK;
}

static int draw_seed(Executor *e) {
    for (int i = 0; i < e->variant->buffer_count; i++)
        if (e->variant->buffers[i].kind == RANDOM_STATE)
            return draw_random(&e->seed);
    return OK;
}

static int start_session(Session *session, const char *folder, const char *device, char **code) {
    Executor *e = &session->executor;
    session->process = process_id();
    e->data = &session->data;
    if (!(session->turn = create_mutex()))
        return lack_memory();
    TRY(open_data(folder, &session->data));
    TRY(read_code(&session->data, code));
    TRY(select_device(device, &e->info, &e->variant));
    TRY(settle_variant(session, *code));
    TRY(draw_seed(e));
    return start_executor(e, *code);
}

int open_session(const char *folder, const char *device, Session **opened) {
    if (opened)
        *opened = NULL;
    if (!folder || !opened)
        return fail(BAD_ARGUMENT, "the folder or the place for the model is NULL");
    Session *session = calloc(1, sizeof *session);
    if (!session)
        return lack_memory();
    char *code = NULL;
    unsigned mode = use_default_floats();
    int status = start_session(session, folder, device, &code);
    restore_floats(mode);
    free(code);
    if (status)
        close_session(session);
    else
        *opened = session;
    return status;
}

static int begin_turn(Session *session) {
    if (!session)
        return fail(BAD_ARGUMENT, "the model is NULL");
    if (session->process != process_id())
        return fail(DRIVER_FAILED,
                    "the model was opened before this process was forked, and cannot be used here\n"
                    "hint: fork first, and open the model in each process");
    lock_mutex(session->turn);
    if (!session->is_lost)
        return OK;
    unlock_mutex(session->turn);
    return fail(DEVICE_LOST,
                "the device was lost in an earlier call\nhint: close the model, and open it again");
}

static int end_turn(Session *session, int status) {
    session->is_lost = status == DEVICE_LOST;
    unlock_mutex(session->turn);
    return status;
}

static int find_entry(const char *name, int *place) {
    for (*place = 0; *place < MODEL.entry_count; ++*place)
        if (name ? strcmp(name, MODEL.entries[*place].name) == 0 : *place == MODEL.main_entry)
            return OK;
    char names[MESSAGE_BYTES] = "";
    for (int i = 0; i < MODEL.entry_count; i++)
        append_text(names, "%s%s", i ? ", " : "", MODEL.entries[i].name);
    return fail(BAD_ARGUMENT, "the model has no entry point '%s'\nhint: choose from %s", name ? name : "",
                names);
}

int call_session(Session *session, const char *entry, const DLTensor *inputs, DLTensor *results) {
    int place;
    TRY(find_entry(entry, &place));
    TRY(begin_turn(session));
    Executor *e = &session->executor;
    unsigned mode = use_default_floats();
    int status = call_entry(e, &MODEL.entries[place], &e->variant->programs[1 + place], inputs, results);
    restore_floats(mode);
    return end_turn(session, status);
}

int reset_session(Session *session, const uint64_t *seed) {
    TRY(begin_turn(session));
    if (seed)
        session->executor.seed = *seed;
    return end_turn(session, reset_state(&session->executor));
}

void close_session(Session *session) {
    /* After a fork the driver's objects are the parent's. */
    if (!session || session->process != process_id())
        return;
    stop_executor(&session->executor);
    if (session->data.file)
        fclose(session->data.file);
    free(session->data.lists);
    destroy_mutex(session->turn);
    free(session);
}

const char *device_of(const Session *session) {
    return session ? session->executor.info.label : "";
}

const char *target_of(const Session *session) {
    return session ? session->executor.variant->target : "";
}
