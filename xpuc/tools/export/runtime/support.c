#include "support.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local char message[MESSAGE_BYTES];

int fail(int status, const char *format, ...) {
    char text[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    strcpy(message, text);
    return status;
}

const char *last_message(void) {
    return message;
}

int lack_memory(void) {
    return fail(NO_MEMORY, "the host is out of memory\nhint: free some memory or use a smaller batch");
}

void append_text(char *text, const char *format, ...) {
    size_t length = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + length, MESSAGE_BYTES - length, format, arguments);
    va_end(arguments);
}

void print_warning(const char *format, ...) {
    char text[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "xpuc: %s\n", text);
}

int append_items(List *list, const void *items, size_t count, size_t item_bytes) {
    if (list->count + count > list->capacity) {
        size_t capacity = 2 * (list->count + count);
        void *grown = realloc(list->items, capacity * item_bytes);
        if (!grown)
            return lack_memory();
        list->items = grown;
        list->capacity = capacity;
    }
    if (count)
        memcpy((char *)list->items + list->count * item_bytes, items, count * item_bytes);
    list->count += count;
    return OK;
}

static inline Checksum add_word(Checksum sum, const char *bytes, size_t nbytes) {
    uint32_t word = 0;
    memcpy(&word, bytes, nbytes);
    sum.sums[0] += word;
    sum.sums[1] += sum.sums[0];
    sum.sums[2] += sum.sums[1];
    sum.sums[3] += sum.sums[2];
    return sum;
}

void add_to_checksum(Checksum *checksum, const void *bytes, size_t nbytes) {
    Checksum sum = *checksum;
    const char *next = bytes;
    for (; nbytes >= 4; nbytes -= 4, next += 4)
        sum = add_word(sum, next, 4);
    *checksum = nbytes ? add_word(sum, next, nbytes) : sum;
}

uint64_t fold_checksum(Checksum checksum) {
    uint64_t folded = 0;
    for (size_t i = 0; i < COUNT(checksum.sums); i++)
        folded = folded * 0x9E3779B97F4A7C15u + checksum.sums[i];
    return folded;
}

uint64_t checksum_of(const void *bytes, size_t nbytes) {
    Checksum checksum = {{0}};
    add_to_checksum(&checksum, bytes, nbytes);
    return fold_checksum(checksum);
}
