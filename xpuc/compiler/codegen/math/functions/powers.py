"""Powers and roots of an f32."""

import math

from xpuc.compiler.codegen.math.floats import copy_sign, is_finite, is_infinite, split, truncate
from xpuc.compiler.codegen.math.functions.exponential import exp, exp_of_sum
from xpuc.compiler.codegen.math.functions.logarithmic import log, long_log, with_log_limits
from xpuc.compiler.codegen.spirv.builder import Value


def power(x: Value, y: Value) -> Value:
    """With the special cases of C's `pow`."""
    size = abs(x)
    result = _positive_power(size, y)
    whole = _is_whole(y)
    result = (whole & ~_is_whole(y * 0.5)).select(copy_sign(result, x), result)
    result = ((x < 0) & is_finite(x) & ~whole).select(math.nan, result)
    return (y.equals(0) | x.equals(1) | (size.equals(1) & is_infinite(y))).select(1, result)


def _positive_power(x: Value, y: Value) -> Value:
    """`exp` turns an absolute error into a relative one, so `y * log(x)` needs more bits than an f32 has."""
    log_head, log_tail = long_log(x)
    y_head, y_tail = split(y)
    rough = y * with_log_limits(x, log_head)
    in_range = abs(rough) < 128
    tail = y_tail.fma(log_head, y * log_tail)
    return exp_of_sum(in_range.select(y_head * log_head, rough), in_range.select(tail, 0))


def _is_whole(x: Value) -> Value:
    return truncate(x).equals(x)


def cbrt(x: Value) -> Value:
    """An estimate, then one step of Newton's method."""
    size = abs(x)
    root = exp(log(size) * (1 / 3))
    root = (size / (root * root) - root).fma(1 / 3, root)
    return ((size > 0) & is_finite(x)).select(copy_sign(root, x), x)
