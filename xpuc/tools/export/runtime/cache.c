/* An entry is a file: a checksum, then the content. It appears by a rename, so processes need no locks. */
#include "cache.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "platform.h"

enum { LARGEST_ENTRY = 32 << 20 };

CacheKey make_cache_key(const DeviceInfo *info, const Kernel *kernel, const char *settings) {
    char builder[MESSAGE_BYTES] = "";
    append_text(builder, "%s %s %s %" PRIx32 " %" PRIx32 " %d %lld %s", info->driver->name, info->version,
                info->name, info->vendor_id, info->device_id, info->is_too_old, info->lanes, settings);
    return (CacheKey){kernel->id, checksum_of(builder, strlen(builder))};
}

static bool find_entry(CacheKey key, char *path) {
    const char *chosen = read_variable("XPUC_CACHE_DIR");
    if (chosen ? strcmp(chosen, "off") == 0 : !find_cache_home(path))
        return false;
    append_text(path, "%s/c/%016" PRIx64 "-%016" PRIx64, chosen ? chosen : "/xpuc", key.builder, key.code);
    return strlen(path) < MESSAGE_BYTES / 2;
}

static uint64_t seal(CacheKey key, const void *content, size_t nbytes) {
    return checksum_of(content, nbytes) + key.code + key.builder + nbytes;
}

void *read_cache(CacheKey key, size_t *nbytes) {
    char path[MESSAGE_BYTES] = "";
    FILE *file;
    Size length;
    if (!find_entry(key, path) || open_file(path, &file, &length))
        return NULL;
    uint64_t stored;
    length -= (Size)sizeof stored;
    void *content = length > 0 && length <= LARGEST_ENTRY ? malloc((size_t)length) : NULL;
    bool is_whole = content && read_at(file, 0, &stored, sizeof stored) &&
                    read_at(file, sizeof stored, content, length) &&
                    stored == seal(key, content, (size_t)length);
    fclose(file);
    *nbytes = (size_t)length;
    if (is_whole)
        return content;
    free(content);
    return NULL;
}

void write_cache(CacheKey key, const void *content, size_t nbytes) {
    char path[MESSAGE_BYTES] = "", draft[MESSAGE_BYTES] = "";
    uint64_t mark, checksum = seal(key, content, nbytes);
    if (!nbytes || nbytes > LARGEST_ENTRY || !find_entry(key, path) || draw_random(&mark))
        return;
    append_text(draft, "%s.%016" PRIx64 ".draft", path, mark);
    make_parents(draft);
    FILE *file = fopen(draft, "wb");
    if (!file)
        return;
    bool is_written =
        fwrite(&checksum, sizeof checksum, 1, file) == 1 && fwrite(content, nbytes, 1, file) == 1;
    if (fclose(file) || !is_written || rename(draft, path))
        remove(draft);
}
