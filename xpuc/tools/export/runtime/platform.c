/* What is the same on every operating system. */
#include "platform.h"

#include <stdatomic.h>
#include <string.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

typedef struct {
    int (*job)(void *context, size_t number);
    void *context;
    size_t count;
    atomic_size_t next;
    atomic_int status;
    char message[MESSAGE_BYTES];
} Jobs;

static void take_jobs(void *shared) {
    Jobs *jobs = shared;
    for (size_t number; !jobs->status && (number = jobs->next++) < jobs->count;) {
        int status = jobs->job(jobs->context, number), none = OK;
        if (status && atomic_compare_exchange_strong(&jobs->status, &none, status))
            strcpy(jobs->message, last_message());
    }
}

int run_together(int (*job)(void *context, size_t number), void *context, size_t count) {
    Jobs jobs = {.job = job, .context = context, .count = count};
    run_on_threads(&(Work){take_jobs, &jobs}, smaller((Size)count, MOST_THREADS));
    return jobs.status ? fail(jobs.status, "%s", jobs.message) : OK;
}

int load_functions(void *library, const char *const *names, void *functions) {
    for (size_t i = 0; names[i]; i++) {
        void *address = find_symbol(library, names[i]);
        if (!address)
            return fail(NO_DEVICE, "its library is too old to have the function %s", names[i]);
        memcpy((char *)functions + i * sizeof address, &address, sizeof address);
    }
    return OK;
}

void make_parents(char *path) {
    for (char *end = path + 1; *(end += strcspn(end, SEPARATORS)); end++) {
        char separator = *end;
        *end = '\0';
        make_folder(path);
        *end = separator;
    }
}

unsigned use_default_floats(void) {
#ifdef __SSE__
    unsigned mode = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK);
    return mode;
#else
    return 0;
#endif
}

void restore_floats(unsigned mode) {
#ifdef __SSE__
    _mm_setcsr(mode);
#else
    (void)mode;
#endif
}
