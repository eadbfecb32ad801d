"""Values in a kernel, with Python's operators. A scalar that meets a vector is spread over its lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from torch_mlir import ir

from xpuc.compiler.codegen.types import Type

if TYPE_CHECKING:
    from xpuc.compiler.codegen.builder import KernelBuilder

Operand: TypeAlias = "Value | float"

_ROUNDING_OPS = {"FAdd", "FSub", "FMul", "FDiv", "GL.Fma"}
"""A shader compiler may regroup these as if they were exact, unless each is marked. Only `fma` fuses."""


class Value:
    """Integers are signed and comparisons of floats are ordered, unless a method says otherwise."""

    def __init__(self, k: KernelBuilder, handle: ir.Value, type: Type) -> None:
        self.k, self.handle, self.type = k, handle, type

    def apply(self, op: str, *others: Operand, element: str | None = None) -> Value:
        """The `spirv` dialect's `op` on this and `others`. The result has this element type by default."""
        operands = self.align(*others)
        type = operands[0].type
        marked = op in _ROUNDING_OPS and self.k.target.flavour == "shader"
        attributes = {"no_contraction": ir.UnitAttr.get()} if marked else {}
        return self.k.value(op, type.with_element(element) if element else type, *operands, **attributes)

    def extended(self, opencl: str, glsl: str, *others: Operand) -> Value:
        """An instruction of the flavour's extended set, given its name in each."""
        return self.apply(f"CL.{opencl}" if self.k.target.flavour == "kernel" else f"GL.{glsl}", *others)

    def align(self, *others: Operand) -> list[Value]:
        """This value and `others` at one width. Numbers take this value's element type."""
        lanes = max(each.type.lanes for each in (self, *others) if isinstance(each, Value))
        type = self.type.with_lanes(lanes)
        return [
            each.spread(lanes) if isinstance(each, Value) else self.k.constant(each, type)
            for each in (self, *others)
        ]

    def like(self, number: float) -> Value:
        return self.k.constant(number, self.type)

    def _arithmetic(
        self, float_op: str, integer_op: str, other: Operand, element: str | None = None
    ) -> Value:
        return self.apply(float_op if self.type.is_float else integer_op, other, element=element)

    def _order(self, relation: str, other: Operand) -> Value:
        if self.type.element == "i64" and self.k.target.flavour == "shader":
            # Mesa 22 gets a signed comparison of a widened int32 with a constant wrong.
            left, right = (each ^ -(2**63) for each in self.align(other))
            return left.apply(f"U{relation}", right, element="i1")
        return self._arithmetic(f"FOrd{relation}", f"S{relation}", other, "i1")

    def _bitwise(self, logical_op: str, integer_op: str, *others: Operand) -> Value:
        return self.apply(logical_op if self.type.bits == 1 else integer_op, *others)

    def __add__(self, other: Operand) -> Value:
        return self._arithmetic("FAdd", "IAdd", other)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("FSub", "ISub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._arithmetic("FMul", "IMul", other)

    def __truediv__(self, other: Operand) -> Value:
        """Of integers: rounds towards zero."""
        return self._arithmetic("FDiv", "SDiv", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.apply("FNegate" if self.type.is_float else "SNegate")

    def __abs__(self) -> Value:
        """Of a float."""
        return self.extended("fabs", "FAbs")

    def __and__(self, other: Operand) -> Value:
        return self._bitwise("LogicalAnd", "BitwiseAnd", other)

    def __or__(self, other: Operand) -> Value:
        return self._bitwise("LogicalOr", "BitwiseOr", other)

    def __xor__(self, other: Operand) -> Value:
        return self._bitwise("LogicalNotEqual", "BitwiseXor", other)

    def __invert__(self) -> Value:
        return self._bitwise("LogicalNot", "Not")

    def __lshift__(self, other: Operand) -> Value:
        return self.apply("ShiftLeftLogical", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.apply("ShiftRightArithmetic", other)

    def shift_in_zeros(self, count: Operand) -> Value:
        """`>>` of an unsigned integer."""
        return self.apply("ShiftRightLogical", count)

    def __lt__(self, other: Operand) -> Value:
        return self._order("LessThan", other)

    def __le__(self, other: Operand) -> Value:
        return self._order("LessThanEqual", other)

    def __gt__(self, other: Operand) -> Value:
        return self._order("GreaterThan", other)

    def __ge__(self, other: Operand) -> Value:
        return self._order("GreaterThanEqual", other)

    def equals(self, other: Operand) -> Value:
        return self._arithmetic("FOrdEqual", "LogicalEqual" if self.type.bits == 1 else "IEqual", other, "i1")

    def is_nan(self) -> Value:
        return self.apply("IsNan", element="i1")

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`."""
        return self.extended("fma", "Fma", factor, addend)

    def select(self, yes: Operand, no: Operand) -> Value:
        """`yes` where this holds and `no` elsewhere. One of the two must be a value."""
        if isinstance(yes, Value):
            first, second, condition = yes.align(no, self)
        else:
            assert isinstance(no, Value)
            second, first, condition = no.align(yes, self)
        return self.k.value("Select", first.type, condition, first, second)

    def all(self) -> Value:
        return self if self.type.lanes == 1 else self.k.value("All", self.type.with_lanes(1), self)

    def spread(self, lanes: int) -> Value:
        return self if self.type.lanes == lanes else vector([self] * lanes)

    def lane(self, lane: int) -> Value:
        if self.type.lanes == 1:
            return self
        indices = ir.ArrayAttr.get([self.k.integer(lane)])
        return self.k.value("CompositeExtract", self.type.with_lanes(1), self, indices=indices)

    def shuffle(self, lanes: Sequence[int]) -> Value:
        if len(lanes) == 1:
            return self.lane(lanes[0])
        components = ir.ArrayAttr.get([self.k.integer(lane) for lane in lanes])
        return self.k.value(
            "VectorShuffle", self.type.with_lanes(len(lanes)), self, self, components=components
        )

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All the lanes combined into one, pair by pair."""
        half = self.type.lanes // 2
        return (
            combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).fold(combine)
            if half
            else self
        )

    def bitcast(self, element: str) -> Value:
        type = self.type.with_element(element)
        if type.carrier == self.type.carrier:
            return Value(self.k, self.handle, type)
        return self.k.value("Bitcast", type, self)

    def reinterpret(self, element: str) -> Value:
        """The same bits as elements of another width. The first of two narrow ones is the low half."""
        type = Type(element, self.type.nbytes // Type(element).nbytes)
        return self.bitcast(element) if type.lanes == self.type.lanes else self.k.value("Bitcast", type, self)

    def to(self, element: str, *, unsigned: bool = False) -> Value:
        """Convert by value. `unsigned` describes the integer side; a bool is 0 or 1."""
        source, target = self.type, self.type.with_element(element)
        if source == target:
            return self
        if source.bits == 1:
            return self.select(self.k.constant(1, target), 0)
        if source.element == "bf16":
            widened = self.bitcast("i16").to("i32", unsigned=True) << 16
            return widened.bitcast("f32").to(element, unsigned=unsigned)
        if element == "bf16":
            return _round_to_bfloat16(self.to("f32", unsigned=unsigned))
        if element == "i1":
            return ~self.equals(0)
        if "f16" in (source.element, element) and "f32" not in (source.element, element):
            return self.to("f32", unsigned=unsigned).to(element, unsigned=unsigned)
        sign = "U" if unsigned else "S"
        if source.is_float:
            op = "FConvert" if target.is_float else f"ConvertFTo{sign}"
        else:
            op = f"Convert{sign}ToF" if target.is_float else f"{sign}Convert"
        return self.k.value(op, target, self)


def vector(lanes: Sequence[Value]) -> Value:
    first = lanes[0]
    return (
        first.k.value("CompositeConstruct", first.type.with_lanes(len(lanes)), *lanes) if lanes[1:] else first
    )


def _round_to_bfloat16(value: Value) -> Value:
    """To nearest, ties to even. Rounding a NaN's bits could carry it into an infinity."""
    bits = value.bitcast("i32")
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return value.is_nan().select(0x7FC0, rounded).to("i16").bitcast("bf16")
