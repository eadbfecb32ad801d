"""The matrix unit that every GPU has: multiply-adds in f32. A fragment is four vectors of four."""

from collections.abc import Sequence

from xpuc.compiler.codegen.schedules.matrix.local_tiles import LocalTile
from xpuc.compiler.codegen.schedules.matrix.unit import Fragment, MatrixUnit
from xpuc.compiler.codegen.spirv.builder import Value, vector
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.ir.expr import ZERO, Expr
from xpuc.targets.matrices import LEFT

_SIDE = 4


class FmaUnit(MatrixUnit):
    """Its teams are not sub-groups, whose size it does not know."""

    def _join(self, kernel: Kernel, item: Expr) -> tuple[Expr, Expr]:
        return item // self.instruction.width, item % self.instruction.width

    def multiply(self, left: Fragment, right: Fragment, result: Fragment) -> Fragment:
        for step, factors in enumerate(right):
            result = tuple(
                row.lane(step).fma(factors, total) for row, total in zip(left, result, strict=True)
            )
        return result

    def load(self, tile: LocalTile, along: Expr, depth: Expr, shift: Expr = ZERO) -> Fragment:
        along, lanes = along + self.place(tile.role)[0], self.k.lane(_SIDE)
        places = [
            (along + n, depth + lanes) if tile.along_depth else (along + lanes, depth + n)
            for n in range(_SIDE)
        ]
        lines = [tile.words.load(tile.word(*place, shift)).bitcast("f32") for place in places]
        if tile.along_depth == (tile.role == LEFT):
            return tuple(lines)
        return tuple(vector([line.lane(n) for line in lines]) for n in range(_SIDE))

    def fragment(self, role: int, elements: Sequence[Value]) -> Fragment:
        return tuple(vector(elements[at : at + _SIDE]) for at in range(0, len(elements), _SIDE))

    def elements(self, result: Fragment) -> list[Value]:
        return [row.lane(n) for row in result for n in range(_SIDE)]

    def synchronize(self) -> None:
        self.k.barrier()
