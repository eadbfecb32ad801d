"""The transcendental functions on the bits of f64s, by their names in OpenCL."""

from collections.abc import Callable

from xpuc.compiler.codegen.math.integers import below
from xpuc.compiler.codegen.math.softfloat import exponential, gaussian, logarithmic, trigonometric
from xpuc.compiler.codegen.math.softfloat.binary64 import NAN, ONE, exceeds, is_finite, is_nan, is_negative
from xpuc.compiler.codegen.math.softfloat.wide import Wide
from xpuc.compiler.codegen.math.softfloat.words import TOP, has_top_bit
from xpuc.compiler.codegen.spirv.builder import Value


def _rounded(
    function: Callable[..., Wide], undefined: Callable[[Value], Value] = is_nan
) -> Callable[..., Value]:
    """`function` of bits. It gives NaN for a NaN, and wherever `undefined` holds of an operand."""

    def compute(*operands: Value) -> Value:
        result = function(*map(Wide.unpack, operands)).pack()
        for operand in operands:
            result = (is_nan(operand) | undefined(operand)).select(NAN, result)
        return result

    return compute


def _is_endless(x: Value) -> Value:
    return ~is_finite(x)


def _is_beyond_one(x: Value) -> Value:
    return exceeds(x, ONE)


def _is_below_one(x: Value) -> Value:
    return has_top_bit(x) | below(x, ONE)


def _is_below_minus_one(x: Value) -> Value:
    return below(x.like(TOP + ONE), x)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": _rounded(exponential.exp),
    "exp2": _rounded(exponential.exp2),
    "expm1": _rounded(exponential.expm1),
    "sinh": _rounded(exponential.sinh),
    "cosh": _rounded(exponential.cosh),
    "tanh": _rounded(exponential.tanh),
    "log": _rounded(logarithmic.log, is_negative),
    "log2": _rounded(logarithmic.log2, is_negative),
    "log10": _rounded(logarithmic.log10, is_negative),
    "log1p": _rounded(logarithmic.log1p, _is_below_minus_one),
    "asinh": _rounded(logarithmic.asinh),
    "acosh": _rounded(logarithmic.acosh, _is_below_one),
    "atanh": _rounded(logarithmic.atanh, _is_beyond_one),
    "cbrt": _rounded(logarithmic.cbrt),
    "pow": logarithmic.power,
    "erf": _rounded(gaussian.erf),
    "erfc": _rounded(gaussian.erfc),
    "sin": _rounded(trigonometric.sin, _is_endless),
    "cos": _rounded(trigonometric.cos, _is_endless),
    "tan": _rounded(trigonometric.tan, _is_endless),
    "asin": _rounded(trigonometric.asin, _is_beyond_one),
    "acos": _rounded(trigonometric.acos, _is_beyond_one),
    "atan": _rounded(trigonometric.atan),
    "atan2": _rounded(trigonometric.atan2),
}
