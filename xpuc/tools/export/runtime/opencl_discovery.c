/* Finds the OpenCL devices that take SPIR-V: first Intel's CPU runtime, then those of the system's loader. */
#include <stdlib.h>
#include <string.h>

#include "gpus.h"
#include "opencl.h"
#include "platform.h"

enum { MOST_HANDLES = 64 };

/* Intel's CPU runtime. A wheel's `.icd` file holds a dead path, so the system's loader does not find it. */

static bool take_folder(const char *folder, void *found) {
    if (!has_match(folder, CPU_RUNTIME))
        return false;
    append_text(found, "%s", folder);
    return true;
}

/* The working directory is no place to take code from, and nor is a path of another operating system. */
static bool take_absolute(const char *folder, void *found) {
    return folder && is_absolute(folder) && take_folder(folder, found);
}

static bool knows_cpu_runtime;

/* An option that a release does not know ends the process. */
static void apply_workarounds(const char *folder) {
    for (int i = 0; i < MODEL.workaround_count; i++) {
        if (!has_match(folder, MODEL.workarounds[i].pattern))
            continue;
        knows_cpu_runtime = true;
        char options[MESSAGE_BYTES] = "";
        const char *option = MODEL.workarounds[i].option;
        if (read_variable("CL_CONFIG_LLVM_OPTIONS", options) && strstr(options, option))
            continue;
        append_text(options, "%s%s", *options ? " " : "", option);
        set_variable("CL_CONFIG_LLVM_OPTIONS", options);
    }
}

static int load_cpu_runtime(void **library) {
    char path[MESSAGE_BYTES] = "", value[MESSAGE_BYTES];
    const char *chosen = read_variable("XPUC_CPU_RUNTIME", value);
    if (chosen && !take_folder(chosen, path))
        return fail(NO_DEVICE, "XPUC_CPU_RUNTIME is %s, which is no folder with %s", chosen, CPU_RUNTIME);
    if (!chosen && !take_absolute(MODEL.cpu_runtime_folder, path) &&
        !search_library_folders(take_absolute, path))
        return fail(NO_DEVICE,
                    "Intel's CPU runtime for OpenCL is not installed (`pip install intel-opencl-rt`, "
                    "or set XPUC_CPU_RUNTIME to its folder)");
    apply_workarounds(path);
    append_text(path, "/%s", CPU_RUNTIME);
    return load_library(path, library);
}

static int load_system_loader(void **library) {
    return load_library(OPENCL_LOADER, library);
}

/* A device that does not know a question answers with zero, or with no text. */

static uint64_t ask_number(const OpenCL *cl, void *device, uint32_t question) {
    uint64_t answer = 0;
    cl->clGetDeviceInfo(device, question, sizeof answer, &answer, NULL);
    return answer;
}

static bool mentions(const OpenCL *cl, void *device, uint32_t question, const char *word) {
    size_t nbytes = 0;
    cl->clGetDeviceInfo(device, question, 0, NULL, &nbytes);
    char *text = calloc(nbytes + 1, 1);
    bool is_there = false;
    if (text && cl->clGetDeviceInfo(device, question, nbytes, text, NULL) == 0)
        for (const char *at = text; !is_there && (at = strstr(at, word));) {
            at += strlen(word);
            /* A version follows "SPIR-V", and a longer name is another extension. */
            is_there = question != CL_DEVICE_EXTENSIONS || *at == ' ' || *at == '\0';
        }
    free(text);
    return is_there;
}

static DeviceInfo describe(OpenCL *cl, void *device) {
    DeviceInfo info = {
        .driver = &OPENCL,
        .kind = ask_number(cl, device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU ? CPU
                : ask_number(cl, device, CL_DEVICE_HOST_UNIFIED_MEMORY)     ? INTEGRATED
                                                                            : DISCRETE,
        .vendor_id = (uint32_t)ask_number(cl, device, CL_DEVICE_VENDOR_ID),
        .device_id = (uint32_t)ask_number(cl, device, CL_DEVICE_ID_INTEL),
        .features = FLOAT16 * mentions(cl, device, CL_DEVICE_EXTENSIONS, "cl_khr_fp16") |
                    FLOAT64 * mentions(cl, device, CL_DEVICE_EXTENSIONS, "cl_khr_fp64"),
        .max_group_size = (Size)ask_number(cl, device, CL_DEVICE_MAX_WORK_GROUP_SIZE),
        .local_memory = (Size)ask_number(cl, device, CL_DEVICE_LOCAL_MEM_SIZE),
        .max_allocation = (Size)ask_number(cl, device, CL_DEVICE_MAX_MEM_ALLOC_SIZE),
        .memory = (Size)ask_number(cl, device, CL_DEVICE_GLOBAL_MEM_SIZE),
        .lanes = (Size)ask_number(cl, device, CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT),
        .handle = device,
        .parent = cl,
    };
    cl->clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof info.name - 1, info.name, NULL);
    cl->clGetDeviceInfo(device, CL_DRIVER_VERSION, sizeof info.version - 1, info.version, NULL);
    size_t sizes[16] = {0};
    cl->clGetDeviceInfo(device, CL_DEVICE_SUB_GROUP_SIZES_INTEL, sizeof sizes, sizes, NULL);
    for (size_t i = 0; i < COUNT(sizes); i++)
        info.subgroup_sizes |= (unsigned)sizes[i];
    if (mentions(cl, device, CL_DEVICE_EXTENSIONS, "cl_intel_exec_by_local_thread"))
        info.threads = (Size)ask_number(cl, device, CL_DEVICE_MAX_COMPUTE_UNITS);

    bool is_intel_gpu = info.vendor_id == INTEL && info.kind != CPU;
    info.has_xmx = is_intel_gpu &&
                   mentions(cl, device, CL_DEVICE_EXTENSIONS, "cl_intel_subgroup_matrix_multiply_accumulate");
    info.is_too_old = predates_xmx(&info);
    /* Iris Xe and UHD do not advertise it, and their compiler honours it all the same. */
    info.rounds_exactly = is_intel_gpu || ask_number(cl, device, CL_DEVICE_SINGLE_FP_CONFIG) &
                                              CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
    return info;
}

static int add_devices(OpenCL *cl, List *devices) {
    void *platforms[MOST_HANDLES], *handles[MOST_HANDLES];
    uint32_t platform_count = 0;
    /* The loader lists Intel's CPU runtime too, where someone has registered it. */
    bool has_cpu_runtime = devices->count;
    if (cl->clGetPlatformIDs(MOST_HANDLES, platforms, &platform_count))
        return OK;
    for (Size p = 0; p < smaller(platform_count, MOST_HANDLES); p++) {
        uint32_t count = 0;
        if (cl->clGetDeviceIDs(platforms[p], CL_DEVICE_TYPE_CPU | CL_DEVICE_TYPE_GPU, MOST_HANDLES, handles,
                               &count))
            continue;
        for (Size i = 0; i < smaller(count, MOST_HANDLES); i++) {
            DeviceInfo info = describe(cl, handles[i]);
            if (!mentions(cl, handles[i], CL_DEVICE_IL_VERSION, "SPIR-V") ||
                (info.threads && has_cpu_runtime))
                continue;
            if (info.threads && !knows_cpu_runtime)
                print_warning("Intel's CPU runtime is %s, whose faults xpuc does not know; check its results",
                              info.version);
            snprintf(info.label, sizeof info.label, "opencl:%d", (int)devices->count);
            TRY(append_items(devices, &info, 1, sizeof info));
        }
    }
    return OK;
}

int list_opencl_devices(List *devices, bool is_cpu_enough) {
#define NAME(result, name, ...) #name,
    static const char *const names[] = {OPENCL_FUNCTIONS(NAME) NULL};
    static int (*const loads[])(void **) = {load_cpu_runtime, load_system_loader};
    static OpenCL libraries[COUNT(loads)];

    char reasons[MESSAGE_BYTES] = "no OpenCL device takes SPIR-V";
    for (size_t i = 0; i < COUNT(loads) && !(is_cpu_enough && devices->count); i++) {
        void *library;
        if (!libraries[i].clFinish && (loads[i](&library) || load_functions(library, names, &libraries[i])))
            append_text(reasons, "; %s", last_message());
        else
            TRY(add_devices(&libraries[i], devices));
    }
    return devices->count ? OK : fail(NO_DEVICE, "%s", reasons);
}
