/* Intel's CPU runtime, opened by its path: the one copy that xpuc's OpenCL driver uses in the same process.
 */
#include "driver.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

OpenCL cl;

static void load(void) {
    const char *path = getenv("XPUC_TEST_OPENCL_LIBRARY");
    void *library = path ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
    if (!library) {
        fprintf(stderr, "Level Zero test driver: %s\n", path ? dlerror() : "set XPUC_TEST_OPENCL_LIBRARY");
        return;
    }
#define RESOLVE(name)                                                                                        \
    if (!(cl.name = dlsym(library, #name)))                                                                  \
        return;
    OPENCL_FUNCTIONS(RESOLVE)

    cl_platform_id platform;
    if (cl.clGetPlatformIDs(1, &platform, NULL) ||
        cl.clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &cl.device, NULL))
        return;
    cl.context = cl.clCreateContext(NULL, 1, &cl.device, NULL, NULL, NULL);
}

bool load_opencl(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return cl.context != NULL;
}
