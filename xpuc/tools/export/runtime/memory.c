/* A variant's buffers, and the data file that fills them. */
#include <stdlib.h>
#include <string.h>

#include "executor.h"
#include "platform.h"

/* Intel's compiler joins neighbouring loads in one block, which may end so far past a buffer. */
enum { READ_SLACK = 256 };
/* A piece is still in the processor's cache when its checksum is taken. */
enum { PIECE_BYTES = 256 << 10, TRANSFER_BYTES = 8 << 20 };

static int refuse_data(const DataFile *data) {
    return fail(BAD_DATA,
                "%s is damaged, or belongs to another export\nhint: copy it again, or export the model "
                "again and rebuild the library",
                data->path);
}

int read_code(DataFile *data, char **code) {
    if (!(*code = malloc((size_t)MODEL.code_bytes)) || !(data->lists = malloc(MODEL.lists.nbytes)))
        return lack_memory();
    bool is_whole = read_at(data->file, 0, *code, MODEL.code_bytes) &&
                    checksum_of(*code, (size_t)MODEL.code_bytes) == MODEL.code_checksum;
    if (!is_whole)
        return refuse_data(data);
    memcpy(data->lists, *code + MODEL.lists.offset, MODEL.lists.nbytes);
    return OK;
}

static Size slack_of(const Executor *e, int index) {
    return index < e->inbox && e->info.kind != CPU ? READ_SLACK : 0;
}

void release_buffer(Executor *e, int index) {
    Memory *memory = &e->memory[index];
    if (memory->nbytes)
        e->info.driver->release(e->device, memory);
    *memory = (Memory){0};
}

int allocate_buffer(Executor *e, int index, Size nbytes) {
    release_buffer(e, index);
    Memory *memory = &e->memory[index];
    memory->nbytes = larger(align_size(nbytes), ALIGNMENT) + slack_of(e, index);
    if (index < e->inbox)
        memory->nbytes = smaller(memory->nbytes, e->info.max_allocation);
    int status = e->info.driver->allocate(e->device, memory->nbytes, index >= e->inbox, memory);
    if (status)
        release_buffer(e, index);
    return status;
}

/* It grows by half, so that slowly rising sizes seldom need it. */
int grow_buffer(Executor *e, int index, Size nbytes, bool keeps_contents) {
    Memory old = e->memory[index];
    if (old.nbytes >= smaller(larger(nbytes, 1) + slack_of(e, index),
                              index < e->inbox ? e->info.max_allocation : INT64_MAX))
        return OK;
    forget_recordings(e);
    keeps_contents &= old.nbytes > 0;
    if (keeps_contents)
        e->memory[index] = (Memory){0};
    int status =
        allocate_buffer(e, index, larger(nbytes, smaller(old.nbytes / 2 * 3, e->info.max_allocation)));
    if (status == NO_MEMORY)
        status = allocate_buffer(e, index, nbytes);
    if (!keeps_contents)
        return status;
    if (!status)
        status = run_copy(e, old, e->memory[index], smaller(old.nbytes, e->memory[index].nbytes), 0);
    e->info.driver->release(e->device, &old);
    return status;
}

static int read_weight(const Executor *e, Size offset, char *into, Size nbytes, Checksum *checksum) {
    for (Size done = 0; done < nbytes; done += PIECE_BYTES) {
        Size piece = smaller(nbytes - done, PIECE_BYTES);
        if (!read_at(e->data->file, offset + done, into + done, piece))
            return refuse_data(e->data);
        add_to_checksum(checksum, into + done, (size_t)piece);
    }
    return OK;
}

int fill_buffer(Executor *e, int index) {
    const Buffer *buffer = &e->variant->buffers[index];
    const Weight *weight = buffer->weight == NONE ? NULL : &MODEL.weights[buffer->weight];
    const Memory *memory = &e->memory[index];
    Size total = weight ? weight->nbytes : buffer->nbytes;
    if (!memory->host)
        TRY(grow_buffer(e, e->inbox, smaller(total, TRANSFER_BYTES), false));
    Checksum checksum = {{0}};
    for (Size done = 0; done < total; done += TRANSFER_BYTES) {
        Size nbytes = smaller(total - done, TRANSFER_BYTES);
        char *into = memory->host ? memory->host + done : e->memory[e->inbox].host;
        if (weight)
            TRY(read_weight(e, weight->offset + done, into, nbytes, &checksum));
        else
            memset(into, 0, (size_t)nbytes);
        /* It is the seed, and then how many calls have drawn from it. */
        if (buffer->kind == RANDOM_STATE)
            memcpy(into, &e->seed, sizeof e->seed);
        if (!memory->host)
            TRY(run_copy(e, e->memory[e->inbox], *memory, nbytes, done));
    }
    return weight && fold_checksum(checksum) != weight->checksum ? refuse_data(e->data) : OK;
}
