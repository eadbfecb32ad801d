/* What the model's programs are written with. */
#pragma once

#include <limits.h>
#include <math.h>

#include "executor.h"
#include "platform.h"

/* A list of sizes as two arguments: their number, and their address. */
#define SIZES(...)                                                                                           \
    COUNT(((Size[]){__VA_ARGS__})), (Size[]) {                                                               \
        __VA_ARGS__                                                                                          \
    }

/* Adds `count` steps at that offset in the model's `lists` to the stretch, with the values that they name. */
int add_steps(Executor *e, uint32_t steps, Size count, size_t value_count, const Size *values);
/* Runs the stretch, and waits. The last one of a call updates the state. */
int submit(Executor *e, bool is_last);
/* Runs it if a loop has made it long. */
int end_iteration(Executor *e);
/* Runs it as the next part of `init`, and makes and frees that part's buffers. */
int submit_part(Executor *e);

/* The elements that the last submission has downloaded, by their places. */
Size read_integer(const Executor *e, int place, DLDataType dtype);
double read_real(const Executor *e, int place, DLDataType dtype);

/* `detail` ends the message. */
int refuse_shape(const Executor *e, int input, const char *detail);
/* An `offset` below zero stands for any. */
int check_layout(const Executor *e, int input, Size offset, size_t rank, const Size *strides);
int set_shape(Executor *e, int result, size_t rank, const Size *shape);

/* The elements of an input or a result from `start` up to `stop` along one axis. */
typedef struct {
    int axis;
    Size start, stop;
} Part;

/* Before the first stretch, and after the last. The parts of a tensor come in their order. */
int upload_part(Executor *e, int input, int buffer, Part part);
int download_part(Executor *e, int result, int buffer, Part part);

/* Arithmetic never wraps. A result without a value is noted in the executor, and this then fails. */
int check_defined(const Executor *e);

/* Ends the call with a message, unless the condition has a value and holds. */
#define REQUIRE(condition, failure)                                                                          \
    do {                                                                                                     \
        bool holds = (condition);                                                                            \
        TRY(check_defined(e));                                                                               \
        if (!holds)                                                                                          \
            return (failure);                                                                                \
    } while (0)

static inline Size leave_undefined(Executor *e, const char *why) {
    if (!e->undefined)
        e->undefined = why;
    return 0;
}

static inline Size add(Executor *e, Size a, Size b) {
    bool fits = b > 0 ? a <= LLONG_MAX - b : a >= LLONG_MIN - b;
    return fits ? a + b : leave_undefined(e, "is past int64");
}

Size multiply(Executor *e, Size a, Size b);
/* Both round down. */
Size divide(Executor *e, Size a, Size b);
Size modulo(Executor *e, Size a, Size b);

/* The symbol for which `slope` times it is `extent`. If there is none, the extent's own check then fails. */
static inline Size solve(Executor *e, Size extent, Size slope) {
    return divide(e, extent, slope ? slope : 1);
}

/* So that a compiler sees no comparison of a symbol with itself. */
static inline int compare(Size a, Size b) {
    return (a > b) - (a < b);
}

/* Sizes from float64, which has the errors that it has in Python. */

static inline Size to_size(Executor *e, double whole) {
    return whole >= -0x1p63 && whole < 0x1p63 ? (Size)whole
                                              : leave_undefined(e, "is too large, or not a number");
}

static inline Size real_less(double a, double b) {
    return a < b;
}

static inline Size real_equal(double a, double b) {
    return a == b;
}

static inline double real_min(double a, double b) {
    return b < a ? b : a;
}

static inline double real_max(double a, double b) {
    return b > a ? b : a;
}

/* The product is rounded, also where the processor could fuse it with a sum. */
static inline double real_multiply(double a, double b) {
    volatile double product = a * b;
    return product;
}

static inline double real_divide(Executor *e, double a, double b) {
    return b == 0 ? (double)leave_undefined(e, "divides by zero") : a / b;
}

static inline double real_power(Executor *e, double a, double b) {
    double power = system_pow(a, b);
    if (!isfinite(power) && isfinite(a) && isfinite(b))
        leave_undefined(e, "is too large, or not a number");
    return power;
}

static inline double real_scale(Executor *e, double mantissa, double exponent) {
    double scaled = ldexp(mantissa, (int)real_max(-1e6, real_min(1e6, exponent)));
    if (!isfinite(exponent) || (isinf(scaled) && isfinite(mantissa)))
        leave_undefined(e, "is too large, or not a number");
    return scaled;
}
