"""Float arithmetic that has one right answer, for f32 and f64."""

import math
from functools import reduce

import numpy as np

from xpuc.compiler.codegen.math import integers
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.format.spirv import Op, assemble, instructions

_FDIM, _NATIVE_DIVIDE = 24, 82
"""Their numbers in the extended instruction set OpenCL.std."""


def maximum(a: Value, b: Value) -> Value:
    """NaN if either is. The inner choice is one x86 instruction, and the outer folds if `b` is constant."""
    return b.is_nan().select(b, (a < b).select(b, a))


def minimum(a: Value, b: Value) -> Value:
    return b.is_nan().select(b, (a > b).select(b, a))


def maximum_number(a: Value, b: Value) -> Value:
    """NaN only if both are."""
    return a.is_nan().select(b, (a < b).select(b, a))


def minimum_number(a: Value, b: Value) -> Value:
    return a.is_nan().select(b, (a > b).select(b, a))


def clamp(x: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(x, low), high)


def is_infinite(x: Value) -> Value:
    return abs(x).equals(math.inf)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def is_normal(x: Value) -> Value:
    return is_finite(x) & (abs(x) >= float(np.finfo(f"float{x.type.bits}").smallest_normal))


def is_emulated(x: Value) -> bool:
    return x.k.types.emulates(x.type)


def bits_of(x: Value) -> Value:
    return x.bitcast(f"i{x.type.bits}")


def copy_sign(magnitude: Value, sign: Value) -> Value:
    if sign.k.target.flavour == "kernel" or is_emulated(sign):
        return magnitude.apply("CL.copysign", sign)
    # The usual masks, when a select follows them, are miscompiled by lavapipe 22 on AVX-512.
    size = abs(magnitude)
    return (bits_of(sign) < 0).select(-size, size)


def floor(x: Value) -> Value:
    return x.extended("floor", "Floor")


def ceil(x: Value) -> Value:
    return x.extended("ceil", "Ceil")


def truncate(x: Value) -> Value:
    return copy_sign(floor(abs(x)), x) if _has_only_floor(x) else x.extended("trunc", "Trunc")


def round_to_even(x: Value) -> Value:
    if not _has_only_floor(x):
        return x.extended("rint", "RoundEven")
    whole = floor(abs(x))
    rest, is_odd = abs(x) - whole, whole > floor(whole * 0.5) * 2
    return copy_sign(((rest > 0.5) | (rest.equals(0.5) & is_odd)).select(whole + 1, whole), x)


def _has_only_floor(x: Value) -> bool:
    """Without AVX-512, lavapipe 22 gets `Trunc` and `RoundEven` of an f64 wrong."""
    return x.k.target.flavour == "shader" and x.k.target.fp64 and x.type.bits == 64


def round_away(x: Value) -> Value:
    """To nearest, ties away from zero. GLSL's `Round` may break ties either way."""
    whole = truncate(x)
    return (abs(x - whole) >= 0.5).select(whole + copy_sign(x.like(1), x), whole)


def sqrt(x: Value) -> Value:
    return x.extended("sqrt", "Sqrt")


def reciprocal_sqrt(x: Value) -> Value:
    """A CPU's built-in has other bits in a vector than alone, so a row's would depend on its place."""
    if x.k.target.family == "cpu" and x.type.element == "f32":
        return x.like(1) / sqrt(x)
    return x.extended("rsqrt", "InverseSqrt")


def split(x: Value) -> tuple[Value, Value]:
    """An f32 as a sum of two parts of 12 bits each. Products of such parts are exact, fused or not."""
    head = (bits_of(x) & -(2**12)).bitcast("f32")
    return head, x - head


def divide_roughly(a: Value, b: Value) -> Value:
    """Within a few ulp, for a divisor that is itself approximate.

    Intel's GPU compiler is told to round every division correctly, which takes some 25 instructions on dg2.
    """
    k = a.k
    if (k.target.flavour, k.target.family, a.type.element) != ("kernel", "gpu", "f32"):
        return a / b
    k.divides_natively = True
    inverse = b.like(1).apply("CL.fdim", b)
    # OpenCL promises no accuracy, and Intel's CPU runtime gives 12 bits. A Newton step doubles them.
    # For a divisor of 0 or infinity the error is NaN, which `fmin` drops.
    error = inverse.fma(-b, 1).apply("CL.fmin", 1)
    return a * inverse.fma(error, inverse)


def with_native_division(spirv: bytes) -> bytes:
    """MLIR has no op for OpenCL's `native_divide`, so `fdim` stands for it until the module is serialized."""
    body = list(instructions(spirv))
    for opcode, operands in body:
        if opcode == Op.ExtInst and operands[3] == _FDIM:
            operands[3] = _NATIVE_DIVIDE
    return assemble(spirv, body)


def divide(a: Value, b: Value) -> Value:
    """Vulkan lets an f32 quotient be 2.5 ulp off, so `floor(21 / 7)` could be 2. The residual mends that."""
    quotient = a / b
    if a.k.target.flavour == "kernel" or a.type.element != "f32":
        return quotient
    residual, divisor_parts = a, split(b)
    for part in split(-quotient):
        for divisor_part in divisor_parts:
            residual = part.fma(divisor_part, residual)
    # It is often zero, and NVIDIA's division takes a slow path for that.
    correction = residual * (1 / b)
    # Parts of the residual are lost to underflow where any of the three numbers is tiny.
    usable = (abs(a) > 2.0**-78) & (abs(b) > 2.0**-102) & (abs(correction) < abs(quotient) * 2.0**-20)
    return usable.select(quotient + correction, quotient)


def remainder(a: Value, b: Value) -> Value:
    """C's `fmod`, which is exact. Vulkan's `OpFRem` is only as good as `a - b * trunc(a / b)`."""
    if a.k.target.flavour == "kernel" and not is_emulated(a):
        return a.apply("CL.fmod", b)
    a, b = a.align(b)
    info = np.finfo(f"float{a.type.bits}")
    (top, top_exponent), (bottom, exponent) = _unpack(a, info.nmant), _unpack(b, info.nmant)
    distance = integers.maximum(top_exponent - exponent, exponent.like(0))
    rest = _shifted_remainder(top, distance, bottom, info.nexp, room=63 - info.nmant)
    unit = (exponent << info.nmant).to(f"i{a.type.bits}").bitcast(a.type.element)
    result = copy_sign(rest.to(a.type.element) * float(info.eps) * unit, a)
    defined = is_finite(a) & (abs(b) > 0)
    return defined.select((top_exponent < exponent).select(a, result), math.nan)


def _unpack(x: Value, fraction_bits: int) -> tuple[Value, Value]:
    """The significand and the biased exponent, each as an i64."""
    bits = (bits_of(x) & 2 ** (x.type.bits - 1) - 1).to("i64")
    exponent = integers.maximum(bits >> fraction_bits, bits.like(1))
    return bits - (exponent - 1 << fraction_bits), exponent


def _shifted_remainder(top: Value, distance: Value, bottom: Value, exponent_bits: int, room: int) -> Value:
    """`(top << distance) % bottom` by long division, `room` bits at a time. `distance` fits an exponent."""
    k = top.k
    farthest = reduce(integers.maximum, map(distance.lane, range(distance.type.lanes)))
    divisor = bottom.equals(0).select(1, bottom)
    rest, left = Variable(top), Variable(distance)
    with k.loop(k.bind(farthest.to("i32") / room + 1, 2**exponent_bits // room + 1)):
        step = integers.minimum(left.get(), distance.like(room))
        rest.set((rest.get() << step).apply("UMod", divisor))
        left.set(left.get() - step)
    return rest.get()
