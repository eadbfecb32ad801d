"""The error functions of an f64."""

from fractions import Fraction

from xpuc.compiler.codegen.math.softfloat.constants import SQRT_PI
from xpuc.compiler.codegen.math.softfloat.exponential import exp
from xpuc.compiler.codegen.math.softfloat.wide import Wide, taylor
from xpuc.compiler.codegen.math.softfloat.words import TOP

# erf(x) = x P(x**2) for |x| < 1, by Taylor's series.
_ERF = [each / (2 * power + 1) * 2 / SQRT_PI for power, each in enumerate(taylor(range(19), -1))]

# erfc(x) = exp(-x**2) P((x - 4) / (x + 4)) * 4 / (x + 4) for x from 1 to 28, as fixed numbers. P takes the
# true values at the 20 Chebyshev nodes of [-0.6, 0.75], and is within 3e-18.
ERFC_COEFFICIENTS = (
    2527193933046524026, -2251768060107668855, 1782897880781494238, -1247124025940133575, 762891820995428398,
    -401241903158338347, 176123782195492615, -60805203211977044, 14093440698824395, -647846294822075,
    -1049279392288035, 407697554519204, -8383866135004, -43469286530512, 10823270566557,
    3231892587051, -1931656565890, -103069126575, 241581389360, -38839119733,
)  # fmt: skip

_VANISHES = 28
"""From here on `erfc` rounds to zero."""


def erf(x: Wide) -> Wide:
    return _near_zero(x).where(x.is_smaller(1), (1 - _tail(x)).with_sign(x.negative))


def erfc(x: Wide) -> Wide:
    tail = _tail(x)
    return (1 - _near_zero(x)).where(x.is_smaller(1), (2 - tail).where(x.negative, tail))


def _near_zero(x: Wide) -> Wide:
    return x * (x * x).polynomial(_ERF)


def _tail(x: Wide) -> Wide:
    """`erfc(abs(x))`, where that is at least 1 from zero."""
    x = abs(x).where(x.is_smaller(_VANISHES), _VANISHES)
    inverse = x.like(4) / (x + 4)
    fit = (1 - inverse.scaled(1)).polynomial([Fraction(each, TOP) for each in ERFC_COEFFICIENTS])
    return exp(-(x * x)) * fit * inverse
