/* Calls the export of dynamic.xpu under AddressSanitizer, well and badly: endurance FOLDER DEVICE CALLS */
#include <assert.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dynamic.h"

size_t __sanitizer_get_current_allocated_bytes(void);

static int call(dynamic_model *model, int64_t batch, int64_t tokens, int64_t id) {
    /* Exactly as large as it says, so that reading past it is caught. */
    int64_t *ids = malloc((size_t)(batch * tokens) * sizeof *ids), shape[] = {batch, tokens};
    for (int64_t i = 0; i < batch * tokens; i++)
        ids[i] = id;
    DLTensor input = {ids, {kDLCPU, 0}, 2, {kDLInt, 64, 1}, shape, NULL, 0}, results[2];
    int status = dynamic_call(model, NULL, &input, results);
    free(ids);
    for (int64_t i = 4; !status && i < batch * tokens * 4; i++)
        assert(fabsf(((float *)results[0].data)[i] - ((float *)results[0].data)[i % 4]) < 1e-5f);
    return status;
}

static void call_in_turn(dynamic_model *model, long calls, bool has_faults) {
    for (long i = 0; i < calls; i++)
        if (i % 50 == 7)
            assert(call(model, 9, 1, 0) == DYNAMIC_BAD_ARGUMENT);
        else if (i % 50 == 8 && has_faults)
            assert(call(model, 2, 2, 10) == DYNAMIC_MODEL_FAULT);
        else
            assert(call(model, 1 + i % 3, 1 + i % 5, i % 10) == DYNAMIC_SUCCESS);
}

int main(int argc, char **argv) {
    assert(argc == 4);
    dynamic_model *model;
    assert(dynamic_open(NULL, NULL, &model) && dynamic_open(argv[1], NULL, NULL));
    assert(dynamic_open(argv[0], argv[2], &model) == DYNAMIC_BAD_DATA && !model);
    assert(dynamic_call(NULL, NULL, NULL, NULL) && dynamic_reset(NULL, NULL));
    dynamic_close(NULL);

    assert(dynamic_open(argv[1], argv[2], &model) == DYNAMIC_SUCCESS);
    assert(dynamic_call(model, NULL, NULL, NULL) == DYNAMIC_BAD_ARGUMENT);
    /* More shapes than it keeps recordings of, and arenas that grow. */
    for (int i = 0; i < 400; i++)
        assert(call(model, 1 + i % 8, 1 + i / 8, 3) == DYNAMIC_SUCCESS);
    call_in_turn(model, 300, true);
    size_t before = __sanitizer_get_current_allocated_bytes();
    /* Clearing a fault takes a command list, and the test driver never frees one. */
    call_in_turn(model, atol(argv[3]), strcmp(argv[2], "cpu") == 0);
    long growth = (long)(__sanitizer_get_current_allocated_bytes() - before);
    dynamic_close(model);
    printf("the heap grew by %ld bytes\n", growth);
    return 0;
}
