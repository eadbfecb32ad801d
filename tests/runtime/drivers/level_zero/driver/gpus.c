/* The GPUs that the driver presents, chosen through the environment:
 *
 *   XPUC_TEST_GPUS           PCI ids from the table below, in the order to list them; by default 56a0
 *   XPUC_TEST_GPU_MEMORY     the bytes of memory that each has
 *   XPUC_TEST_TAKEN_MEMORY   the bytes that other programs hold of each, in the same order
 *   XPUC_TEST_SPIRV_VERSION  the newest that the driver reads, as in 0x10002
 *   XPUC_TEST_DRIVER_BUILD   the build of Intel's driver to act as: 39122 is 26.27, and 24595 is 22.43
 *   ZE_AFFINITY_MASK         the places of those to show; as in Intel's driver, it does not reorder them
 */
#include "driver.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

/* Written apart from xpuc's own table, from what Intel's driver reports, so that each checks the other. */
static const Profile PROFILES[] = {
    {0x4626, .is_integrated = true, .max_group_size = 512, .local_memory = 64 << 10, .least_subgroup = 8},
    {0x5690, .has_xmx = true, .max_group_size = 1024, .local_memory = 64 << 10, .least_subgroup = 8},
    {0x56a0, .has_xmx = true, .max_group_size = 1024, .local_memory = 64 << 10, .least_subgroup = 8},
    {0xe20b, .has_fp64 = true, .has_xmx = true, .max_group_size = 1024, .local_memory = 128 << 10,
     .least_subgroup = 16},
    /* No such GPUs exist: they stand for ones that are newer than xpuc. */
    {0xfffd, .has_fp64 = true, .has_xmx = true, .max_group_size = 1024, .local_memory = 128 << 10,
     .least_subgroup = 16},
    {0xfffe, .has_fp64 = true, .max_group_size = 1024, .local_memory = 128 << 10, .least_subgroup = 16},
};

static struct _ze_device_handle_t gpus[MAX_GPUS];
static uint32_t gpu_count;

static const char *setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

uint32_t driver_build(void) {
    return strtoul(setting("XPUC_TEST_DRIVER_BUILD", "39122"), NULL, 10);
}

/* Release 24.05 does. A driver without a number is taken to be built from today's sources. */
bool knows_dot_products(void) {
    return driver_build() == 0 || driver_build() >= 28454;
}

bool knows_usable_memory(void) {
    return driver_build() == 0 || driver_build() >= 39122;
}

/* Takes the next number from a list with commas. */
static bool next_number(const char **list, int base, uint64_t *number) {
    char *end;
    *number = strtoull(*list, &end, base);
    if (end == *list)
        return false;
    *list = *end == ',' ? end + 1 : end;
    return true;
}

static bool is_in_mask(unsigned long place) {
    const char *mask = setting("ZE_AFFINITY_MASK", NULL);
    if (!mask)
        return true;
    for (uint64_t shown; next_number(&mask, 10, &shown);)
        if (shown == place)
            return true;
    return false;
}

static Profile find_profile(unsigned long id) {
    for (size_t i = 0; i < sizeof PROFILES / sizeof *PROFILES; i++)
        if (PROFILES[i].id == id)
            return PROFILES[i];
    fprintf(stderr, "Level Zero test driver: no profile for the GPU %04lx\n", id);
    abort();
}

static void read_settings(void) {
    const char *ids = setting("XPUC_TEST_GPUS", "56a0"), *taken = setting("XPUC_TEST_TAKEN_MEMORY", "");
    uint64_t id, nbytes;
    for (unsigned long place = 0; place < MAX_GPUS && next_number(&ids, 16, &id); place++) {
        if (!is_in_mask(place))
            continue;
        ze_device_handle_t gpu = &gpus[gpu_count++];
        gpu->profile = find_profile(id);
        gpu->memory = strtoull(setting("XPUC_TEST_GPU_MEMORY", "0x200000000"), NULL, 0);
        gpu->allocated = next_number(&taken, 10, &nbytes) ? nbytes : 0;
        gpu->spirv_version = strtoul(setting("XPUC_TEST_SPIRV_VERSION", "0x10002"), NULL, 0);
    }
}

ze_device_handle_t visible_gpus(uint32_t *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_settings);
    *count = gpu_count;
    return gpus;
}
