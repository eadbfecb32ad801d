"""A thin, typed builder of `spirv` dialect ops, in which the schedules are written.

Data are `Value`s. Indices are `Expr`s, which stay symbolic until an address or a condition needs them, and
are 32 bits wide.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
from torch_mlir import ir

from xpuc.compiler.codegen.spirv.bounds import OWN_PREFIX, bound
from xpuc.compiler.codegen.spirv.types import BOOL, I32, Type, TypeTable
from xpuc.ir.expr import (
    ZERO,
    Atom,
    Expr,
    Index,
    Monomial,
    is_nonnegative,
    maximum,
    variable,
)
from xpuc.targets.profiles import Target

T = TypeVar("T")


class KernelBuilder:
    """Appends to the body of one `spirv.func`, inside the `spirv.module` whose block is `globals_`."""

    def __init__(self, target: Target, globals_: ir.Block, entry: ir.Block, types: TypeTable) -> None:
        self.target, self.types = target, types
        self.interface: list[tuple[str, str]] = []
        """The name and storage class of each global variable."""
        self.imports: set[str] = set()
        self.capabilities: set[str] = set()
        """Those that only some instructions need."""
        self.most_lanes = 4 if target.flavour == "shader" else 16
        self.divides_natively = False
        self.local_memory = 0
        self.uses_matrices = False
        self.iterations = ZERO
        """In a shader, the most that a work-item's loops take in all, with one for leaving each."""
        self._globals, self._entry = globals_, entry
        self._cursor = ir.InsertionPoint(entry)
        self._scope: ChainMap[object, Any] = ChainMap()
        self._hoisting: _Preheader | None = None
        self._constants: dict[object, Value] = {}
        self._variables: dict[Atom, Value] = {}
        self._functions: dict[str, tuple[Type, Expr]] = {}
        """The type of each one's result, and its iterations."""
        # Intel's CPU runtime follows every path through a loop's operands, which takes for ever once long
        # functions are inlined there. Its GPU compiler is quicker with calls too.
        self._callee_control = "DontInline" if target.flavour == "kernel" else "None"

    # Ops and constants

    def op(
        self,
        name: str,
        result: ir.Type | None,
        *operands: ir.Value,
        at: ir.InsertionPoint | None = None,
        successors: Sequence[ir.Block] = (),
        regions: int = 0,
        **attributes: ir.Attribute,
    ) -> ir.Operation:
        results = [] if result is None else [result]
        return ir.Operation.create(
            f"spirv.{name}", results, operands, attributes, successors, regions, ip=at or self._cursor
        )

    def value(self, name: str, type: Type, *operands: Value, **attributes: ir.Attribute) -> Value:
        handles = [operand.handle for operand in operands]
        return Value(self, self.op(name, self.types.value(type), *handles, **attributes).result, type)

    def integer(self, number: int) -> ir.Attribute:
        return ir.IntegerAttr.get(self.types.value(I32), number)

    def constant(self, number: float | tuple[float, ...], type: Type) -> Value:
        """`number` in every lane, or one number for each."""
        key = (repr(number), type)  # The text tells 0.0 from -0.0, and a NaN equals itself in it.
        if key not in self._constants:
            numbers = number if isinstance(number, tuple) else (number,) * type.lanes
            lanes = [self._scalar_attribute(each, type.with_lanes(1)) for each in numbers]
            result = self.types.value(type)
            value = lanes[0] if type.lanes == 1 else ir.DenseElementsAttr.get(lanes, result)
            self._constants[key] = Value(self, self.declare("Constant", result, value=value), type)
        return self._constants[key]

    def second_constant(self, number: int) -> Value:
        """An int32 for an instruction that has another constant."""
        return self.constant(number, I32)

    def _scalar_attribute(self, number: float, type: Type) -> ir.Attribute:
        if type.element == "bf16":
            number = int(np.array(number, ml_dtypes.bfloat16).view(np.int16))
        elif self.types.emulates(type):
            number = int(np.array(number, np.float64).view(np.int64))
        elif type.is_float:
            return ir.FloatAttr.get(self.types.value(type), float(number))
        elif type == BOOL:
            return ir.BoolAttr.get(bool(number))
        half = 2 ** (type.bits - 1)
        return ir.IntegerAttr.get(self.types.value(type), (int(number) + half) % (2 * half) - half)

    def declare(self, name: str, result: ir.Type, **attributes: ir.Attribute) -> ir.Value:
        """An op at the start of the function, where SPIR-V wants variables and all code can see constants."""
        return self.op(name, result, at=ir.InsertionPoint.at_block_begin(self._entry), **attributes).result

    def declare_private(self, pointer: ir.Type) -> ir.Value:
        return self.declare("Variable", pointer, storage_class=enum("storage_class", "Function"))

    def declare_global(self, pointer: ir.Type, storage: str, **attributes: ir.Attribute) -> ir.Value:
        name = f"global{len(self.interface)}"
        self.interface.append((name, storage))
        self.op(
            "GlobalVariable",
            None,
            at=ir.InsertionPoint.at_block_begin(self._globals),
            sym_name=ir.StringAttr.get(name),
            type=ir.TypeAttr.get(pointer),
            **attributes,
        )
        return self.declare("mlir.addressof", pointer, variable=ir.FlatSymbolRefAttr.get(name))

    def once(self, key: object, make: Callable[[], T]) -> T:
        """What `make` gave for `key` in this block or one around it, or else what it gives now."""
        if key not in self._scope:
            self._scope[key] = make()
        result: T = self._scope[key]
        return result

    def once_in_kernel(self, key: object, make: Callable[[], T]) -> T:
        """As `once`, for a declaration, which all of the kernel can see."""
        declared = self._scope.maps[-1]
        if key not in declared:
            declared[key] = make()
        result: T = declared[key]
        return result

    def call(self, name: str, body: Callable[..., Value], *arguments: Value) -> Value:
        """Call the module's function `name`. The first call defines it, as what `body` gives."""
        if name not in self._functions:
            self._functions[name] = self._define_function(name, body, [each.type for each in arguments])
        result, iterations = self._functions[name]
        self.iterations += iterations
        return self.value("FunctionCall", result, *arguments, callee=ir.FlatSymbolRefAttr.get(name))

    def call_imported(self, name: str, result: ir.Type | None, *arguments: ir.Value) -> ir.Operation:
        """Call a function that the driver provides, by its mangled name."""
        if name not in self.imports:
            self.imports.add(name)
            signature = ir.FunctionType.get([each.type for each in arguments], [result] if result else [])
            linkage = f'#spirv.linkage_attributes<linkage_name = "{name}", linkage_type = <Import>>'
            self.op(
                "func",
                None,
                at=ir.InsertionPoint.at_block_begin(self._globals),
                regions=1,
                sym_name=ir.StringAttr.get(name),
                function_type=ir.TypeAttr.get(signature),
                function_control=enum("function_control", "None"),
                linkage_attributes=ir.Attribute.parse(linkage),
            )
        return self.op("FunctionCall", result, *arguments, callee=ir.FlatSymbolRefAttr.get(name))

    def _define_function(
        self, name: str, body: Callable[..., Value], parameters: Sequence[Type]
    ) -> tuple[Type, Expr]:
        function = self.op(
            "func",
            None,
            at=ir.InsertionPoint(self._entry.owner),
            regions=1,
            sym_name=ir.StringAttr.get(name),
            function_control=enum("function_control", self._callee_control),
        )
        inputs = [self.types.value(each) for each in parameters]
        entry = function.regions[0].blocks.append(*inputs)
        inner = type(self)(self.target, self._globals, entry, self.types)
        inner._functions, inner._callee_control = self._functions, "None"
        result = body(*(Value(inner, *pair) for pair in zip(entry.arguments, parameters, strict=True)))
        inner.op("ReturnValue", None, result.handle)
        signature = ir.FunctionType.get(inputs, [result.handle.type])
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
        return result.type, inner.iterations

    # Indices

    def bind(self, value: Value, upper: Expr | int | None) -> Expr:
        """An index that stands for the int32 `value`, which lies from 0 to `upper` inclusive."""
        return self.define(variable(f"{OWN_PREFIX}{len(self._variables)}", 0, upper), value)

    def define(self, index: Expr, value: Value) -> Expr:
        self._variables.update(dict.fromkeys(index.variables, value))
        return index

    def lane(self, lanes: int) -> Expr:
        """The index that is 0, 1, 2 ... across a vector. Whatever depends on it is computed as a vector."""
        if lanes == 1:
            return ZERO
        numbers = self.constant(tuple(range(lanes)), I32.with_lanes(lanes))
        return self.define(variable(f"{OWN_PREFIX}lane{lanes}", 0, lanes - 1), numbers)

    def can_compute(self, index: Index) -> bool:
        return all(each in self._variables for at in index for each in at.variables)

    def lanes_of(self, index: Expr | Atom) -> int:
        return max((self._variables[each].type.lanes for each in index.variables), default=1)

    def index(self, index: Expr | int) -> Value:
        index = Expr.of(index)
        if index.constant is not None:
            return self.constant(index.constant, I32)
        return self.once(index, lambda: self._sum_terms(index))

    def _sum_terms(self, index: Expr) -> Value:
        if index.offset:
            return self.index(index - index.offset) + index.offset
        if (before := self._hoisting) and any(map(before.covers, index.terms)):
            fixed = Expr({term: factor for term, factor in index.terms.items() if before.covers(term)})
            with self._at(before.cursor, before.scope, None):
                value = self.index(fixed)
            return value if fixed == index else self.index(index - fixed) + value
        # Scalar terms go first, so that their sum is spread over the lanes only once.
        terms = sorted(index.ordered_terms(), key=lambda term: max(map(self.lanes_of, term[0])))
        (atom, *others), factor = terms[-1]
        if len(terms) > 1:
            return self.index(Expr(dict(terms[:-1]))) + self.index(Expr(dict(terms[-1:])))
        if others or factor != 1:
            return self.index(Expr({(atom,): 1})) * self.index(Expr({tuple(others): factor}))
        if atom.kind == "variable":
            return self._variables[atom]
        if atom.kind == "//":
            return self._floor_divide(*atom.operands)
        left, right = map(self.index, atom.operands)
        return (left < right if atom.kind == "min" else left > right).select(left, right)

    def _floor_divide(self, dividend: Expr, divisor: Expr) -> Value:
        top = self.index(dividend)
        if divisor.constant is not None and divisor.constant.bit_count() == 1:
            # Rounding a large size up can carry it into the sign bit.
            bits = divisor.constant.bit_length() - 1
            return top.shift_in_zeros(bits) if is_nonnegative(dividend) else top >> bits
        bottom = self.index(maximum(divisor, 1))
        if is_nonnegative(dividend):
            return top.apply("UDiv", bottom)
        sign = top >> 31
        return (top ^ sign).apply("UDiv", bottom) ^ sign

    def holds(self, conditions: Sequence[Expr]) -> Value | None:
        """Whether every one of `conditions` is at least zero, or None if that is certain."""
        tests, left = [], [each for each in conditions if not is_nonnegative(each)]
        while left:
            first = left.pop(0)
            last = next((each for each in left if ((first + each).constant or 0) > 0), None)
            if last is None:
                tests.append(self.index(first - first.offset) >= -first.offset)
            else:
                # Without its sign, a negative index is above any bound.
                left.remove(last)
                tests.append(self.index(first).apply("ULessThanEqual", (first + last).offset, element="i1"))
        return reduce(and_, tests) if tests else None

    # Control flow

    @contextmanager
    def when(self, condition: Value | None, *, returns: bool = False) -> Iterator[None]:
        """Code that runs if `condition` holds. None always does."""
        if condition is None:
            yield
            return
        control = enum("selection_control", "None")
        region = self.op("mlir.selection", None, regions=1, selection_control=control).regions[0]
        header, body, merge = (region.blocks.append() for _ in range(3))
        with self._inside(header):
            self._branch_if(condition, body, merge)
        with self._inside(body):
            yield
            self.op("Return" if returns else "Branch", None, successors=[] if returns else [merge])
        self.op("mlir.merge", None, at=ir.InsertionPoint(merge))

    def return_if(self, condition: Value) -> None:
        """Before a barrier, all of a work-group must agree."""
        with self.when(condition, returns=True):
            pass

    def below(self, index: Expr, limit: Expr | int) -> Value | None:
        return self.holds([limit - index - 1])

    @contextmanager
    def loop(self, count: Expr | int, *, is_tight: bool = False, is_rolled: bool = False) -> Iterator[Expr]:
        """Code that runs for each index below `count`. `Variable`s carry values through it and out.

        A tight loop does two things that Intel's GPU compiler does not. The terms of indices that it leaves
        unchanged are summed before it. And it tests at its end, or what is read afterwards would be copied at
        the start of each turn. A rolled loop asks the driver not to unroll it.
        """
        if count == 1:
            yield ZERO
            return
        limit = self.index(count)
        counter = Variable(self.constant(0, I32))
        with self.when(self.below(ZERO, count) if is_tight else None):
            control = enum("loop_control", "DontUnroll" if is_rolled else "None")
            region = self.op("mlir.loop", None, regions=1, loop_control=control).regions[0]
            entry, header, body, latch, merge = (region.blocks.append() for _ in range(5))
            self.op("Branch", None, at=ir.InsertionPoint(entry), successors=[header])
            with self._inside(header):
                step = counter.get()
                self._branch_if(None if is_tight else step < limit, body, merge)
            before = _Preheader(ir.InsertionPoint(region.owner), self._scope, frozenset(self._variables))
            inside = self._at(
                ir.InsertionPoint(body), self._scope.new_child(), before if is_tight else self._hoisting
            )
            with inside, self._counting(Expr.of(count)):
                yield self.bind(step, count - 1)
                self.op("Branch", None, successors=[latch])
            with self._inside(latch):
                counter.set(following := step + 1)
                self._branch_if(following < limit if is_tight else None, header, merge)
            self.op("mlir.merge", None, at=ir.InsertionPoint(merge))

    @contextmanager
    def _counting(self, count: Expr) -> Iterator[None]:
        """Adds a loop to `iterations`, with those in its body."""
        before, self.iterations = self.iterations, ZERO
        yield
        if self.target.flavour == "shader":
            self.iterations = before + maximum(bound(count, upper=True), 0) * (self.iterations + 1) + 1

    def strips(self, count: Expr, width: int) -> Iterator[tuple[Expr, int]]:
        """Loops over `count` in steps of `width`, then over the rest in steps of one.

        The caller's `for` body is emitted for each of the two, given the start and the width of a step.
        """
        whole = count // width
        if whole != 0:
            with self.loop(whole) as step:
                yield step * width, width
        if count % width != 0:
            with self.loop(count % width) as step:
                yield whole * width + step, 1

    def barrier(self, among: str = "Workgroup", *, with_buffers: bool = False) -> None:
        """Wait for the whole work-group or "Subgroup", and see what it wrote to local memory.

        `with_buffers` also shows what it wrote to buffers, if both sides go through `Memory.coherent`.
        """
        if self.target.flavour == "kernel":
            semantics = "SequentiallyConsistent|WorkgroupMemory" + "|CrossWorkgroupMemory" * with_buffers
        else:
            semantics = "AcquireRelease|WorkgroupMemory" + "|MakeAvailable|MakeVisible" * self.uses_matrices
            semantics += "|UniformMemory" * with_buffers
        scope = enum("scope", among)
        self.op(
            "ControlBarrier",
            None,
            execution_scope=scope,
            memory_scope=scope,
            memory_semantics=enum("memory_semantics", semantics),
        )

    def builtin(self, name: str, component: int | None) -> Value:
        """A component of a built-in vector, or a built-in scalar, as an int32."""
        wide = self.target.flavour == "kernel" and component is not None
        type = Type("i64" if wide else "i32", 1 if component is None else 3)

        def load() -> Value:
            pointer = self.types.pointer(type, "Input")
            address = self.declare_global(pointer, "Input", built_in=ir.StringAttr.get(name))
            return Value(self, self.op("Load", self.types.value(type), address).result, type)

        return self.once(name, load).lane(component or 0).to("i32")

    def _branch_if(self, condition: Value | None, yes: ir.Block, no: ir.Block) -> None:
        if condition is None:
            self.op("Branch", None, successors=[yes])
            return
        segments = ir.DenseI32ArrayAttr.get([1, 0, 0])
        self.op(
            "BranchConditional", None, condition.handle, successors=[yes, no], operandSegmentSizes=segments
        )

    def _inside(self, block: ir.Block) -> AbstractContextManager[None]:
        return self._at(ir.InsertionPoint(block), self._scope.new_child(), self._hoisting)

    @contextmanager
    def _at(
        self, cursor: ir.InsertionPoint, scope: ChainMap[object, Any], hoisting: _Preheader | None
    ) -> Iterator[None]:
        outer = self._cursor, self._scope, self._hoisting
        self._cursor, self._scope, self._hoisting = cursor, scope, hoisting
        yield
        self._cursor, self._scope, self._hoisting = outer


@dataclass(frozen=True)
class _Preheader:
    """The place just before a loop, and the variables that are known there."""

    cursor: ir.InsertionPoint
    scope: ChainMap[object, Any]
    variables: frozenset[Atom]

    def covers(self, term: Monomial) -> bool:
        return all(atom.variables <= self.variables for atom in term)


class Variable:
    """A value that changes. Drivers keep it in registers."""

    def __init__(self, initial: Value) -> None:
        self._k, self.type = initial.k, initial.type
        # MLIR has no pointer to a wide vector of bools.
        self._kept = (
            self.type.with_element("i32") if self.type.bits == 1 and self.type.lanes > 4 else self.type
        )
        self._pointer = self._k.declare_private(self._k.types.pointer(self._kept, "Function"))
        self.set(initial)

    def get(self) -> Value:
        k = self._k
        load = k.op("Load", k.types.value(self._kept), self._pointer)
        return Value(k, load.result, self._kept).to(self.type.element)

    def set(self, value: Value) -> None:
        self._k.op("Store", None, self._pointer, value.spread(self.type.lanes).to(self._kept.element).handle)


def enum(kind: str, case: str) -> ir.Attribute:
    return ir.Attribute.parse(f"#spirv.{kind}<{case}>")


Operand: TypeAlias = "Value | float"

_ROUNDING_OPS = {"FAdd", "FSub", "FMul", "FDiv", "GL.Fma"}
"""A shader compiler may regroup these as if they were exact, unless each is marked. Only `fma` fuses."""


class Value:
    """Integers are signed and comparisons of floats are ordered, unless a method says otherwise."""

    def __init__(self, k: KernelBuilder, handle: ir.Value, type: Type) -> None:
        self.k, self.handle, self.type = k, handle, type
        self.taken_from: tuple[Value, int] | None = None
        """The vector and the lane, if it is one of a vector's."""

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
            # Word by word. Mesa 22 gets a signed comparison of a widened int32 with a constant wrong, and
            # NVIDIA's 580 an unsigned one with the sign bits flipped.
            (low, high), (other_low, other_high) = (
                (x.to("i32"), (x >> 32).to("i32")) for x in self.align(other)
            )
            by_low = low.apply(f"U{relation}", other_low, element="i1")
            return high.equals(other_high).select(by_low, high._order(relation, other_high))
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
        if isinstance(yes, Value) and self._selects_words(yes.type):
            # To select the halves of a word one by one, Intel's compiler takes six instructions.
            first, second = (each.reinterpret("i32") for each in yes.align(no))
            return self.select(first, second).reinterpret(yes.type.element)
        if isinstance(yes, Value):
            first, second, condition = yes.align(no, self)
        else:
            assert isinstance(no, Value)
            second, first, condition = no.align(yes, self)
        return self.k.value("Select", first.type, condition, first, second)

    def _selects_words(self, type: Type) -> bool:
        is_packed = type.bits in (8, 16) and type.nbytes % 4 == 0
        return is_packed and self.type.lanes == 1 and self.k.target.family == "gpu"

    def all(self) -> Value:
        return self if self.type.lanes == 1 else self.k.value("All", self.type.with_lanes(1), self)

    def spread(self, lanes: int) -> Value:
        return self if self.type.lanes == lanes else vector([self] * lanes)

    def lane(self, lane: int) -> Value:
        if self.type.lanes == 1:
            return self
        indices = ir.ArrayAttr.get([self.k.integer(lane)])
        taken = self.k.value("CompositeExtract", self.type.with_lanes(1), self, indices=indices)
        taken.taken_from = self, lane
        return taken

    def shuffle(self, lanes: Sequence[int]) -> Value:
        if len(lanes) == 1:
            return self.lane(lanes[0])
        components = ir.ArrayAttr.get([self.k.integer(lane) for lane in lanes])
        return self.k.value(
            "VectorShuffle", self.type.with_lanes(len(lanes)), self, self, components=components
        )

    def followed_by(self, other: Value) -> Value:
        """The lanes of both."""
        lanes = self.type.lanes + other.type.lanes
        components = ir.ArrayAttr.get([self.k.integer(lane) for lane in range(lanes)])
        return self.k.value("VectorShuffle", self.type.with_lanes(lanes), self, other, components=components)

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
    whole = first.taken_from[0] if first.taken_from else first
    if [each.taken_from for each in lanes] == [(whole, lane) for lane in range(whole.type.lanes)]:
        return whole
    return (
        first.k.value("CompositeConstruct", first.type.with_lanes(len(lanes)), *lanes) if lanes[1:] else first
    )


def _round_to_bfloat16(value: Value) -> Value:
    """To nearest, ties to even. Rounding a NaN's bits could carry it into an infinity."""
    bits = value.bitcast("i32")
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return value.is_nan().select(0x7FC0, rounded).to("i16").bitcast("bf16")
