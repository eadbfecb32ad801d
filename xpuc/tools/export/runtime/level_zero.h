/* What the files of the Level Zero driver share. */
#pragma once

#include "driver.h"
#include "level_zero_api.h"

/* The loader's functions, once devices have been listed. */
extern LevelZero ze;

typedef struct {
    /* Kernels that share a native binary share its module, which the first of them owns. */
    void *native_module, *module, *handle;
} LevelZeroKernel;

typedef struct {
    const DeviceInfo *info;
    void *context, *queue, *fence;
    LevelZeroKernel *kernels;
    int kernel_count;
    Size allocated;
} LevelZeroDevice;

int list_level_zero_devices(List *devices, bool is_cpu_enough);
int check_level_zero(uint32_t result, const char *function);
#define ZE(function, ...) check_level_zero(ze.function(__VA_ARGS__), #function)

int build_level_zero_kernels(LevelZeroDevice *device, const Sources *sources);
void destroy_level_zero_kernels(LevelZeroDevice *device);
