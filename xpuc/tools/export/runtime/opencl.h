/* What the files of the OpenCL driver share. */
#pragma once

#include "driver.h"
#include "opencl_api.h"

#define NO_EVENTS 0, NULL, NULL

/* It takes its arguments, then its work-group's y and z, and the work-group's x. */
typedef void Function(const int64_t *words, int64_t x);

typedef struct {
    void *program;
    char *entry;
    size_t group_size;
    /* Set if it was built as a function. */
    Function *function;
} OpenCLKernel;

typedef struct {
    const OpenCL *cl;
    const DeviceInfo *info;
    void *context, *queue;
    /* The variant's, and then the player. */
    OpenCLKernel *kernels;
    int kernel_count;
    /* Then no buffer needs to be known to OpenCL. */
    bool has_only_functions;
} OpenCLDevice;

int list_opencl_devices(List *devices, bool is_cpu_enough);
int check_opencl(int32_t status, const char *function);
#define CL(function, ...) check_opencl(device->cl->function(__VA_ARGS__), #function)

int record_opencl(void *device, const Batch *batch, void **recording);
int run_opencl(void *device, void *recording);
void discard_opencl(void *device, void *recording);
