/* What the driver takes from Linux, as Windows has it. */
#pragma once

#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <stdlib.h>
#define CONTEXT THREAD_CONTEXT
#include <windows.h>
#undef CONTEXT

#define dlopen(path, flags) LoadLibraryExA(path, NULL, LOAD_WITH_ALTERED_SEARCH_PATH)
#define dlsym(library, name) (void *)GetProcAddress(library, name)
#define dlerror() "cannot load XPUC_TEST_OPENCL_LIBRARY"
#define malloc_usable_size _msize
#define rand_r(seed) ((*(seed) = *(seed) * 1103515245 + 12345) >> 16)
#define getenv read_variable

/* Python changes the process's environment, and not this C library's copy of it. */
static inline char *read_variable(const char *name) {
    char value[4096];
    return GetEnvironmentVariableA(name, value, sizeof value) ? strdup(value) : NULL;
}
