"""A team's accumulators: a grid of an instruction's results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import and_, mul
from typing import TypeAlias

from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.compiler.codegen.schedules.matrix.cooperative import CooperativeUnit
from xpuc.compiler.codegen.schedules.matrix.unit import Fragment, MatrixUnit
from xpuc.compiler.codegen.spirv.builder import Value, Variable, vector
from xpuc.compiler.codegen.spirv.memory import Memory
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import ZERO, Expr
from xpuc.targets.matrices import RESULT, RIGHT

Step: TypeAlias = tuple[Sequence[Fragment], Sequence[Fragment]]
"""An instruction's depth of the operands: a fragment for each row of the grid, and one for each column."""

Elements: TypeAlias = dict[tuple[int, int], Value]
"""A work-item's, by how far they lie from its first."""

_BIAS = 0x4B400000
"""The bits of 1.5 * 2**23. An integer below 2**22 that is added to them is added to that float."""


@dataclass(frozen=True)
class Interleaving:
    """Which column of a patch each of an instruction's columns stands for.

    Any order will do if the right operand and the results agree on it. With the columns of `fragments`
    instructions dealt out in turn, a work-item's own lie side by side, to load and store as vectors.
    """

    unit: MatrixUnit
    fragments: int = 0
    """Zero for the plain order."""

    @staticmethod
    def for_vectors(unit: MatrixUnit, count: int) -> "Interleaving":
        """Up to four columns side by side, in a patch of `count` instructions across."""
        own = Interleaving(unit).own
        return Interleaving(unit, max(each for each in (1, 2, 4) if count % each == 0 and each * own <= 4))

    @property
    def own(self) -> int:
        """The columns of an instruction's right operand that a work-item holds."""
        return 1 << self.unit.layout(RIGHT).row.count("e")

    def column(self, start: int, column: Expr) -> Expr:
        """For the instruction that would otherwise start at `start`."""
        if not self.fragments:
            return start + column
        n, own = self.unit.n, self.own
        turn, items = start // n % self.fragments, n // own
        return start - turn * n + (column % items * self.fragments + turn) * own + column // items


class Patch:
    def __init__(
        self, unit: MatrixUnit, rows: Sequence[int], columns: Sequence[int], order: Interleaving | None = None
    ) -> None:
        """`rows` and `columns` are where its instructions start."""
        self.unit, self.k, self.rows, self.columns = unit, unit.k, rows, columns
        self.order = order or Interleaving(unit)
        zero = unit.filled(self.k.constant(0, F32))
        self._totals = {(row, column): list(map(Variable, zero)) for row in rows for column in columns}

    @property
    def origin(self) -> tuple[Expr, Expr]:
        """Where this work-item's first element lies."""
        row, column = self.unit.place(RESULT)
        return row, self.order.column(0, column)

    def accumulate(self, steps: Iterable[Step]) -> None:
        self._set(self._multiply(steps, self._get()))

    def accumulate_codes(
        self, steps: Iterable[Step], row_scales: Mapping[int, Value], column_scales: Mapping[int, Value]
    ) -> None:
        """One group of integer operands. It costs two multiply-adds an element besides the instructions."""
        # It differs among the work-items, or Intel's compiler would spread it over them for each dpas anew.
        bias = self.k.index(self.unit.item * 2**12 + _BIAS)
        start = self.unit.filled(bias)
        sums, totals = self._multiply(steps, dict.fromkeys(self._totals, start)), self._get()
        of_rows = {row: self._of_rows(row, row_scales) for row in self.rows}
        for (row, column), (biased,) in sums.items():
            # The addend is exact: the bias has 12 bits, and a weight's scale 11 at most.
            scale = column_scales[column]
            scaled = biased.bitcast("f32").fma(scale, -scale * bias.bitcast("f32"))
            totals[row, column] = (scaled.fma(*of_rows[row], *totals[row, column]),)
        self._set(totals)

    def scale_rows(self, factors: Mapping[int, Value]) -> None:
        """On XMX only if it changes anything. Without that branch, dg2's compiler keeps two of each."""
        is_needed = None
        if self.unit.instruction.kind == "xmx":
            is_needed = ~reduce(and_, (factor.equals(1) for factor in factors.values()))
        with self.k.when(is_needed):
            of_rows = {row: self._of_rows(row, factors) for row in self.rows}
            self._set({at: tuple(map(mul, each, of_rows[at[0]])) for at, each in self._get().items()})

    def elements(self) -> Elements:
        return self._elements(self._get())

    @contextmanager
    def row_by_row(self) -> Iterator[tuple[Expr, Elements]]:
        """A loop over the grid's rows, so that its body is emitted for one. It is given where each starts."""
        k, totals = self.k, self._get()
        (pitch,) = {below - row for row, below in pairwise(self.rows)} or {0}
        with k.loop(len(self.rows)) as turn:
            chosen = {column: list(map(Variable, totals[0, column])) for column in self.columns}
            for number, row in enumerate(self.rows[1:], 1):
                with k.when(k.index(turn).equals(number)):
                    for column, parts in chosen.items():
                        for part, value in zip(parts, totals[row, column], strict=True):
                            part.set(value)
            yield (
                turn * pitch,
                self._elements({(0, at): tuple(map(Variable.get, each)) for at, each in chosen.items()}),
            )

    def _elements(self, totals: Mapping[tuple[int, int], Fragment]) -> Elements:
        found, offsets = {}, self.unit.offsets(RESULT)
        for (row, column), total in totals.items():
            for (down, across), element in zip(offsets, self.unit.elements(total), strict=True):
                found[row + down, self.order.column(column, Expr.of(across)).offset] = element
        return found

    def store(self, memory: Memory, start: Expr, stride: int, rows: range, columns: range) -> None:
        """Write its part of `rows` and `columns` to shared local memory, where they begin at `start`."""
        unit, start = self.unit, start - rows.start * stride - columns.start
        if isinstance(unit, CooperativeUnit) and not self.order.fragments:
            for (row, column), total in self._get().items():
                if row in rows and column in columns:
                    unit.store(total, memory, start + row * stride + column, stride)
            return
        own_row, own_column = self.origin
        for row, lanes, value in in_vectors(self.elements(), ZERO):
            if row in rows and lanes.offset in columns:
                memory.store(start + (own_row + row) * stride + own_column + lanes, value)

    def _multiply(
        self, steps: Iterable[Step], totals: dict[tuple[int, int], Fragment]
    ) -> dict[tuple[int, int], Fragment]:
        for lefts, rights in steps:
            pairs = [
                ((row, column), left, right)
                for column, right in zip(self.columns, rights, strict=True)
                for row, left in zip(self.rows, lefts, strict=True)
            ]
            for at, left, right in pairs:
                totals[at] = self.unit.multiply(left, right, totals[at])
        return totals

    def _of_rows(self, row: int, values: Mapping[int, Value]) -> Fragment:
        return self.unit.fragment(RESULT, [values[row + down] for down, _ in self.unit.offsets(RESULT)])

    def _get(self) -> dict[tuple[int, int], Fragment]:
        return {at: tuple(each.get() for each in total) for at, total in self._totals.items()}

    def _set(self, fragments: Mapping[tuple[int, int], Fragment]) -> None:
        for at, fragment in fragments.items():
            for total, value in zip(self._totals[at], fragment, strict=True):
                total.set(value)


def in_vectors(elements: Elements, extent: Expr) -> list[tuple[int, Expr, Value]]:
    """Row by row, in vectors of evenly spaced columns. None lies partly within `extent`."""
    rows, columns = (sorted(set(each)) for each in zip(*elements, strict=True))
    k = next(iter(elements.values())).k
    for lanes in (4, 2, 1):
        runs = [columns[at : at + lanes] for at in range(0, len(columns), lanes)]
        stride, *others = {b - a for run in runs for a, b in pairwise(run)} or {1}
        if (
            not others
            and all(len(run) == lanes and run[0] % (lanes * stride) < stride for run in runs)
            and divides(lanes * stride, extent)
        ):
            break
    return [
        (row, run[0] + k.lane(lanes) * stride, vector([elements[row, column] for column in run]))
        for row in rows
        for run in runs
    ]
