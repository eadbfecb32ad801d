/* A call's inputs and results: checking them, and copying them between the caller and the library. */
#include <stdlib.h>
#include <string.h>

#include "program.h"

static void append_list(char *text, const int64_t *numbers, int count) {
    append_text(text, "[");
    for (int i = 0; i < count; i++)
        append_text(text, "%s%lld", i ? ", " : "", (Size)numbers[i]);
    append_text(text, "]");
}

int refuse_shape(const Executor *e, int input, const char *detail) {
    const TensorSpec *spec = &e->entry->inputs[input];
    char shape[MESSAGE_BYTES] = "";
    append_list(shape, e->inputs[input].shape, spec->rank);
    return fail(BAD_ARGUMENT, "input '%s' has shape %s, but the model takes %s%s", spec->name, shape,
                spec->type, detail);
}

/* Sets the strides and the bytes of a dense tensor. False if its extents are not those of any tensor. */
static bool lay_out(Executor *e, const TensorSpec *spec, Tensor *tensor) {
    Size elements = 1;
    bool is_empty = false;
    tensor->is_in_parts = false;
    for (int axis = spec->rank; axis--;) {
        if (tensor->shape[axis] < 0)
            return false;
        tensor->strides[axis] = elements;
        elements = multiply(e, elements, larger(tensor->shape[axis], 1));
        is_empty |= !tensor->shape[axis];
    }
    tensor->nbytes = multiply(e, elements, is_empty ? 0 : spec->dtype.bits / 8);
    return !e->undefined;
}

static int take_input(Executor *e, int place, const DLTensor *given) {
    const TensorSpec *spec = &e->entry->inputs[place];
    Tensor *input = &e->inputs[place];
    DLDataType dtype = given->dtype;
    if (given->device.device_type != kDLCPU)
        return fail(BAD_ARGUMENT, "input '%s' is not in host memory: its device_type is %d, and kDLCPU is %d",
                    spec->name, (int)given->device.device_type, (int)kDLCPU);
    if (dtype.code != spec->dtype.code || dtype.bits != spec->dtype.bits || dtype.lanes != 1)
        return fail(BAD_ARGUMENT,
                    "input '%s' has the dtype {%d, %d, %d}, but the model takes %s, which has {%d, %d, 1}",
                    spec->name, dtype.code, dtype.bits, dtype.lanes, spec->type, spec->dtype.code,
                    spec->dtype.bits);
    if (given->ndim != spec->rank)
        return fail(BAD_ARGUMENT, "input '%s' has a shape of %d axes, but the model takes %s", spec->name,
                    (int)given->ndim, spec->type);
    if (spec->rank && !given->shape)
        return fail(BAD_ARGUMENT, "the shape of input '%s' is NULL", spec->name);
    for (int axis = 0; axis < spec->rank; axis++)
        input->shape[axis] = given->shape[axis];
    if (!lay_out(e, spec, input))
        return refuse_shape(e, place, "");
    if (input->nbytes && !given->data)
        return fail(BAD_ARGUMENT, "the data of input '%s' is NULL", spec->name);
    for (int axis = 0; given->strides && axis < spec->rank; axis++)
        input->strides[axis] = given->strides[axis];
    input->data = input->nbytes ? (char *)given->data + given->byte_offset : NULL;
    input->offset = (Size)(given->byte_offset / (dtype.bits / 8u));
    return OK;
}

/* From its first byte to after its last. */
typedef struct {
    uintptr_t start, end;
} Reach;

static Reach reach_of(const TensorSpec *spec, const Tensor *tensor) {
    uintptr_t start = (uintptr_t)tensor->data, width = spec->dtype.bits / 8u;
    Reach reach = {start, tensor->nbytes ? start + width : start};
    for (int axis = 0; tensor->nbytes && axis < spec->rank; axis++)
        *(tensor->strides[axis] < 0 ? &reach.start : &reach.end) +=
            (uintptr_t)(tensor->shape[axis] - 1) * (uintptr_t)tensor->strides[axis] * width;
    return reach;
}

static bool overlap(Reach a, Reach b) {
    return a.start < b.end && b.start < a.end;
}

static Reach reach_of_memory(const Memory *memory) {
    return (Reach){(uintptr_t)memory->host, (uintptr_t)memory->host + (uintptr_t)memory->nbytes};
}

/* The model was traced with separate inputs, so one would not see a write to another. */
static int check_writable(const Executor *e, int place) {
    const TensorSpec *specs = e->entry->inputs;
    Reach own = reach_of(&specs[place], &e->inputs[place]);
    bool is_shared = overlap(own, reach_of_memory(&e->memory[e->outbox]));
    for (size_t i = 0; i < e->joined.count; i++)
        is_shared |= overlap(own, reach_of_memory((Memory *)e->joined.items + i));
    for (int other = 0; other < e->entry->input_count; other++)
        is_shared |= other != place && overlap(own, reach_of(&specs[other], &e->inputs[other]));
    if (is_shared)
        return fail(BAD_ARGUMENT,
                    "the model writes to its input '%s', which shares memory with another input or with "
                    "a result\nhint: pass a copy",
                    specs[place].name);
    return OK;
}

int take_inputs(Executor *e, const DLTensor *inputs) {
    for (int i = 0; i < e->entry->input_count; i++)
        TRY(take_input(e, i, &inputs[i]));
    for (int i = 0; i < e->entry->input_count; i++)
        if (e->entry->inputs[i].new_value != NONE)
            TRY(check_writable(e, i));
    return OK;
}

int check_layout(const Executor *e, int place, Size offset, size_t rank, const Size *strides) {
    TRY(check_defined(e));
    const Tensor *input = &e->inputs[place];
    bool fits = offset < 0 || offset == input->offset;
    int64_t wanted[MOST_AXES] = {0};
    for (size_t axis = 0; axis < rank; axis++) {
        wanted[axis] = strides[axis];
        fits &= input->shape[axis] < 2 || input->strides[axis] == strides[axis];
    }
    if (fits || !input->nbytes)
        return OK;
    char text[MESSAGE_BYTES] = "";
    append_list(text, wanted, (int)rank);
    if (offset >= 0)
        append_text(text, " and start at element %lld", offset);
    return fail(
        BAD_ARGUMENT,
        "the model's result depends on how its inputs lie in memory, and '%s' must have the strides %s",
        e->entry->inputs[place].name, text);
}

/* Between a tensor, from an axis on, and dense memory. It returns where that ends. */
static char *copy_axes(const Tensor *tensor, int axis, int last, char *at, char *dense, Size run, Size width,
                       bool is_gather) {
    if (axis == last) {
        memcpy(is_gather ? dense : at, is_gather ? at : dense, (size_t)run);
        return dense + run;
    }
    for (Size i = 0; i < tensor->shape[axis]; i++)
        dense = copy_axes(tensor, axis + 1, last, at + i * tensor->strides[axis] * width, dense, run, width,
                          is_gather);
    return dense;
}

static void copy_tensor(const TensorSpec *spec, const Tensor *tensor, char *dense, bool is_gather) {
    if (!tensor->nbytes)
        return;
    /* The last axes that are dense make one run. */
    Size width = spec->dtype.bits / 8, elements = 1;
    int last = spec->rank;
    while (last && (tensor->shape[last - 1] == 1 || tensor->strides[last - 1] == elements))
        elements *= tensor->shape[--last];
    copy_axes(tensor, 0, last, tensor->data, dense, elements * width, width, is_gather);
}

void stage_inputs(Executor *e) {
    Size offset = 0;
    for (int i = 0; !e->has_staged_inputs && i < e->entry->input_count; i++) {
        if (e->inputs[i].is_in_parts)
            continue;
        copy_tensor(&e->entry->inputs[i], &e->inputs[i], e->memory[e->inbox].host + offset, true);
        offset += align_size(e->inputs[i].nbytes);
    }
    e->has_staged_inputs = true;
}

static Tensor view_of_part(const TensorSpec *spec, Tensor tensor, Part part) {
    tensor.nbytes = tensor.nbytes / tensor.shape[part.axis] * (part.stop - part.start);
    tensor.shape[part.axis] = part.stop - part.start;
    if (tensor.nbytes)
        tensor.data += part.start * tensor.strides[part.axis] * (spec->dtype.bits / 8);
    return tensor;
}

/* Straight to or from its buffer if the host can reach that, and else through the inbox. */
static int copy_part(Executor *e, const TensorSpec *spec, const Tensor *part, int buffer, bool is_upload) {
    const Memory *own = &e->memory[buffer], *inbox = &e->memory[e->inbox];
    if (part->nbytes > own->nbytes)
        return fail(BAD_DATA, "the model is damaged: %lld bytes do not fit buffer %d", part->nbytes, buffer);
    if (own->host || !part->nbytes) {
        copy_tensor(spec, part, own->host, is_upload);
        return OK;
    }
    TRY(grow_buffer(e, e->inbox, part->nbytes, false));
    if (!is_upload)
        TRY(run_copy(e, *own, *inbox, part->nbytes, 0));
    copy_tensor(spec, part, inbox->host, is_upload);
    return is_upload ? run_copy(e, *inbox, *own, part->nbytes, 0) : OK;
}

int upload_part(Executor *e, int place, int buffer, Part part) {
    const TensorSpec *spec = &e->entry->inputs[place];
    Tensor view = view_of_part(spec, e->inputs[place], part);
    e->inputs[place].is_in_parts = e->has_uploaded_parts = true;
    TRY(check_allocation(e, view.nbytes));
    TRY(grow_buffer(e, buffer, view.nbytes, false));
    return copy_part(e, spec, &view, buffer, true);
}

int download_part(Executor *e, int place, int buffer, Part part) {
    const TensorSpec *spec = &e->entry->results[place];
    Tensor *result = &e->results[place];
    if (!result->is_in_parts) {
        TRY(APPEND(&e->joined, Memory, .nbytes = result->nbytes + ALIGNMENT));
        Memory *room = (Memory *)e->joined.items + e->joined.count - 1;
        if (!(room->host = malloc((size_t)room->nbytes)))
            return lack_memory();
        result->data = room->host + (ALIGNMENT - (uintptr_t)room->host % ALIGNMENT);
        result->is_in_parts = true;
    }
    Tensor view = view_of_part(spec, *result, part);
    return copy_part(e, spec, &view, buffer, false);
}

void release_joined(Executor *e) {
    while (e->joined.count)
        free(((Memory *)e->joined.items)[--e->joined.count].host);
}

int set_shape(Executor *e, int place, size_t rank, const Size *shape) {
    const TensorSpec *spec = &e->entry->results[place];
    Tensor *result = &e->results[place];
    for (size_t axis = 0; axis < rank; axis++)
        result->shape[axis] = shape[axis];
    if (lay_out(e, spec, result))
        return OK;
    TRY(check_defined(e));
    char text[MESSAGE_BYTES] = "";
    append_list(text, result->shape, spec->rank);
    return fail(BAD_ARGUMENT, "the inputs are too small: '%s' would have shape %s", spec->name, text);
}

void give_results(Executor *e, DLTensor *results) {
    const Entry *entry = e->entry;
    /* The fault word comes first. */
    char *next = e->memory[e->outbox].host + ALIGNMENT;
    for (int i = 0; i < entry->result_count; i++) {
        Tensor *result = &e->results[i];
        if (i >= entry->tensor_count) {
            result->data = (char *)&result->number;
        } else if (!result->is_in_parts) {
            result->data = next;
            next += align_size(result->nbytes);
        }
        results[i] = (DLTensor){result->data,
                                {kDLCPU, 0},
                                entry->results[i].rank,
                                entry->results[i].dtype,
                                result->shape,
                                result->strides,
                                0};
    }
    for (int i = 0; i < entry->input_count; i++)
        if (entry->inputs[i].new_value != NONE)
            copy_tensor(&entry->inputs[i], &e->inputs[i], e->results[entry->inputs[i].new_value].data, false);
}
