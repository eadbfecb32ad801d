"""The table of matrix instructions. Each computes `result += left @ right` among a few work-items."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

MatrixShape: TypeAlias = tuple[int, int, int]
"""M, N and K."""

LEFT, RIGHT, RESULT = range(3)
"""The roles of an instruction's matrices."""


class RegisterLayout(NamedTuple):
    """Where each work-item's elements lie in a matrix. The right operand is described transposed, as N by K.

    Each field names the bits of that index, lowest first. `w2` is bit 2 of the work-item's number in its
    sub-group, and `e0` is bit 0 of the element's number among those that the work-item holds.
    """

    row: str
    column: str

    @property
    def elements(self) -> int:
        """Of each work-item."""
        return 1 << (self.row + self.column).count("e")

    @property
    def owners(self) -> set[tuple[int, int, str]]:
        """The bits that tell which work-item has an element. Layouts that agree in them convert in place."""
        return {
            (axis, place, bit)
            for axis, bits in enumerate(self)
            for place, bit in enumerate(bits.split())
            if bit[0] == "w"
        }


@dataclass(frozen=True)
class MatrixInstruction:
    kind: Literal["fma", "cooperative", "xmx"]
    left: str
    right: str
    """The operands' types, as MLIR spells them. Integers accumulate in i32, and floats in f32."""
    shape: MatrixShape
    width: int
    """The work-items that share it."""
    layouts: tuple[RegisterLayout, RegisterLayout, RegisterLayout] | None = None
    """By role. Without them its matrices are opaque, and reached through shared local memory alone."""
    in_pairs: bool = False
    """Whether two sub-groups that have the same left operand can each load half of it, as with dpasw."""
    is_transposed: bool = False

    @property
    def is_integer(self) -> bool:
        return self.left == "i8"

    def paired_if(self, can_pair: bool) -> MatrixInstruction:
        """A pair must be two fused threads. Intel's compiler unfuses them if a dpas lies under any branch
        that depends on more than the kernel's arguments, even on the work-group's number.
        """
        return replace(self, in_pairs=self.in_pairs and can_pair)

    def transposed(self) -> MatrixInstruction:
        """The same instruction, seen as `result.T += right.T @ left.T`."""
        assert self.layouts is not None
        (m, n, k), (left, right, result) = self.shape, self.layouts
        layouts = right, left, RegisterLayout(result.column, result.row)
        return replace(self, shape=(n, m, k), layouts=layouts, is_transposed=not self.is_transposed)


def bits_of(source: str, count: int, after: int = 1) -> str:
    """The bits of a number below `count`, which lie above those of one below `after`."""
    first = after.bit_length() - 1
    return "".join(f"{source}{first + bit} " for bit in range(count.bit_length() - 1))


def fma(width: int = 1) -> MatrixInstruction:
    """Plain multiply-adds, 4 by 4 by 4 in each of `width` work-items that lie side by side."""
    columns, others = "e0 e1 " + bits_of("w", width), "e2 e3"
    layouts = (
        RegisterLayout(others, "e0 e1"),
        RegisterLayout(columns, others),
        RegisterLayout(others, columns),
    )
    return MatrixInstruction("fma", "f32", "f32", (4, 4 * width, 4), width, layouts)


def xmx(width: int, *, has_dpasw: bool = False) -> tuple[MatrixInstruction, ...]:
    """Intel's dpas, as `cl_intel_subgroup_matrix_multiply_accumulate` lays it out.

    A work-item holds a column of the right operand and of the result, and a piece of each row of the left.
    """

    def dpas(left: str, right: str, depth: int) -> MatrixInstruction:
        piece, items = depth // width, bits_of("w", width)
        layouts = (
            RegisterLayout(bits_of("e", 8, after=piece), bits_of("e", piece) + items),
            RegisterLayout(items, bits_of("e", depth)),
            RegisterLayout(bits_of("e", 8), items),
        )
        return MatrixInstruction(
            "xmx", left, right, (8, width, depth), width, layouts, has_dpasw and depth == 16
        )

    return dpas("f16", "f16", 16), dpas("bf16", "bf16", 16), dpas("i8", "i8", 32), dpas("i8", "i4", 32)


def cooperative(
    shape: MatrixShape, width: int, layout: RegisterLayout | None = None
) -> tuple[MatrixInstruction, ...]:
    """Vulkan's cooperative matrices of fp16.

    Vulkan leaves layouts to the driver, so a known-answer test checks one when a model is loaded.
    """
    return (
        MatrixInstruction("cooperative", "f16", "f16", shape, width, layout and (layout, layout, layout)),
    )
