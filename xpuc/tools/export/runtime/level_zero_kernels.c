/* Each kernel is made from the model's native binary, or else from the disk cache, or else from SPIR-V. */
#include <stdlib.h>
#include <string.h>

#include "cache.h"
#include "gpus.h"
#include "level_zero.h"
#include "platform.h"

/* The compiler would else multiply by a reciprocal, and can get floor(x / y) wrong. */
static const char BUILD_FLAGS[] = "-ze-fp32-correctly-rounded-divide-sqrt";

/* With several drivers, say a GPU's and an NPU's, the loader may hand out handles of its own. */
static bool wraps_handles(void *context) {
    void *inner = NULL;
    ze.zelLoaderTranslateHandle(ZEL_HANDLE_CONTEXT, context, &inner);
    return inner != context;
}

/* NULL if there is none. Free it. */
static char *take_log(void *log) {
    size_t nbytes = 0;
    ze.zeModuleBuildLogGetString(log, &nbytes, NULL);
    char *text = calloc(nbytes + 1, 1);
    if (text)
        ze.zeModuleBuildLogGetString(log, &nbytes, text);
    ze.zeModuleBuildLogDestroy(log);
    return text;
}

/* A failure leaves no module. */
static int make_module(LevelZeroDevice *device, const void *code, size_t nbytes, uint32_t format,
                       void **module) {
    ze_module_desc_t description = {.stype = ZE_STRUCTURE_TYPE_MODULE_DESC,
                                    .format = format,
                                    .inputSize = nbytes,
                                    .pInputModule = code,
                                    .pBuildFlags = BUILD_FLAGS};
    void *log = NULL;
    int status = ZE(zeModuleCreate, device->context, device->info->handle, &description, module, &log);
    /* After a failure the loader (1.8 to 1.33) leaves the log's handle unwrapped, then crashes on it. */
    char *text = log && !(status && wraps_handles(device->context)) ? take_log(log) : NULL;
    /* Some versions of Intel's driver report this as a success, and crash when the module is used. */
    if (!status && text && strstr(text, "backend compiler failed build")) {
        ze.zeModuleDestroy(*module);
        status = fail(DRIVER_FAILED, "the GPU's compiler refused it");
    }
    if (status) {
        *module = NULL;
        fail(status, "cannot build a kernel: %s\n%s", last_message(), text ? text : "");
    }
    free(text);
    return status;
}

/* A failure leaves no kernel. */
static int make_kernel(void *module, const char *entry, const Kernel *source, void **kernel) {
    ze_kernel_desc_t description = {.stype = ZE_STRUCTURE_TYPE_KERNEL_DESC, .pKernelName = entry};
    ze_kernel_properties_t properties = {.stype = ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES};
    void *made;
    TRY(ZE(zeKernelCreate, module, &description, &made));
    int status = ZE(zeKernelGetProperties, made, &properties);
    if (!status && source->subgroup_size && source->subgroup_size != properties.maxSubgroupSize)
        status = fail(DRIVER_FAILED, "a kernel relies on sub-groups of %d, and was built with %d",
                      source->subgroup_size, (int)properties.maxSubgroupSize);
    if (!status)
        status = ZE(zeKernelSetGroupSize, made, source->group_size, 1, 1);
    if (status)
        ze.zeKernelDestroy(made);
    else
        *kernel = made;
    return status;
}

static int build_from_cache(LevelZeroDevice *device, CacheKey key, const char *entry, const Kernel *source,
                            LevelZeroKernel *kernel) {
    size_t nbytes;
    void *binary = read_cache(key, &nbytes);
    int status =
        binary ? make_module(device, binary, nbytes, ZE_MODULE_FORMAT_NATIVE, &kernel->module) : BAD_DATA;
    free(binary);
    if (!status && (status = make_kernel(kernel->module, entry, source, &kernel->handle))) {
        ze.zeModuleDestroy(kernel->module);
        kernel->module = NULL;
    }
    return status;
}

static void add_to_cache(CacheKey key, void *module) {
    size_t nbytes = 0;
    void *binary = ze.zeModuleGetNativeBinary(module, &nbytes, NULL) ? NULL : malloc(nbytes);
    if (binary && !ze.zeModuleGetNativeBinary(module, &nbytes, binary))
        write_cache(key, binary, nbytes);
    free(binary);
}

typedef struct {
    LevelZeroDevice *device;
    const Sources *sources;
} Build;

static int build_kernel(void *context, size_t number) {
    const Build *build = context;
    const Kernel *source = &build->sources->kernels[number];
    LevelZeroKernel *kernel = &build->device->kernels[number];
    const char *entry = build->sources->code + source->entry;
    CacheKey key = make_cache_key(build->device->info, source, BUILD_FLAGS);
    if (kernel->handle || build_from_cache(build->device, key, entry, source, kernel) == OK)
        return OK;

    /* Intel's compiler ends the whole process on a version that it does not know. */
    const unsigned char *spirv = (const unsigned char *)build->sources->code + source->spirv.offset;
    if (((uint32_t)spirv[6] << 16 | spirv[5]) > build->device->info->spirv_version)
        return fail(DRIVER_FAILED, "the driver does not read SPIR-V %d.%d\nhint: " NEWER_DRIVER, spirv[6],
                    spirv[5]);
    TRY(make_module(build->device, spirv, source->spirv.nbytes, ZE_MODULE_FORMAT_IL_SPIRV, &kernel->module));
    TRY(make_kernel(kernel->module, entry, source, &kernel->handle));
    add_to_cache(key, kernel->module);
    return OK;
}

/* The driver is free to refuse any of them. */
static void take_natives(LevelZeroDevice *device, const Sources *sources) {
    for (int i = 0; i < sources->count; i++) {
        const Kernel *source = &sources->kernels[i];
        if (!source->native.nbytes || !takes_natives_of(device->info, source->native_family))
            continue;
        int first = 0;
        while (sources->kernels[first].native.offset != source->native.offset ||
               !sources->kernels[first].native.nbytes)
            first++;
        void **module = &device->kernels[first].native_module;
        if (first == i)
            make_module(device, sources->code + source->native.offset, source->native.nbytes,
                        ZE_MODULE_FORMAT_NATIVE, module);
        if (*module)
            make_kernel(*module, sources->code + source->native_entry, source, &device->kernels[i].handle);
    }
}

int build_level_zero_kernels(LevelZeroDevice *device, const Sources *sources) {
    if (!(device->kernels = calloc((size_t)sources->count + 1, sizeof *device->kernels)))
        return lack_memory();
    device->kernel_count = sources->count;
    if (sources->may_use_natives)
        take_natives(device, sources);
    return run_together(build_kernel, &(Build){device, sources}, (size_t)sources->count);
}

void destroy_level_zero_kernels(LevelZeroDevice *device) {
    /* From the last, so that a shared module goes after all its kernels. */
    while (device->kernel_count) {
        LevelZeroKernel *kernel = &device->kernels[--device->kernel_count];
        if (kernel->handle)
            ze.zeKernelDestroy(kernel->handle);
        if (kernel->module)
            ze.zeModuleDestroy(kernel->module);
        if (kernel->native_module)
            ze.zeModuleDestroy(kernel->native_module);
    }
    free(device->kernels);
}
