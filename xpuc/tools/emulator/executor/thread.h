// The state of a work-group and of its hardware threads.
//
// Every bit of a register or a memory has a twin that says whether its value is unknown, because it comes from
// something that was never written. Instructions pass that on, and it is a fault once it reaches a buffer.

#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "machine.h"

enum { MOST_LANES = 32 };

// With room for the longest region or message that can start in the last register.
enum { REGISTER_FILE_BYTES = 2 * REGISTERS_END };

// A bit for each lane.
typedef uint32_t Mask;

// The lanes that an instruction works on, counted from its first.
typedef struct {
    Mask enabled;
    // Those of them that an unknown value may have enabled.
    Mask doubtful;
} Lanes;

typedef struct Group Group;

typedef struct {
    uint8_t registers[REGISTER_FILE_BYTES], unknown[REGISTER_FILE_BYTES];
    Group *group;
    Memory scratch;
    uint32_t number, pc;
    bool has_ended;
    Mask active, waiting, doubtful;
    // For each lane: the instruction that it waits at, and the one at which its path is certain again.
    uint32_t resumes_at[MOST_LANES], certain_at[MOST_LANES];
} Thread;

struct Group {
    const Launch *launch;
    Report *report;
    const volatile bool *cancelled;
    uint64_t number;
    Memory local;
    // For each byte of local memory, who wrote and who read it since the last barrier: see `check_race`.
    uint8_t *writers, *readers;
    jmp_buf on_fault;
};

static inline int size_of(Type type) {
    static const uint8_t sizes[] = {[UB] = 1, [B] = 1, [UW] = 2, [W] = 2,  [UD] = 4, [D] = 4,
                                    [UQ] = 8, [Q] = 8, [HF] = 2, [BF] = 2, [F] = 4,  [DF] = 8};
    return sizes[type];
}

static inline Mask first_lanes(int count) { return (Mask)((1ull << count) - 1); }

static inline uint32_t word_at(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static inline void set_word(uint8_t *bytes, uint32_t word) { memcpy(bytes, &word, sizeof word); }

#pragma GCC visibility push(hidden)

// threads.c
Fault locate(const Thread *thread, Fault fault);
_Noreturn void stop(const Thread *thread, Fault fault);

// operands.c. Values are extended to 64 bits as their type says.
void read_bits(const Thread *thread, const Operand *operand, int count, int64_t *values);
void read_integers(const Thread *thread, const Operand *operand, int count, int64_t *values);
void read_floats(const Thread *thread, const Operand *operand, int count, double *values);
bool is_known(const Thread *thread, const Operand *operand, int count);
void read_unknown(const Thread *thread, const Operand *operand, int count, int64_t *unknown);
void encode_floats(const double *values, Type type, int count, int64_t *bits);
// `unknown` may be NULL.
void write_bits(Thread *thread, const Operand *operand, int count, Mask enabled, const int64_t *values,
                const int64_t *unknown);

// arithmetic.c. For SEL, `predicate` has the lanes that take the first source.
void compute(Thread *thread, const Instruction *instruction, Lanes lanes, Lanes predicate);

// dpas.c. The second is for DPASW, and takes the first of two neighbouring threads.
void multiply_matrices(Thread *thread, const Instruction *instruction);
void multiply_in_pair(Thread *pair, const Instruction *instruction);

// messages.c. Both give the number of bytes moved.
uint64_t send_message(Thread *thread, const Instruction *instruction, Lanes lanes);
uint64_t send_block_2d(Thread *thread, const Instruction *instruction);

#pragma GCC visibility pop
