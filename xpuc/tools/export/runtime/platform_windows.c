/* For Windows. The library's texts are UTF-8, and the system's are UTF-16. */
#ifdef _WIN32
#define _CRT_RAND_S
#define WIN32_LEAN_AND_MEAN
#endif

#include "platform.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <malloc.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utime.h>
#include <windows.h>

const char LEVEL_ZERO_LOADER[] = "ze_loader.dll", OPENCL_LOADER[] = "OpenCL.dll",
           CPU_RUNTIME[] = "intelocl64.dll", SEPARATORS[] = "\\/";

/* A text that is not UTF-8 is taken to be in the system's code page, as `main` gets its arguments. */
static wchar_t *widen(const char *text, wchar_t *wide) {
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, wide, MESSAGE_BYTES) &&
        !MultiByteToWideChar(CP_ACP, 0, text, -1, wide, MESSAGE_BYTES))
        *wide = 0;
    return wide;
}

static char *narrow(const wchar_t *wide, char *text) {
    if (!WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, MESSAGE_BYTES, NULL, NULL))
        *text = 0;
    return text;
}

#define WIDE(text) widen(text, (wchar_t[MESSAGE_BYTES]){0})
#define NARROW(wide) narrow(wide, (char[MESSAGE_BYTES]){0})

static int fail_with_reason(int status, const char *action, const char *path) {
    wchar_t reason[256] = L"";
    DWORD flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS;
    FormatMessageW(flags, NULL, GetLastError(), 0, reason, COUNT(reason), NULL);
    reason[wcscspn(reason, L".\r\n")] = 0;
    return fail(status, "cannot %s %s: %s", action, path, NARROW(reason));
}

/* Neither the working directory nor PATH is searched, for the library or for those that it needs. */
int load_library(const char *name, void **library) {
    wchar_t *path = WIDE(name), whole[MESSAGE_BYTES];
    if (strpbrk(name, SEPARATORS) && _wfullpath(whole, path, COUNT(whole)))
        *library = LoadLibraryExW(whole, NULL,
                                  LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR);
    else
        *library = LoadLibraryExW(path, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    return *library ? OK : fail_with_reason(NO_DEVICE, "load", name);
}

void *find_symbol(void *library, const char *name) {
    return (void *)(intptr_t)GetProcAddress(library, name);
}

bool is_absolute(const char *path) {
    return *path && ((path[1] == ':' && strspn(path + 2, SEPARATORS)) || strspn(path, SEPARATORS) == 2);
}

bool search_library_folders(bool (*consider)(const char *folder, void *context), void *context) {
    static const struct {
        const wchar_t *variable;
        const char *rest;
    } places[] = {
        {L"VIRTUAL_ENV", "\\Library\\bin"}, {L"CONDA_PREFIX", "\\Library\\bin"},      {L"PATH", ""},
        {L"PATH", "\\Library\\bin"},        {L"ONEAPI_ROOT", "\\compiler\\latest\\bin"},
    };
    enum { LONGEST_VARIABLE = 32768 };
    wchar_t *roots = malloc(LONGEST_VARIABLE * sizeof *roots);
    bool is_found = false;
    for (size_t i = 0; roots && !is_found && i < COUNT(places); i++) {
        wchar_t *end = roots + GetEnvironmentVariableW(places[i].variable, roots, LONGEST_VARIABLE);
        for (wchar_t *root = roots; !is_found && root < end; root += wcslen(root) + 1) {
            char folder[MESSAGE_BYTES] = "";
            root[wcscspn(root, L";")] = 0;
            append_text(folder, "%s%s", NARROW(root), places[i].rest);
            is_found = consider(folder, context);
        }
    }
    free(roots);
    return is_found;
}

static HANDLE find_first(const char *folder, const char *pattern, WIN32_FIND_DATAW *found) {
    char whole[MESSAGE_BYTES] = "";
    append_text(whole, "%s\\%s", folder, pattern);
    return FindFirstFileW(WIDE(whole), found);
}

bool has_match(const char *folder, const char *pattern) {
    HANDLE search = find_first(folder, pattern, &(WIN32_FIND_DATAW){0});
    return search != INVALID_HANDLE_VALUE && FindClose(search);
}

void list_files(const char *folder, List *files) {
    WIN32_FIND_DATAW found;
    HANDLE search = find_first(folder, "*", &found);
    if (search == INVALID_HANDLE_VALUE)
        return;
    do {
        FileInfo file = {
            .nbytes = (Size)found.nFileSizeHigh << 32 | found.nFileSizeLow,
            .time = (Size)found.ftLastWriteTime.dwHighDateTime << 32 | found.ftLastWriteTime.dwLowDateTime,
        };
        if (WideCharToMultiByte(CP_UTF8, 0, found.cFileName, -1, file.name, sizeof file.name, NULL, NULL))
            append_items(files, &file, 1, sizeof file);
    } while (FindNextFileW(search, &found));
    FindClose(search);
}

void *allocate_aligned(Size nbytes) {
    return _aligned_malloc((size_t)nbytes, ALIGNMENT);
}

void free_aligned(void *memory) {
    _aligned_free(memory);
}

int open_file(const char *path, FILE **file, Size *nbytes) {
    DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    HANDLE handle = CreateFileW(WIDE(path), GENERIC_READ, sharing, NULL, OPEN_EXISTING, 0, NULL);
    if (handle == INVALID_HANDLE_VALUE)
        return fail_with_reason(BAD_DATA, "read", path);
    LARGE_INTEGER size;
    bool is_file = GetFileType(handle) == FILE_TYPE_DISK && GetFileSizeEx(handle, &size);
    int descriptor = is_file ? _open_osfhandle((intptr_t)handle, _O_RDONLY) : -1;
    if (descriptor < 0 || !(*file = _fdopen(descriptor, "rb"))) {
        descriptor < 0 ? CloseHandle(handle) : _close(descriptor);
        return fail(BAD_DATA, "cannot read %s: it is not a file", path);
    }
    *nbytes = size.QuadPart;
    return OK;
}

bool read_at(FILE *file, Size offset, void *into, Size nbytes) {
    HANDLE handle = (HANDLE)_get_osfhandle(_fileno(file));
    DWORD count;
    for (Size done = 0; done < nbytes; done += count) {
        OVERLAPPED place = {.Offset = (DWORD)(offset + done), .OffsetHigh = (DWORD)((offset + done) >> 32)};
        DWORD piece = (DWORD)smaller(nbytes - done, 1 << 30);
        if (!ReadFile(handle, (char *)into + done, piece, &count, &place) || !count)
            return false;
    }
    return true;
}

FILE *create_file(const char *path) {
    return _wfopen(WIDE(path), L"wbN");
}

bool replace_file(const char *source, const char *destination) {
    return MoveFileExW(WIDE(source), WIDE(destination), MOVEFILE_REPLACE_EXISTING);
}

void remove_file(const char *path) {
    DeleteFileW(WIDE(path));
}

void touch_file(const char *path) {
    _wutime(WIDE(path), NULL);
}

void make_folder(const char *path) {
    CreateDirectoryW(WIDE(path), NULL);
}

bool find_cache_home(char *folder) {
    return read_variable("LOCALAPPDATA", folder);
}

/* Not through `getenv`: each C library in a process has a copy of the environment, which may be stale. */
const char *read_variable(const char *name, char *value) {
    wchar_t wide[MESSAGE_BYTES];
    DWORD length = GetEnvironmentVariableW(WIDE(name), wide, COUNT(wide));
    return length && length < COUNT(wide) ? narrow(wide, value) : NULL;
}

void set_variable(const char *name, const char *value) {
    SetEnvironmentVariableW(WIDE(name), WIDE(value));
}

uint64_t checksum_variables(const char *prefix) {
    uint64_t total = 0;
    wchar_t *all = GetEnvironmentStringsW(), *start = WIDE(prefix);
    for (wchar_t *each = all; each && *each; each += wcslen(each) + 1)
        if (_wcsnicmp(each, start, wcslen(start)) == 0)
            total += checksum_of(each, wcslen(each) * sizeof *each);
    if (all)
        FreeEnvironmentStringsW(all);
    return total;
}

int draw_random(uint64_t *value) {
    unsigned high, low;
    if (rand_s(&high) || rand_s(&low))
        return fail(BAD_DATA, "cannot get a seed from the system");
    *value = (uint64_t)high << 32 | low;
    return OK;
}

long process_id(void) {
    return (long)GetCurrentProcessId();
}

/* It starts as zeros. */
struct Mutex {
    SRWLOCK own;
};

Mutex *create_mutex(void) {
    return calloc(1, sizeof(Mutex));
}

Mutex *process_mutex(void) {
    static Mutex mutex;
    return &mutex;
}

void lock_mutex(Mutex *mutex) {
    AcquireSRWLockExclusive(&mutex->own);
}

void unlock_mutex(Mutex *mutex) {
    ReleaseSRWLockExclusive(&mutex->own);
}

void destroy_mutex(Mutex *mutex) {
    free(mutex);
}

static DWORD WINAPI start_work(void *work) {
    ((Work *)work)->run(((Work *)work)->context);
    return 0;
}

void run_on_threads(Work *work, Size most) {
    HANDLE helpers[MOST_THREADS];
    Size wanted = smaller(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS), most) - 1, started = 0;
    /* Drivers compile on these threads, and the program's own size of a stack may be as small as 1 MiB. */
    DWORD flags = STACK_SIZE_PARAM_IS_A_RESERVATION;
    while (started < wanted &&
           (helpers[started] = CreateThread(NULL, 8 << 20, start_work, work, flags, NULL)))
        started++;
    start_work(work);
    while (started--) {
        WaitForSingleObject(helpers[started], INFINITE);
        CloseHandle(helpers[started]);
    }
}

/* MinGW has its own. Microsoft's comes with Windows 10. */
double system_pow(double base, double exponent) {
    static _Atomic intptr_t address;
    void *library;
    if (!address)
        address =
            load_library("ucrtbase.dll", &library) ? (intptr_t)pow : (intptr_t)find_symbol(library, "pow");
    return ((double (*)(double, double))address)(base, exponent);
}

intptr_t yield_address(void) {
    return (intptr_t)SwitchToThread;
}
#endif
