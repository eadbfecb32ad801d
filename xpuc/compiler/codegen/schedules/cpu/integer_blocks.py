"""A work-item's part of a GEMM on a CPU, where both operands are codes."""

from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import product
from operator import add

from xpuc.compiler.codegen.schedules.cpu.blocks import Block, Stretch
from xpuc.compiler.codegen.schedules.cpu.dot_products import DotProduct
from xpuc.compiler.codegen.schedules.cpu.vectors import LANES, PAIR, VECTOR, strips_of_rows
from xpuc.compiler.codegen.spirv.builder import Value, Variable
from xpuc.compiler.codegen.spirv.memory import private_memory
from xpuc.compiler.codegen.spirv.types import I32
from xpuc.ir.expr import Expr, ceil_div, minimum

_WORDS = I32.with_lanes(LANES)
_RUN = 32
"""Activations that are packed at once: a vector of int16 for the even steps, and one for the odd."""


class IntegerBlock(Block):
    """A group's products are summed in integers, and then scaled and added to floats."""

    @cached_property
    def dot(self) -> DotProduct:
        dot = DotProduct.of(self.gemm)
        assert dot
        return dot

    def _reserve(self) -> None:
        k, tile, dot = self.k, self.tile, self.dot
        groups = tile.depth // dot.group
        self.left = private_memory(k, _WORDS, tile.rows * groups * 2 * dot.words)
        self.left_scales = private_memory(k, VECTOR, tile.rows * groups)
        self.excesses = private_memory(k, _WORDS, tile.rows * groups) if dot.bias else None
        self.sums = private_memory(k, VECTOR, tile.rows * groups) if dot.right.coding.is_shifted else None
        """Of each group of activations, which the weights' offset multiplies."""
        self.right = (
            private_memory(k, _WORDS, groups * 2 * dot.words * PAIR) if tile.rows > tile.strip else None
        )

    def _groups(self, stretch: Stretch) -> Expr:
        return ceil_div(stretch.length, self.dot.group)

    def _slot(self, row: Expr, group: Expr) -> Expr:
        """Where a row's group is packed. A strip's rows lie together, so one pointer serves them all."""
        strip, groups = self.tile.strip, self.tile.depth // self.dot.group
        return (row // strip * groups + group) * strip + row % strip

    def _pack_left(self, stretch: Stretch) -> None:
        k, dot = self.k, self.dot
        with k.loop(self.strips * self.tile.strip) as row, k.loop(self._groups(stretch)) as group:
            source = minimum(self.row + row, self.gemm.rows.size - 1)
            slot, first = self._slot(row, group), stretch.first + group * dot.group
            self.left_scales.store(slot, dot.left.scales(self.batch, source, first) * dot.unit)
            halves, run = [], min(_RUN, dot.group)
            for start in range(0, dot.group, run):
                steps = first + start + 4 * k.lane(run // 4)
                pairs = dot.left.words(self.batch, source, steps).reinterpret("i16")
                halves += [pairs << 8 >> 8, pairs >> 8]
                for half, packed in enumerate(map(dot.pack_activations, halves[-2:])):
                    word = start // dot.right.per_word + k.lane(packed.type.lanes)
                    self.left.store((2 * slot + half) * dot.words + word, packed)
            if self.excesses:
                self.excesses.store(slot, reduce(add, halves).fold(add).to("i32") * dot.bias)
            if self.sums:
                scale = dot.left.scales(self.batch, source, first)
                self.sums.store(slot, reduce(add, halves).fold(add).to("f32") * scale)

    def _weights(self, columns: Expr, stretch: Stretch, word: Expr) -> list[Value]:
        """A short last group repeats its last word. The activations there are zeros."""
        codes, size = self.dot.right, self.gemm.depth.size
        word += stretch.first // codes.per_word
        if size % codes.group != 0:
            word = minimum(word, (size - 1) // codes.per_word)
        return self.dot.part_weights(codes.words(self.batch, columns, word * codes.per_word))

    def _packed_at(self, panel: Expr, word: Expr, half: int) -> Expr:
        words = self.tile.depth // self.dot.right.per_word
        return ((panel * words + word) * 2 + half) * LANES + self.k.lane(LANES)

    def _pack_right(self, column: Expr, panel: Expr, stretch: Stretch) -> None:
        assert self.right
        with self.k.loop(self._groups(stretch) * self.dot.words) as word:
            for half, weights in enumerate(self._weights(self._columns_of(column, panel), stretch, word)):
                self.right.store(self._packed_at(panel, word, half), weights)

    def _multiply(self, column: Expr, panels: Sequence[Expr], stretch: Stretch) -> None:
        k, dot = self.k, self.dot
        columns = {panel: self._columns_of(column, panel) for panel in panels}
        for rows in strips_of_rows(k, self.rows, self.tile.strip):
            totals = {place: Variable(k.constant(0, VECTOR)) for place in product(rows, panels)}
            with k.loop(self._groups(stretch)) as group:
                sums = self._sum_group(rows, columns, stretch, group)
                for panel in panels:
                    place = self.batch, columns[panel], stretch.first + group * dot.group
                    scales, offsets = dot.right.scales(*place), dot.right.offsets(*place)
                    for row in rows:
                        slot, total = self._slot(row, group), totals[row, panel]
                        exact = dot.finish(sums[row, panel].get())
                        if self.excesses:
                            exact -= self.excesses.load(slot)
                        total.set((exact.to("f32") * self.left_scales.load(slot)).fma(scales, total.get()))
                        if offsets and self.sums:
                            total.set(offsets.fma(self.sums.load(slot), total.get()))
            self._keep(column, totals, stretch)

    def _sum_group(
        self, rows: Sequence[Expr], columns: dict[Expr, Expr], stretch: Stretch, group: Expr
    ) -> dict[tuple[Expr, Expr], Variable]:
        k, dot = self.k, self.dot
        sums = {place: Variable(k.constant(0, _WORDS)) for place in product(rows, columns)}

        def parted(panel: Expr, word: Expr) -> list[Value]:
            if self.right:
                return [self.right.load(self._packed_at(panel, word, half)) for half in range(2)]
            return self._weights(columns[panel], stretch, word)

        with k.loop(dot.words) as step:
            weights = {panel: parted(panel, group * dot.words + step) for panel in columns}
            for half, row in product(range(2), rows):
                activations = self.left.load((2 * self._slot(row, group) + half) * dot.words + step)
                for panel in columns:
                    total = sums[row, panel]
                    total.set(dot.add(total.get(), weights[panel][half], activations))
        return sums
