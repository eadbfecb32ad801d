/* For POSIX. */
#define _POSIX_C_SOURCE 200809L

#include "platform.h"

#ifndef _WIN32
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

extern char **environ;

const char LEVEL_ZERO_LOADER[] = "libze_loader.so.1", OPENCL_LOADER[] = "libOpenCL.so.1",
           CPU_RUNTIME[] = "libintelocl.so", SEPARATORS[] = "/";

int load_library(const char *name, void **library) {
#ifdef __SANITIZE_ADDRESS__
    /* Intel's GPU driver loads its parts with RTLD_DEEPBIND, for which AddressSanitizer ends the process. */
    setenv("NEOReadDebugKeys", "1", 0);
    setenv("DisableDeepBind", "1", 0);
#endif
    *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    return *library ? OK : fail(NO_DEVICE, "cannot load %s (%s)", name, dlerror());
}

void *find_symbol(void *library, const char *name) {
    return dlsym(library, name);
}

bool is_absolute(const char *path) {
    return *path == '/';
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
            if (length && consider(folder, context))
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

void list_files(const char *folder, List *files) {
    DIR *listing = opendir(folder);
    if (!listing)
        return;
    for (struct dirent *entry; (entry = readdir(listing));) {
        FileInfo file;
        struct stat status;
        if (strlen(entry->d_name) >= sizeof file.name || fstatat(dirfd(listing), entry->d_name, &status, 0))
            continue;
        strcpy(file.name, entry->d_name);
        file.nbytes = status.st_size;
        file.time = status.st_mtime;
        append_items(files, &file, 1, sizeof file);
    }
    closedir(listing);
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

FILE *create_file(const char *path) {
    return fopen(path, "wb");
}

bool replace_file(const char *source, const char *destination) {
    return rename(source, destination) == 0;
}

void remove_file(const char *path) {
    unlink(path);
}

void touch_file(const char *path) {
    utimensat(AT_FDCWD, path, NULL, 0);
}

void make_folder(const char *path) {
    mkdir(path, 0700);
}

bool find_cache_home(char *folder) {
    const char *chosen = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (chosen && *chosen == '/')
        append_text(folder, "%s", chosen);
    else if (home && *home == '/')
        append_text(folder, "%s/.cache", home);
    return *folder;
}

const char *read_variable(const char *name, char *value) {
    const char *found = getenv(name);
    snprintf(value, MESSAGE_BYTES, "%s", found ? found : "");
    return *value ? value : NULL;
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

static void *start_work(void *work) {
    ((Work *)work)->run(((Work *)work)->context);
    return NULL;
}

void run_on_threads(Work *work, Size most) {
    pthread_t helpers[MOST_THREADS];
    Size wanted = smaller(sysconf(_SC_NPROCESSORS_ONLN), most) - 1, started = 0;
    while (started < wanted && pthread_create(&helpers[started], NULL, start_work, work) == 0)
        started++;
    start_work(work);
    while (started)
        pthread_join(helpers[--started], NULL);
}

intptr_t yield_address(void) {
    return (intptr_t)sched_yield;
}
#endif
