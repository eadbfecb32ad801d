"""The functions of an f32 that level off at both ends: tanh and the error functions."""

from collections.abc import Sequence

from xpuc.compiler.codegen.math.floats import copy_sign, divide_roughly, split
from xpuc.compiler.codegen.math.functions.exponential import exp_of_sum
from xpuc.compiler.codegen.math.functions.series import at_most, polynomial
from xpuc.compiler.codegen.spirv.builder import Value

# tanh(x) = x P(x**2) / Q(x**2) for |x| <= 9, within 3e-8.
_TANH_TOP = (1, 0.1338398, 0.0034989966, 2.0661271e-05, 1.3419833e-08)
_TANH_BOTTOM = (1, 0.467173, 0.025890209, 0.00032910393, 7.8047344e-07)
# erf(x) = x P(x**2) / Q(x**2) for |x| <= 3.9, within 6e-8.
_ERF_TOP = (1.1283792, 0.17504036, 0.049539182, 0.002963208, 0.00021671188)
_ERF_BOTTOM = (1, 0.48845991, 0.1067192, 0.013167266, 0.00090709055, 2.3197119e-05, -1.2138962e-07)
# erfc(x) = exp(-x**2) P((x - 2) / (x + 2)) / (x + 2) for x from 0 to 10.5, within 8e-8.
_ERFC = (
    1.0215827,
    -0.68716097,
    0.27946958,
    -0.036435362,
    -0.021483274,
    0.006438345,
    0.0029789282,
    -0.0007563987,
    -0.00046244805,
)


def tanh(x: Value) -> Value:
    return _saturating_ratio(x, _TANH_TOP, _TANH_BOTTOM, limit=9)


def erf(x: Value) -> Value:
    return _saturating_ratio(x, _ERF_TOP, _ERF_BOTTOM, limit=3.9)


def _saturating_ratio(x: Value, top: Sequence[float], bottom: Sequence[float], limit: float) -> Value:
    """An odd function that never passes 1, and is exactly 1 beyond `limit`: GELU multiplies what is left."""
    size, square = abs(x), x * x
    ratio = _quotient(size * polynomial(square, top), polynomial(square, bottom))
    return copy_sign((size > limit).select(1, at_most(ratio, 1)), x)


def _quotient(top: Value, bottom: Value) -> Value:
    """For a divisor from 1 up. NVIDIA's division branches for rare cases, so its lanes cannot overlap."""
    if top.k.target.flavour != "shader":
        return divide_roughly(top, bottom)
    root = bottom.apply("GL.InverseSqrt")
    inverse = root * root
    rough = top * inverse
    return rough.fma(-bottom, top).fma(inverse, rough)


def erfc(x: Value) -> Value:
    size = at_most(abs(x), 10.5)
    head, tail = split(size)
    gaussian = exp_of_sum(-head * head, -tail * (size + head))
    reciprocal = 1 / (size + 2)
    result = polynomial((size - 2) * reciprocal, _ERFC) * reciprocal * gaussian
    return x.equals(0).select(1, (x < 0).select(2 - result, result))
