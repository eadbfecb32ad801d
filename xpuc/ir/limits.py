"""Which tensors are too large: for one allocation, or for a kernel's 32-bit indices."""

from collections.abc import Set
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.format.sizes import symbols_in
from xpuc.ir.expr import Expr, is_nonnegative, to_size
from xpuc.ir.functions import Function
from xpuc.ir.ops import element_bytes, is_tensor
from xpuc.ir.shapes import LARGEST_INDEX, Shapes


@dataclass(frozen=True)
class Limits:
    shapes: Shapes
    allocation: int
    symbols: Set[str] = frozenset()
    """A size that has only these counts at its largest. Any other counts at its smallest."""

    def share(self, value: ir.Value, count: float) -> float:
        """Of what one part may hold."""
        return count / self._most(value) if is_tensor(value) else 0

    def overflows(self, value: ir.Value, count: Expr | None = None) -> bool:
        """Whether it cannot be stored, with that `count` of elements or else with its own."""
        return self._exceeds(count or self.shapes.count(value), self._most(value))

    def is_beyond_indices(self, value: ir.Value) -> bool:
        return self._exceeds(self.shapes.count(value), LARGEST_INDEX)

    def decides(self, size: Expr) -> bool:
        """Whether `symbols` alone do."""
        return size.constant is not None or symbols_in(to_size(size)) <= self.symbols

    def _most(self, value: ir.Value) -> int:
        return min(self.allocation // element_bytes(value), LARGEST_INDEX)

    def _exceeds(self, count: Expr, most: int) -> bool:
        return count.interval[1] > most and (self.decides(count) or is_nonnegative(count - most - 1))


def input_symbols(program: Function) -> set[str]:
    """Those that have their values when a call starts."""
    return {
        name for each in program.argument_attributes for size in each.shape or () for name in symbols_in(size)
    }


def has_long_axis(op: ir.Operation) -> bool:
    """Whether 32 bits cannot count along an axis of one of its operands or results."""
    tensors = filter(is_tensor, (*op.operands, *op.results))
    return any(max(each.type.shape, default=0) > LARGEST_INDEX for each in tensors)
