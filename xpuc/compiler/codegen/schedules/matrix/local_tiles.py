"""An operand's tile on its way from device memory, through registers, to shared local memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from xpuc.compiler.codegen.schedules.common.gemm import Codes, Gemm
from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.compiler.codegen.spirv.builder import KernelBuilder, Value, Variable, vector
from xpuc.compiler.codegen.spirv.memory import LocalMemory
from xpuc.compiler.codegen.spirv.types import I32, Type
from xpuc.ir.expr import ONE, ZERO, Expr, ceil_div, delinearize
from xpuc.ir.layout import Layout
from xpuc.ir.views import confine
from xpuc.targets.matrices import LEFT, MatrixInstruction

WORDS = I32.with_lanes(4)
"""What a work-item moves at once."""
PADDING_BYTES = WORDS.nbytes
"""Added to each line of a tile, so that the lines start in different banks."""
_HALVES = 8
"""In one such vector."""


@dataclass(frozen=True)
class Operand:
    element: str
    along_depth: bool
    """Whether its vectors lie along the depth rather than along its side."""
    side: Expr
    """How far it may be read."""
    depth: Expr
    load: Callable[[Expr, Expr], Value]
    """Given the places along the side and the depth."""
    panel: int = 0
    """The width of the panels that it is packed in, if it is."""
    channels: Expr | None = None
    """If the depth runs through a window, its steps at each place of that."""
    is_planar: bool = False
    """Whether it lies along its side in memory although its vectors do not, as an NCHW image does."""

    @property
    def lies_along_side(self) -> bool:
        return self.is_planar or not self.along_depth

    @staticmethod
    def of(gemm: Gemm, role: int, batch: Expr) -> Operand:
        dims, along_depth = gemm.depth.dims, gemm.runs_along_depth(role)
        channels = gemm.dispatch.extents[dims[-1]] if dims[1:] else None
        # A pixel's channels share its pads, and a window's pixels are not aligned anyway.
        is_planar = not along_depth and gemm.generic.is_windowed(role) and divides(_HALVES, channels or ONE)
        load, panel = partial(gemm.load, role, batch), gemm.panel if role else 0
        return Operand(
            gemm.elements[role],
            along_depth or is_planar,
            gemm.readable(role),
            gemm.depth.size,
            load,
            panel,
            channels,
            is_planar,
        )


@dataclass(frozen=True)
class TileShape:
    """How a tile lies in shared local memory. With two buffers, one can be filled while the other is read."""

    role: int
    element: str
    side: int
    depth: int
    layout: Layout
    padded: tuple[int, int]
    buffers: int

    @staticmethod
    def for_unit(
        instruction: MatrixInstruction, role: int, side: int, depth: int, along_depth: bool, buffers: int = 1
    ) -> TileShape:
        """XMX wants its registers' image. For the others, a tile's lines run as they do in device memory."""
        element = (instruction.left, instruction.right)[role]
        if instruction.kind != "xmx":
            return TileShape.in_lines(role, element, side, depth, along_depth, buffers)
        if (role == LEFT) != instruction.is_transposed:
            # Two more rows of 32 bytes put the next instruction's steps in other banks.
            layout, padded = Layout((1, 0), panel=instruction.shape[2]), (side + 2, depth)
        else:
            layout, padded = Layout((0, 1), instruction.width, 1, 4 // Type(element).nbytes), (side, depth)
        return TileShape(role, element, side, depth, layout, padded, buffers)

    @staticmethod
    def in_lines(
        role: int, element: str, side: int, depth: int, along_depth: bool, buffers: int
    ) -> TileShape:
        padding = PADDING_BYTES // Type(element).nbytes
        order, padded = (
            ((0, 1), (side, depth + padding)) if along_depth else ((1, 0), (side + padding, depth))
        )
        return TileShape(role, element, side, depth, Layout(order), padded, buffers)

    @property
    def nbytes(self) -> int:
        return self.buffers * math.prod(self.padded) * Type(self.element).nbytes


class LocalTile:
    """It is held in words, since a shader cannot cast pointers, and tiles take each other's place."""

    def __init__(
        self,
        shape: TileShape,
        words: LocalMemory,
        first_byte: int = 0,
        shuffle: Callable[[Expr], Expr] | None = None,
    ) -> None:
        """`shuffle` gives the place of a step of the depth, if the other operand wants another order."""
        self.shuffle = shuffle
        self.k, self.shape, self.words, self._first = words.k, shape, words, first_byte // 4
        self.role, self.per_word = shape.role, 4 // Type(shape.element).nbytes
        self.along_depth = shape.layout.order == (0, 1) or bool(shape.layout.panel)
        """Whether a word's elements are steps of the depth."""
        self.pitch = shape.padded[self.along_depth] // self.per_word
        """The words from one line to the next."""

    @staticmethod
    def alone(k: KernelBuilder, shape: TileShape) -> LocalTile:
        return LocalTile(shape, LocalMemory(k, WORDS, shape.nbytes // 4))

    def shuffled(self, shuffle: Callable[[Expr], Expr]) -> LocalTile:
        """The same memory, for a loader."""
        return LocalTile(self.shape, self.words, self._first * 4, shuffle)

    def _offset(self, along: Expr, depth: Expr) -> Expr:
        depth = self.shuffle(depth) if self.shuffle else depth
        return self.shape.layout.offset((along, depth), tuple(map(Expr.of, self.shape.padded)))

    def word(self, along: Expr, depth: Expr, shift: Expr = ZERO) -> Expr:
        """`shift` leads to another buffer than the first."""
        return self._first + shift + self._offset(along, depth) // self.per_word

    def store(
        self, along: Expr, depth: Expr, block: Mapping[tuple[int, int], Value], shift: Expr = ZERO
    ) -> None:
        """Elements, by how far they lie from a corner that is aligned to them. They must fill whole words."""
        places = sorted(block, key=lambda place: self._offset(*map(Expr.of, place)).offset)
        pieces = [places[at : at + self.per_word] for at in range(0, len(places), self.per_word)]
        words = {
            piece[0]: vector([block[place] for place in piece]).to(self.shape.element).reinterpret("i32")
            for piece in pieces
        }
        self.store_words(along, depth, words, shift)

    def store_words(
        self, along: Expr, depth: Expr, words: Mapping[tuple[int, int], Value], shift: Expr
    ) -> None:
        """Each by the place of its first element. Those that fill a vector are stored as one."""
        start, lanes = self.word(along, depth, shift), WORDS.lanes
        left = {self._offset(*map(Expr.of, at)).offset // self.per_word: word for at, word in words.items()}
        for first in sorted(left):
            if first in left:
                count = lanes if all(first + each in left for each in range(lanes)) else 1
                run = vector([left.pop(first + each) for each in range(count)])
                self.words.store(start + first + self.k.lane(count), run)


class TileLoader:
    """A work-item's share of a tile: some blocks, which wait in registers as they were loaded."""

    def __init__(self, tile: LocalTile, operand: Operand, item: Expr, group_size: int) -> None:
        self.k, self.tile, self.operand = tile.k, tile, operand
        side, depth = tile.shape.side, tile.shape.depth
        self.wide, self.deep = self._block(1 << (side * depth // group_size).bit_length() >> 1)
        # Neighbouring work-items read neighbouring memory, so they finish one panel before the next.
        across = math.gcd(side, operand.panel) // self.wide if operand.lies_along_side else 1
        counts = [Expr.of(each) for each in (side // self.wide // across, depth // self.deep, across)]
        count, self.corners = side * depth // (self.wide * self.deep), []
        for first in range(0, count, group_size):
            panel, step, place = delinearize((first + item) % count, counts)  # Spare work-items repeat some.
            self.corners.append(((panel * across + place) * self.wide, step * self.deep))
        self._registers = [
            [Variable(self.k.constant(0, each)) for each in self._types()] for _ in self.corners
        ]

    def _block(self, share: int) -> tuple[int, int]:
        """Its extents along the side and the depth: one line, or several that are to be transposed.

        `share` is a work-item's number of elements, rounded down to a power of two.
        """
        tile, operand = self.tile, self.operand
        length, count = (tile.shape.side, tile.shape.depth)[:: -1 if operand.along_depth else 1]
        run = WORDS.nbytes // Type(operand.element).nbytes
        if operand.channels is not None and tile.shape.layout.panel:
            # On XMX a window's addresses and pads would otherwise take more instructions than all else.
            run = min(max(share, run), 2 * run)
        run = math.gcd(run, length, 0 if operand.along_depth else operand.panel)
        lines = math.gcd(count, WORDS.lanes * tile.per_word, max(share // run, tile.per_word))
        lines = 1 if operand.along_depth == tile.along_depth else lines
        return (lines, run) if operand.along_depth else (run, lines)

    def _vectors(self) -> tuple[int, list[tuple[int, int]]]:
        """The lanes of a load, and where each of a block's loads starts."""
        operand, per_word = self.operand, 4 // Type(self.operand.element).nbytes
        run, extent = (
            (self.deep, operand.channels or operand.depth)
            if operand.along_depth
            else (self.wide, operand.side)
        )
        lanes = math.gcd(run, self.k.most_lanes, WORDS.lanes * per_word, math.lcm(extent.content, per_word))
        wide, deep = (1, lanes) if operand.along_depth else (lanes, 1)
        return lanes, [(a, d) for a in range(0, self.wide, wide) for d in range(0, self.deep, deep)]

    def _types(self) -> list[Type]:
        lanes, starts = self._vectors()
        return [I32.with_lanes(Type(self.operand.element, lanes).nbytes // 4)] * len(starts)

    def fetch(self, first_along: Expr, first_depth: Expr) -> None:
        for (along, step), registers in zip(self.corners, self._registers, strict=True):
            for register, value in zip(
                registers, self._load(first_along + along, first_depth + step), strict=True
            ):
                register.set(value)

    def _load(self, along: Expr, step: Expr) -> list[Value]:
        """Past the end of the depth come zeros. Past the end of the side comes what no result will use."""
        (lanes, starts), operand, values = self._vectors(), self.operand, []
        lane = (ZERO, self.k.lane(lanes)) if operand.along_depth else (self.k.lane(lanes), ZERO)
        for a, d in starts:
            place, _ = within(along + a + lane[0], self.tile.shape.side, operand.side)
            depth, conditions = within(step + d + lane[1], self.tile.shape.depth, operand.depth)
            value, exists = operand.load(place, depth).spread(lanes), self.k.holds(conditions)
            values.append((exists.select(value, 0) if exists else value).reinterpret("i32"))
        return values

    def store(self, shift: Expr = ZERO) -> None:
        for corner, registers in zip(self.corners, self._registers, strict=True):
            self._store(corner, [each.get() for each in registers], shift)

    def _store(self, corner: tuple[Expr, Expr], loaded: list[Value], shift: Expr) -> None:
        tile, operand = self.tile, self.operand
        keeps_words = (operand.element, operand.along_depth, tile.shuffle) == (
            tile.shape.element,
            tile.along_depth,
            None,
        )
        pitch, block = tile.per_word if keeps_words else 1, {}
        for (a, d), words in zip(self._vectors()[1], loaded, strict=True):
            value = words if keeps_words else words.reinterpret(operand.element)
            for lane in range(value.type.lanes):
                block[(a, d + lane * pitch) if operand.along_depth else (a + lane * pitch, d)] = value.lane(
                    lane
                )
        (tile.store_words if keeps_words else tile.store)(*corner, block, shift)


class CodeLoader(TileLoader):
    """For a quantized weight. Its codes wait in registers, and are expanded once for the whole work-group.

    Past the end of the depth it gives the last weights again, which the other operand's zeros cancel.
    """

    def __init__(self, tile: LocalTile, codes: Codes, batch: Expr, item: Expr, group_size: int) -> None:
        gemm, self._codes, self._batch = codes.gemm, codes, batch
        depth = ceil_div(gemm.depth.size, codes.per_word) * codes.per_word
        operand = Operand(
            gemm.elements[1], False, gemm.readable(1), depth, partial(codes.words, batch), gemm.panel
        )
        super().__init__(tile, operand, item, group_size)

    def _block(self, share: int) -> tuple[int, int]:
        return math.gcd(WORDS.lanes, max(share // _HALVES, 1)), _HALVES

    def _types(self) -> list[Type]:
        shared = [Type("f32", self.wide)] * (1 + self._codes.coding.is_shifted)
        return [I32.with_lanes(self.wide)] * (_HALVES // self._codes.per_word) + shared

    def _load(self, along: Expr, step: Expr) -> list[Value]:
        shape, operand = self.tile.shape, self.operand
        column, _ = within(along + self.k.lane(self.wide), shape.side, operand.side)
        depths = [
            within(step + at, shape.depth, operand.depth)[0]
            for at in range(0, self.deep, self._codes.per_word)
        ]
        words = [operand.load(column, depth) for depth in depths]
        if operand.depth != self._codes.gemm.depth.size:
            words = list(map(self._codes.without_padding, words, depths))
        place = self._batch, column, depths[0]
        return [*words, *filter(None, (self._codes.scales(*place), self._codes.offsets(*place)))]

    def _store(self, corner: tuple[Expr, Expr], loaded: list[Value], shift: Expr) -> None:
        count = _HALVES // self._codes.per_word
        words, (scales, *offsets) = loaded[:count], loaded[count:]
        steps = [
            (code.fma(scales, *offsets) if offsets else code * scales).to(self.operand.element)
            for word in words
            for code in self._codes.unpack(word)
        ]
        block = {(lane, at): each.lane(lane) for at, each in enumerate(steps) for lane in range(self.wide)}
        self.tile.store(*corner, block, shift)


def within(place: Expr, tile: int, size: Expr) -> tuple[Expr, tuple[Expr, ...]]:
    """As `confine`, but free if every tile lies within `size`. The first is read even if there are none."""
    return (place, ()) if divides(tile, size) and size.interval[0] >= 1 else confine(place, size)
