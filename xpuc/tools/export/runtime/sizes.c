/* Arithmetic on sizes, and the numbers that a program reads from the device. */
#include <string.h>

#include "program.h"

int check_defined(const Executor *e) {
    if (e->undefined)
        return fail(MODEL_FAULT, "a size in the model %s\nhint: check the inputs' shapes and values",
                    e->undefined);
    return OK;
}

Size multiply(Executor *e, Size a, Size b) {
    bool is_small = a >= INT32_MIN && a <= INT32_MAX && b >= INT32_MIN && b <= INT32_MAX;
    if (is_small || !a || !b)
        return a * b;
    bool fits = a > 0 ? (b > 0 ? a <= LLONG_MAX / b : b >= LLONG_MIN / a)
                      : (b > 0 ? a >= LLONG_MIN / b : a >= LLONG_MAX / b);
    return fits ? a * b : leave_undefined(e, "is past int64");
}

Size divide(Executor *e, Size a, Size b) {
    if (!b)
        return leave_undefined(e, "divides by zero");
    return b == -1 ? multiply(e, a, b) : a / b - (a % b && (a < 0) != (b < 0));
}

Size modulo(Executor *e, Size a, Size b) {
    if (!b)
        return leave_undefined(e, "divides by zero");
    Size rest = b == -1 ? 0 : a % b;
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* The fault word comes first. */
static uint64_t read_bits(const Executor *e, int place, DLDataType dtype) {
    uint64_t bits = 0;
    memcpy(&bits, e->memory[e->outbox].host + (1 + place) * ALIGNMENT, dtype.bits / 8);
    return bits;
}

Size read_integer(const Executor *e, int place, DLDataType dtype) {
    uint64_t bits = read_bits(e, place, dtype), sign = (uint64_t)1 << (dtype.bits - 1);
    if (dtype.code == kDLBool)
        return bits != 0;
    return dtype.code == kDLInt && bits & sign ? -(Size)(~bits & (sign - 1)) - 1 : (Size)bits;
}

static float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

double read_real(const Executor *e, int place, DLDataType dtype) {
    uint64_t bits = read_bits(e, place, dtype);
    if (dtype.bits == 64) {
        double value;
        memcpy(&value, &bits, sizeof value);
        return value;
    }
    if (dtype.bits == 32 || dtype.code == kDLBfloat)
        return as_float((uint32_t)bits << (32 - dtype.bits));
    /* In the places of a float32, a float16 is too small by the difference of their exponents' biases. */
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, rest = (uint32_t)(bits & 0x7FFF) << 13;
    return (bits & 0x7C00) == 0x7C00 ? as_float(sign | rest | 0x7F800000) : as_float(sign | rest) * 0x1p112;
}
