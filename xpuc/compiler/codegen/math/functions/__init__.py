"""The transcendental functions, by their names in OpenCL.

OpenCL's built-ins are accurate, and the Kernel flavour calls them. GLSL's are missing, undefined on part of
their domain or good to a few digits, so the Shader flavour inlines the f32 functions of this package. Those
are within about 1e-6 of the true value, relatively, and do not count on `fma` being fused, which Vulkan does
not promise. Where there is no built-in for an f64, `softfloat` computes it.
"""

from collections.abc import Callable

from xpuc.compiler.codegen.math import softfloat
from xpuc.compiler.codegen.math.functions import exponential, logarithmic, powers, sigmoidal, trigonometric
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.targets.profiles import Target

_INLINE: dict[str, Callable[..., Value]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "log": logarithmic.log,
    "log2": logarithmic.log2,
    "log10": logarithmic.log10,
    "log1p": logarithmic.log1p,
    "asinh": logarithmic.asinh,
    "acosh": logarithmic.acosh,
    "atanh": logarithmic.atanh,
    "pow": powers.power,
    "cbrt": powers.cbrt,
    "tanh": sigmoidal.tanh,
    "erf": sigmoidal.erf,
    "erfc": sigmoidal.erfc,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
}

_FASTER_INLINE = {"cpu": {"exp", "erf", "tanh"}, "gpu": {"tanh"}}
"""Softmax and GELU spend their time in these. A call to the CPU runtime's library is slower, and the library
of Intel's GPUs would round its division correctly."""

NAMES = tuple(_INLINE)


def has_f64_library(target: Target) -> bool:
    """GLSL has no transcendental function of an f64."""
    return target.fp64 and target.flavour == "kernel"


def call(name: str, x: Value, *others: Value) -> Value:
    target = x.k.target
    if x.type.element == "f64" and not has_f64_library(target):
        return softfloat.function(name, x.align(*others))
    faster = name in _FASTER_INLINE[target.family] and x.type.element == "f32"
    if target.flavour == "shader" or faster:
        return _INLINE[name](*x.align(*others))
    return x.apply(f"CL.{name}", *others)
