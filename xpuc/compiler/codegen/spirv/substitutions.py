"""Builders that replace what a target lacks or its drivers get wrong, so that no schedule needs to know."""

from torch_mlir import ir

from xpuc.compiler.codegen.math import integers, softfloat
from xpuc.compiler.codegen.spirv.builder import KernelBuilder, Value, Variable, vector
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.targets.profiles import Target

_BOOL_COMPARISONS = {"LogicalNot": "IEqual", "LogicalEqual": "IEqual", "LogicalNotEqual": "INotEqual"}
_IDIOM_OPS = {"Select", "IAdd", "ISub", "IMul", "SNegate", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}


def builder_for(target: Target) -> type[KernelBuilder]:
    if target.flavour == "shader":
        return _ShaderBuilder
    return _IntelGpuBuilder if target.family == "gpu" else _Builder


class _Builder(KernelBuilder):
    """Emulates float64 where the target lacks it."""

    def value(self, name: str, type: Type, *operands: Value, **attributes: ir.Attribute) -> Value:
        if softfloat.replaces(self, name, type, operands):
            return softfloat.instruction(name, type, operands)
        return super().value(name, type, *operands, **attributes)


class _IntelGpuBuilder(_Builder):
    """Compares bools as integers: Intel's 22.43 ends the process on a negation, or on comparing vectors.

    Negates a float by multiplying, which is the same to a GPU. These kernels also run on Intel's CPU runtime,
    which mistakes a negation before a barrier: see `xpuc.runtime.drivers.opencl.device`.

    Computes vectors of integers lane by lane, as the GPU does anyway. Intel's 26.27 turns idioms such as an
    absolute value or a saturating sum into LLVM's intrinsics, then computes only the first lane, or crashes.
    """

    def value(self, name: str, type: Type, *operands: Value, **attributes: ir.Attribute) -> Value:
        if name in _BOOL_COMPARISONS:
            left, *others = (each.to("i32") for each in operands)
            right = others[0] if others else left.like(0)
            return super().value(_BOOL_COMPARISONS[name], type, left, right)
        if name == "FNegate" and not self.types.emulates(type):
            return operands[0] * -1
        if type.lanes > 1 and not type.is_float and name in _IDIOM_OPS:
            lanes = [[each.lane(lane) for each in operands] for lane in range(type.lanes)]
            return vector([self.value(name, type.with_lanes(1), *each) for each in lanes])
        return super().value(name, type, *operands, **attributes)


class _ShaderBuilder(_Builder):
    """Divides 64-bit integers itself: NVIDIA's 580 mixes up the results of neighbouring divisions."""

    def second_constant(self, number: int) -> Value:
        """NVIDIA's driver would take two instructions. It cannot know that every grid is one group high."""
        return self.once(("second", number), lambda: self.builtin("WorkgroupId", 1) + number)

    def value(self, name: str, type: Type, *operands: Value, **attributes: ir.Attribute) -> Value:
        if type.element != "i64" or name not in ("UDiv", "UMod", "SDiv"):
            return super().value(name, type, *operands, **attributes)
        a, b = operands
        if name == "SDiv":
            magnitude = _long_divide(integers.absolute(a), integers.absolute(b))
            return ((a ^ b) < 0).select(-magnitude, magnitude)
        return _long_divide(a, b) if name == "UDiv" else a - _long_divide(a, b) * b


def _long_divide(a: Value, b: Value) -> Value:
    """Unsigned. Operands of 32 bits, as most are, take one instruction, and others a step for each bit."""
    k = a.k
    quotient = Variable(integers.unsigned_divide(a.to("i32"), b.to("i32")).to("i64", unsigned=True))
    with k.when(~(a | b).shift_in_zeros(32).equals(0).all()):
        # The dividend's bits leave at the top as the quotient's come in at the bottom.
        quotient.set(a)
        rest = Variable(a.like(0))
        with k.loop(64):
            bits, before = quotient.get(), rest.get()
            widened = before << 1 | bits.shift_in_zeros(63)
            fits = (before < 0) | widened.apply("UGreaterThanEqual", b, element="i1")
            rest.set(fits.select(widened - b, widened))
            quotient.set(bits << 1 | fits.to("i64"))
    return quotient.get()
