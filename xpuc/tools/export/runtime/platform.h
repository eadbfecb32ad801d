/* All that the library needs beyond C11. Each operating system has a platform_*.c. */
#pragma once

#include <stdio.h>

#include "support.h"

extern const char LEVEL_ZERO_LOADER[], OPENCL_LOADER[], CPU_RUNTIME[];
/* Of the parts of a path, the usual one first. */
extern const char SEPARATORS[];

/* It stays loaded, since a driver's threads outlive its contexts. */
int load_library(const char *name, void **library);
void *find_symbol(void *library, const char *name);
/* Fills a struct of function pointers, in the order of `names`, which ends with NULL. */
int load_functions(void *library, const char *const *names, void *functions);

bool is_absolute(const char *path);
/* Calls `consider` with each folder that may hold the CPU runtime, until it returns true. */
bool search_library_folders(bool (*consider)(const char *folder, void *context), void *context);
/* Whether a file in `folder` matches a pattern with `*`. */
bool has_match(const char *folder, const char *pattern);

/* At a multiple of ALIGNMENT, which `nbytes` is too, or NULL. */
void *allocate_aligned(Size nbytes);
void free_aligned(void *memory);

int open_file(const char *path, FILE **file, Size *nbytes);
bool read_at(FILE *file, Size offset, void *into, Size nbytes);
FILE *create_file(const char *path);
bool replace_file(const char *source, const char *destination);
void remove_file(const char *path);
/* Sets its time to now. */
void touch_file(const char *path);

typedef struct {
    char name[96];
    Size nbytes, time;
} FileInfo;

/* Appends a FileInfo for each file whose name fits. */
void list_files(const char *folder, List *files);
/* For this user alone. */
void make_folder(const char *path);
/* Makes the folders that lead to a file. */
void make_parents(char *path);
/* Where the user's caches are. `folder` is a text of MESSAGE_BYTES. */
bool find_cache_home(char *folder);

/* Fills and returns `value`, a text of MESSAGE_BYTES. NULL if the variable is not set, or empty. */
const char *read_variable(const char *name, char *value);
void set_variable(const char *name, const char *value);
/* A checksum of the environment variables whose names start with `prefix`, in any order. */
uint64_t checksum_variables(const char *prefix);
int draw_random(uint64_t *value);
long process_id(void);

typedef struct Mutex Mutex;
Mutex *create_mutex(void);
/* For what the whole process shares. */
Mutex *process_mutex(void);
void lock_mutex(Mutex *mutex);
void unlock_mutex(Mutex *mutex);
void destroy_mutex(Mutex *mutex);

enum { MOST_THREADS = 32 };

typedef struct {
    void (*run)(void *context);
    void *context;
} Work;

/* Runs it on this thread and on others, one for each core and at most `most`, and waits for all. */
void run_on_threads(Work *work, Size most);
/* Calls `job` with each number below `count`, on all cores. Gives the first failure, with its message. */
int run_together(int (*job)(void *context, size_t number), void *context, size_t count);
/* The system's function that offers a thread's core to others. */
intptr_t yield_address(void);

/* The one that Python calls. Others round differently. */
#ifdef _WIN32
double system_pow(double base, double exponent);
#else
#define system_pow pow
#endif

/* A program that was linked with -ffast-math flushes denormals, and kernels on its threads must not. */
unsigned use_default_floats(void);
void restore_floats(unsigned mode);
