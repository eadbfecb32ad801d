"""A dispatch's matmul or convolution as a batched GEMM. A convolution's left operand is a view of windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import product
from operator import add, or_
from typing import TypeAlias, TypeVar

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.math import integers
from xpuc.compiler.codegen.schedules.common.experts import SortedRows, choose_expert
from xpuc.compiler.codegen.schedules.common.space import Space, likely_sizes, loops_at, spell_sizes
from xpuc.compiler.codegen.spirv.builder import Value, vector
from xpuc.compiler.codegen.spirv.memory import Memory
from xpuc.ir.coding import FLOAT_CODES, Coding, Part
from xpuc.ir.dispatches import Access, Dispatch
from xpuc.ir.expansions import Expansion
from xpuc.ir.expr import ONE, ZERO, Expr, Index, ceil_div, maximum, variable
from xpuc.ir.generics import Generic, Roles
from xpuc.ir.ops import element_bytes, element_of, producer
from xpuc.ir.shapes import LARGEST_INDEX
from xpuc.ir.views import Read, is_view

T = TypeVar("T")

Corner: TypeAlias = tuple[Expr, Expr, Expr]
"""A batch, a first row and a first column."""


class Gemm:
    def __init__(self, evaluator: Evaluator, number: int = 0, strip: int | None = None) -> None:
        """`number` tells the products of a pair of GEMVs apart. A GEMV may take its rows by the `strip`."""
        self.evaluator, self.dispatch = evaluator, evaluator.dispatch
        self.generic = self.dispatch.products[number]
        roles = Roles.of(self.generic, self.dispatch.extents)
        self.batch, self.rows, self.columns, self.depth = (
            Space(self.dispatch, dims) for dims in (roles.batch, roles.rows, roles.columns, roles.depth)
        )
        self.sorted = SortedRows(evaluator, roles) if self.generic.has_sorted_rows else None
        if self.sorted:
            self.batch, self.rows = self.sorted.batch, self.sorted.rows
        self._expert = {loop: self.dispatch.loops[loop] for loop in roles.experts}
        self.sides = (self.rows, self.columns)
        """What each operand runs along, besides the depth."""
        self.elements = [element_of(operand) for operand in self.generic.operands[:2]]
        self.panel = _panel_width(self.dispatch, self.generic, roles)
        """The width of the panels in which the right operand is packed, or 0 if it is not."""
        self.strip = strip or self.most_rows
        self.strips = ONE if self.strip in (1, self.most_rows) else ceil_div(self.rows.size, self.strip)
        """How many cover the rows. Only a call with one row takes a strip of one."""

    @cached_property
    def packed(self) -> "Words | None":
        """The right operand, if it is halves that are packed in words for a matrix unit."""
        right = self.generic.operands[1]
        words = Words(self, 1, 16)
        return (
            words if self.is_stored and self.dispatch.layout(right).joined and words.lie_in_words() else None
        )

    @property
    def words(self) -> "Words | None":
        """The right operand, if it lies in words of either kind."""
        return self.codes[1] or self.packed

    def is_a_view(self, operand: int) -> bool:
        """Whether it shows a buffer's elements and nothing else."""
        op = producer(self.generic.operands[operand])
        while op is not None and is_view(op, self.dispatch.shapes) and op.name != "tensor.pad":
            op = producer(op.operands[0])
        return op is None

    @property
    def is_stored(self) -> bool:
        """Whether the right operand is only loaded, rather than computed or expanded from codes."""
        return producer(self.generic.operands[1]) is None

    @property
    def most_rows(self) -> int:
        return int(min(self.rows.size.interval[1], LARGEST_INDEX))

    def likely_sizes(self) -> list[tuple[int, ...]]:
        """The batch, rows, columns and depth to tune for: one set, or three that span the dynamic ranges."""
        return likely_sizes(self._sizes)

    @property
    def _sizes(self) -> list[Expr]:
        rows = self.sorted.mean_rows if self.sorted else self.rows.size
        return [self.batch.size, rows, self.columns.size, self.depth.size]

    @property
    def problem(self) -> str:
        """What a tuned tile is filed under: all that sets one GEMM's speed apart from another's."""
        sizes = spell_sizes(self._sizes)
        ways = "".join("d" if self.runs_along_depth(operand) else "s" for operand in range(2))
        types = (
            f"i{codes.coding.bits}" if codes else own
            for codes, own in zip(self.codes, self.elements, strict=True)
        )
        return f"{'*'.join(types)} {sizes} {ways}" + " windowed" * (len(self.depth.dims) > 1)

    def count_tiles(self, rows: int, columns: int) -> Index:
        """How many of this size cover the result: along the batch, down and across."""
        if self.sorted:
            return self.sorted.count_tiles(rows), ONE, ceil_div(self.columns.size, columns)
        return self.batch.size, ceil_div(self.rows.size, rows), ceil_div(self.columns.size, columns)

    def enter_strip(self, group: Expr, across: Expr) -> Corner:
        """For a GEMV's work-group: its batch, its first row, and which it is of so many `across`.

        Neighbours take the same columns, so that all but one find the weights in a cache.
        """
        block, strip = group // self.strips, group % self.strips
        batch, place = block // across, block % across
        self.enter(batch)
        return batch, strip * self.strip, place

    def enter(self, batch: Expr, rows: int = 1) -> None:
        """Before a kernel loads anything: its work-group's batch, and how many rows a tile has."""
        if self.sorted:
            self.sorted.enter(batch, rows)
        elif self._expert:
            choose_expert(self.evaluator, self.batch.at(batch))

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
        loads = self.dispatch.operand_loads(operand, self.generic)
        return not loads or space.is_contiguous(loads[0].offset)

    def load(self, operand: int, batch: Expr, along: Expr, depth: Expr) -> Value:
        return self.evaluator.operand(self.generic, operand, self._loops(operand, batch, along, depth))

    def accesses(self, operand: int, batch: Expr, along: Expr, depth: Expr) -> list[Access]:
        """What `load` would read."""
        return self.dispatch.loads([self.read(operand, batch, along, depth)])

    @cached_property
    def codes(self) -> list["Codes | None"]:
        """For each operand, its codes and scales, if it has any and they can be read in words."""
        found = [
            each and Codes(self, operand, each.coding.word_bits, each.coding)
            for operand, each in enumerate(self.dispatch.expansions(self.generic))
        ]
        return [each if each and each.lie_in_words() else None for each in found]

    @property
    def is_in_integers(self) -> bool:
        """Whether the left operand is int8 in the groups of the right, whose codes are integers too."""
        left, right = self.codes
        if not (left and right) or left.group != right.group or right.coding.float_type:
            return False
        return left.coding == Coding(8, left.coding.axis, left.group)

    def read(self, operand: int, batch: Expr, along: Expr, depth: Expr) -> Read:
        index = self.generic.index(operand, self._loops(operand, batch, along, depth))
        return Read(self.generic.operands[operand], index)

    def _loops(self, operand: int, batch: Expr, along: Expr, depth: Expr) -> Index:
        places = self.batch.at(batch), self.sides[operand].at(along), self.depth.at(depth)
        return loops_at(self.dispatch, *places, self._expert)

    def output(self, batch: Expr, row: Expr, column: Expr) -> Index:
        return loops_at(self.dispatch, self.batch.at(batch), self.rows.at(row), self.columns.at(column))

    def offset_at(self, offset: Expr, loops: Index) -> Expr:
        """An offset in terms of the domain's loops, at one step of them."""
        pairs = zip(self.dispatch.loops, loops, strict=True)
        return offset.substitute({each: at for loop, at in pairs for each in loop.variables})

    @cached_property
    def streamed(self) -> list[Access]:
        """What the epilogue reads and writes that is as large as the result, and lies along its rows."""
        dispatch = self.dispatch
        return [
            access
            for access in dispatch.loads() + dispatch.stores()
            if dispatch.shapes.count(access.tensor) == self.batch.size * self.rows.size * self.columns.size
            and self.columns.is_contiguous(access.offset)
        ]


@dataclass(frozen=True)
class Words:
    """An operand in whose buffer a word of 32 bits holds consecutive steps of the depth, the first lowest."""

    gemm: Gemm
    operand: int
    bits: int

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def memory(self) -> Memory:
        return self.gemm.evaluator.buffers[self._access(ZERO, ZERO, ZERO).tensor].words

    def lie_in_words(self) -> bool:
        batch, along, word = (variable(name, 0, None) for name in ("batch", "along", "word"))
        ends = (self.accesses(batch, along, word * self.per_word + at) for at in (0, self.per_word - 1))

        def is_word(first: Access, last: Access) -> bool:
            count = 4 // element_bytes(first.tensor)
            return first.offset.content % count == 0 and last.offset - first.offset == count - 1

        return self.gemm.depth.size.constant is not None and all(map(is_word, *ends))

    def offset(self, batch: Expr, along: Expr, depth: Expr) -> Expr:
        """In `memory`, of the word that starts at `depth`."""
        access = self._access(batch, along, depth)
        return access.offset * element_bytes(access.tensor) // 4

    def words(self, batch: Expr, along: Expr, depth: Expr) -> Value:
        """From `depth`, a multiple of `per_word`. Past the end, weights have junk and activations zeros."""
        return self.memory.load(self.offset(batch, along, depth))

    def without_padding(self, words: Value, depth: Expr) -> Value:
        """The words that were loaded from `depth`, with zeros past the end: junk could be a NaN."""
        left = words.k.index(maximum(self.gemm.depth.size - depth, 0))
        return words & (left < self.per_word).select((left.like(1) << left * self.bits) - 1, -1)

    def unpack(self, words: Value) -> list[Value]:
        """Each step in f32."""
        element = self.gemm.elements[self.operand]
        pairs = [words.lane(lane).reinterpret(element).to("f32") for lane in range(words.type.lanes)]
        return [vector([pair.lane(step) for pair in pairs]) for step in range(self.per_word)]

    def _access(self, batch: Expr, along: Expr, depth: Expr) -> Access:
        (access,) = self.accesses(batch, along, depth)
        return access

    def accesses(self, batch: Expr, along: Expr, depth: Expr) -> list[Access]:
        return self.gemm.accesses(self.operand, batch, along, depth)


@dataclass(frozen=True)
class Codes(Words):
    """A quantized operand. An element is its code in a word times a scale, plus an offset if it has any."""

    coding: Coding

    @property
    def group(self) -> int:
        """The steps of the depth that share a scale."""
        return self.coding.run

    @property
    def padded_depth(self) -> Expr:
        """In whole groups."""
        return ceil_div(self.gemm.depth.size, self.group) * self.group

    def words(self, batch: Expr, along: Expr, depth: Expr) -> Value:
        if not self.coding.has_planes:
            return super().words(batch, along, depth)
        evaluator, element = self.gemm.evaluator, self._element(batch, along, depth)
        fields: list[Value] = []
        for byte, (width, lowest) in zip(element.planes, self.coding.planes, strict=True):
            offset = self.gemm.dispatch.offset(byte.source, byte.index) // 4
            load = partial(evaluator.buffers[byte.source].words.load, offset)
            shift = evaluator.k.index(element.index[self.coding.axis] // 4 % (8 // width) * width)
            field = evaluator.k.once((byte.source, offset), load).shift_in_zeros(shift)
            fields.append((field & (2**width - 1) * 0x01010101) << lowest + 8 - self.coding.bits)
        return reduce(or_, fields)

    def bytes(self, batch: Expr, along: Expr, depth: Expr) -> Value:
        (code,) = self._element(batch, along, depth).planes
        return self.gemm.evaluator.element(code.source, code.index)

    def scales(self, batch: Expr, along: Expr, depth: Expr) -> Value:
        return self.stored_scales(batch, along, depth).to("f32")

    def stored_scales(self, batch: Expr, along: Expr, depth: Expr) -> Value:
        scales = self._product(self._element(batch, along, depth), "scales", "block_scales")
        return scales.to("f32") * 2.0 ** (self.coding.bits - 8) if self.coding.has_planes else scales

    def offsets(self, batch: Expr, along: Expr, depth: Expr) -> Value | None:
        """What a code of 0 stands for."""
        element, bias, terms = self._element(batch, along, depth), self.coding.bias, []
        if "zeros" in element.parts or bias:
            zeros = self._product(element, "zeros").to("f32") if "zeros" in element.parts else 0
            terms.append(self._product(element, "scales", "block_scales").to("f32") * (bias - zeros))
        if "offsets" in element.parts:
            terms.append(self._product(element, "offsets", "block_offsets").to("f32"))
        return reduce(add, terms) if terms else None

    def scale_access(self, batch: Expr, along: Expr, depth: Expr) -> Access:
        (access,) = self.gemm.dispatch.loads([self._element(batch, along, depth).parts["scales"]])
        return access

    def unpack(self, words: Value) -> list[Value]:
        """Each step's codes as f32. A code is put into a float's mantissa, since converting is slower."""
        if self.coding.float_type:
            return [self.step(words, number) for number in range(self.per_word)]
        codes, half = [], 1 << self.bits - 1
        for source, at in product((words, words.shift_in_zeros(16)), range(0, 16, self.bits)):
            # The float in which bit `at` counts one. Flipping a code's sign bit adds `half` to it.
            exponent, base = 127 + 23 - at << 23, 2.0 ** (23 - at)
            biased = source & (2 * half - 1 << at) ^ words.k.second_constant(exponent | half << at)
            codes.append(biased.bitcast("f32") - (base + half))
        return codes

    def step(self, words: Value, number: int) -> Value:
        """One step's codes as f32. On a CPU two shifts and a conversion are faster than `unpack`."""
        top = words << 32 - self.bits * (number + 1)
        if not self.coding.float_type:
            return (top >> 32 - self.bits).to("f32")
        mantissa, bias = FLOAT_CODES[self.coding.float_type]
        normal = (((top & 0x7F000000) >> 1 + mantissa) + (127 - bias << 23)).bitcast("f32")
        subnormal = normal.fma(2, -(2.0 ** (1 - bias)))
        return (integers.minimum(normal.bitcast("i32"), subnormal.bitcast("i32")) | top & 1 << 31).bitcast(
            "f32"
        )

    def _product(self, element: Expansion, *parts: Part) -> Value:
        """A single part stays in its own type."""
        reads = [read for part, read in element.parts.items() if part in parts]
        factors = [self.gemm.evaluator.element(read.source, read.index) for read in reads]
        return reduce(lambda first, second: first.to("f32") * second.to("f32"), factors)

    def _element(self, batch: Expr, along: Expr, depth: Expr) -> Expansion:
        found = Expansion.behind(self.gemm.read(self.operand, batch, along, depth), self.gemm.dispatch.shapes)
        assert found is not None
        return found

    def accesses(self, batch: Expr, along: Expr, depth: Expr) -> list[Access]:
        planes = self._element(batch, along, depth).planes
        return [access for plane in planes for access in self.gemm.dispatch.loads([plane])]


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


def is_gemv(dispatch: Dispatch, products: int = 1) -> bool:
    """Whether it multiplies so few rows by packed weights that reading those takes most of its time."""
    if not len(dispatch.reductions) == len(dispatch.products) == products or ZERO in dispatch.extents:
        return False
    roles = Roles.of(dispatch.products[0], dispatch.extents)
    has_static_depth = Space(dispatch, roles.depth).size.constant is not None
    if not (dispatch.shapes.has_few_rows(dispatch.products[0]) and has_static_depth):
        return False
    if dispatch.reductions[0].has_sorted_rows or any(map(dispatch.spans_reduction, dispatch.results)):
        return False
    width, *others = {_panel_width(dispatch, each, roles) for each in dispatch.products}
    return width > 0 and not others


def _panel_width(dispatch: Dispatch, product: Generic, roles: Roles) -> int:
    """What the right operand loads must all be in panels of its columns, and safe to read to their end."""
    if len(roles.columns) != 1:
        return 0
    (dim,) = roles.columns
    # Without an upper bound, so that no index is simplified in a way that holds only within the extent.
    column = variable("column", 0, None)
    loops = (*dispatch.loops[:dim], column, *dispatch.loops[dim + 1 :])
    wanted = Read(product.operands[1], product.index(1, dispatch.position(product.op, loops)))
    widths = set()
    for load in dispatch.loads([wanted]):
        layout = dispatch.layout(load.tensor)
        if not layout.panel:
            return 0
        others = [load.index[each] for each in layout.order]
        along = others.pop(layout.stacked)
        start = (along - column).constant
        is_whole = start is not None and start % layout.panel == 0
        widths.add(layout.panel if is_whole and not any(at.depends_on(column) for at in others) else 0)
    return widths.pop() if len(widths) == 1 else 0
