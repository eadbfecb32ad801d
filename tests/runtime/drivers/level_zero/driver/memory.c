/* Device and host allocations. Both are shared virtual memory, which kernels and memcpy can reach. */
#include "driver.h"

#include <pthread.h>
#include <string.h>

/* NaN in every floating-point type, and -1 as an index. */
#define POISON 0xff

/* Bytes of poison at both ends of each allocation. A kernel that changed them wrote out of bounds. */
#define GUARD_BYTES 256

typedef struct Allocation {
    Object object;
    ze_device_handle_t device; /* NULL for the host. */
    unsigned char *start;
    size_t size;
    struct Allocation *next;
} Allocation;

static Allocation *allocations;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

bool is_allocated(ze_device_handle_t device, const void *address, size_t size) {
    bool found = false;
    pthread_mutex_lock(&lock);
    for (Allocation *allocation = allocations; allocation && !found; allocation = allocation->next) {
        size_t offset = (uintptr_t)address - (uintptr_t)allocation->start;
        bool is_reachable = !allocation->device || allocation->device == device;
        found = is_reachable && offset < allocation->size && size <= allocation->size - offset;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static bool repair_guard(unsigned char *guard) {
    for (size_t i = 0; i < GUARD_BYTES; i++) {
        if (guard[i] != POISON) {
            memset(guard, POISON, GUARD_BYTES);
            return true;
        }
    }
    return false;
}

bool repair_guards(void) {
    bool was_damaged = false;
    pthread_mutex_lock(&lock);
    for (Allocation *allocation = allocations; allocation; allocation = allocation->next) {
        was_damaged |= repair_guard(allocation->start - GUARD_BYTES);
        was_damaged |= repair_guard(allocation->start + allocation->size);
    }
    pthread_mutex_unlock(&lock);
    return was_damaged;
}

static ze_result_t allocate(ze_context_handle_t context, ze_device_handle_t device, size_t size,
                            size_t alignment, void **address) {
    REQUIRE_LIVE(context, CONTEXT);
    REQUIRE(size > 0 && size <= MAX_ALLOCATION, UNSUPPORTED_SIZE, "the size is zero or above the limit");
    REQUIRE(alignment <= GUARD_BYTES && (alignment & (alignment - 1)) == 0, UNSUPPORTED_ALIGNMENT,
            "the alignment is not a small power of two");
    if (device && device->allocated + size > device->memory)
        return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    unsigned char *block = cl.clSVMAlloc(cl.context, CL_MEM_READ_WRITE, size + 2 * GUARD_BYTES, alignment);
    if (!block)
        return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    memset(block, POISON, size + 2 * GUARD_BYTES);
    if (device)
        device->allocated += size;

    Allocation *allocation = create_object(sizeof *allocation, ALLOCATION, context);
    allocation->device = device;
    allocation->start = block + GUARD_BYTES;
    allocation->size = size;
    pthread_mutex_lock(&lock);
    allocation->next = allocations;
    allocations = allocation;
    pthread_mutex_unlock(&lock);
    *address = allocation->start;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t allocate_device(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *description,
                                   size_t size, size_t alignment, ze_device_handle_t device, void **address) {
    TRY(ordered_failure("zeMemAllocDevice"));
    REQUIRE_STYPE(description, DEVICE_MEM_ALLOC_DESC);
    REQUIRE(description->ordinal == 0, INVALID_ARGUMENT, "the device has one memory");
    return allocate(context, device, size, alignment, address);
}

static ze_result_t allocate_host(ze_context_handle_t context, const ze_host_mem_alloc_desc_t *description,
                                 size_t size, size_t alignment, void **address) {
    TRY(ordered_failure("zeMemAllocHost"));
    REQUIRE_STYPE(description, HOST_MEM_ALLOC_DESC);
    return allocate(context, NULL, size, alignment, address);
}

static Allocation *unlink_allocation(const void *start) {
    pthread_mutex_lock(&lock);
    Allocation **link = &allocations;
    while (*link && (*link)->start != start)
        link = &(*link)->next;
    Allocation *allocation = *link;
    if (allocation)
        *link = allocation->next;
    pthread_mutex_unlock(&lock);
    return allocation;
}

static ze_result_t free_memory(ze_context_handle_t context, void *address) {
    REQUIRE_LIVE(context, CONTEXT);
    Allocation *allocation = unlink_allocation(address);
    REQUIRE(allocation, INVALID_ARGUMENT, "not the start of a live allocation");
    if (allocation->device)
        allocation->device->allocated -= allocation->size;
    cl.clSVMFree(cl.context, allocation->start - GUARD_BYTES);
    return destroy_object(allocation, ALLOCATION);
}

EXPORT ze_result_t zeGetMemProcAddrTable(ze_api_version_t version, ze_mem_dditable_t *table) {
    table->pfnAllocDevice = allocate_device;
    table->pfnAllocHost = allocate_host;
    table->pfnFree = free_memory;
    return ZE_RESULT_SUCCESS;
}
