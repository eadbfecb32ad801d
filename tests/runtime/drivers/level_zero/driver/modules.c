/* Modules, their build logs and their kernels. */
#include "driver.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_SUBGROUP_SIZE 16
#define KEPT_PROGRAMS 251

struct _ze_module_handle_t {
    Object object;
    ze_device_handle_t device;
    cl_program program;
    Spirv spirv;
};

struct _ze_module_build_log_handle_t {
    Object object;
    char *text;
};

static char *read_build_log(cl_program program) {
    size_t size = 0;
    cl.clGetProgramBuildInfo(program, cl.device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *text = calloc(size + 1, 1);
    cl.clGetProgramBuildInfo(program, cl.device, CL_PROGRAM_BUILD_LOG, size, text, NULL);
    return text;
}

/* Tests load the same kernels again and again, so each slot keeps the last program that hashed to it. */
static struct {
    Spirv spirv;
    bool is_exact;
    cl_program program;
} kept[KEPT_PROGRAMS];
static pthread_mutex_t kept_lock = PTHREAD_MUTEX_INITIALIZER;

static size_t slot_of(Spirv spirv) {
    size_t hash = 0;
    for (size_t i = 0; i < spirv.count; i++)
        hash = hash * 31 + spirv.words[i];
    return hash % KEPT_PROGRAMS;
}

/* A new reference to the program, or NULL. */
static cl_program find_kept(Spirv spirv, bool is_exact) {
    __auto_type slot = &kept[slot_of(spirv)];
    pthread_mutex_lock(&kept_lock);
    bool is_same = slot->program && slot->is_exact == is_exact && slot->spirv.count == spirv.count &&
                   memcmp(slot->spirv.words, spirv.words, 4 * spirv.count) == 0;
    cl_program program = is_same ? slot->program : NULL;
    if (program)
        cl.clRetainProgram(program);
    pthread_mutex_unlock(&kept_lock);
    return program;
}

static void keep(Spirv spirv, bool is_exact, cl_program program) {
    __auto_type slot = &kept[slot_of(spirv)];
    pthread_mutex_lock(&kept_lock);
    if (slot->program)
        cl.clReleaseProgram(slot->program);
    cl.clRetainProgram(slot->program = program);
    slot->is_exact = is_exact;
    slot->spirv = (Spirv){realloc(slot->spirv.words, 4 * spirv.count), spirv.count};
    memcpy(slot->spirv.words, spirv.words, 4 * spirv.count);
    pthread_mutex_unlock(&kept_lock);
}

/* The program, or NULL. Either way the caller owns `*log`. */
static cl_program build(ze_device_handle_t device, Spirv spirv, const char *flags, char **log) {
    const char *fault = find_spirv_fault(spirv, device);
    bool is_exact = flags && strstr(flags, "-ze-fp32-correctly-rounded-divide-sqrt");
    cl_program program = fault ? NULL : find_kept(spirv, is_exact);
    if (program) {
        *log = read_build_log(program);
        return program;
    }
    program = fault ? NULL : cl.clCreateProgramWithIL(cl.context, spirv.words, 4 * spirv.count, NULL);
    if (!program) {
        *log = strdup(fault ? fault : "The CPU runtime cannot read the module.");
        return NULL;
    }
    char options[64];
    strcpy(options, is_exact ? "-cl-fp32-correctly-rounded-divide-sqrt" : "");
    strcat(options, must_not_optimize(spirv) ? " -cl-opt-disable" : "");
    cl_int status = cl.clBuildProgram(program, 1, &cl.device, options, NULL, NULL);
    *log = read_build_log(program);
    if (status != CL_SUCCESS) {
        cl.clReleaseProgram(program);
        return NULL;
    }
    keep(spirv, is_exact, program);
    return program;
}

static ze_result_t create_module(ze_context_handle_t context, ze_device_handle_t device,
                                 const ze_module_desc_t *description, ze_module_handle_t *module,
                                 ze_module_build_log_handle_t *log) {
    TRY(ordered_failure("zeModuleCreate"));
    REQUIRE_LIVE(context, CONTEXT);
    REQUIRE_STYPE(description, MODULE_DESC);
    /* No machine code is for these GPUs. To offer some breaks no rule. */
    if (description->format != ZE_MODULE_FORMAT_IL_SPIRV)
        return ZE_RESULT_ERROR_INVALID_NATIVE_BINARY;
    REQUIRE(description->inputSize > 0 && description->inputSize % 4 == 0, INVALID_SIZE, "not whole words");

    /* The zeros at the end keep the operands of a short last instruction within the copy. */
    Spirv spirv = {calloc(description->inputSize + 32, 1), description->inputSize / 4};
    memcpy(spirv.words, description->pInputModule, description->inputSize);
    char *text;
    cl_program program = build(device, spirv, description->pBuildFlags, &text);
    if (log) {
        *log = create_object(sizeof **log, BUILD_LOG, NULL);
        (*log)->text = text;
    } else {
        free(text);
    }
    if (!program) {
        free(spirv.words);
        return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
    }
    *module = create_object(sizeof **module, MODULE, context);
    (*module)->device = device;
    (*module)->program = program;
    (*module)->spirv = spirv;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_module(ze_module_handle_t module) {
    TRY(destroy_object(module, MODULE));
    cl.clReleaseProgram(module->program);
    free(module->spirv.words);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_log(ze_module_build_log_handle_t log, size_t *size, char *text) {
    REQUIRE_LIVE(log, BUILD_LOG);
    size_t needed = strlen(log->text) + 1;
    if (text) {
        REQUIRE(*size >= needed, INVALID_SIZE, "the log does not fit");
        memcpy(text, log->text, needed);
    }
    *size = needed;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_log(ze_module_build_log_handle_t log) {
    TRY(destroy_object(log, BUILD_LOG));
    free(log->text);
    return ZE_RESULT_SUCCESS;
}

static uint32_t argument_bytes(const EntryPoint *entry) {
    uint32_t total = 0;
    for (uint32_t i = 0; i < entry->parameter_count; i++)
        total += entry->parameters[i].size;
    return total;
}

static ze_result_t create_kernel(ze_module_handle_t module, const ze_kernel_desc_t *description,
                                 ze_kernel_handle_t *kernel) {
    TRY(ordered_failure("zeKernelCreate"));
    REQUIRE_LIVE(module, MODULE);
    REQUIRE_STYPE(description, KERNEL_DESC);
    EntryPoint entry;
    REQUIRE(find_entry_point(module->spirv, description->pKernelName, &entry), INVALID_KERNEL_NAME,
            "the module has no such entry point");
    REQUIRE(argument_bytes(&entry) <= MAX_ARGUMENT_BYTES, INVALID_KERNEL_ARGUMENT_SIZE, "too many arguments");

    cl_kernel built = cl.clCreateKernel(module->program, description->pKernelName, NULL);
    REQUIRE(built, INVALID_KERNEL_NAME, "the CPU runtime has no such kernel");
    cl_ulong local_memory = 0;
    cl.clGetKernelWorkGroupInfo(built, cl.device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local_memory,
                                &local_memory, NULL);
    if (local_memory > module->device->profile.local_memory) {
        cl.clReleaseKernel(built);
        return reject(ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY, __func__, "more local memory than there is");
    }
    *kernel = create_object(sizeof **kernel, KERNEL, module);
    (*kernel)->device = module->device;
    (*kernel)->kernel = built;
    (*kernel)->entry = entry;
    (*kernel)->local_memory = local_memory;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_kernel(ze_kernel_handle_t kernel) {
    TRY(destroy_object(kernel, KERNEL));
    cl.clReleaseKernel(kernel->kernel);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t get_kernel_properties(ze_kernel_handle_t kernel, ze_kernel_properties_t *properties) {
    REQUIRE_LIVE(kernel, KERNEL);
    REQUIRE_STYPE(properties, KERNEL_PROPERTIES);
    const EntryPoint *entry = &kernel->entry;
    *properties = (ze_kernel_properties_t){
        properties->stype,
        properties->pNext,
        .numKernelArgs = entry->parameter_count,
        .requiredGroupSizeX = entry->group_size[0],
        .requiredGroupSizeY = entry->group_size[1],
        .requiredGroupSizeZ = entry->group_size[2],
        .requiredSubgroupSize = entry->subgroup_size,
        .maxSubgroupSize = entry->subgroup_size ? entry->subgroup_size : DEFAULT_SUBGROUP_SIZE,
        .localMemSize = kernel->local_memory,
    };
    return ZE_RESULT_SUCCESS;
}

static ze_result_t set_group_size(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z) {
    REQUIRE_LIVE(kernel, KERNEL);
    const uint32_t size[3] = {x, y, z}, *required = kernel->entry.group_size;
    uint64_t total = (uint64_t)x * y * z;
    REQUIRE(total > 0 && total <= kernel->device->profile.max_group_size, INVALID_GROUP_SIZE_DIMENSION,
            "zero or above the limit");
    REQUIRE(!required[0] || memcmp(size, required, sizeof size) == 0, INVALID_GROUP_SIZE_DIMENSION,
            "not the module's LocalSize");
    memcpy(kernel->group_size, size, sizeof size);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t set_argument(ze_kernel_handle_t kernel, uint32_t index, size_t size, const void *value) {
    REQUIRE_LIVE(kernel, KERNEL);
    REQUIRE(index < kernel->entry.parameter_count, INVALID_KERNEL_ARGUMENT_INDEX, "no such argument");
    REQUIRE(size == kernel->entry.parameters[index].size, INVALID_KERNEL_ARGUMENT_SIZE,
            "not the parameter's size");
    REQUIRE(value, INVALID_NULL_POINTER, "local memory as an argument is not supported");
    memcpy(&kernel->arguments[index], value, size);
    kernel->is_set[index] = true;
    return ZE_RESULT_SUCCESS;
}

EXPORT ze_result_t zeGetModuleProcAddrTable(ze_api_version_t version, ze_module_dditable_t *table) {
    table->pfnCreate = create_module;
    table->pfnDestroy = destroy_module;
    return ZE_RESULT_SUCCESS;
}

EXPORT ze_result_t zeGetModuleBuildLogProcAddrTable(ze_api_version_t version,
                                                    ze_module_build_log_dditable_t *table) {
    table->pfnGetString = get_log;
    table->pfnDestroy = destroy_log;
    return ZE_RESULT_SUCCESS;
}

EXPORT ze_result_t zeGetKernelProcAddrTable(ze_api_version_t version, ze_kernel_dditable_t *table) {
    table->pfnCreate = create_kernel;
    table->pfnDestroy = destroy_kernel;
    table->pfnGetProperties = get_kernel_properties;
    table->pfnSetGroupSize = set_group_size;
    table->pfnSetArgumentValue = set_argument;
    return ZE_RESULT_SUCCESS;
}
