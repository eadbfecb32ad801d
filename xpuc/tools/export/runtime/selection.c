#include "selection.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "gpus.h"
#include "platform.h"

/* Which variants a device can run, and which it prefers. */

/* XMX is as wide as the smallest sub-group. */
static bool has_matrix_unit(const DeviceInfo *info, const Variant *variant) {
    unsigned smallest = info->subgroup_sizes & -info->subgroup_sizes;
    return info->has_xmx && variant->matrix_width && (unsigned)variant->matrix_width == smallest;
}

/* A variant for another family is worth taking for its matrix unit, unless it relies on dpasw. */
static bool is_for_other_family(const DeviceInfo *info, const Variant *variant) {
    if (variant->family == NONE || variant->family == family_of(info))
        return false;
    return !has_matrix_unit(info, variant) || MODEL.families[variant->family].has_dpasw;
}

/* A driver that is handed a module which the device cannot run may end the process. */
static int check_variant(const DeviceInfo *info, const Variant *variant) {
    if (variant->is_for_cpu && info->kind != CPU)
        return fail(NO_DEVICE, "is for processors");
    unsigned lacking = variant->features & ~info->features;
    if (lacking)
        return fail(NO_DEVICE, "needs %s, which the device lacks", lacking & FLOAT64 ? "float64" : "float16");
    if ((unsigned)variant->subgroup_size & ~info->subgroup_sizes)
        return fail(NO_DEVICE, "needs sub-groups of %d", variant->subgroup_size);
    if (variant->matrix_width && !has_matrix_unit(info, variant))
        return fail(NO_DEVICE, "needs a 8x%dx16 matrix unit", variant->matrix_width);
    if (variant->group_size > info->max_group_size)
        return fail(NO_DEVICE, "needs work-groups of %lld, and the device allows %lld", variant->group_size,
                    info->max_group_size);
    if (variant->local_memory > info->local_memory)
        return fail(NO_DEVICE, "needs %lld bytes of local memory, and the device has %lld",
                    variant->local_memory, info->local_memory);
    if (variant->matrix_width && info->is_too_old) {
        const GpuFamily *family = &MODEL.families[family_of(info)];
        return fail(NO_DEVICE,
                    "needs a newer driver: XMX on %s needs the hardware work-arounds of Intel's release "
                    "%d.%02d or later, and the driver is %s",
                    family->name, family->week[0], family->week[1], info->version);
    }
    if (variant->largest_buffer > info->max_allocation)
        return fail(NO_DEVICE, "needs an allocation of %lld bytes, and the device allows %lld",
                    variant->largest_buffer, info->max_allocation);
    if (variant->memory > info->memory)
        return fail(NO_DEVICE, "needs %lld bytes of memory, and the device has %lld", variant->memory,
                    info->memory);
    if (is_for_other_family(info, variant))
        return fail(NO_DEVICE, "is for another family of GPUs");
    return OK;
}

/* Higher for a variant that suits the kind of device, then its family, then for one that asks more. */
static int rate_variant(const DeviceInfo *info, const Variant *variant) {
    bool merits[] = {
        variant->is_for_cpu == (info->kind == CPU),
        variant->family != NONE && variant->family == family_of(info),
        variant->matrix_width,
        variant->vendor_id && variant->vendor_id == info->vendor_id,
        variant->subgroup_size,
    };
    int rating = 0;
    for (size_t i = 0; i < COUNT(merits); i++)
        rating = 2 * rating + merits[i];
    return 16 * rating + variant->feature_count;
}

/* Why each other variant is refused is added to `reasons`. */
static const Variant *choose_variant(const DeviceInfo *info, bool allows_probes, char *reasons) {
    const Variant *best = NULL;
    for (int i = 0; i < MODEL.variant_count; i++) {
        const Variant *variant = MODEL.variants[i];
        if (variant->probe_count && !allows_probes)
            continue;
        if (check_variant(info, variant))
            append_text(reasons, "\n  %s (%s): the variant %s %s", info->label, info->name, variant->target,
                        last_message());
        else if (!best || rate_variant(info, variant) > rate_variant(info, best))
            best = variant;
    }
    return best;
}

const Variant *find_portable_variant(const DeviceInfo *device) {
    char reasons[MESSAGE_BYTES] = "";
    return choose_variant(device, false, reasons);
}

/* The order in which devices are tried. */

static int rank_device(const DeviceInfo *info) {
    return 4 * (info->kind == CPU) + 2 * (info->vendor_id != INTEL) + (info->kind != DISCRETE);
}

/* A driver's devices, best first. */
static int list_devices(const Driver *driver, bool is_cpu_enough, List *devices) {
    /* Drivers do not survive a fork: their threads are gone, and their handles are still the parent's. */
    static long started_in;
    if (started_in && started_in != process_id())
        return fail(DRIVER_FAILED,
                    "a driver was started before this process was forked, and cannot be used here\n"
                    "hint: fork first, and open the model in each process");
    lock_mutex(process_mutex());
    int status = driver->list(devices, is_cpu_enough);
    if (!status && !started_in)
        started_in = process_id();
    unlock_mutex(process_mutex());
    DeviceInfo *items = devices->items;
    for (size_t i = 1; i < devices->count; i++)
        for (size_t j = i; j && rank_device(&items[j]) < rank_device(&items[j - 1]); j--) {
            DeviceInfo better = items[j];
            items[j] = items[j - 1];
            items[j - 1] = better;
        }
    return status;
}

/* What a name asks for. Without a driver it is any device, and without a label any of that driver. */
typedef struct {
    const Driver *driver;
    char label[32];
} Request;

static int parse_name(const char *name, Request *request) {
    char word[16] = "", rest[16] = "", extra;
    int count = sscanf(name, " %15[^: \t\r\n]%15s %c", word, rest, &extra);
    for (char *letter = word; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    bool is_cpu = strcmp(word, "cpu") == 0 && count == 1;
    request->driver = is_cpu || strcmp(word, "opencl") == 0                         ? &OPENCL
                      : strcmp(word, "level_zero") == 0 || strcmp(word, "xpu") == 0 ? &LEVEL_ZERO
                                                                                    : NULL;
    if (!request->driver || count > 2 || (count == 2 && *rest != ':'))
        return fail(NO_DEVICE,
                    "unknown device '%s'\nhint: choose from level_zero[:N], xpu[:N], opencl[:N] and cpu",
                    name);
    if (is_cpu || count == 2)
        snprintf(request->label, sizeof request->label, "%s%s", is_cpu ? "cpu" : request->driver->name, rest);
    return OK;
}

static void announce_old_driver(const DeviceInfo *info) {
    DeviceInfo updated = *info;
    updated.is_too_old = false;
    for (int i = 0; info->is_too_old && i < MODEL.variant_count; i++)
        if (MODEL.variants[i]->matrix_width && check_variant(&updated, MODEL.variants[i]) == OK) {
            check_variant(info, MODEL.variants[i]);
            print_warning("the faster variant %s %s; " NEWER_DRIVER, MODEL.variants[i]->target,
                          last_message());
            return;
        }
}

static const Variant *choose_device(const List *devices, const Request *request, DeviceInfo *chosen,
                                    char *reasons) {
    bool may_name_cpu = !request->driver || strcmp(request->label, "cpu") == 0;
    for (size_t i = 0; i < devices->count; i++) {
        *chosen = ((DeviceInfo *)devices->items)[i];
        if (may_name_cpu && chosen->kind == CPU) {
            strcpy(chosen->label, "cpu");
            may_name_cpu = false;
        }
        if (*request->label && strcmp(request->label, chosen->label) != 0)
            continue;
        const Variant *variant = choose_variant(chosen, true, reasons);
        announce_old_driver(chosen);
        if (variant)
            return variant;
    }
    return NULL;
}

static int limit_threads(DeviceInfo *info, const Variant *variant) {
    char asked[MESSAGE_BYTES];
    if (!read_variable("XPUC_THREADS", asked))
        return OK;
    Size limit = asked[strspn(asked, "0123456789")] ? 0 : strtoll(asked, NULL, 10);
    if (!limit)
        return fail(BAD_ARGUMENT, "XPUC_THREADS cannot be '%s'\nhint: give a whole number above 0", asked);
    if (limit > 1 && limit < info->threads && !variant->is_for_cpu)
        return fail(BAD_ARGUMENT,
                    "the variant %s is for GPUs, and runs on one thread of a processor or on all\n"
                    "hint: compile with --target cpu, or unset XPUC_THREADS",
                    variant->target);
    info->threads = smaller(info->threads, limit);
    return OK;
}

int select_device(const char *name, DeviceInfo *device, const Variant **variant) {
    Request request = {0};
    char chosen[MESSAGE_BYTES];
    if ((name = name ? name : read_variable("XPUC_DEVICE", chosen)))
        TRY(parse_name(name, &request));
    char reasons[MESSAGE_BYTES] = "";
    const Driver *const drivers[] = {&LEVEL_ZERO, &OPENCL};
    for (size_t i = 0; i < COUNT(drivers); i++) {
        if (request.driver && request.driver != drivers[i])
            continue;
        List devices = {0};
        int status = list_devices(drivers[i], strcmp(request.label, "cpu") == 0, &devices);
        if (status)
            append_text(reasons, "\n  %s: %s", drivers[i]->name, last_message());
        *variant = status ? NULL : choose_device(&devices, &request, device, reasons);
        free(devices.items);
        if (*variant)
            return limit_threads(device, *variant);
    }
    if (!name)
        return fail(NO_DEVICE, "no device can run this model%s", reasons);
    if (!*reasons)
        return fail(NO_DEVICE, "there is no device '%s'\nhint: `xpuc devices` lists them", name);
    return fail(NO_DEVICE, "the device '%s' cannot run this model%s", name, reasons);
}
