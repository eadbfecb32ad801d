/* The time of a call, and the time at which the first result is there: c_export FOLDER CALLS SHAPE... < input
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static double now(void) {
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void check(int status) {
    if (status) {
        fprintf(stderr, "%s\n", model_error());
        exit(status);
    }
}

int main(int argc, char **argv) {
    int64_t shape[8], elements = 1;
    for (int axis = 0; axis < argc - 3; axis++)
        elements *= shape[axis] = atol(argv[3 + axis]);
    DLTensor input = {
        malloc(elements * sizeof(float)), {kDLCPU, 0}, argc - 3, {kDLFloat, 32, 1}, shape, NULL, 0};
    DLTensor result;
    if (fread(input.data, sizeof(float), elements, stdin) != (size_t)elements)
        return 1;

    model_model *model;
    check(model_open(argv[1], "cpu", &model));
    check(model_call(model, NULL, &input, &result));
    double first = now();
    long calls = atol(argv[2]);
    for (long i = 0; i < calls; i++)
        check(model_call(model, NULL, &input, &result));
    printf("%.6f %g", first, (now() - first) / (double)(calls ? calls : 1));
    for (int64_t i = 0; i < result.shape[1]; i++)
        printf(" %.9g", ((float *)result.data)[i]);
    model_close(model);
    return 0;
}
