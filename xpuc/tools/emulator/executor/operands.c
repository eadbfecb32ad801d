// Reading and writing the regions of registers that operands name.

#include <immintrin.h>
#include <math.h>

#include "thread.h"

static int lane_offset(const Operand *operand, int lane) {
    if (lane < operand->width) return lane * operand->horizontal;
    return lane / operand->width * operand->vertical + lane % operand->width * operand->horizontal;
}

static bool is_contiguous(const Operand *operand, int count) {
    return operand->width >= count && operand->horizontal == size_of(operand->type);
}

// The first two loops are special cases of the last, which the C compiler vectorizes.
#define GATHER(T)                                                                           \
    if (is_contiguous(operand, count))                                                      \
        for (int i = 0; i < count; i++) values[i] = ((const T *)start)[i];                  \
    else if (operand->width >= count && !operand->horizontal)                               \
        for (int i = 0; i < count; i++) values[i] = *(const T *)start;                      \
    else                                                                                    \
        for (int i = 0; i < count; i++) values[i] = *(const T *)(start + lane_offset(operand, i))

static void gather(const uint8_t *start, const Operand *operand, int count, int64_t *restrict values) {
    switch (operand->type) {
    case UB: GATHER(uint8_t); break;
    case B: GATHER(int8_t); break;
    case UW: case HF: case BF: GATHER(uint16_t); break;
    case W: GATHER(int16_t); break;
    case UD: case F: GATHER(uint32_t); break;
    case D: GATHER(int32_t); break;
    case UQ: case Q: case DF: GATHER(int64_t); break;
    }
}

#define SCATTER(T)                                                          \
    if (enabled == first_lanes(count) && is_contiguous(operand, count))     \
        for (int i = 0; i < count; i++) ((T *)start)[i] = values[i];        \
    else                                                                    \
        for (Mask rest = enabled; rest; rest &= rest - 1)                   \
            *(T *)(start + __builtin_ctz(rest) * operand->horizontal) = values[__builtin_ctz(rest)]

static void scatter(uint8_t *start, const Operand *operand, int count, Mask enabled,
                    const int64_t *restrict values) {
    switch (size_of(operand->type)) {
    case 1: SCATTER(uint8_t); break;
    case 2: SCATTER(uint16_t); break;
    case 4: SCATTER(uint32_t); break;
    case 8: SCATTER(uint64_t); break;
    }
}

// Where a lane of an indirect operand lies. Lanes that are off may have any address.
static int indirect_offset(const Thread *thread, const Operand *operand, int lane) {
    uint16_t row = word_at(thread->registers + operand->offset + lane / operand->width * operand->vertical);
    return (unsigned)(row + operand->displacement + lane % operand->width * operand->horizontal) % ACCUMULATORS;
}

static void gather_indirectly(const Thread *thread, const uint8_t *from, const Operand *operand, int count,
                              int64_t *values) {
    for (int i = 0; i < count; i++) gather(from + indirect_offset(thread, operand, i), operand, 1, values + i);
}

void read_bits(const Thread *thread, const Operand *operand, int count, int64_t *values) {
    if (operand->kind == INDIRECT) return gather_indirectly(thread, thread->registers, operand, count, values);
    bool is_register = operand->kind == REGISTER;
    gather(is_register ? thread->registers + operand->offset : operand->immediate, operand, count, values);
}

void read_integers(const Thread *thread, const Operand *operand, int count, int64_t *values) {
    read_bits(thread, operand, count, values);
    if (operand->absolute)
        for (int i = 0; i < count; i++) values[i] = values[i] < 0 ? -values[i] : values[i];
    if (operand->negate)
        for (int i = 0; i < count; i++) values[i] = -values[i];
}

typedef union { float value; uint32_t bits; } Single;

void read_floats(const Thread *thread, const Operand *operand, int count, double *restrict values) {
    int64_t bits[MOST_LANES];
    read_bits(thread, operand, count, bits);
    switch (operand->type) {
    case HF: for (int i = 0; i < count; i++) values[i] = _cvtsh_ss(bits[i]); break;
    case BF: for (int i = 0; i < count; i++) values[i] = (Single){.bits = bits[i] << 16}.value; break;
    case F: for (int i = 0; i < count; i++) values[i] = (Single){.bits = bits[i]}.value; break;
    default: memcpy(values, bits, count * sizeof *values);
    }
    if (operand->absolute)
        for (int i = 0; i < count; i++) values[i] = fabs(values[i]);
    if (operand->negate)
        for (int i = 0; i < count; i++) values[i] = -values[i];
}

static uint16_t to_bfloat(float value) {
    uint32_t bits = (Single){.value = value}.bits;
    return isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

void encode_floats(const double *values, Type type, int count, int64_t *restrict bits) {
    switch (type) {
    case HF: for (int i = 0; i < count; i++) bits[i] = _cvtss_sh(values[i], _MM_FROUND_CUR_DIRECTION); break;
    case BF: for (int i = 0; i < count; i++) bits[i] = to_bfloat(values[i]); break;
    case F: for (int i = 0; i < count; i++) bits[i] = (Single){.value = values[i]}.bits; break;
    default: memcpy(bits, values, count * sizeof *bits);
    }
}

// A quick look, which takes in the gaps between lanes too.
bool is_known(const Thread *thread, const Operand *operand, int count) {
    if (operand->kind != REGISTER) return operand->kind != INDIRECT;
    const uint8_t *start = thread->unknown + operand->offset;
    int span = lane_offset(operand, count - 1) + size_of(operand->type), at = 0;
    uint64_t any = 0;
    for (; at + 8 <= span; at += 8) any |= *(const uint64_t *)(start + at);
    for (; at < span; at++) any |= start[at];
    return !any;
}

void read_unknown(const Thread *thread, const Operand *operand, int count, int64_t *unknown) {
    switch (operand->kind) {
    case REGISTER: gather(thread->unknown + operand->offset, operand, count, unknown); break;
    case INDIRECT:
        gather_indirectly(thread, thread->unknown, operand, count, unknown);
        for (int i = 0; i < count; i++)
            if ((uint16_t)word_at(thread->unknown + operand->offset + i / operand->width * operand->vertical))
                unknown[i] = -1;
        break;
    default: memset(unknown, 0, count * sizeof *unknown);
    }
}

void write_bits(Thread *thread, const Operand *operand, int count, Mask enabled, const int64_t *values,
                const int64_t *unknown) {
    static const int64_t all_known[MOST_LANES];
    if (operand->kind == NULL_REGISTER) return;
    int offset = operand->kind == INDIRECT ? indirect_offset(thread, operand, 0) : operand->offset;
    scatter(thread->registers + offset, operand, count, enabled, values);
    scatter(thread->unknown + offset, operand, count, enabled, unknown ? unknown : all_known);
}
