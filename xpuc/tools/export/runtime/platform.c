/* For POSIX. */
#define _POSIX_C_SOURCE 200809L

#include "platform.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

extern char **environ;

const char LEVEL_ZERO_LOADER[] = "libze_loader.so.1", OPENCL_LOADER[] = "libOpenCL.so.1",
           CPU_RUNTIME[] = "libintelocl.so";

int load_library(const char *name, void **library) {
#ifdef __SANITIZE_ADDRESS__
    /* Intel's GPU driver loads its parts with RTLD_DEEPBIND, for which AddressSanitizer ends the process. */
    setenv("NEOReadDebugKeys", "1", 0);
    setenv("DisableDeepBind", "1", 0);
#endif
    *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    return *library ? OK : fail(NO_DEVICE, "cannot load %s (%s)", name, dlerror());
}

int load_functions(void *library, const char *const *names, void *functions) {
    for (size_t i = 0; names[i]; i++) {
        void *address = dlsym(library, names[i]);
        if (!address)
            return fail(NO_DEVICE, "its library is too old to have the function %s", names[i]);
        memcpy((char *)functions + i * sizeof address, &address, sizeof address);
    }
    return OK;
}

bool search_library_folders(bool (*consider)(const char *folder, void *context), void *context) {
    const struct {
        const char *roots, *rest;
    } places[] = {
        {getenv("LD_LIBRARY_PATH"), ""},  {getenv("VIRTUAL_ENV"), "/lib"},
        {getenv("CONDA_PREFIX"), "/lib"}, {getenv("PATH"), "/../lib"},
        {getenv("HOME"), "/.local/lib"},  {"/usr/local:/usr:/opt/intel/oneapi/compiler/latest", "/lib"},
    };
    for (size_t i = 0; i < COUNT(places); i++)
        for (const char *root = places[i].roots; root && *root; root += *root == ':') {
            char folder[MESSAGE_BYTES] = "";
            int length = (int)strcspn(root, ":");
            append_text(folder, "%.*s%s", length, root, places[i].rest);
            /* The working directory is no place to take code from. */
            if (*root == '/' && consider(folder, context))
                return true;
            root += length;
        }
    return false;
}

bool has_match(const char *folder, const char *pattern) {
    char whole[MESSAGE_BYTES] = "";
    for (; *folder; folder++)
        append_text(whole, "%s%c", strchr("*?[\\", *folder) ? "\\" : "", *folder);
    append_text(whole, "/%s", pattern);
    glob_t found = {0};
    bool matches = glob(whole, 0, NULL, &found) == 0;
    globfree(&found);
    return matches;
}

void *allocate_aligned(Size nbytes) {
    return aligned_alloc(ALIGNMENT, (size_t)nbytes);
}

void free_aligned(void *memory) {
    free(memory);
}

int open_file(const char *path, FILE **file, Size *nbytes) {
    /* Opening a pipe would else wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0)
        return fail(BAD_DATA, "cannot read %s: %s", path, strerror(errno));
    struct stat status;
    if (fstat(descriptor, &status) || !S_ISREG(status.st_mode) || !(*file = fdopen(descriptor, "rb"))) {
        close(descriptor);
        return fail(BAD_DATA, "cannot read %s: it is not a file", path);
    }
    *nbytes = status.st_size;
    return OK;
}

bool read_at(FILE *file, Size offset, void *into, Size nbytes) {
    for (Size done = 0; done < nbytes;) {
        ssize_t count = pread(fileno(file), (char *)into + done, (size_t)(nbytes - done), offset + done);
        if (count > 0)
            done += count;
        else if (count == 0 || errno != EINTR)
            return false;
    }
    return true;
}

void make_parents(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

bool find_cache_home(char *folder) {
    const char *chosen = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (chosen && *chosen == '/')
        append_text(folder, "%s", chosen);
    else if (home && *home == '/')
        append_text(folder, "%s/.cache", home);
    return *folder;
}

void set_variable(const char *name, const char *value) {
    setenv(name, value, 1);
}

uint64_t checksum_variables(const char *prefix) {
    uint64_t total = 0;
    for (char **each = environ; each && *each; each++)
        if (strncmp(*each, prefix, strlen(prefix)) == 0)
            total += checksum_of(*each, strlen(*each));
    return total;
}

int draw_random(uint64_t *value) {
    FILE *source = fopen("/dev/urandom", "rb");
    bool is_drawn = source && fread(value, sizeof *value, 1, source) == 1;
    if (source)
        fclose(source);
    return is_drawn ? OK : fail(BAD_DATA, "cannot read a seed from /dev/urandom");
}

long process_id(void) {
    return getpid();
}

struct Mutex {
    pthread_mutex_t own;
};

Mutex *create_mutex(void) {
    Mutex *mutex = malloc(sizeof *mutex);
    if (mutex)
        pthread_mutex_init(&mutex->own, NULL);
    return mutex;
}

Mutex *process_mutex(void) {
    static Mutex mutex = {PTHREAD_MUTEX_INITIALIZER};
    return &mutex;
}

void lock_mutex(Mutex *mutex) {
    pthread_mutex_lock(&mutex->own);
}

void unlock_mutex(Mutex *mutex) {
    pthread_mutex_unlock(&mutex->own);
}

void destroy_mutex(Mutex *mutex) {
    if (mutex)
        pthread_mutex_destroy(&mutex->own);
    free(mutex);
}

typedef struct {
    int (*job)(void *context, size_t number);
    void *context;
    size_t count;
    atomic_size_t next;
    atomic_int status;
    char message[MESSAGE_BYTES];
} Jobs;

static void *take_jobs(void *shared) {
    Jobs *jobs = shared;
    for (size_t number; !jobs->status && (number = jobs->next++) < jobs->count;) {
        int status = jobs->job(jobs->context, number), none = OK;
        if (status && atomic_compare_exchange_strong(&jobs->status, &none, status))
            strcpy(jobs->message, last_message());
    }
    return NULL;
}

int run_together(int (*job)(void *context, size_t number), void *context, size_t count) {
    Jobs jobs = {.job = job, .context = context, .count = count};
    pthread_t helpers[31];
    Size wanted = smaller(smaller(sysconf(_SC_NPROCESSORS_ONLN), (Size)count) - 1, COUNT(helpers));
    Size started = 0;
    while (started < wanted && pthread_create(&helpers[started], NULL, take_jobs, &jobs) == 0)
        started++;
    take_jobs(&jobs);
    while (started)
        pthread_join(helpers[--started], NULL);
    return jobs.status ? fail(jobs.status, "%s", jobs.message) : OK;
}

intptr_t yield_address(void) {
    return (intptr_t)sched_yield;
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
