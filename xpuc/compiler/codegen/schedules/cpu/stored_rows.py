"""A left operand whose rows already lie in memory as a CPU would pack them."""

from dataclasses import dataclass

from torch_mlir import ir

from xpuc.compiler.codegen.schedules.common.gemm import Gemm
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import Memory, rebased
from xpuc.ir.expr import ZERO, Expr, variable
from xpuc.ir.ops import element_of, producer
from xpuc.ir.shapes import Shapes
from xpuc.ir.views import is_view

_CONFLICTING_STRIDE = 2048
"""Rows that lie a multiple of this apart evict one another from the second cache."""


@dataclass(frozen=True)
class StoredRows:
    gemm: Gemm
    buffer: Memory
    offset: Expr
    """In terms of the domain's loops."""

    @staticmethod
    def of(gemm: Gemm, kernel: Kernel) -> "StoredRows | None":
        dispatch, operand = gemm.dispatch, gemm.generic.operands[0]
        if element_of(operand) != "f32" or not _only_shows_a_buffer(operand, dispatch.shapes):
            return None
        (load,) = dispatch.operand_loads(0)
        rows = StoredRows(gemm, kernel.buffers[load.tensor.arg_number], load.offset)
        spaces = {"batch": gemm.batch, "row": gemm.rows, "step": gemm.depth}
        batch, row, step = (variable(name, 0, space.size - 1) for name, space in spaces.items())
        is_even = rows._at(batch, row, step) == rows._at(batch, row, ZERO) + step
        strides = [dispatch.stride(load.offset, dim) for dim in gemm.rows.dims[-1:]]
        return rows if is_even and all(stride % _CONFLICTING_STRIDE for stride in strides) else None

    def row(self, batch: Expr, row: Expr, first: Expr) -> Memory:
        """From the step `first` on."""
        return rebased(self.buffer, self._at(batch, row, ZERO) + first)

    def _at(self, batch: Expr, row: Expr, step: Expr) -> Expr:
        gemm = self.gemm
        place = gemm.batch.at(batch) | gemm.rows.at(row) | gemm.depth.at(step)
        loops = gemm.dispatch.loops
        return self.offset.substitute(
            {each: at for dim, at in place.items() for each in loops[dim].variables}
        )


def _only_shows_a_buffer(value: ir.Value, shapes: Shapes) -> bool:
    while (op := producer(value)) is not None:
        if op.name == "tensor.pad" or not is_view(op, shapes):
            return False
        value = op.operands[0]
    return True
