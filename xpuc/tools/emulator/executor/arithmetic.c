// Instructions that work lane by lane. Integers are computed in 64 bits and floats in double precision, which
// gives the same result after rounding as the narrower arithmetic would.

#include <math.h>

#include "thread.h"

#define EACH_LANE for (int i = 0; i < count; i++)

typedef struct {
    int64_t bits[MOST_LANES];
    // What goes to the accumulator: a carry, a borrow, or the low half of a product.
    int64_t implicit[MOST_LANES];
    // The lanes in which the instruction's condition holds.
    Mask holds;
} Result;

static bool is_float(Type type) { return type >= HF; }

static bool is_signed(Type type) { return type == B || type == W || type == D || type == Q; }

static int source_count(const Instruction *in) {
    return in->sources[2].kind ? 3 : in->sources[1].kind ? 2 : 1;
}

// The condition of a selection chooses a source instead.
static bool sets_flags(const Instruction *in) { return in->condition && in->opcode != SEL && in->opcode != CSEL; }

static int64_t wrap(int64_t value, Type type) {
    int spare = 64 - 8 * size_of(type);
    uint64_t top = (uint64_t)value << spare;
    return is_signed(type) ? (int64_t)top >> spare : (int64_t)(top >> spare);
}

static int64_t highest(Type type) { return -1ull >> (64 - 8 * size_of(type) + is_signed(type)); }

static int64_t lowest(Type type) { return is_signed(type) ? ~highest(type) : 0; }

// Toward zero, and to the nearest end of the type's range. NaN becomes 0.
static int64_t to_integer(double value, Type type) {
    if (isnan(value)) return 0;
    if (value <= lowest(type)) return lowest(type);
    if (value >= (uint64_t)highest(type)) return highest(type);
    return type == UQ ? (int64_t)(uint64_t)value : (int64_t)value;
}

// Rounded once, to the precision of `type`.
static double to_float(int64_t value, bool is_unsigned, Type type) {
    if (type == DF) return is_unsigned ? (double)(uint64_t)value : (double)value;
    return is_unsigned ? (float)(uint64_t)value : (float)value;
}

#define COMPARE(a, b)                                                  \
    Mask holds = 0;                                                    \
    switch (condition) {                                               \
    case EQ: EACH_LANE holds |= (Mask)((a) == (b)) << i; break;        \
    case NE: EACH_LANE holds |= (Mask)((a) != (b)) << i; break;        \
    case LT: EACH_LANE holds |= (Mask)((a) < (b)) << i; break;         \
    case LE: EACH_LANE holds |= (Mask)((a) <= (b)) << i; break;        \
    case GT: EACH_LANE holds |= (Mask)((a) > (b)) << i; break;         \
    case GE: EACH_LANE holds |= (Mask)((a) >= (b)) << i; break;        \
    case EO: holds = -1; break;                                        \
    case NO_CONDITION: break;                                          \
    }                                                                  \
    return holds

static Mask compare_integers(Condition condition, const int64_t *a, const int64_t *b, bool is_unsigned,
                             int count) {
    int64_t flip = is_unsigned ? INT64_MIN : 0;
    COMPARE(a[i] ^ flip, b[i] ^ flip);
}

static Mask compare_floats(Condition condition, const double *a, const double *b, int count) {
    COMPARE(a[i], b[i]);
}

static int64_t look_up(uint8_t table, int64_t a, int64_t b, int64_t c) {
    int64_t entries[8];
    for (int row = 0; row < 8; row++) entries[row] = -(int64_t)(table >> row & 1);
#define PICK(bit, if_clear, if_set) ((if_clear) ^ ((bit) & ((if_clear) ^ (if_set))))
    return PICK(c, PICK(b, PICK(a, entries[0], entries[1]), PICK(a, entries[2], entries[3])),
                PICK(b, PICK(a, entries[4], entries[5]), PICK(a, entries[6], entries[7])));
}

static void shift(const Instruction *in, const int64_t *a, const int64_t *by, int64_t *restrict r) {
    int count = in->lanes, bits = 8 * size_of(in->sources[0].type);
    int most = bits == 64 || size_of(in->destination.type) == 8 ? 63 : 31;
    uint64_t own = -1ull >> (64 - bits);
    switch (in->opcode) {
    case SHL: EACH_LANE r[i] = (uint64_t)a[i] << (by[i] & most); break;
    case SHR: EACH_LANE r[i] = (a[i] & own) >> (by[i] & most); break;
    case ASR: EACH_LANE r[i] = a[i] >> (by[i] & most); break;
    default:
        EACH_LANE {
            int left = (in->opcode == ROL ? by[i] : -by[i]) & (bits - 1);
            r[i] = (uint64_t)a[i] << left | (a[i] & own) >> (-left & (bits - 1));
        }
    }
}

// Signed if the result is.
static int64_t extract_field(int width, int offset, int64_t bits, Type type) {
    if (!width) return 0;
    uint64_t top = (uint64_t)(wrap(bits, type) >> offset) << (64 - width);
    return is_signed(type) ? (int64_t)top >> (64 - width) : (int64_t)(top >> (64 - width));
}

// Each word's type says whether its four bytes are signed.
static int64_t dot_bytes(int64_t a, Type a_type, int64_t b, Type b_type) {
    int64_t sum = 0;
    for (int at = 0; at < 32; at += 8)
        sum += wrap(a >> at, is_signed(a_type) ? B : UB) * wrap(b >> at, is_signed(b_type) ? B : UB);
    return sum;
}

static void compute_integers(const Thread *thread, const Instruction *in, Mask chosen, Result *result) {
    static const int64_t zeros[MOST_LANES];
    int count = in->lanes;
    int64_t sources[3][MOST_LANES], *restrict r = result->bits, *restrict implicit = result->implicit;
    for (int s = 0; s < source_count(in); s++) read_integers(thread, &in->sources[s], count, sources[s]);
    const int64_t *a = sources[0], *b = in->sources[1].kind ? sources[1] : zeros,
                  *c = in->sources[2].kind ? sources[2] : zeros;
    bool is_unsigned = in->sources[0].type == UQ || in->sources[1].type == UQ;
    Type type = in->destination.type;

    switch (in->opcode) {
    case CMP: result->holds = compare_integers(in->condition, a, b, is_unsigned, count); return;
    case SEL: case CSEL:
        if (in->opcode == CSEL) chosen = compare_integers(in->condition, c, zeros, false, count);
        else if (in->condition) chosen = compare_integers(in->condition, a, b, is_unsigned, count);
        EACH_LANE r[i] = chosen >> i & 1 ? a[i] : b[i];
        break;
    case MOV: EACH_LANE r[i] = a[i]; break;
    case ADD: case ADD3: EACH_LANE r[i] = a[i] + b[i] + c[i]; break;
    case MUL: EACH_LANE r[i] = a[i] * b[i]; break;
    case MAD: EACH_LANE r[i] = a[i] + b[i] * c[i]; break;
    case BFN: EACH_LANE r[i] = look_up(in->truth_table, a[i], b[i], c[i]); break;
    case SHL: case SHR: case ASR: case ROL: case ROR: shift(in, a, b, r); break;
    case ADDC: EACH_LANE r[i] = a[i] + b[i], implicit[i] = r[i] >> 32 & 1; break;
    case SUBB: EACH_LANE r[i] = a[i] - b[i], implicit[i] = a[i] < b[i]; break;
    // The hardware finishes a product that a `mul` began in the accumulator. Both have the same operands.
    case MACH: EACH_LANE implicit[i] = a[i] * b[i], r[i] = implicit[i] >> 32; break;
    case LZD: EACH_LANE r[i] = (uint32_t)a[i] ? __builtin_clz(a[i]) : 32; break;
    case FBL: EACH_LANE r[i] = (uint32_t)a[i] ? __builtin_ctz(a[i]) : -1; break;
    case CBIT: EACH_LANE r[i] = __builtin_popcount(a[i]); break;
    case BFE: EACH_LANE r[i] = extract_field(a[i] & 31, b[i] & 31, c[i], type); break;
    case BFI1: EACH_LANE r[i] = ((1ll << (a[i] & 31)) - 1) << (b[i] & 31); break;
    case BFI2: EACH_LANE r[i] = (b[i] << __builtin_ctzll(a[i] | 1ll << 32) & a[i]) | (c[i] & ~a[i]); break;
    case AVG: EACH_LANE r[i] = (a[i] + b[i] + 1) >> 1; break;
    case DP4A: EACH_LANE r[i] = a[i] + dot_bytes(b[i], in->sources[1].type, c[i], in->sources[2].type); break;
    default: stop(thread, (Fault){.kind = UNKNOWN_INSTRUCTION});
    }

    if (in->saturate && !is_float(type)) EACH_LANE {
        if (r[i] < lowest(type) && !is_unsigned) r[i] = lowest(type);
        else if ((r[i] > 0 || is_unsigned) && (uint64_t)r[i] > (uint64_t)highest(type)) r[i] = highest(type);
    }
    if (sets_flags(in)) {
        if (!is_float(type)) EACH_LANE r[i] = wrap(r[i], type);
        result->holds = compare_integers(in->condition, r, zeros, type == UQ, count);
    }
    if (is_float(type)) {
        double converted[MOST_LANES];
        EACH_LANE converted[i] = to_float(r[i], is_unsigned, type);
        if (in->saturate) EACH_LANE converted[i] = converted[i] > 0;
        encode_floats(converted, type, count, r);
    }
}

// The minimum or the maximum: a NaN loses, and -0 is below +0.
static double extremum(Condition condition, double a, double b) {
    if (isnan(a) || isnan(b)) return isnan(b) ? a : b;
    bool is_less = a < b || (a == b && signbit(a));
    return is_less == (condition == LT || condition == LE) ? a : b;
}

static void compute_floats(const Thread *thread, const Instruction *in, Mask chosen, Result *result) {
    static const double zeros[MOST_LANES];
    int count = in->lanes;
    double sources[3][MOST_LANES], r[MOST_LANES];
    for (int s = 0; s < source_count(in); s++) read_floats(thread, &in->sources[s], count, sources[s]);
    const double *a = sources[0], *b = sources[1], *c = sources[2];
    Type type = in->destination.type;

    switch (in->opcode) {
    case CMP: result->holds = compare_floats(in->condition, a, b, count); return;
    case SEL: case CSEL:
        if (in->opcode == CSEL) chosen = compare_floats(in->condition, c, zeros, count);
        if (in->opcode == SEL && in->condition) EACH_LANE r[i] = extremum(in->condition, a[i], b[i]);
        else EACH_LANE r[i] = chosen >> i & 1 ? a[i] : b[i];
        break;
    case MOV: EACH_LANE r[i] = a[i]; break;
    case ADD: EACH_LANE r[i] = a[i] + b[i]; break;
    case MUL: EACH_LANE r[i] = a[i] * b[i]; break;
    case MAD:
        if (type == DF) EACH_LANE r[i] = fma(b[i], c[i], a[i]);
        else EACH_LANE r[i] = fmaf(b[i], c[i], a[i]);
        break;
    case FRC: EACH_LANE r[i] = a[i] - floor(a[i]); break;
    case RNDD: EACH_LANE r[i] = floor(a[i]); break;
    case RNDU: EACH_LANE r[i] = ceil(a[i]); break;
    case RNDZ: EACH_LANE r[i] = trunc(a[i]); break;
    case RNDE: EACH_LANE r[i] = isinf(a[i]) ? a[i] : copysign(a[i] - remainder(a[i], 1), a[i]); break;
    case INV: EACH_LANE r[i] = 1 / a[i]; break;
    case LOG: EACH_LANE r[i] = log2f(a[i]); break;
    case EXP: EACH_LANE r[i] = exp2f(a[i]); break;
    case RSQT: EACH_LANE r[i] = 1 / sqrt(a[i]); break;
    // The hardware gives a first guess, which `madm` steps refine unless the condition EO holds. Here the
    // result is exact and EO always holds, so those steps never run.
    case INVM: EACH_LANE r[i] = a[i] / b[i]; break;
    case SQT: case RSQTM: EACH_LANE r[i] = sqrt(a[i]); break;
    default: stop(thread, (Fault){.kind = UNKNOWN_INSTRUCTION});
    }

    if (sets_flags(in)) {
        if (type == F) EACH_LANE r[i] = (float)r[i];
        result->holds = compare_floats(in->condition, r, zeros, count);
    }
    if (!is_float(type)) {
        EACH_LANE result->bits[i] = to_integer(r[i], type);
        return;
    }
    if (in->saturate) EACH_LANE r[i] = r[i] > 0 ? fmin(r[i], 1) : 0;
    encode_floats(r, type, count, result->bits);
}

// A bit is unknown if the unknown bits of the sources can make it either 0 or 1.
static int64_t unknown_of_table(uint8_t table, const int64_t values[3], const int64_t unknown[3]) {
    int64_t can_be[2] = {0, 0};
    for (int row = 0; row < 8; row++) {
        int64_t possible = -1;
        for (int s = 0; s < 3; s++) possible &= unknown[s] | (row >> s & 1 ? values[s] : ~values[s]);
        can_be[table >> row & 1] |= possible;
    }
    return can_be[0] & can_be[1];
}

// Bit by bit where kernels pack known and unknown parts into one word, and else all or nothing.
static void find_unknown(const Thread *thread, const Instruction *in, Lanes predicate, int64_t *r) {
    int count = in->lanes;
    int64_t values[3][MOST_LANES] = {0}, unknown[3][MOST_LANES] = {0};
    bool is_plain = !in->saturate && !is_float(in->destination.type);
    for (int s = 0; s < source_count(in); s++) {
        const Operand *source = &in->sources[s];
        read_bits(thread, source, count, values[s]);
        read_unknown(thread, source, count, unknown[s]);
        is_plain &= !is_float(source->type) && !source->absolute && !source->negate;
    }
    const int64_t *a = unknown[0], *b = unknown[1], *c = unknown[2];

    if (in->opcode == SEL && !in->condition) {
        EACH_LANE r[i] = predicate.doubtful >> i & 1 ? -1 : predicate.enabled >> i & 1 ? a[i] : b[i];
        if (!is_plain) EACH_LANE r[i] = r[i] ? -1 : 0;
        return;
    }
    switch (is_plain ? in->opcode : UNKNOWN) {
    case MOV: EACH_LANE r[i] = a[i]; break;
    case BFN:
        EACH_LANE r[i] = unknown_of_table(in->truth_table, (int64_t[]){values[0][i], values[1][i], values[2][i]},
                                          (int64_t[]){a[i], b[i], c[i]});
        break;
    case SHL: case SHR: case ASR: case ROL: case ROR:
        shift(in, a, values[1], r);
        EACH_LANE r[i] |= b[i] & 63 ? -1 : 0;
        break;
    // Carries go upward only.
    case ADD: case ADD3: case MUL: case MAD: EACH_LANE r[i] = (a[i] | b[i] | c[i]) | -(a[i] | b[i] | c[i]); break;
    default: EACH_LANE r[i] = a[i] | b[i] | c[i] ? -1 : 0;
    }
}

static void write_flags(uint8_t *flag, const Instruction *in, Mask enabled, Mask flags) {
    set_word(flag, (word_at(flag) & ~(enabled << in->first_lane)) | (flags & enabled) << in->first_lane);
}

void compute(Thread *thread, const Instruction *in, Lanes lanes, Lanes predicate) {
    int count = in->lanes;
    Result result;
    result.holds = 0;
    (is_float(in->sources[0].type) ? compute_floats : compute_integers)(thread, in, predicate.enabled, &result);
    if (in->opcode == CMP) EACH_LANE result.bits[i] = -(int64_t)(result.holds >> i & 1);

    bool all_known = !(lanes.doubtful | predicate.doubtful);
    for (int s = 0; s < 3; s++) all_known = all_known && is_known(thread, &in->sources[s], count);
    int64_t unknown_bits[MOST_LANES], *unknown = NULL;
    Mask unknown_lanes = 0;
    if (!all_known) {
        find_unknown(thread, in, predicate, unknown = unknown_bits);
        EACH_LANE {
            if (lanes.doubtful >> i & 1) unknown[i] = -1;
            unknown_lanes |= (Mask)(wrap(unknown[i], in->destination.type) != 0) << i;
        }
    }

    if (sets_flags(in)) {
        write_flags(thread->registers + in->flag, in, lanes.enabled, result.holds);
        write_flags(thread->unknown + in->flag, in, lanes.enabled, unknown_lanes);
    }
    write_bits(thread, &in->destination, count, lanes.enabled, result.bits, unknown);
    if (in->writes_accumulator) {
        // The accumulator's lanes lie as the destination's do within their register.
        Operand accumulator = in->destination;
        accumulator.kind = REGISTER;
        accumulator.offset = ACCUMULATORS + accumulator.offset % thread->group->launch->register_bytes;
        write_bits(thread, &accumulator, count, lanes.enabled, result.implicit, unknown);
    }
}
