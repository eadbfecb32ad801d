/* Handles that know their kind and their lifetime, and the functions through which tests steer the driver. */
#include "driver.h"

#include <malloc.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Atomic int rejections;
static _Atomic int live_objects;
static _Atomic size_t retained_bytes;
static char failing_function[64];
static _Atomic ze_result_t failure;

ze_result_t reject(ze_result_t result, const char *function, const char *reason) {
    fprintf(stderr, "Level Zero test driver: %s: %s\n", function, reason);
    rejections++;
    return result;
}

bool is_live(const void *handle, Kind kind) {
    return handle && ((const Object *)handle)->kind == kind;
}

void *create_object(size_t size, Kind kind, void *parent) {
    Object *object = calloc(1, size);
    if (!object)
        abort();
    object->kind = kind;
    object->parent = parent;
    if (parent)
        object->parent->children++;
    live_objects++;
    return object;
}

/* The memory is never freed, so that a later use of the handle is caught and not undefined. */
ze_result_t destroy_object(void *handle, Kind kind) {
    Object *object = handle;
    REQUIRE(is_live(object, kind), INVALID_NULL_HANDLE, "not a live object of this kind");
    REQUIRE(object->children == 0, HANDLE_OBJECT_IN_USE, "what was made from this object must go first");
    object->kind = DESTROYED;
    if (object->parent)
        object->parent->children--;
    live_objects--;
    retained_bytes += malloc_usable_size(object) + sizeof(size_t);
    return ZE_RESULT_SUCCESS;
}

ze_result_t ordered_failure(const char *name) {
    if (!failure || strcmp(name, failing_function) != 0)
        return ZE_RESULT_SUCCESS;
    return atomic_exchange(&failure, ZE_RESULT_SUCCESS);
}

/* The next call of the API function `name` returns `result`. */
EXPORT void test_driver_fail_once(const char *name, ze_result_t result) {
    snprintf(failing_function, sizeof failing_function, "%s", name);
    failure = result;
}

/* Allocations count as objects. */
EXPORT int test_driver_live_objects(void) {
    return live_objects;
}

/* What destroyed objects take of the heap, which is no leak of the client's. */
EXPORT size_t test_driver_retained_bytes(void) {
    return retained_bytes;
}

EXPORT int test_driver_rejections(void) {
    return rejections;
}
