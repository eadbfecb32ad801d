/* Calls the export of doubling.xpu under AddressSanitizer, whole and in parts: program FOLDER DEVICE */
#include <assert.h>
#include <stdlib.h>

#include "doubling.h"

size_t __sanitizer_get_current_allocated_bytes(void);

/* The second call's input is the first one's result. */
static void quadruple(doubling_model *model, int64_t rows) {
    int64_t shape[] = {rows, 64};
    float *x = malloc((size_t)rows * 64 * sizeof *x);
    for (int64_t i = 0; i < rows * 64; i++)
        x[i] = (float)i;
    DLTensor input = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0}, results[2];
    assert(doubling_call(model, NULL, &input, results) == DOUBLING_SUCCESS);
    free(x);
    input = results[0];
    assert(doubling_call(model, NULL, &input, results) == DOUBLING_SUCCESS);
    for (int64_t i = 0; i < rows * 64; i++)
        assert(((float *)results[0].data)[i] == (float)(4 * i));
    for (int64_t i = 0; i < rows; i++)
        assert(((float *)results[1].data)[i] == (float)(2 * (64 * 64 * i + 63 * 32)));
}

int main(int argc, char **argv) {
    assert(argc == 3);
    doubling_model *model;
    assert(doubling_open(argv[1], argv[2], &model) == DOUBLING_SUCCESS);
    size_t before = 0;
    for (int round = 0; round < 20; round++) {
        if (round == 2)
            before = __sanitizer_get_current_allocated_bytes();
        quadruple(model, 5);
        quadruple(model, 257);
        quadruple(model, 1000);
    }
    /* A result that leaked in each round would be several times this. */
    assert(__sanitizer_get_current_allocated_bytes() < before + 1000 * 64 * 4 * 4);
    doubling_close(model);
    return 0;
}
