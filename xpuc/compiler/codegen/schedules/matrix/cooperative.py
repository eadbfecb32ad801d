"""Vulkan's cooperative matrices, `SPV_KHR_cooperative_matrix`. A fragment is one value of a matrix type."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.compiler.codegen.schedules.matrix.local_tiles import LocalTile
from xpuc.compiler.codegen.schedules.matrix.unit import Fragment, MatrixUnit
from xpuc.compiler.codegen.spirv.builder import Value, enum
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory, Memory
from xpuc.compiler.codegen.spirv.types import F32, Type
from xpuc.ir.expr import ZERO, Expr
from xpuc.targets.matrices import LEFT, RESULT, RIGHT, RegisterLayout, bits_of

_LANES = 4
"""Of the vectors in shared local memory, in which a matrix's stride is counted."""


@dataclass(frozen=True)
class _MatrixType(Type):
    shape: tuple[int, int] = (0, 0)
    use: str = ""

    @property
    def text(self) -> str:
        return (
            f"!spirv.coopmatrix<{self.shape[0]}x{self.shape[1]}x{self.element}, Subgroup, Matrix{self.use}>"
        )


class CooperativeUnit(MatrixUnit):
    """For a driver whose register layouts are known."""

    def _join(self, kernel: Kernel, item: Expr) -> tuple[Expr, Expr]:
        self.k.uses_matrices = True
        return super()._join(kernel, item)

    def _type(self, role: int) -> Type:
        return {
            LEFT: _MatrixType(self.instruction.left, shape=(self.m, self.depth), use="A"),
            RIGHT: _MatrixType(self.instruction.right, shape=(self.depth, self.n), use="B"),
            RESULT: _MatrixType("f32", shape=(self.m, self.n), use="Acc"),
        }[role]

    def multiply(self, left: Fragment, right: Fragment, result: Fragment) -> Fragment:
        return (self.k.value("KHR.CooperativeMatrixMulAdd", self._type(RESULT), *left, *right, *result),)

    def load(self, tile: LocalTile, along: Expr, depth: Expr, shift: Expr = ZERO) -> Fragment:
        pointer = tile.words.pointer(tile.word(along, depth, shift), _LANES)
        return self._load(
            tile.role, pointer, tile.pitch, is_row_major=tile.along_depth == (tile.role == LEFT)
        )

    def _load(self, role: int, pointer: ir.Value, pitch: int, *, is_row_major: bool) -> Fragment:
        k, type = self.k, self._type(role)
        stride = k.index(pitch // _LANES).handle
        load = k.op(
            "KHR.CooperativeMatrixLoad", k.types.value(type), pointer, stride, **_operands(is_row_major)
        )
        return (Value(k, load.result, type),)

    def store(self, result: Fragment, memory: Memory, start: Expr, stride: int) -> None:
        """Write a result to shared local memory."""
        pointer, pitch = memory.pointer(start, _LANES), self.k.index(stride // _LANES).handle
        self.k.op("KHR.CooperativeMatrixStore", None, pointer, result[0].handle, pitch, **_operands(True))

    def filled(self, value: Value) -> Fragment:
        return (self.k.value("CompositeConstruct", self._type(RESULT), value),)

    def fragment(self, role: int, elements: Sequence[Value]) -> Fragment:
        k, type = self.k, self._type(role)
        matrix = k.value("CompositeConstruct", type, elements[0])
        for number, element in enumerate(elements[1:], 1):
            matrix = k.value("CompositeInsert", type, element, matrix, indices=self._index(number))
        return (matrix,)

    def elements(self, result: Fragment) -> list[Value]:
        numbers = range(self.layout(RESULT).elements)
        return [self.k.value("CompositeExtract", F32, *result, indices=self._index(each)) for each in numbers]

    def _index(self, number: int) -> ir.Attribute:
        return ir.ArrayAttr.get([self.k.integer(number)])

    def _exchange(
        self, values: Mapping[int, Value], masks: Sequence[int], combine: Callable[[Value, Value], Value]
    ) -> dict[int, Value]:
        k, combined, scope = self.k, dict(values), enum("scope", "Subgroup")
        k.capabilities.add("GroupNonUniformShuffle")
        for mask in masks:
            for row, own in combined.items():
                other = k.value(
                    "GroupNonUniformShuffleXor", own.type, own, k.index(mask), execution_scope=scope
                )
                combined[row] = combine(own, other)
        return combined


class OpaqueUnit(CooperativeUnit):
    """For any other driver. Results pass through local memory, where a work-item takes part of a row."""

    _exchange = MatrixUnit._exchange

    def layout(self, role: int) -> RegisterLayout:
        assert role == RESULT
        sharers = self.instruction.width // self.m
        return RegisterLayout(
            bits_of("w", self.m), bits_of("e", self.n // sharers) + bits_of("w", sharers, self.m)
        )

    def fragment(self, role: int, elements: Sequence[Value]) -> Fragment:
        memory, start = self._scratch()
        for offset, element in zip(self._own(start), elements, strict=True):
            memory.store(offset, element)
        self.synchronize()
        return self._load(RESULT, memory.pointer(start, _LANES), self.n, is_row_major=True)

    def elements(self, result: Fragment) -> list[Value]:
        memory, start = self._scratch()
        self.store(result, memory, start, self.n)
        self.synchronize()
        return [memory.load(offset) for offset in self._own(start)]

    def _scratch(self) -> tuple[Memory, Expr]:
        """Room for one result, once the team is done with the last."""
        k, size = self.k, self.m * self.n
        self.synchronize()
        memory = k.once_in_kernel(self, lambda: LocalMemory(k, F32.with_lanes(_LANES), self.teams * size))
        return memory, self.team * size

    def _own(self, start: Expr) -> list[Expr]:
        row, column = self.place(RESULT)
        return [start + row * self.n + column + across for _, across in self.offsets(RESULT)]


def _operands(is_row_major: bool) -> dict[str, ir.Attribute]:
    return {
        "matrix_layout": enum("coop_matrix_layout_khr", "RowMajor" if is_row_major else "ColumnMajor"),
        "memory_operand": enum("memory_access", "NonPrivatePointer"),
    }
