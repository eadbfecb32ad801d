"""What the approximations share.

Coefficients start with the constant term. Each set is a minimax fit of the function's relative error, and
its comment gives the interval and that error before f32 arithmetic adds its own.
"""

import math
from collections.abc import Sequence

from xpuc.compiler.codegen.spirv.builder import Value

LN2 = math.log(2)
LN2_HEAD = round(LN2 * 2**15) / 2**15
"""Short enough that its product with any f32's exponent is exact."""
LN2_TAIL = LN2 - LN2_HEAD


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def odd_series(x: Value, coefficients: Sequence[float]) -> Value:
    """`x + x**3 * P(x**2)`."""
    square = x * x
    return (square * polynomial(square, coefficients)).fma(x, x)


def at_most(x: Value, limit: float) -> Value:
    """A NaN stays one."""
    return (x > limit).select(limit, x)


def at_least(x: Value, limit: float) -> Value:
    return (x < limit).select(limit, x)
