/* An open OpenCL device: its kernels and buffers. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cache.h"
#include "opencl.h"
#include "platform.h"

int check_opencl(int32_t status, const char *function) {
    switch (status) {
    case 0:
        return OK;
    case CL_MEM_OBJECT_ALLOCATION_FAILURE:
    case CL_OUT_OF_HOST_MEMORY:
        return fail(NO_MEMORY, "OpenCL's %s is out of memory\nhint: free some or use a smaller batch",
                    function);
    /* OpenCL has no code for a lost device, and GPU drivers give the first of these. */
    case CL_OUT_OF_RESOURCES:
    case CL_DEVICE_NOT_AVAILABLE:
        return fail(DEVICE_LOST,
                    "the device was lost or is out of resources (OpenCL's %s returned %" PRId32
                    ")\nhint: open the model again, and try smaller inputs",
                    function, status);
    default:
        return fail(DRIVER_FAILED, "OpenCL's %s failed with error %" PRId32, function, status);
    }
}

/* From a binary or from SPIR-V. A failure leaves no program. */
static int make_program(OpenCLDevice *device, const void *code, size_t nbytes, bool is_binary,
                        const char *options, void **program) {
    const OpenCL *cl = device->cl;
    int32_t result;
    *program = is_binary ? cl->clCreateProgramWithBinary(device->context, 1, &device->info->handle, &nbytes,
                                                         &code, NULL, &result)
                         : cl->clCreateProgramWithIL(device->context, code, nbytes, &result);
    int status = check_opencl(result, is_binary ? "clCreateProgramWithBinary" : "clCreateProgramWithIL");
    if (!status && (status = CL(clBuildProgram, *program, 0, NULL, options, NULL, NULL))) {
        char log[MESSAGE_BYTES] = "";
        cl->clGetProgramBuildInfo(*program, device->info->handle, CL_PROGRAM_BUILD_LOG, sizeof log - 1, log,
                                  NULL);
        fail(status, "%s\n%s", last_message(), log);
        cl->clReleaseProgram(*program);
    }
    if (status)
        *program = NULL;
    return status;
}

/* NULL if the driver does not give it out. */
static void *take_binary(OpenCLDevice *device, void *program, size_t *nbytes) {
    if (CL(clGetProgramInfo, program, CL_PROGRAM_BINARY_SIZES, sizeof *nbytes, nbytes, NULL) || !*nbytes)
        return NULL;
    void *binary = malloc(*nbytes);
    if (binary && CL(clGetProgramInfo, program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL) == OK)
        return binary;
    free(binary);
    return NULL;
}

static int build_program(OpenCLDevice *device, const Kernel *source, const char *code, bool as_function,
                         void **program) {
    char options[MESSAGE_BYTES] = "", settings[MESSAGE_BYTES] = "";
    /* By default a division may be 2.5 ulp off. And where a kernel has a barrier, the optimizer of Intel's
     * CPU runtime takes the negation of a float to be the same in all work-items. */
    append_text(options, "%s%s", device->info->rounds_exactly ? "-cl-fp32-correctly-rounded-divide-sqrt" : "",
                device->info->kind == CPU && source->has_barrier ? " -cl-opt-disable" : "");
    append_text(settings, "%s %d %" PRIx64, options, as_function, checksum_variables("CL_CONFIG_"));
    CacheKey key = make_cache_key(device->info, source, settings);

    size_t nbytes;
    void *binary = read_cache(key, &nbytes);
    bool is_cached = binary && make_program(device, binary, nbytes, true, options, program) == OK;
    free(binary);
    if (is_cached)
        return OK;

    Span span = as_function ? source->function : source->spirv;
    TRY(make_program(device, code + span.offset, span.nbytes, false, options, program));
    if (!(binary = take_binary(device, *program, &nbytes)))
        return OK;
    write_cache(key, binary, nbytes);
    int status = OK;
    if (as_function) {
        /* Intel's CPU runtime keeps megabytes of its compiler's state with a program that it has compiled. */
        device->cl->clReleaseProgram(*program);
        status = make_program(device, binary, nbytes, true, options, program);
    }
    free(binary);
    return status;
}

static int allocate(void *opened, Size nbytes, bool is_for_transfers, Memory *memory) {
    OpenCLDevice *device = opened;
    if (is_for_transfers || device->has_only_functions)
        return (memory->host = allocate_aligned(nbytes)) ? OK : lack_memory();
    int32_t result;
    memory->handle =
        device->cl->clCreateBuffer(device->context, CL_MEM_READ_WRITE, (size_t)nbytes, NULL, &result);
    TRY(check_opencl(result, "clCreateBuffer"));
    if (!device->info->threads)
        return OK;
    /* On Intel's CPU runtime, kernels and mappings see the same memory. */
    memory->host = device->cl->clEnqueueMapBuffer(device->queue, memory->handle, true, CL_MAP_READ, 0, 1,
                                                  NO_EVENTS, &result);
    TRY(check_opencl(result, "clEnqueueMapBuffer"));
    TRY(CL(clEnqueueUnmapMemObject, device->queue, memory->handle, memory->host, NO_EVENTS));
    return CL(clFinish, device->queue);
}

static void release(void *opened, Memory *memory) {
    OpenCLDevice *device = opened;
    if (memory->handle)
        device->cl->clReleaseMemObject(memory->handle);
    else
        free_aligned(memory->host);
}

/* With `is_local`, Intel's CPU runtime runs its commands on the calling thread. */
static int create_queue(OpenCLDevice *device, bool is_local, void **queue) {
    uint64_t properties[] = {CL_QUEUE_PROPERTIES, is_local ? CL_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL : 0, 0};
    int32_t result;
    *queue = device->cl->clCreateCommandQueueWithProperties(device->context, device->info->handle, properties,
                                                            &result);
    return check_opencl(result, "clCreateCommandQueueWithProperties");
}

static int ask_address(OpenCLDevice *device, OpenCLKernel *kernel, void **queue, void **answer,
                       void **instance) {
    int32_t result;
    size_t one = 1, nbytes = sizeof kernel->function;
    TRY(create_queue(device, true, queue));
    *answer = device->cl->clCreateBuffer(device->context, CL_MEM_READ_WRITE, nbytes, NULL, &result);
    TRY(check_opencl(result, "clCreateBuffer"));
    *instance = device->cl->clCreateKernel(kernel->program, kernel->entry, &result);
    TRY(check_opencl(result, "clCreateKernel"));
    TRY(CL(clSetKernelArg, *instance, 0, sizeof *answer, answer));
    TRY(CL(clEnqueueNDRangeKernel, *queue, *instance, 1, NULL, &one, &one, NO_EVENTS));
    return CL(clEnqueueReadBuffer, *queue, *answer, true, 0, nbytes, &kernel->function, NO_EVENTS);
}

/* The kernel of a function only stores that function's address. */
static int find_function(OpenCLDevice *device, OpenCLKernel *kernel) {
    void *queue = NULL, *answer = NULL, *instance = NULL;
    int status = ask_address(device, kernel, &queue, &answer, &instance);
    if (instance)
        device->cl->clReleaseKernel(instance);
    if (answer)
        device->cl->clReleaseMemObject(answer);
    if (queue)
        device->cl->clReleaseCommandQueue(queue);
    return status;
}

static bool is_function(const OpenCLDevice *device, const Kernel *source) {
    return device->info->threads && source->function.nbytes;
}

typedef struct {
    OpenCLDevice *device;
    const Sources *sources;
} Build;

static int build_kernel(void *context, size_t number) {
    const Build *build = context;
    const Sources *sources = build->sources;
    const Kernel *source = (int)number < sources->count ? &sources->kernels[number] : &MODEL.player;
    OpenCLKernel *kernel = &build->device->kernels[number];
    const char *entry = sources->code + source->entry;
    if (!(kernel->entry = malloc(strlen(entry) + 1)))
        return lack_memory();
    strcpy(kernel->entry, entry);
    kernel->group_size = source->group_size;
    bool as_function = is_function(build->device, source);
    TRY(build_program(build->device, source, sources->code, as_function, &kernel->program));
    return as_function ? find_function(build->device, kernel) : OK;
}

static int open_device(const DeviceInfo *info, const Sources *sources, void **opened) {
    OpenCLDevice *device = *opened = calloc(1, sizeof *device);
    if (!device || !(device->kernels = calloc((size_t)sources->count + 1, sizeof *device->kernels)))
        return lack_memory();
    device->cl = info->parent;
    device->info = info;
    device->kernel_count = sources->count + (info->threads > 1);
    device->has_only_functions = info->threads;
    for (int i = 0; i < sources->count; i++)
        device->has_only_functions &= is_function(device, &sources->kernels[i]);

    int32_t result;
    device->context = device->cl->clCreateContext(NULL, 1, &info->handle, NULL, NULL, &result);
    TRY(check_opencl(result, "clCreateContext"));
    /* Otherwise a second thread would spin beside the one that works. */
    TRY(create_queue(device, info->threads == 1, &device->queue));
    return run_together(build_kernel, &(Build){device, sources}, (size_t)device->kernel_count);
}

static void close_device(void *opened) {
    OpenCLDevice *device = opened;
    for (int i = 0; i < device->kernel_count; i++) {
        if (device->kernels[i].program)
            device->cl->clReleaseProgram(device->kernels[i].program);
        free(device->kernels[i].entry);
    }
    if (device->queue)
        device->cl->clReleaseCommandQueue(device->queue);
    if (device->context)
        device->cl->clReleaseContext(device->context);
    free(device->kernels);
    free(device);
}

const Driver OPENCL = {
    .name = "opencl",
    .list = list_opencl_devices,
    .open = open_device,
    .close = close_device,
    .allocate = allocate,
    .release = release,
    .record = record_opencl,
    .run = run_opencl,
    .discard = discard_opencl,
};
