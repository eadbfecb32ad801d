"""Which expert a work-group multiplies by. It has just one, so the loop over the experts is never run.

Rows that are sorted by expert go in tiles that start anew with each expert, and each tile counts as a batch.
An expert's tiles are numbered from `start // tile + expert`. That leaves room for all of them, and a
work-group finds its own by a binary search of the starts. At most one number of each expert is spare.
"""

from dataclasses import dataclass

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.space import Place, Space, loops_at
from xpuc.compiler.codegen.spirv.bounds import OWN_PREFIX
from xpuc.ir.expr import ZERO, Expr, ceil_div, minimum, variable
from xpuc.ir.generics import Roles
from xpuc.ir.shapes import LARGEST_INDEX

_CHOICES, _STARTS, _ENDS = 2, 2, 3
"""The places of these operands."""


@dataclass(frozen=True)
class _Part(Space):
    first: Expr
    length: Expr

    @property
    def size(self) -> Expr:
        return self.length

    def at(self, count: Expr) -> Place:
        return super().at(self.first + count)


def choose_expert(evaluator: Evaluator, batch: Place) -> None:
    """The one that a batch names."""
    dispatch = evaluator.dispatch
    (generic,), loop = dispatch.reductions, dispatch.expert
    assert loop is not None
    choice = evaluator.operand(generic, _CHOICES, loops_at(dispatch, batch))
    expert, _ = evaluator.confine(choice, dispatch.extents[loop])
    evaluator.k.define(dispatch.loops[loop], evaluator.k.index(expert))


class SortedRows:
    def __init__(self, evaluator: Evaluator, roles: Roles) -> None:
        self._evaluator, self._dispatch = evaluator, evaluator.dispatch
        (self._loop,) = roles.experts
        self.experts, self._all_rows = (
            self._dispatch.extents[self._loop],
            Space(self._dispatch, roles.rows).size,
        )
        self._first, self._last = (
            variable(OWN_PREFIX + name, 0, self._all_rows - 1) for name in ("first", "last")
        )
        self.batch = _Part(self._dispatch, (), ZERO, self.experts)
        self.rows = _Part(self._dispatch, roles.rows, self._first, self._last + 1)
        """From a work-group's first to the last of its expert."""
        self.mean_rows = ceil_div(self._all_rows, self.experts)

    def count_tiles(self, rows: int) -> Expr:
        return self._all_rows // rows + self.experts

    def enter(self, tile: Expr, rows: int) -> None:
        """A work-group whose tile is a spare one ends here."""
        k, expert, last_expert = self._evaluator.k, ZERO, self.experts - 1
        for bit in reversed(range(int(min(last_expert.interval[1], LARGEST_INDEX)).bit_length())):
            probe = minimum(expert + 2**bit, last_expert)
            is_reached = k.index(self._bound(_STARTS, probe) // rows + probe) <= k.index(tile)
            expert = k.bind(is_reached.select(k.index(probe), k.index(expert)), last_expert)
        start = self._bound(_STARTS, expert)
        first = start % rows + (tile - expert) * rows
        last = self._bound(_ENDS, expert) - first - 1
        k.return_if((k.index(first) | k.index(last)) < 0)
        for name, value in (
            (self._dispatch.loops[self._loop], expert),
            (self._first, first),
            (self._last, last),
        ):
            k.define(name, k.index(value))

    def _bound(self, place: int, expert: Expr) -> Expr:
        evaluator, loops = self._evaluator, loops_at(self._dispatch, {self._loop: expert})
        row = evaluator.operand(self._dispatch.reductions[0], place, loops)
        return evaluator.confine(row, self._all_rows + 1)[0]
