/* Events, which serve only to time kernels. */
#include "driver.h"

#include <time.h>

struct _ze_event_pool_handle_t {
    Object object;
    uint32_t count;
};

uint64_t read_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t ticks = now.tv_sec * TICKS_PER_SECOND + (uint64_t)now.tv_nsec * TICKS_PER_SECOND / 1000000000;
    return ticks % (1ull << TIMESTAMP_BITS);
}

static ze_result_t create_pool(ze_context_handle_t context, const ze_event_pool_desc_t *description,
                               uint32_t device_count, ze_device_handle_t *devices,
                               ze_event_pool_handle_t *pool) {
    TRY(ordered_failure("zeEventPoolCreate"));
    REQUIRE_LIVE(context, CONTEXT);
    REQUIRE_STYPE(description, EVENT_POOL_DESC);
    REQUIRE(description->count > 0, INVALID_SIZE, "the pool is empty");
    REQUIRE(description->flags == (ZE_EVENT_POOL_FLAG_HOST_VISIBLE | ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP),
            UNSUPPORTED_FEATURE, "only timestamps that the host can read are supported");
    *pool = create_object(sizeof **pool, EVENT_POOL, context);
    (*pool)->count = description->count;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_pool(ze_event_pool_handle_t pool) {
    return destroy_object(pool, EVENT_POOL);
}

static ze_result_t create_event(ze_event_pool_handle_t pool, const ze_event_desc_t *description,
                                ze_event_handle_t *event) {
    REQUIRE_LIVE(pool, EVENT_POOL);
    REQUIRE_STYPE(description, EVENT_DESC);
    REQUIRE(description->index < pool->count, INVALID_ARGUMENT, "the index is beyond the pool");
    *event = create_object(sizeof **event, EVENT, pool);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t destroy_event(ze_event_handle_t event) {
    return destroy_object(event, EVENT);
}

static ze_result_t reset_event(ze_event_handle_t event) {
    REQUIRE_LIVE(event, EVENT);
    event->is_signalled = false;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t query_times(ze_event_handle_t event, ze_kernel_timestamp_result_t *result) {
    REQUIRE_LIVE(event, EVENT);
    if (!event->is_signalled)
        return ZE_RESULT_NOT_READY;
    *result = (ze_kernel_timestamp_result_t){event->times, event->times};
    return ZE_RESULT_SUCCESS;
}

EXPORT ze_result_t zeGetEventPoolProcAddrTable(ze_api_version_t version, ze_event_pool_dditable_t *table) {
    table->pfnCreate = create_pool;
    table->pfnDestroy = destroy_pool;
    return ZE_RESULT_SUCCESS;
}

EXPORT ze_result_t zeGetEventProcAddrTable(ze_api_version_t version, ze_event_dditable_t *table) {
    table->pfnCreate = create_event;
    table->pfnDestroy = destroy_event;
    table->pfnHostReset = reset_event;
    table->pfnQueryKernelTimestamp = query_times;
    return ZE_RESULT_SUCCESS;
}
