"""What the GEMM and attention schedules need of a matrix instruction, whichever it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import TypeAlias

from xpuc.compiler.codegen.schedules.matrix.local_tiles import LocalTile
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import ZERO, Expr, total
from xpuc.targets.matrices import RESULT, MatrixInstruction, RegisterLayout

Fragment: TypeAlias = tuple[Value, ...]
"""A work-item's part of one of an instruction's matrices."""


class MatrixUnit(ABC):
    """A *team* is the work-items that share an instruction: a sub-group, unless it is FMA.

    All of a team must reach every method.
    """

    def __init__(self, kernel: Kernel, instruction: MatrixInstruction, item: Expr, teams: int) -> None:
        """`item` is the work-item's number in a work-group of so many teams."""
        self.k, self.instruction, self.teams = kernel.k, instruction, teams
        kernel.instruction = None if instruction.kind == "fma" else instruction
        self.m, self.n, self.depth = instruction.shape
        self.team, self.item = self._join(kernel, item)
        """The team's number in the work-group, and the work-item's in the team."""

    def _join(self, kernel: Kernel, item: Expr) -> tuple[Expr, Expr]:
        k = self.k
        return (
            k.bind(k.builtin("SubgroupId", None), self.teams - 1),
            k.bind(k.builtin("SubgroupLocalInvocationId", None), self.instruction.width - 1),
        )

    def layout(self, role: int) -> RegisterLayout:
        assert self.instruction.layouts is not None
        return self.instruction.layouts[role]

    def place(self, role: int, element: Expr = ZERO, item: Expr | None = None) -> tuple[Expr, Expr]:
        """The row and the column of one of a work-item's elements."""
        numbers = {"w": self.item if item is None else item, "e": element}
        row, column = (
            total(numbers[bit[0]] // 2 ** int(bit[1:]) % 2 * 2**at for at, bit in enumerate(bits.split()))
            for bits in self.layout(role)
        )
        return row, column

    def offsets(self, role: int) -> list[tuple[int, int]]:
        """How far each of a work-item's elements lies from its first, which is at `place(role)`."""
        places = (self.place(role, Expr.of(each), ZERO) for each in range(self.layout(role).elements))
        return [(row.offset, column.offset) for row, column in places]

    @abstractmethod
    def multiply(self, left: Fragment, right: Fragment, result: Fragment) -> Fragment:
        """`result + left @ right`."""

    @abstractmethod
    def load(self, tile: LocalTile, along: Expr, depth: Expr, shift: Expr = ZERO) -> Fragment:
        """An operand from shared local memory."""

    @abstractmethod
    def fragment(self, role: int, elements: Sequence[Value]) -> Fragment:
        """From this work-item's elements."""

    @abstractmethod
    def elements(self, result: Fragment) -> list[Value]:
        """This work-item's."""

    def filled(self, value: Value) -> Fragment:
        """A result that holds `value` throughout."""
        return self.fragment(RESULT, [value] * self.layout(RESULT).elements)

    def from_words(self, role: int, words: Value) -> Fragment:
        """An operand from this work-item's elements, as they lie in memory."""
        pieces = [words.lane(lane).reinterpret(self.instruction.right) for lane in range(words.type.lanes)]
        return self.fragment(role, [each.lane(lane) for each in pieces for lane in range(each.type.lanes)])

    def synchronize(self) -> None:
        """Wait for the team, and see what it wrote to shared local memory."""
        self.k.barrier("Subgroup")

    def across_rows(
        self, values: Mapping[int, Value], combine: Callable[[Value, Value], Value]
    ) -> dict[int, Value]:
        """For each of this work-item's rows of results, the values of all that share the row, combined.

        The work-group must pass a barrier between two calls.
        """
        masks = [1 << int(bit[1:]) for bit in self.layout(RESULT).column.split() if bit[0] == "w"]
        return self._exchange(values, masks, combine) if masks else dict(values)

    def _exchange(
        self, values: Mapping[int, Value], masks: Sequence[int], combine: Callable[[Value, Value], Value]
    ) -> dict[int, Value]:
        """Among the work-items whose numbers differ in the bits `masks`, which are neighbouring bits."""
        k, step, count = self.k, min(masks), 1 << len(masks)
        lanes, group_size = min(count, 4), self.teams * self.instruction.width
        memory = k.once_in_kernel(
            (self, len(values)), lambda: LocalMemory(k, F32.with_lanes(lanes), len(values) * group_size)
        )
        line = (
            self.team * self.instruction.width
            + (self.item // (step * count) * step + self.item % step) * count
        )
        starts = {row: number * group_size + line for number, row in enumerate(values)}
        for row, value in values.items():
            memory.store(starts[row] + self.item // step % count, value)
        self.synchronize()
        return {
            row: reduce(
                combine, (memory.load(start + at + k.lane(lanes)) for at in range(0, count, lanes))
            ).fold(combine)
            for row, start in starts.items()
        }
