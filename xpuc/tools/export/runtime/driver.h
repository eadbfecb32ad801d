/* What the library asks of a driver. */
#pragma once

#include "model.h"

enum { INTEL = 0x8086 };

typedef struct Driver Driver;

typedef enum { DISCRETE, INTEGRATED, CPU } DeviceKind;

/* A device that has been found, and not opened. */
typedef struct {
    const Driver *driver;
    /* What chooses it, such as "level_zero:0". */
    char label[32];
    char name[256], version[64];
    DeviceKind kind;
    uint32_t vendor_id, device_id;
    /* Sub-group sizes are powers of two, so each is its own bit. */
    unsigned features, subgroup_sizes;
    /* A driver is `too_old` if it must not build code for the XMX that the device has. */
    bool has_xmx, is_too_old;
    Size max_group_size, local_memory, max_allocation, memory, lanes;
    /* How many threads run kernels on Intel's CPU runtime. Otherwise 0. */
    Size threads;

    /* The rest is the driver's own. */
    void *handle, *parent;
    uint32_t queue_group, spirv_version, max_groups[3];
    bool rounds_exactly;
} DeviceInfo;

typedef struct {
    void *handle;
    /* Set if the host can reach it. */
    char *host;
    Size nbytes;
} Memory;

typedef struct {
    /* BARRIER, LAUNCH or COPY. None is empty. */
    int kind;
    union {
        struct {
            int kernel, buffer_count, scalar_count;
            const Word *buffers;
            /* Where its scalars start, among those of the batch. */
            size_t first_scalar;
            uint32_t groups[3];
        } launch;
        struct {
            int source, destination;
            Size source_offset, destination_offset, nbytes;
        } copy;
    };
} Command;

/* What one submission does. Commands name buffers by their places in `memory`. */
typedef struct {
    const Command *commands;
    size_t count;
    const int32_t *scalars;
    const Memory *memory;
    /* Roughly, in multiply-adds. */
    double work;
} Batch;

typedef struct {
    const Kernel *kernels;
    int count;
    /* What their spans refer to. It lasts until the device is open. */
    const char *code;
    bool may_use_natives;
} Sources;

/* Each function that makes something leaves it where it is told to, also when it fails halfway. So the
 * caller has one way to release it. */
struct Driver {
    const char *name;
    /* Fills an empty list with DeviceInfos. When there is none, the failure says why. With `is_cpu_enough`,
     * it may stop at Intel's CPU runtime, and spare the start of the GPUs' drivers. */
    int (*list)(List *devices, bool is_cpu_enough);
    /* Also builds the kernels. `info` outlives the device. */
    int (*open)(const DeviceInfo *info, const Sources *sources, void **device);
    void (*close)(void *device);
    int (*allocate)(void *device, Size nbytes, bool is_for_transfers, Memory *memory);
    void (*release)(void *device, Memory *memory);
    int (*record)(void *device, const Batch *batch, void **recording);
    /* Replays it, and waits. */
    int (*run)(void *device, void *recording);
    void (*discard)(void *device, void *recording);
};

extern const Driver LEVEL_ZERO, OPENCL;
