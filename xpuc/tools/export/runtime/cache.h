/* What drivers have built, kept on disk. Whatever goes wrong here costs time and nothing else. */
#pragma once

#include "driver.h"

/* The name of a build: its SPIR-V, and all else that its result depends on. */
typedef struct {
    uint64_t code, builder;
} CacheKey;

CacheKey make_cache_key(const DeviceInfo *info, const Kernel *kernel, const char *settings);
/* NULL unless the content is what was written, since a driver may crash on a damaged binary. Free it. */
void *read_cache(CacheKey key, size_t *nbytes);
void write_cache(CacheKey key, const void *content, size_t nbytes);
