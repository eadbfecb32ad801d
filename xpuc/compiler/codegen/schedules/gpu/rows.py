"""Elementwise work and reductions on a GPU: a work-group takes some rows, each shared by some work-items."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.rows import BLOCK_STEPS, Row, Visit, Walk, both
from xpuc.compiler.codegen.schedules.common.space import Place, divides, loops_at, next_power_of_two
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.ir.expr import ONE, Expr, Index, ceil_div, delinearize, minimum, product
from xpuc.ir.ops import element_bytes
from xpuc.ir.shapes import LARGEST_INDEX
from xpuc.targets.profiles import Target

_GROUP_SIZE = 256
_SMALLEST_GROUP = 64
_UNROLLED_STEPS = 4
"""Up to this many steps a work-item keeps its share of the row in registers from one sweep to the next."""
_FAN_IN = 16
_MANY_GROUPS = 64
"""For each compute unit. From there on, a few vectors to a work-item still fill the device."""
_FEW_GROUPS = 8
"""Up to this many a unit, work-items have registers to spare and little to hide their waits behind."""
_FEW_ROWS = 8
"""These leave a device idle anyway, so they get the work-items for their greatest length."""
_BYTES_IN_FLIGHT = 32
_PATCH_WIDTH = 4


@dataclass(frozen=True)
class RowTile:
    rows: int
    """In a work-group, counting a vector of rows as one."""
    parts: int
    """Work-items that share a row."""
    lanes: int

    @staticmethod
    def choose(walk: Walk, target: Target, reductions: int) -> "RowTile":
        run = (walk.steps if walk.along_row else walk.rows).split(walk.offsets)[1]
        lanes = 4 if walk.takes_vectors and run.dims and divides(4, run.size) else 1
        rows, steps = walk.rows.size.typical, walk.steps.size.typical
        if walk.rows.size.interval[1] <= _FEW_ROWS:
            steps = int(min(walk.steps.size.interval[1], LARGEST_INDEX))
        rows, steps = (rows, steps // lanes) if walk.along_row else (rows // lanes, steps)

        parts = min(next_power_of_two(-(-steps // _UNROLLED_STEPS)), _GROUP_SIZE) if walk.any_order else 1
        if not walk.along_row:
            # Neighbouring work-items take neighbouring rows, so rows are split only to fill the device.
            # Long ones keep it busy for long enough that several work-groups to a unit pay.
            wanted = (
                target.compute_units * _GROUP_SIZE * (16 if steps > _GROUP_SIZE else 8 if steps > 16 else 1)
            )
            idle = next_power_of_two(wanted // max(rows, 1)) // 2
            parts = max(min(parts, idle, _GROUP_SIZE // min(next_power_of_two(rows), 16 // lanes, 8)), 1)
            if parts > 1 and reductions * 2 * _GROUP_SIZE * lanes * 8 > target.local_memory:
                lanes = 1
        count = _GROUP_SIZE // parts
        while count > 1 and count * parts > _SMALLEST_GROUP and rows < count * target.compute_units:
            count //= 2
        return RowTile(count, parts, lanes)


def emit_gpu_rows(kernel: Kernel, evaluator: Evaluator) -> str:
    k, walk = kernel.k, Walk.of(evaluator.dispatch)
    tile = RowTile.choose(walk, k.target, len(evaluator.dispatch.reductions))
    row_lanes = 1 if walk.along_row else tile.lanes
    rows = walk.rows.size // row_lanes

    if not evaluator.dispatch.reduced and not evaluator.dispatch.scatter:
        return _emit_elementwise(kernel, evaluator, walk, tile)

    group, item = kernel.grid(ceil_div(rows, tile.rows), tile.rows * tile.parts)
    if walk.along_row:
        slot, part = item // tile.parts, item % tile.parts
    else:
        part, slot = item // tile.rows, item % tile.rows
    # Work-items past the end repeat the last row, because they must reach every barrier.
    row = group * tile.rows + slot
    exists = k.below(row, rows)
    place = walk.rows.at(minimum(row, rows - 1) * row_lanes + k.lane(row_lanes))
    own = _GpuRow(evaluator, place, walk, tile, slot, part)
    if rows.typical <= _FEW_GROUPS * tile.rows * k.target.compute_units:
        own.prefetch()
    own.emit(both(exists, k.below(part, 1)), exists)

    if not walk.steps.dims:
        return f"elementwise, width {tile.lanes}"
    return f"reduction, {tile.rows} rows of {tile.parts} work-items, width {tile.lanes}"


def _emit_elementwise(kernel: Kernel, evaluator: Evaluator, walk: Walk, tile: RowTile) -> str:
    """In a large tensor a work-item takes several vectors, and loads for all before it stores any."""
    k, dispatch, vectors = kernel.k, evaluator.dispatch, walk.rows.size // tile.lanes
    turns = 1
    if vectors.typical >= _MANY_GROUPS * tile.rows * k.target.compute_units:
        turns = max(_BYTES_IN_FLIGHT // (tile.lanes * max(map(element_bytes, dispatch.results))), 1)
        turns = min(turns, _UNROLLED_STEPS)
    shape, width = _lines_and_width(walk, tile)
    height = tile.rows // width
    counts = [ceil_div(shape[0], height), ceil_div(shape[1], width * turns)]
    group, item = kernel.grid(product(counts), tile.rows)
    down, across = delinearize(group, counts)
    line = down * height + item // width
    places = [(across * turns + turn) * width + item % width for turn in range(turns)]
    numbers = [minimum(line, shape[0] - 1) * shape[1] + minimum(place, shape[1] - 1) for place in places]
    steps = [loops_at(dispatch, walk.rows.at(number * tile.lanes + k.lane(tile.lanes))) for number in numbers]
    for loops in steps:
        for result in dispatch.results:
            evaluator.element(result, dispatch.index_of(result, loops))
    for place, loops in zip(places, steps, strict=True):
        evaluator.store(dispatch.results, loops, both(k.below(line, shape[0]), k.below(place, shape[1])))
    patches = f", {height} lines at once" * (height > 1)
    return f"elementwise, width {tile.lanes}" + f", {turns} vectors each" * (turns > 1) + patches


def _lines_and_width(walk: Walk, tile: RowTile) -> tuple[Index, int]:
    """The vectors as so many lines of some length, and how many work-items lie along a line.

    There is one line, unless it transposes. Then loads run down the lines, and both use whole sectors.
    """
    vectors, (length, rest) = walk.rows.size // tile.lanes, divmod(walk.transposed_line() or 0, tile.lanes)
    if length > _PATCH_WIDTH and not rest and (vectors // length).typical >= tile.rows // _PATCH_WIDTH:
        return (vectors // length, Expr.of(length)), _PATCH_WIDTH
    return (ONE, vectors), tile.rows


class _GpuRow(Row):
    def __init__(
        self, evaluator: Evaluator, place: Place, walk: Walk, tile: RowTile, slot: Expr, part: Expr
    ) -> None:
        super().__init__(evaluator, place, tile.lanes, along_row=walk.along_row)
        self.space, self.tile, self.slot, self.part = walk.steps, tile, slot, part
        self.width = tile.lanes if walk.along_row else 1
        self.steps, self.is_backwards = walk.steps.size // self.width, walk.is_backwards

    def prefetch(self) -> None:
        """Start the loads of every sweep at once, if the sweeps are unrolled."""
        turns = ceil_div(self.steps, self.tile.parts).constant
        for turn in range(turns) if turns and turns <= _UNROLLED_STEPS and self.tile.parts > 1 else ():
            loops = loops_at(self.dispatch, self.place, self._visit(Expr.of(turn)).place)
            self.evaluator.prefetch(self.dispatch.reads_of(self.dispatch.roots, loops))

    def sweep(self) -> Iterator[Iterator[Visit]]:
        turns = ceil_div(self.steps, self.tile.parts)
        with self.k.loop(ceil_div(turns, BLOCK_STEPS)) as block:
            yield self._block(block * BLOCK_STEPS, minimum(turns - block * BLOCK_STEPS, BLOCK_STEPS))

    def _block(self, first: Expr, count: Expr) -> Iterator[Visit]:
        if count.constant is not None and count.constant <= _UNROLLED_STEPS:
            yield from (self._visit(first + turn) for turn in range(count.constant))
        else:
            with self.k.loop(count) as turn:
                yield self._visit(first + turn)

    def _visit(self, turn: Expr) -> Visit:
        step, counts = turn * self.tile.parts + self.part, None
        if not divides(self.tile.parts, self.steps):
            step, counts = minimum(step, self.steps - 1), self.k.below(step, self.steps)
        step = self.steps - 1 - step if self.is_backwards else step
        return Visit(self.space.at(step * self.width + self.k.lane(self.width)), counts, stores=counts)

    def join(self, partial: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Through local memory, because a portable kernel cannot know the size of a sub-group."""
        k, parts, lanes = self.k, self.tile.parts, partial.type.lanes
        element = partial.type.element
        # Not every device keeps narrow integers in local memory.
        carried = Type("i32" if partial.type.bits < 32 else element, lanes)

        def address(part: Expr) -> Expr:
            return (part * self.tile.rows + self.slot) * lanes + k.lane(lanes)

        while parts > 1:
            shared = LocalMemory(k, carried, self.tile.rows * parts * lanes)
            with k.when(k.below(self.part, parts)):
                shared.store(address(self.part), partial)
            k.barrier()
            left = max(parts // _FAN_IN, 1)
            others = [
                shared.load(address(self.part % left + each * left)).to(element)
                for each in range(parts // left)
            ]
            partial, parts = reduce(combine, others), left
        return partial
