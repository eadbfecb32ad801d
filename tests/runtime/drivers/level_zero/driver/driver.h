/* A Level Zero driver for tests. It presents Intel GPUs with their limits (see gpus.c), and runs their
 * kernels on Intel's CPU runtime for OpenCL.
 *
 * It takes the liberties that the specification gives to a GPU, so that code which relies on luck fails:
 * commands between two barriers run out of order, nothing runs until the host waits, and fresh memory holds
 * NaNs. A call that breaks a rule gets an error code, and a line on standard error that says why.
 */
#pragma once

#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <level_zero/ze_ddi.h>
#include <stdbool.h>

#ifdef _WIN32
#include "windows_names.h"
#define EXPORT __declspec(dllexport)
#else
#include <dlfcn.h>
#define EXPORT __attribute__((visibility("default")))
#endif

/* The limits that every GPU has. */
#define MAX_ALLOCATION ((4ull << 30) - (8 << 10))
#define MAX_ARGUMENT_BYTES 2048
#define MAX_ARGUMENTS (MAX_ARGUMENT_BYTES / 4)

/* The copy engines come first, so that a client which assumes ordinal 0 cannot launch. */
enum { COPY_GROUP, COMPUTE_GROUP, QUEUE_GROUPS };

/* ---- gpus.c ---- */

#define MAX_GPUS 8

typedef struct {
    uint32_t id;
    bool is_integrated;
    bool has_fp64;
    bool has_xmx;
    uint32_t max_group_size;
    uint32_t local_memory;
    uint32_t least_subgroup; /* The sizes double from here to 32. */
} Profile;

struct _ze_device_handle_t {
    Profile profile;
    uint32_t spirv_version;
    uint64_t memory;
    _Atomic uint64_t allocated;
};

/* The build number that the driver reports, which is 0 if it was built without one. */
uint32_t driver_build(void);

/* Whether it is new enough to say which dot products a GPU has. */
bool knows_dot_products(void);
bool knows_usable_memory(void);

/* An array of `*count` devices. */
ze_device_handle_t visible_gpus(uint32_t *count);

/* ---- checks.c ---- */

ze_result_t reject(ze_result_t result, const char *function, const char *reason);

#define REQUIRE(condition, error, reason)                                                                    \
    do {                                                                                                     \
        if (!(condition))                                                                                    \
            return reject(ZE_RESULT_ERROR_##error, __func__, reason);                                        \
    } while (0)

#define TRY(call)                                                                                            \
    do {                                                                                                     \
        ze_result_t result_ = (call);                                                                        \
        if (result_)                                                                                         \
            return result_;                                                                                  \
    } while (0)

#define REQUIRE_STYPE(structure, type)                                                                       \
    REQUIRE((structure) && (structure)->stype == ZE_STRUCTURE_TYPE_##type, INVALID_ARGUMENT,                 \
            "expected a " #type)

/* The first member of every object. An unusual value keeps a stray pointer from passing for a handle. */
typedef enum {
    DESTROYED = 0x7e57d0,
    CONTEXT,
    QUEUE,
    FENCE,
    EVENT_POOL,
    EVENT,
    LIST,
    MODULE,
    BUILD_LOG,
    KERNEL,
    ALLOCATION
} Kind;

typedef struct Object {
    Kind kind;
    struct Object *parent;
    _Atomic int children;
} Object;

bool is_live(const void *handle, Kind kind);
void *create_object(size_t size, Kind kind, void *parent);
ze_result_t destroy_object(void *handle, Kind kind);

#define REQUIRE_LIVE(handle, kind) REQUIRE(is_live(handle, kind), INVALID_NULL_HANDLE, "not a live " #kind)

/* The failure that a test has ordered for the API function `name`, if any. */
ze_result_t ordered_failure(const char *name);

/* ---- opencl.c ---- */

#define OPENCL_FUNCTIONS(X)                                                                                  \
    X(clGetPlatformIDs)                                                                                      \
    X(clGetDeviceIDs)                                                                                        \
    X(clCreateContext)                                                                                       \
    X(clCreateCommandQueueWithProperties)                                                                    \
    X(clReleaseCommandQueue)                                                                                 \
    X(clSVMAlloc)                                                                                            \
    X(clSVMFree)                                                                                             \
    X(clCreateProgramWithIL)                                                                                 \
    X(clBuildProgram)                                                                                        \
    X(clGetProgramBuildInfo)                                                                                 \
    X(clRetainProgram)                                                                                       \
    X(clReleaseProgram)                                                                                      \
    X(clCreateKernel)                                                                                        \
    X(clReleaseKernel)                                                                                       \
    X(clGetKernelWorkGroupInfo)                                                                              \
    X(clSetKernelArg)                                                                                        \
    X(clSetKernelArgSVMPointer)                                                                              \
    X(clEnqueueNDRangeKernel)                                                                                \
    X(clFinish)

typedef struct {
    cl_device_id device;
    cl_context context;
#define DECLARE(name) __typeof__(name) *name;
    OPENCL_FUNCTIONS(DECLARE)
#undef DECLARE
} OpenCL;

extern OpenCL cl;

/* Fills `cl` on the first call. */
bool load_opencl(void);

/* ---- spirv.c ---- */

typedef struct {
    uint32_t size;
    bool is_pointer;
} Parameter;

typedef struct {
    uint32_t group_size[3]; /* Zeros when the module leaves it open. */
    uint32_t subgroup_size; /* Likewise. */
    uint32_t parameter_count;
    Parameter parameters[MAX_ARGUMENTS];
} EntryPoint;

typedef struct {
    uint32_t *words;
    size_t count;
} Spirv;

/* Why the card would not build this module, or NULL. The module must pass before it is searched. */
const char *find_spirv_fault(Spirv module, ze_device_handle_t device);
/* xpuc/runtime/drivers/opencl/barriers.py says which modules the CPU runtime must not optimize, and why. */
bool must_not_optimize(Spirv module);
bool find_entry_point(Spirv module, const char *name, EntryPoint *entry);

/* ---- memory.c ---- */

/* Whether the range lies within one live allocation, of this device or of the host. */
bool is_allocated(ze_device_handle_t device, const void *address, size_t size);

/* Restores the bytes around each allocation, and tells whether something had written to them. */
bool repair_guards(void);

/* ---- modules.c ---- */

typedef union {
    void *pointer;
    uint64_t bits;
} Argument;

struct _ze_kernel_handle_t {
    Object object;
    ze_device_handle_t device;
    cl_kernel kernel;
    EntryPoint entry;
    uint32_t local_memory;
    uint32_t group_size[3];
    Argument arguments[MAX_ARGUMENTS];
    bool is_set[MAX_ARGUMENTS];
};

/* ---- events.c ---- */

/* A tick is no whole number of nanoseconds, and the counter wraps every 14 seconds. */
#define TICKS_PER_SECOND 19200000
#define TIMESTAMP_BITS 28

struct _ze_event_handle_t {
    Object object;
    bool is_signalled;
    ze_kernel_timestamp_data_t times;
};

uint64_t read_clock(void);

/* ---- lists.c ---- */

typedef struct {
    enum { BARRIER, COPY, LAUNCH } type;
    struct {
        void *destination;
        const void *source;
        size_t size;
    } copy;
    struct {
        ze_kernel_handle_t kernel;
        ze_event_handle_t signal;
        Argument *arguments;
        size_t local[3], global[3];
    } launch;
} Command;

struct _ze_command_list_handle_t {
    Object object;
    ze_device_handle_t device;
    uint32_t queue_group;
    unsigned runs; /* Since it was last reset. */
    bool is_closed;
    bool is_submitted;
    Command *commands;
    size_t count;
};
