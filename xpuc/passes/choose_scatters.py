"""Keeps one of the two forms that the front end gives a large scatter, or a reduction of runs."""

from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.dialect import EITHER, RUNS
from xpuc.ir.expr import product
from xpuc.ir.functions import Function
from xpuc.ir.ops import producer
from xpuc.ir.root_ops import scatter_of
from xpuc.ir.shapes import Shapes
from xpuc.passes.base import ProgramPass
from xpuc.targets.profiles import Target

_MOST_WRITES = 2**10
"""That a GPU's work-item makes one after another. Each waits for memory."""
_SLICES_TO_A_UNIT = 64
_LONGEST_RUN = 2**14
"""That a GPU's work-item may have to fold alone, if the data put all rows in one run."""


@dataclass(frozen=True)
class ChooseScatters(ProgramPass):
    """Writing in order is the least work, but keeps only one work-item busy for each independent slice.

    That suits a CPU. A GPU takes it for many short slices, and else compares or sorts the indices.
    """

    name = "choose-scatters"

    target: Target

    def rewrite(self, program: Function, shapes: Shapes) -> None:
        for op in filter(EITHER.is_on, program.operations):
            in_order, unordered, _ = op.operands
            is_suited = self.target.family == "cpu" or self._suits_gpu(in_order, shapes)
            op.result.replace_all_uses_with(in_order if is_suited else unordered)

    def _suits_gpu(self, in_order: ir.Value, shapes: Shapes) -> bool:
        if scatter := scatter_of(in_order):
            writes, *slices = shapes.of(scatter.values)
            are_many = product(slices).typical >= _SLICES_TO_A_UNIT * self.target.compute_units
            return are_many and writes.interval[1] <= _MOST_WRITES
        op = producer(in_order)
        return op is not None and RUNS.is_on(op) and shapes.of(op.operands[0])[0].interval[1] <= _LONGEST_RUN
