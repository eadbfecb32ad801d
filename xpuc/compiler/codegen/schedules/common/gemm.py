"""A dispatch's matmul or convolution as a batched GEMM. A convolution's left operand is a view of windows."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from xpuc.compiler.codegen.evaluator import Body, Evaluator
from xpuc.compiler.codegen.schedules.common.space import Space, likely_sizes, loops_at, spell_sizes
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.ir.dialect import INLINE
from xpuc.ir.dispatches import Access, Dispatch
from xpuc.ir.expr import ZERO, Expr, Index, ceil_div, variable
from xpuc.ir.generics import Roles
from xpuc.ir.ops import element_of, producer
from xpuc.ir.shapes import Shapes
from xpuc.ir.views import Read, is_view, trace

T = TypeVar("T")


class Gemm:
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.dispatch = evaluator, evaluator.dispatch
        (self.generic,) = self.dispatch.reductions
        roles = Roles.of(self.generic, self.dispatch.extents)
        self.batch, self.rows, self.columns, self.depth = (
            Space(self.dispatch, dims) for dims in (roles.batch, roles.rows, roles.columns, roles.depth)
        )
        self.sides = (self.rows, self.columns)
        """What each operand runs along, besides the depth."""
        self.elements = [element_of(operand) for operand in self.generic.operands[:2]]
        self.panel = _panel_width(self.dispatch, roles)
        """The width of the panels in which the right operand is packed, or 0 if it is not."""

    @property
    def is_paired(self) -> bool:
        """Whether the right operand is packed for Intel's matrix unit."""
        return any(self.dispatch.layout(load.tensor).paired for load in self.dispatch.operand_loads(1))

    @property
    def is_stored(self) -> bool:
        """Whether the right operand is only loaded, rather than computed or expanded from codes."""
        return producer(self.generic.operands[1]) is None

    @property
    def most_rows(self) -> int:
        return int(self.rows.size.interval[1])

    def likely_sizes(self) -> list[tuple[int, ...]]:
        """The batch, rows, columns and depth to tune for: one set, or three that span the dynamic ranges."""
        return likely_sizes([space.size for space in (self.batch, self.rows, self.columns, self.depth)])

    @property
    def problem(self) -> str:
        """What a tuned tile is filed under: all that sets one GEMM's speed apart from another's."""
        sizes = spell_sizes([space.size for space in (self.batch, self.rows, self.columns, self.depth)])
        ways = "".join("d" if self.runs_along_depth(operand) else "s" for operand in range(2))
        return f"{'*'.join(self.elements)} {sizes} {ways}" + " windowed" * (len(self.depth.dims) > 1)

    def count_tiles(self, rows: int, columns: int) -> Index:
        """How many of this size cover the result: along the batch, down and across."""
        return self.batch.size, ceil_div(self.rows.size, rows), ceil_div(self.columns.size, columns)

    def readable(self, operand: int) -> Expr:
        """How far along its side an operand may be read. A packed one has whole panels."""
        size = self.sides[operand].size
        return ceil_div(size, self.panel) * self.panel if operand == 1 and self.panel else size

    def is_contiguous_in_depth(self, operand: int) -> bool:
        return self._is_contiguous(operand, self.depth)

    def runs_along_depth(self, operand: int) -> bool:
        """Whether the operand's vectors should lie along the depth rather than along its side."""
        return self.is_contiguous_in_depth(operand) or not self._is_contiguous(operand, self.sides[operand])

    def _is_contiguous(self, operand: int, space: Space) -> bool:
        loads = self.dispatch.operand_loads(operand)
        return not loads or space.is_contiguous(loads[0].offset)

    def load(self, operand: int, batch: Expr, along: Expr, depth: Expr) -> Value:
        return self.evaluator.operand(self.generic, operand, self._loops(operand, batch, along, depth))

    def accesses(self, operand: int, batch: Expr, along: Expr, depth: Expr) -> list[Access]:
        """What `load` would read."""
        index = self.generic.index(operand, self._loops(operand, batch, along, depth))
        return self.dispatch.loads([Read(self.generic.operands[operand], index)])

    def load_run(self, batch: Expr, column: Expr, depths: Sequence[Expr]) -> tuple[list[Value], Value | None]:
        """Steps of the right operand in f32, or their codes and scale if they are quantized with one."""
        evaluator, shapes = self.evaluator, self.dispatch.shapes
        indices = [self.generic.index(1, self._loops(1, batch, column, depth)) for depth in depths]
        right = self.generic.operands[1]
        found = [_expansion_behind(Read(right, index), shapes) for index in indices]
        if (reads := [read for read in found if read]) and len(reads) == len(found):
            expansion = shapes.generic(reads[0].source.owner.operation)
            if len({expansion.index(1, read.index) for read in reads}) == 1:
                code, scale = expansion.yielded[0].owner.operands
                steps = [Body(evaluator, expansion, read.index) for read in reads]
                return [step.value(code) for step in steps], steps[0].value(scale)
        return [evaluator.element(right, index).to("f32") for index in indices], None

    def _loops(self, operand: int, batch: Expr, along: Expr, depth: Expr) -> Index:
        return loops_at(
            self.dispatch, self.batch.at(batch), self.sides[operand].at(along), self.depth.at(depth)
        )

    def output(self, batch: Expr, row: Expr, column: Expr) -> Index:
        return loops_at(self.dispatch, self.batch.at(batch), self.rows.at(row), self.columns.at(column))


def _expansion_behind(read: Read, shapes: Shapes) -> Read | None:
    """The element of an expanded weight that `read` shows, if only views lie between them."""
    op = producer(read.source)
    if op is None:
        return None
    if INLINE.is_on(op):
        return read if element_of(op.operands[0]) == "i8" else None
    if not is_view(op, shapes) or op.name == "tensor.pad":
        return None
    (inner,) = trace([read], lambda value: value != read.source, shapes)
    return _expansion_behind(inner, shapes)


def steadiest_first(tiles: Sequence[T], costs: Sequence[Callable[[T], float]]) -> list[T]:
    """By how far a tile falls behind the best one, under whichever of `costs` suits it worst."""
    table = [[cost(tile) for tile in tiles] for cost in costs]
    ratios = [[each / min(row) for each in row] for row in table]
    order = sorted(range(len(tiles)), key=lambda place: max(row[place] for row in ratios))
    return [tiles[place] for place in order]


def add_run(total: Value, lefts: Sequence[Value], rights: Sequence[Value], scale: Value | None) -> Value:
    """The run is summed by itself, so that it is scaled once, and need not wait for the run before it."""
    run = lefts[0] * rights[0]
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        run = left.fma(right, run)
    return run.fma(scale, total) if scale else run + total


def is_gemv(dispatch: Dispatch) -> bool:
    """Whether it multiplies so few rows by packed weights that reading those takes most of its time."""
    if len(dispatch.reductions) != 1 or not dispatch.reductions[0].is_product or ZERO in dispatch.extents:
        return False
    roles = Roles.of(dispatch.reductions[0], dispatch.extents)
    if not roles.has_few_rows(dispatch.extents) or Space(dispatch, roles.depth).size.constant is None:
        return False
    if any(map(dispatch.spans_reduction, dispatch.results)):
        return False
    return _panel_width(dispatch, roles) > 0


def _panel_width(dispatch: Dispatch, roles: Roles) -> int:
    """What the right operand loads must all be in panels of its columns, and safe to read to their end."""
    if len(roles.columns) != 1:
        return 0
    product, (dim,) = dispatch.reductions[0], roles.columns
    # Without an upper bound, so that no index is simplified in a way that holds only within the extent.
    column = variable("column", 0, None)
    loops = (*dispatch.loops[:dim], column, *dispatch.loops[dim + 1 :])
    wanted = Read(product.operands[1], product.index(1, dispatch.position(product.op, loops)))
    widths = set()
    for load in dispatch.loads([wanted]):
        layout = dispatch.layout(load.tensor)
        if not layout.panel:
            return 0
        along, *others = (load.index[each] for each in layout.order)
        start = (along - column).constant
        is_whole = start is not None and start % layout.panel == 0
        widths.add(layout.panel if is_whole and not any(at.depends_on(column) for at in others) else 0)
    return widths.pop() if len(widths) == 1 else 0
