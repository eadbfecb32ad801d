"""What the GPU's and the CPU's general schedules share: all the work of one row of a dispatch.

A row is one step of the parallel loops. Its reductions run one after another, each sweeping the reduced
loops, and a last sweep writes the results that are as large as the row. An elementwise dispatch is the case
with no reduced loops. A scan, or a scatter that runs in order, is one sweep that writes at each step.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from xpuc.compiler.codegen.evaluator import Body, Evaluator
from xpuc.compiler.codegen.math import integers
from xpuc.compiler.codegen.math.arithmetic import OPERATIONS
from xpuc.compiler.codegen.schedules.common.space import Place, Space, loops_at
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import ZERO, Expr, Index, ceil_div, minimum
from xpuc.ir.generics import Fold, Generic, neutral_of

BLOCK_STEPS = 256
"""Terms that one accumulator takes before it is added to the total. It bounds the error of long sums."""

_SHORTEST_RUN = 8


@dataclass(frozen=True)
class Walk:
    """The order in which to count through a dispatch's loops."""

    rows: Space
    steps: Space
    along_row: bool
    """Whether neighbours in memory lie along the reduced loops, so that vectors should too."""
    any_order: bool
    """Whether every reduction may be split up."""
    offsets: list[Expr]
    takes_vectors: bool = True

    @staticmethod
    def of(dispatch: Dispatch) -> "Walk":
        loads, stores = dispatch.loads(), dispatch.stores()
        offsets = [access.offset for access in loads + stores]
        if dispatch.runs:
            # The lanes of a vector must have the same bounds.
            rows = Space(dispatch, tuple(dim for dim in dispatch.parallel if dispatch.extents[dim] != 1))
            return Walk(
                rows,
                Space(dispatch, dispatch.reduced),
                False,
                False,
                [*offsets, dispatch.loops[0]],
                1 in rows.dims,
            )
        if dispatch.runs_in_order:
            # The elements that it writes may be unknown, and then its loads tell how the rows lie.
            orders = [(Space.by_stride(dispatch, dispatch.parallel, each), each) for each in offsets[::-1]]
            dense = [rows for rows, each in orders if rows.is_contiguous(each)]
            rows = dense[0] if dense else orders[0][0]
            return Walk(rows, Space(dispatch, dispatch.reduced), False, False, offsets, bool(dense))
        main = _main_offset(dispatch, offsets, len(loads))
        any_order = all(reduction.fold for reduction in dispatch.reductions)
        steps = (
            Space.by_stride(dispatch, dispatch.reduced, main)
            if any_order
            else Space(dispatch, dispatch.reduced)
        )
        rows = Space.by_stride(dispatch, dispatch.parallel, main)
        is_long = steps.is_contiguous(main) and steps.split(offsets)[1].size.typical >= _SHORTEST_RUN
        return Walk(
            rows, steps, any_order and bool(steps.dims) and (is_long or not rows.dims), any_order, offsets
        )

    @property
    def is_backwards(self) -> bool:
        """Whether to count the steps from the last, so that a text's padding does not reorder its sums."""
        is_padded = self.steps.size.constant is None and self.rows.dispatch.shapes.is_decoded(self.rows.size)
        return is_padded and self.any_order

    def transposed_line(self) -> int | None:
        """If it is elementwise and transposes its largest operand: the steps between neighbours in that."""
        dispatch, dims = self.rows.dispatch, self.rows.dims
        for load in () if dispatch.reduced else dispatch.loads()[:1]:
            strides = [dispatch.stride(load.offset, dim) for dim in dims]
            if 1 in strides and strides[-1] >= _SHORTEST_RUN:
                return Space(dispatch, dims[len(dims) - strides[::-1].index(1) :]).size.constant
        return None


def _main_offset(dispatch: Dispatch, offsets: Sequence[Expr], loads: int) -> Expr:
    """The one to walk in order, of those of so many loads and then of the stores.

    All but one piece of a concatenation stand still mid-domain, and tell nothing of how that loop lies.
    """

    def loops_in(offset: Expr) -> list[int]:
        return [dim for dim, loop in enumerate(dispatch.loops) if offset.depends_on(loop)]

    moving = (each for each in offsets if any(dispatch.stride(each, dim) for dim in dispatch.reduced))
    if (first := next(moving, None)) is None:
        return offsets[0 if dispatch.reduced else loads]
    dims = loops_in(first)
    alike = [first, *(each for each in offsets[:loads] if loops_in(each) == dims)]
    return max(alike, key=lambda each: sum(dispatch.stride(each, dim) > 0 for dim in dims))


@dataclass(frozen=True)
class Visit:
    """One step of a sweep."""

    place: Place
    counts: Value | None = None
    """Where it is false, a lane or a work-item repeats another and must not be counted."""
    stores: Value | None = None
    """If it is false, the step has nothing to write."""


class Row(ABC):
    def __init__(self, evaluator: Evaluator, place: Place, lanes: int, *, along_row: bool) -> None:
        self.evaluator, self.k, self.dispatch = evaluator, evaluator.k, evaluator.dispatch
        self.place, self.lanes, self.along_row = place, lanes, along_row

    @abstractmethod
    def sweep(self) -> Iterator[Iterator[Visit]]:
        """Loops over this work-item's share of the row, in blocks of at most `BLOCK_STEPS` visits."""

    def join(self, partial: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """The whole row's result, from this work-item's."""
        return partial

    def emit(self, writes_row: Value | None = None, writes_steps: Value | None = None) -> None:
        """The conditions say whether this work-item stores the row's own results, and its steps'."""
        evaluator, dispatch = self.evaluator, self.dispatch
        if dispatch.runs_in_order:
            self._write_in_order(writes_row)
            return
        start = loops_at(dispatch, self.place)
        reductions = {generic.op: generic for generic in dispatch.reductions}
        for root in dispatch.roots:
            if generic := reductions.get(root):
                totals = (
                    self._fold(generic, generic.fold, [self.place])
                    if generic.fold
                    else self._accumulate_in_order(generic)
                )
                evaluator.totals.update(zip(root.results, totals, strict=True))
                continue
            for result in () if dispatch.scatter else root.results:
                if not dispatch.spans_reduction(result):
                    evaluator.element(result, dispatch.index_of(result, start))  # Once, outside the sweeps.

        spanning = [result for result in dispatch.results if dispatch.spans_reduction(result)]
        evaluator.store([result for result in dispatch.results if result not in spanning], start, writes_row)
        for block in self.sweep() if spanning else ():
            for visit in block:
                evaluator.store(
                    spanning, loops_at(dispatch, self.place, visit.place), both(writes_steps, visit.stores)
                )

    def _write_in_order(self, writes: Value | None) -> None:
        evaluator, scan = self.evaluator, self.dispatch.scan
        if scan:
            total = Variable(self._neutral(scan.combiner, Type.of(scan.source.type.element_type)))
        for block in self._visits():
            for visit in block:
                loops = loops_at(self.dispatch, self.place, visit.place)
                if scan:
                    total.set(OPERATIONS[scan.combiner](total.get(), evaluator.element(scan.source, loops)))
                    evaluator.totals[scan.result] = total.get()
                evaluator.store(self.dispatch.results, loops, writes)

    def _neutral(self, combiner: str, type: Type) -> Value:
        return self.k.constant(neutral_of(combiner, type.bits), type.with_lanes(self.lanes))

    def _position(self, generic: Generic, *steps: Place) -> Index:
        return self.dispatch.position(generic.op, loops_at(self.dispatch, self.place, *steps))

    def _visits(self) -> Iterator[Iterator[Visit]]:
        is_empty = any(self.dispatch.extents[dim] == ZERO for dim in self.dispatch.reduced)
        if is_empty:
            return iter(())
        return self._sweep_run(self.dispatch.runs) if self.dispatch.runs else self.sweep()

    def _sweep_run(self, runs: Generic) -> Iterator[Iterator[Visit]]:
        k, (dim,) = self.k, self.dispatch.reduced
        length, position = self.dispatch.extents[dim], self._position(runs)
        start, end = (self.evaluator.operand(runs, place, position) for place in (1, 2))
        start = integers.maximum(start, start.like(0))
        count = k.bind(
            integers.maximum(integers.minimum(end, k.index(length)) - start, start.like(0)), length
        )

        def visit(first: Expr) -> Iterator[Visit]:
            with k.loop(minimum(count - first, BLOCK_STEPS)) as step:
                yield Visit({dim: k.bind(start + k.index(first + step), length - 1)})

        with k.loop(ceil_div(count, BLOCK_STEPS)) as block:
            yield visit(block * BLOCK_STEPS)

    def _fold(self, generic: Generic, fold: Fold, places: Sequence[Place]) -> list[Value]:
        """A total for each of `places`, which are rows with the same steps as this one."""
        combine, neutral = OPERATIONS[fold.combiner], self._neutral(fold.combiner, Type.of(fold.term.type))
        totals = [Variable(neutral) for _ in places]
        for block in self._visits():
            partials = [Variable(neutral) for _ in places]
            for visit in block:
                for place, partial in zip(places, partials, strict=True):
                    position = self._position(generic, place, visit.place)
                    term = Body(self.evaluator, generic, position).value(fold.term)
                    partial.set(
                        combine(partial.get(), visit.counts.select(term, neutral) if visit.counts else term)
                    )
            for total, partial in zip(totals, partials, strict=True):
                total.set(combine(total.get(), partial.get()))

        def finish(place: Place, total: Variable) -> Value:
            result = total.get().fold(combine) if self.along_row else total.get()
            start = self.evaluator.operand(generic, generic.inputs, self._position(generic, place))
            return combine(start, self.join(result, combine))

        return list(map(finish, places, totals))

    def _accumulate_in_order(self, generic: Generic) -> list[Value]:
        outputs = range(generic.inputs, len(generic.operands))
        starts = [self.evaluator.operand(generic, place, self._position(generic)) for place in outputs]
        totals = [Variable(start.spread(self.lanes)) for start in starts]
        for block in self._visits():
            for visit in block:
                position = self._position(generic, visit.place)
                step = Body(self.evaluator, generic, position, [total.get() for total in totals])
                for total, value in zip(totals, list(map(step.value, generic.yielded)), strict=True):
                    total.set(value)
        return [total.get() for total in totals]


def both(first: Value | None, second: Value | None) -> Value | None:
    return first & second if first and second else first or second
