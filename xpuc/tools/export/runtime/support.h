/* What every other file uses: errors, memory on the host, and a checksum. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef long long Size;

/* The library's header gives the same numbers to its users. */
enum { OK, BAD_ARGUMENT, BAD_DATA, NO_DEVICE, NO_MEMORY, MODEL_FAULT, DRIVER_FAILED, DEVICE_LOST };

enum { ALIGNMENT = 64, MESSAGE_BYTES = 4096 };

#define COUNT(array) (sizeof(array) / sizeof *(array))

#define TRY(call)                                                                                            \
    do {                                                                                                     \
        int tried = (call);                                                                                  \
        if (tried)                                                                                           \
            return tried;                                                                                    \
    } while (0)

#ifdef __MINGW32__
#define PRINTS(place) __attribute__((format(gnu_printf, place, place + 1)))
#elif defined __GNUC__
#define PRINTS(place) __attribute__((format(printf, place, place + 1)))
#else
#define PRINTS(place)
#endif

/* Sets this thread's message, which may be among the arguments, and returns `status`. */
PRINTS(2) int fail(int status, const char *format, ...);
const char *last_message(void);
int lack_memory(void);

/* Adds to a text of MESSAGE_BYTES, and drops what does not fit. */
PRINTS(2) void append_text(char *text, const char *format, ...);
PRINTS(1) void print_warning(const char *format, ...);

/* An array that grows. It starts as zeros, and its owner frees `items`. */
typedef struct {
    void *items;
    size_t count, capacity;
} List;

int append_items(List *list, const void *items, size_t count, size_t item_bytes);
#define APPEND(list, type, ...) append_items(list, &(type){__VA_ARGS__}, 1, sizeof(type))

/* Fletcher's checksum of the fourth order, over 32-bit words. It starts as zeros. */
typedef struct {
    uint64_t sums[4];
} Checksum;

/* Only the last piece may end inside a word. */
void add_to_checksum(Checksum *checksum, const void *bytes, size_t nbytes);
uint64_t fold_checksum(Checksum checksum);
uint64_t checksum_of(const void *bytes, size_t nbytes);

static inline Size align_size(Size nbytes) {
    return (nbytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static inline Size smaller(Size a, Size b) {
    return a < b ? a : b;
}

static inline Size larger(Size a, Size b) {
    return a > b ? a : b;
}
