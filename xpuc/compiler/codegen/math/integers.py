"""Integer arithmetic that SPIR-V lacks, or leaves undefined for some operands.

MLIR leaves division by zero undefined and a CPU traps on it, so here the quotient is the dividend.
"""

from xpuc.compiler.codegen.spirv.builder import Value, Variable


def maximum(a: Value, b: Value) -> Value:
    return (a > b).select(a, b)


def minimum(a: Value, b: Value) -> Value:
    return (a < b).select(a, b)


def unsigned_maximum(a: Value, b: Value) -> Value:
    return below(b, a).select(a, b)


def unsigned_minimum(a: Value, b: Value) -> Value:
    return below(a, b).select(a, b)


def below(a: Value, b: Value | int) -> Value:
    """Less, as unsigned numbers."""
    return a.apply("ULessThan", b, element="i1")


def absolute(a: Value) -> Value:
    return (a < 0).select(-a, a)


def divide(a: Value, b: Value) -> Value:
    """Towards zero. Dividing the least integer by -1 would trap too, while negating it wraps."""
    negates = b.equals(-1)
    return negates.select(-a, a / (negates | b.equals(0)).select(1, b))


def remainder(a: Value, b: Value) -> Value:
    """With the sign of `a`. Vulkan does not define `OpSRem` for negative operands."""
    return a - divide(a, b) * b


def floor_divide(a: Value, b: Value) -> Value:
    quotient, inexact = _divide_inexactly(a, b)
    return (inexact & ((a ^ b) < 0)).select(quotient - 1, quotient)


def ceil_divide(a: Value, b: Value) -> Value:
    quotient, inexact = _divide_inexactly(a, b)
    return (inexact & ((a ^ b) >= 0)).select(quotient + 1, quotient)


def _divide_inexactly(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient, and whether it was rounded."""
    quotient = divide(a, b)
    return quotient, ~(a.equals(quotient * b) | b.equals(0))


def unsigned_divide(a: Value, b: Value) -> Value:
    return a.apply("UDiv", b.equals(0).select(1, b))


def unsigned_remainder(a: Value, b: Value) -> Value:
    return a - unsigned_divide(a, b) * b


def unsigned_ceil_divide(a: Value, b: Value) -> Value:
    quotient = unsigned_divide(a, b)
    return (a.equals(quotient * b) | b.equals(0)).select(quotient, quotient + 1)


def shift_left(a: Value, count: Value) -> Value:
    return _fits(count).select(a << count, 0)


def shift_right(a: Value, count: Value) -> Value:
    return a >> _fits(count).select(count, a.type.bits - 1)


def unsigned_shift_right(a: Value, count: Value) -> Value:
    return _fits(count).select(a.shift_in_zeros(count), 0)


def _fits(count: Value) -> Value:
    """In PyTorch any other count shifts every bit out."""
    return below(count, count.like(count.type.bits))


def count_ones(a: Value) -> Value:
    """Vulkan counts the bits of 32-bit integers only."""
    count = a.to("i32", unsigned=True).apply("BitCount")
    if a.type.bits == 64:
        count += (a >> 32).to("i32").apply("BitCount")
    return count.to(a.type.element)


def count_leading_zeros(a: Value) -> Value:
    if a.type.bits == 1:
        return ~a
    for step in range(a.type.bits.bit_length() - 1):
        a |= a >> 2**step
    return count_ones(~a)


def count_trailing_zeros(a: Value) -> Value:
    return ~a if a.type.bits == 1 else count_ones(~a & (a - 1))


def power(base: Value, exponent: Value) -> Value:
    """By squaring. A negative exponent gives zero, unless the base is 1 or -1."""
    base, exponent = base.align(exponent)
    product, square, rest = Variable(base.like(1)), Variable(base), Variable(exponent)
    with base.k.loop(base.type.bits - 1):
        factor, bits = square.get(), rest.get()
        product.set(product.get() * (bits & 1).equals(0).select(1, factor))
        square.set(factor * factor)
        rest.set(bits >> 1)
    return ((exponent >= 0) | base.equals(1) | base.equals(-1)).select(product.get(), 0)
