"""Mathematical constants as fractions, good to the 1,200 bits that reducing the largest angle takes."""

import math
from fractions import Fraction

_BITS = 1300


def _arctangent_series(inverse: int, sign: int) -> Fraction:
    """`atan(1 / inverse)` if `sign` is -1, and `atanh(1 / inverse)` if it is 1."""
    total, power, degree = 0, (1 << _BITS) // inverse, 1
    while power:
        total += sign ** (degree // 2) * (power // degree)
        power, degree = power // inverse**2, degree + 2
    return Fraction(total, 1 << _BITS)


PI = 16 * _arctangent_series(5, -1) - 4 * _arctangent_series(239, -1)
SQRT_PI = Fraction(math.isqrt(math.floor(PI * 4**_BITS)), 1 << _BITS)
LN2 = 2 * _arctangent_series(3, 1)
LN10 = 3 * LN2 + 2 * _arctangent_series(9, 1)
