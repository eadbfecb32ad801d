/* A variant on an open device.
 *
 * A program gathers steps until it must read a number or has ended. Such a stretch is recorded once for the
 * values of its sizes, and then replayed.
 */
#pragma once

#include <stdio.h>

#include "driver.h"

enum { MOST_AXES = 64, RECORDINGS_KEPT = 256 };

/* A copy of what describes an input or a result, since one call's result may be the next one's input. */
typedef struct {
    char *data;
    int64_t shape[MOST_AXES], strides[MOST_AXES];
    Size nbytes, offset;
    /* It lies in parts on the device, which are copied one at a time, and not with the stretch. */
    bool is_in_parts;
    /* The element of a result that the host computes. */
    union {
        int64_t integer;
        double real;
        uint8_t truth;
    } number;
} Tensor;

typedef struct {
    /* The stretch that it was made from. */
    List words;
    uint64_t hash, last_use;
    /* The driver's recordings, one for each submission. */
    List submissions;
    size_t command_count;
} Recorded;

typedef struct {
    FILE *file;
    char *lists;
    char path[MESSAGE_BYTES];
} DataFile;

struct Executor {
    DeviceInfo info;
    void *device;
    const Variant *variant;
    const DataFile *data;
    uint64_t seed;

    /* The variant's buffers, then the host memory that inputs pass through, then that for results. */
    Memory *memory;
    int inbox, outbox;

    Recorded recordings[RECORDINGS_KEPT];
    size_t recording_count;
    uint64_t clock;

    /* The call at hand. */
    const Program *program;
    const Entry *entry;
    Tensor *inputs, *results;
    bool has_staged_inputs, has_uploaded_parts;
    /* A Memory from `malloc` for each of the last call's results that came in parts. */
    List joined;
    /* The program's address. Then for each list of steps: its offset, the number of its values, and those. */
    List stretch;
    Size stretch_steps;
    /* Set once a size has no value: why. */
    const char *undefined;
    /* The part of `init` that comes next. */
    int part;

    /* What a failure may leave: state that is half written, and a fault word that is not zero. */
    bool is_torn, may_hold_fault;
};

/* executor.c */
/* Its info, variant, data and seed are set, and the rest is zero. Stop it even if this fails. */
int start_executor(Executor *executor, const char *code);
void stop_executor(Executor *executor);
int call_entry(Executor *executor, const Entry *entry, const Program *program, const DLTensor *inputs,
               DLTensor *results);
int reset_state(Executor *executor);

/* memory.c */
int read_code(DataFile *data, char **code);
int allocate_buffer(Executor *executor, int index, Size nbytes);
void release_buffer(Executor *executor, int index);
/* It forgets all recordings if the buffer has to move. */
int grow_buffer(Executor *executor, int index, Size nbytes, bool keeps_contents);
/* Gives a buffer the value that it starts with. */
int fill_buffer(Executor *executor, int index);

/* recorder.c */
int check_allocation(const Executor *executor, Size nbytes);
int run_stretch(Executor *executor);
int run_copy(Executor *executor, Memory source, Memory destination, Size nbytes, Size destination_offset);
void forget_recordings(Executor *executor);

/* tensors.c */
int take_inputs(Executor *executor, const DLTensor *inputs);
/* Copies them to the inbox, unless this call has done so. */
void stage_inputs(Executor *executor);
void release_joined(Executor *executor);
void give_results(Executor *executor, DLTensor *results);
