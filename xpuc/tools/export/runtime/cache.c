/* An entry is a file: a checksum, then the content. It appears by a rename, so processes need no locks. */
#include "cache.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "platform.h"

/* The shelves and the form of the names are those of xpuc/support/cache.py, so both keep to one limit. */
enum { SHELVES = 32, SHELF_BYTES = 32 << 20 };

CacheKey make_cache_key(const DeviceInfo *info, const Kernel *kernel, const char *settings) {
    char builder[MESSAGE_BYTES] = "";
    append_text(builder, "%s %s %s %" PRIx32 " %" PRIx32 " %d %lld %s", info->driver->name, info->version,
                info->name, info->vendor_id, info->device_id, info->is_too_old, info->lanes, settings);
    return (CacheKey){kernel->id, checksum_of(builder, strlen(builder))};
}

static bool find_shelf(CacheKey key, char *shelf) {
    bool is_chosen = read_variable("XPUC_CACHE_DIR", shelf);
    if (is_chosen ? strcmp(shelf, "off") == 0 : !find_cache_home(shelf))
        return false;
    append_text(shelf, "%s/%02x", is_chosen ? "" : "/xpuc", (unsigned)((key.builder ^ key.code) % SHELVES));
    return strlen(shelf) < MESSAGE_BYTES / 2;
}

static void name_file(char *path, const char *shelf, CacheKey key, const char *suffix) {
    append_text(path, "%s/%048" PRIx64 "%016" PRIx64 ".%s", shelf, key.builder, key.code, suffix);
}

/* The folder is the user's choice, and may hold other files. */
static bool is_ours(const char *name) {
    static const char digits[] = "0123456789abcdef";
    if (strspn(name, digits) != 64 || name[64] != '.')
        return false;
    const char *suffix = name + 65;
    return strcmp(suffix, "xpuc") == 0 ||
           (strspn(suffix, digits) == 16 && strcmp(suffix + 16, ".draft") == 0);
}

static int newest_first(const void *a, const void *b) {
    Size first = ((const FileInfo *)a)->time, second = ((const FileInfo *)b)->time;
    return (first < second) - (first > second);
}

/* Keeps the most recently used files that fit. */
static void trim(const char *shelf, Size room) {
    List listing = {0};
    list_files(shelf, &listing);
    FileInfo *files = listing.items;
    if (files)
        qsort(files, listing.count, sizeof *files, newest_first);
    for (size_t i = 0; i < listing.count; i++)
        if (is_ours(files[i].name) && (room -= files[i].nbytes) < 0) {
            char path[MESSAGE_BYTES] = "";
            append_text(path, "%s/%s", shelf, files[i].name);
            remove_file(path);
        }
    free(files);
}

static uint64_t seal(CacheKey key, const void *content, size_t nbytes) {
    return checksum_of(content, nbytes) + key.code + key.builder + nbytes;
}

void *read_cache(CacheKey key, size_t *nbytes) {
    char shelf[MESSAGE_BYTES] = "", path[MESSAGE_BYTES] = "";
    if (!find_shelf(key, shelf))
        return NULL;
    name_file(path, shelf, key, "xpuc");
    FILE *file;
    Size length;
    if (open_file(path, &file, &length))
        return NULL;
    uint64_t stored;
    length -= (Size)sizeof stored;
    void *content = length > 0 && length <= SHELF_BYTES ? malloc((size_t)length) : NULL;
    bool is_whole = content && read_at(file, 0, &stored, sizeof stored) &&
                    read_at(file, sizeof stored, content, length) &&
                    stored == seal(key, content, (size_t)length);
    fclose(file);
    *nbytes = (size_t)length;
    if (is_whole) {
        touch_file(path);
        return content;
    }
    free(content);
    return NULL;
}

void write_cache(CacheKey key, const void *content, size_t nbytes) {
    char shelf[MESSAGE_BYTES] = "", path[MESSAGE_BYTES] = "", draft[MESSAGE_BYTES] = "", suffix[32];
    uint64_t mark, checksum = seal(key, content, nbytes);
    Size room = SHELF_BYTES - (Size)(sizeof checksum + nbytes);
    if (!nbytes || room < 0 || !find_shelf(key, shelf) || draw_random(&mark))
        return;
    snprintf(suffix, sizeof suffix, "%016" PRIx64 ".draft", mark);
    name_file(draft, shelf, key, suffix);
    name_file(path, shelf, key, "xpuc");
    make_parents(draft);
    trim(shelf, room);
    FILE *file = create_file(draft);
    if (!file)
        return;
    bool is_written =
        fwrite(&checksum, sizeof checksum, 1, file) == 1 && fwrite(content, nbytes, 1, file) == 1;
    if (fclose(file) || !is_written || !replace_file(draft, path))
        remove_file(draft);
}
