/* The tables in which `xpuc export` describes a model. */
#pragma once

#include "dlpack.h"
#include "support.h"

typedef struct Executor Executor;

/* An index that names nothing. */
enum { NONE = 0xFFFF };

/* The device's work is a list of words: each step's code, and then its operands. */
typedef uint16_t Word;
enum {
    END,
    /* Later steps see all that earlier ones did. */
    BARRIER,
    /* A kernel, the work-groups along x, y and z, and roughly its multiply-adds. Then come the buffers and
     * the scalars, each after their number. The last scalar, the first group of a slice, is left out. */
    LAUNCH,
    /* An arena, and the bytes that launches write in it. */
    NEED,
    /* A source, a destination, and the bytes. */
    COPY,
    /* A buffer, and the bytes of the call's next input. */
    UPLOAD,
    /* A buffer, and the bytes of the next result, or of the next number that the program reads. */
    DOWNLOAD,
};

/* A size in a step is a small number, one of the model's constants, or a value that the program passes. */
enum { FIRST_CONSTANT = 0x8000, FIRST_VALUE = 0xC000 };

/* A part of the code, which is the start of the data file. */
typedef struct {
    uint32_t offset, nbytes;
} Span;

/* A part of the rest of the file. */
typedef struct {
    Size offset, nbytes;
    uint64_t checksum;
} Weight;

typedef struct {
    /* A hash of its SPIR-V, for the cache. */
    uint64_t id;
    /* `function` is for Intel's CPU runtime: the same kernel as a function, whose address it gives out. */
    Span spirv, function, native;
    /* Both are texts in the code. */
    uint32_t entry, native_entry;
    uint16_t native_family, group_size, subgroup_size;
    bool has_barrier;
} Kernel;

/* An arena grows with its uses. The others are filled once, and state also by a reset. */
enum { ARENA, DERIVED, CONSTANT, STATE, RANDOM_STATE, FAULT };

typedef struct {
    Size nbytes;
    /* State without a weight starts as zeros. */
    uint16_t kind, weight;
    /* The parts of `init` before which it is made, and after which it is freed. Either may be NONE. */
    uint16_t first_part, last_part;
} Buffer;

typedef struct {
    int (*run)(Executor *executor);
    /* Both are offsets in the model's `lists`. These steps, unless 0, put the state back after a fault. */
    uint32_t undo;
    /* Messages, one after another. A kernel that meets a condition stores the number of its own, from 1. */
    uint32_t faults;
    int fault_count;
    bool writes_state;
} Program;

typedef struct {
    const char *name;
    /* For messages, such as "float32[batch, 3]". */
    const char *type;
    DLDataType dtype;
    int rank;
    /* Of an input that the model writes: the result that holds its new value. Otherwise NONE. */
    int new_value;
} TensorSpec;

typedef struct {
    const char *name;
    const TensorSpec *inputs, *results;
    /* The results after the tensors are numbers that the host computes. */
    int input_count, tensor_count, result_count;
} Entry;

typedef struct Variant Variant;

/* The known-answer test of a matrix unit. It gives the product of its input and a weight, and the input. */
typedef struct {
    const char *dtype;
    const Variant *variant;
    const Entry *entry;
    int64_t rows, depth;
    Span left, product, widened;
} Probe;

enum { FLOAT16 = 1, FLOAT64 = 2 };

struct Variant {
    const char *target;
    /* What it needs of a device. `matrix_width` is that of XMX, or 0. */
    bool is_for_cpu;
    unsigned features;
    int subgroup_size, matrix_width;
    Size group_size, local_memory, largest_buffer, memory;
    /* What makes it suit one device better than another. */
    int family, feature_count;
    uint32_t vendor_id;
    /* A driver that is too old for XMX crashes on its native binaries. */
    bool has_recent_natives;

    const Kernel *kernels;
    const Buffer *buffers;
    const Probe *probes;
    int kernel_count, buffer_count, probe_count;
    /* The buffer of that kind, or NONE. */
    int fault;
    /* `init`, and then a program for each entry point. */
    const Program *programs;
};

/* A family of Intel's GPUs. */
typedef struct {
    const char *name;
    bool has_xmx, has_dpasw;
    /* The first release of the driver that may build XMX code, in its three numberings. Zeros for any. */
    int week[3], level_zero[3], windows[3];
} GpuFamily;

typedef struct {
    uint16_t device_id;
    uint8_t family;
    /* Whether it is the chip that the family's native binaries are built for. */
    bool takes_natives;
} GpuProduct;

/* A release of Intel's CPU runtime, told by a file in its folder, and what works around its faults. */
typedef struct {
    const char *pattern, *option;
} Workaround;

typedef struct {
    const char *data_name;
    Size data_bytes, code_bytes;
    uint64_t code_checksum;
    /* The steps and messages, which an open model keeps. */
    Span lists;
    const Weight *weights;
    const Size *constants;
    const Entry *entries;
    const Variant *const *variants;
    int entry_count, main_entry, variant_count;
    /* The kernel that runs many functions in one launch, on Intel's CPU runtime. */
    Kernel player;

    const GpuFamily *families;
    const GpuProduct *products;
    const Workaround *workarounds;
    int product_count, workaround_count;
    /* Where the machine that made the export has Intel's CPU runtime, or NULL. */
    const char *cpu_runtime_folder;
} Model;

extern const Model MODEL;
