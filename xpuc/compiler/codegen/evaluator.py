"""Computes any element of any tensor of a dispatch, by pulling it through the ops that make it.

This is all that fusion takes in a kernel: a schedule asks for elements, and never sees the ops behind them.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_
from typing import TypeAlias

import numpy as np
from torch_mlir import ir

from xpuc.compiler.codegen.math import arithmetic, integers
from xpuc.compiler.codegen.spirv.builder import KernelBuilder, Value, Variable, enum
from xpuc.compiler.codegen.spirv.memory import Memory
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.ir.dialect import SIZE
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import ZERO, Expr, Index, apply, linearize
from xpuc.ir.generics import Generic
from xpuc.ir.ops import data_of, is_tensor, producer
from xpuc.ir.root_ops import Scatter
from xpuc.ir.shapes import LARGEST_INDEX
from xpuc.ir.views import Read, confine, reads

Scalar: TypeAlias = Value | Expr
"""Arithmetic on loop indices stays symbolic while it can, so that a lookup can load whole vectors."""

_SYMBOLIC = {"arith.addi": "+", "arith.subi": "-", "arith.muli": "*"}


class Faults:
    """The first assert to fail leaves its number in the fault buffer. `first` numbers this kernel's first.

    A work-item reports when it ends. A branch at each assert would keep a driver from overlapping the loads.
    """

    def __init__(self, asserts: Sequence[ir.Operation], buffer: Memory, first: Value) -> None:
        self._asserts, self._buffer, self._first = asserts, buffer, first
        self._earliest = Variable(first.like(len(asserts)))

    def check(self, op: ir.Operation, condition: Value) -> None:
        # Intel's CPU runtime would search a chain of selects for a CRC, in exponential time.
        place = condition.all().select(self._first.like(len(self._asserts)), self._asserts.index(op))
        self._earliest.set(integers.minimum(self._earliest.get(), place))

    def report(self) -> None:
        k, earliest, relaxed = self._first.k, self._earliest.get(), enum("memory_semantics", "None")
        with k.when(earliest < len(self._asserts)):
            number = self._first + earliest
            k.op(
                "AtomicCompareExchange",
                number.handle.type,
                self._buffer.pointer(ZERO, 1),
                number.handle,
                number.like(0).handle,
                # Under the Vulkan memory model, the device's scope is an optional feature.
                memory_scope=enum("scope", "QueueFamily" if k.uses_matrices else "Device"),
                equal_semantics=relaxed,
                unequal_semantics=relaxed,
            )


class Evaluator:
    def __init__(
        self, k: KernelBuilder, dispatch: Dispatch, buffers: Mapping[ir.Value, Memory], faults: Faults | None
    ) -> None:
        self.k, self.dispatch, self.shapes, self.faults = k, dispatch, dispatch.shapes, faults
        self.buffers = buffers
        self.totals: dict[ir.Value, Value] = {}
        """Results of reductions, set by the schedule. Fusion saw to it that no other element is read."""

    def element(self, tensor: ir.Value, index: Index) -> Value:
        if tensor in self.totals:
            return self.totals[tensor]
        if not is_tensor(tensor):
            return Body(self).value(tensor)
        return self.k.once((tensor, index), lambda: self._compute(tensor, index))

    def operand(self, generic: Generic, place: int, loops: Index) -> Value:
        return self.element(generic.operands[place], generic.index(place, loops))

    def prefetch(self, wanted: list[Read]) -> None:
        """Start the loads that `wanted` will need, as far as no data steers them.

        A driver moves no load above a barrier or a store, and each would then wait for memory by itself.
        """
        for load in self.dispatch.loads(wanted):
            if ZERO not in self.shapes.of(load.tensor) and self.k.can_compute(load.index):
                self.element(load.tensor, load.index)

    def store(self, results: Sequence[ir.Value], loops: Index, condition: Value | None = None) -> None:
        """Write the elements of `results` that belong to one step of the domain.

        A schedule asks once for each, because a result may lie in the buffer that it is computed from.
        """
        if not results:
            return
        if self.dispatch.scatter:
            self._scatter(self.dispatch.scatter, loops, condition)
            return
        indices = [self.dispatch.index_of(result, loops) for result in results]
        values = [self.element(result, index) for result, index in zip(results, indices, strict=True)]
        with self.k.when(condition):
            for result, index, value in zip(results, indices, values, strict=True):
                self.buffers[result].store(self.dispatch.offset(result, index), value)

    def _scatter(self, scatter: Scatter, loops: Index, condition: Value | None) -> None:
        result, shape = scatter.op.result, self.shapes.of(scatter.destination)
        confined = [
            self.confine(self.element(scatter.indices, at), shape[dim])
            for dim, at in zip(scatter.dims, scatter.indices_at(loops), strict=True)
        ]
        offset = self.dispatch.offset(result, scatter.target(loops, tuple(place for place, _ in confined)))
        value, inside = self.element(scatter.values, loops), reduce(and_, (test for _, test in confined))
        with self.k.when(condition):
            if scatter.combiner:
                value = arithmetic.OPERATIONS[scatter.combiner](self.buffers[result].load(offset), value)
            self.buffers[result].store_where(inside, offset, value)

    def confine(self, index: Value, extent: Expr) -> tuple[Expr, Value]:
        """An index below `extent`, whatever the data says, and whether that is `index` itself."""
        inside = index.apply("ULessThan", self.k.index(extent).to(index.type.element), element="i1")
        return self.k.bind(inside.select(index.to("i32"), 0), extent - 1), inside

    def finish_gemm(self, total: Value, loops: Index, *paired: Value) -> None:
        """The epilogue: add the starting value to a sum of products, and write all that follows from it."""
        for product, own in zip(self.dispatch.products, (total, *paired), strict=True):
            self.totals[product.op.result] = own + self.operand(product, product.inputs, loops)
        self.store(self.dispatch.results, loops)

    def _compute(self, tensor: ir.Value, index: Index) -> Value:
        k, op, shape = self.k, producer(tensor), self.shapes.of(tensor)
        type = Type.of(tensor.type.element_type)
        if ZERO in shape or (op is not None and op.name == "tensor.empty"):
            return k.constant(0, type)
        if op is None:
            return self.buffers[tensor].load(self.dispatch.offset(tensor, index))
        if op.name == "linalg.generic":
            generic = self.shapes.generic(op)
            step = Body(self, generic, generic.loops_at(generic.inputs + tensor.result_number, index))
            return step.value(generic.yielded[tensor.result_number])
        if op.name == "arith.constant":
            numbers = _numbers(op.attributes["value"])
            return self._pick([k.constant(number, type) for number in numbers], linearize(index, shape))
        if op.name == "tensor.from_elements":
            return self._pick([Body(self).value(scalar) for scalar in op.operands], linearize(index, shape))
        return self._through_view(op, index)

    def _pick(self, values: Sequence[Value], place: Expr) -> Value:
        def choose(chosen: Value, number: int) -> Value:
            return self.k.index(place).equals(number).select(values[number], chosen)

        return reduce(choose, range(1, len(values)), values[0])

    def _through_view(self, op: ir.Operation, index: Index) -> Value:
        """Reads every candidate and selects: they are all safe to read, and a branch would cost more."""
        result = None
        for read in reversed(reads(op, index, self.shapes)):
            value = self.element(read.source, read.index)
            wanted = None if result is None else self.k.holds(read.conditions)
            result = value if result is None or wanted is None else wanted.select(value, result)
        assert result is not None
        return result


class Locator(Evaluator):
    """Finds where a read ends in a buffer when data steers it, as with a paged KV cache."""

    def __init__(self, evaluator: Evaluator, buffer: ir.Value) -> None:
        super().__init__(evaluator.k, evaluator.dispatch, evaluator.buffers, None)
        self._evaluator, self._buffer, self._offset = evaluator, buffer, ZERO

    def offset_of(self, read: Read) -> Expr:
        self.element(read.source, read.index)
        return self._offset

    def element(self, tensor: ir.Value, index: Index) -> Value:
        if tensor == self._buffer:
            self._offset = self.dispatch.offset(tensor, index)
            return self.k.constant(0, Type.of(tensor.type.element_type))
        if is_tensor(tensor) and isinstance(tensor.type.element_type, ir.FloatType):
            return self._compute(tensor, index)
        return self._evaluator.element(tensor, index)


class Body:
    """The scalars in a generic's body at one step of its loops, or those outside any body."""

    def __init__(
        self,
        evaluator: Evaluator,
        generic: Generic | None = None,
        loops: Index = (),
        totals: Sequence[Value] = (),
    ) -> None:
        """`totals` are what a reduction has accumulated so far."""
        self._evaluator, self._k, self._generic, self._loops = evaluator, evaluator.k, generic, loops
        self._known: dict[ir.Value, Scalar] = {}
        if generic is not None:
            self._known.update(zip(list(generic.body.arguments)[generic.inputs :], totals, strict=False))
            for op in generic.steps if evaluator.faults else ():
                if op.name == "cf.assert" and evaluator.faults:
                    evaluator.faults.check(op, self._unless_empty(generic, self.value(op.operands[0])))

    def _unless_empty(self, generic: Generic, condition: Value) -> Value:
        """A concatenation or a pad also reads an empty piece, and finds whatever its buffers last held."""
        has_elements = self._k.holds([each - 1 for each in self._evaluator.shapes.of(generic.op.results[0])])
        return condition if has_elements is None else condition.all() | ~has_elements

    def value(self, scalar: ir.Value) -> Value:
        found = self._scalar(scalar)
        if isinstance(found, Value):
            return found
        type = Type.of(scalar.type)
        return (
            self._k.index(found).to(type.element)
            if found.constant is None
            else self._k.constant(found.offset, type)
        )

    def _scalar(self, scalar: ir.Value) -> Scalar:
        if scalar not in self._known:
            self._known[scalar] = self._compute(scalar)
        return self._known[scalar]

    def _compute(self, scalar: ir.Value) -> Scalar:
        op, evaluator = producer(scalar), self._evaluator
        if op is None:
            assert self._generic is not None
            return evaluator.operand(self._generic, scalar.arg_number, self._loops)
        if op.name == "linalg.index":
            return self._loops[data_of(op, "dim", int)]
        if op.name == SIZE:
            return evaluator.shapes.size(scalar) or ZERO
        if op.name == "tensor.extract":
            source, *indices = op.operands
            return evaluator.element(source, tuple(map(self._confine, indices, evaluator.shapes.of(source))))
        is_wide = str(scalar.type) in ("index", "i64", "i32")
        if op.name == "arith.constant":
            number = op.attributes["value"].value
            return (
                Expr.of(number)
                if is_wide and _fits(Expr.of(number))
                else self._k.constant(number, Type.of(scalar.type))
            )
        symbolic = [found for found in map(self._scalar, op.operands) if isinstance(found, Expr)]
        if is_wide and len(symbolic) == len(op.operands):
            if op.name == "arith.index_cast":
                return symbolic[0]
            if op.name in _SYMBOLIC and _fits(result := apply(_SYMBOLIC[op.name], symbolic)):
                return result
        return arithmetic.emit(op, [self.value(operand) for operand in op.operands])

    def _confine(self, scalar: ir.Value, extent: Expr) -> Expr:
        index = self._scalar(scalar)
        return (
            confine(index, extent) if isinstance(index, Expr) else self._evaluator.confine(index, extent)
        )[0]


def _fits(index: Expr) -> bool:
    return max(map(abs, index.interval)) <= LARGEST_INDEX


def _numbers(dense: ir.DenseElementsAttr) -> list[float]:
    """Its elements in row-major order, or the one that they all equal."""
    if dense.is_splat:
        return [dense.get_splat_value().value]
    return [dense[place] for place in range(int(np.prod(dense.type.shape)))]
