"""The ways in which an operand reaches a matrix unit, a round of the depth at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from xpuc.compiler.codegen.schedules.common.gemm import Codes, Words
from xpuc.compiler.codegen.schedules.intel.blocks import read_lanes
from xpuc.compiler.codegen.schedules.matrix.local_tiles import LocalTile, Operand, TileLoader, within
from xpuc.compiler.codegen.schedules.matrix.patch import Interleaving
from xpuc.compiler.codegen.schedules.matrix.unit import Fragment, MatrixUnit
from xpuc.compiler.codegen.spirv.builder import Value, Variable, vector
from xpuc.ir.expr import ZERO, Expr, ceil_div
from xpuc.ir.layout import WORDS_PER_STEP
from xpuc.ir.ops import element_of
from xpuc.targets.matrices import LEFT, RIGHT, MatrixInstruction


@dataclass(frozen=True)
class Share:
    """What a team takes of an operand."""

    unit: MatrixUnit
    role: int
    corner: Expr
    """Where the work-group's tile starts along the operand's side."""
    tile: tuple[int, int]
    """The tile's extents, along the side and the depth."""
    along: Expr
    """Where the team's patch starts in the tile."""
    starts: Sequence[int]
    """Where the patch's instructions start."""
    first: Expr
    depth: int
    """The team's slice of each round: where it starts in the tile, and its length."""

    def steps(self, round: Expr) -> list[Expr]:
        """Where the team's instructions start along the operand's depth."""
        return [round * self.tile[1] + self.first + at for at in range(0, self.depth, self.unit.depth)]


@dataclass(frozen=True)
class Round:
    number: Expr
    slot: int = 0
    """Which set of registers it waits in, where several rounds are on their way."""
    following: Expr | None = None
    """The next round of that slot, if there may be one."""
    is_ragged: bool = False


class Source(ABC):
    def __init__(self, share: Share) -> None:
        self.share, self.unit, self.k = share, share.unit, share.unit.k

    def start(self, slot: int) -> None:  # noqa: B027
        """Begin to load the slot's first round, which has the slot's number."""

    @abstractmethod
    def steps(self, round: Round) -> Iterator[Sequence[Fragment]]:
        """For each instruction along the depth, a fragment for each of `share.starts`."""


class Staged(Source):
    """Through shared local memory. The schedule fetches rounds and stores them, around its barriers."""

    def __init__(self, share: Share, tile: LocalTile, slots: Sequence[TileLoader]) -> None:
        super().__init__(share)
        self._slots, self.tile = slots, tile
        self._writes = _Cursor(self.tile, slots[0].tile.word(*slots[0].corners[0]))
        self._reads = _Cursor(self.tile, self.tile.word(share.along, share.first))

    def start(self, slot: int) -> None:
        self.fetch(slot, Expr.of(slot))

    def fetch(self, slot: int, round: Expr) -> None:
        self._slots[slot].fetch(self.share.corner, round * self.tile.shape.depth)

    def store(self, slot: int) -> None:
        self._slots[slot].store(self._writes.shift)

    def switch_buffers(self) -> None:
        self._writes.switch()
        self._reads.switch()

    @property
    def shift(self) -> Expr:
        """The words from the first buffer to the present one."""
        return self._reads.shift

    def steps(self, round: Round) -> Iterator[Sequence[Fragment]]:
        share, shift = self.share, self.shift
        for step in share.steps(ZERO):
            yield [self.unit.load(self.tile, share.along + start, step, shift) for start in share.starts]


class _Cursor:
    """A work-item's place in the present buffer. Intel's compiler would work out any other address anew."""

    def __init__(self, tile: LocalTile, word: Expr) -> None:
        k, size = tile.k, tile.shape.nbytes // tile.shape.buffers // 4
        self._k, self._word, self._unit = k, word, math.gcd(word.content, size)
        self._moves = tile.shape.buffers > 1
        if self._moves:
            self._place, self._step = (
                Variable(k.index(word // self._unit)),
                Variable(k.index(size // self._unit)),
            )

    @property
    def shift(self) -> Expr:
        """What takes its first place to its present one."""
        return self._k.bind(self._place.get(), None) * self._unit - self._word if self._moves else ZERO

    def switch(self) -> None:
        if self._moves:
            self._place.set(self._place.get() + self._step.get())
            self._step.set(-self._step.get())


class Gathered(Source):
    """Each work-item loads its own elements from device memory. It suits an operand that is read once."""

    def __init__(self, share: Share, operand: Operand) -> None:
        super().__init__(share)
        self._operand = operand

    def steps(self, round: Round) -> Iterator[Sequence[Fragment]]:
        return map(self.fragments, self.share.steps(round.number))

    def fragments(self, step: Expr) -> list[Fragment]:
        share = self.share
        return [self._fragment(share.corner + share.along + start, step) for start in share.starts]

    def _fragment(self, along: Expr, step: Expr) -> Fragment:
        k, unit, operand, role, elements = self.k, self.unit, self._operand, self.share.role, []
        offsets = unit.offsets(role)
        lanes = max(n for n in (1, 2, 4) if offsets[:n] == [(0, lane) for lane in range(n)])
        for first in range(0, len(offsets), lanes):
            row, column = unit.place(role, first + k.lane(lanes))
            depth, conditions = within(step + column, self.share.tile[1], operand.depth)
            value = operand.load(within(along + row, self.share.tile[0], operand.side)[0], depth)
            value = exists.select(value, 0) if (exists := k.holds(conditions)) else value
            elements += [value.to(unit.instruction.left).lane(lane) for lane in range(lanes)]
        return unit.fragment(role, elements)


class Direct(Source):
    """An operand whose words go straight to registers. The cache shares it out.

    A cooperative matrix's registers are filled for a later round once they have been multiplied. Intel's
    GPUs hide a load behind their other threads instead.
    """

    def __init__(self, share: Share, depth: int) -> None:
        """`depth` is the steps that one load covers."""
        super().__init__(share)
        self._steps_a_load = depth // self.unit.depth
        self._held: dict[int, list[list[Variable]]] = {}

    def start(self, slot: int) -> None:
        if self.unit.instruction.kind == "cooperative":
            self._held[slot] = [list(map(Variable, self._load(step))) for step in self._loads(Expr.of(slot))]

    def steps(self, round: Round) -> Iterator[Sequence[Fragment]]:
        for number, step in enumerate(self._loads(round.number)):
            registers = self._held[round.slot][number] if self._held else []
            yield from self._fragments([each.get() for each in registers] or self._load(step), step, round)
            if registers and round.following is not None:
                for register, value in zip(
                    registers, self._load(self._loads(round.following)[number]), strict=True
                ):
                    register.set(value)

    def _loads(self, round: Expr) -> list[Expr]:
        return self.share.steps(round)[:: self._steps_a_load]

    @abstractmethod
    def _load(self, step: Expr) -> list[Value]: ...

    @abstractmethod
    def _fragments(self, loaded: list[Value], step: Expr, round: Round) -> Iterator[list[Fragment]]: ...


class Packed(Direct):
    """A weight that lies in the instruction's words."""

    def __init__(self, share: Share, words: Words, batch: Expr, order: Interleaving, depth: int = 0) -> None:
        super().__init__(share, depth or share.unit.depth)
        self.words, self.batch, self.order = words, batch, order

    def _fragments(self, loaded: list[Value], step: Expr, round: Round) -> Iterator[list[Fragment]]:
        yield [from_words(self.share, each, step, self.words, round) for each in loaded]

    def _load(self, step: Expr) -> list[Value]:
        """Each fragment's words."""
        k, unit, words, step = self.k, self.unit, self.words, self._within(step)
        if not self.order.fragments:
            column, depth = unit.place(
                RIGHT, k.lane(unit.layout(RIGHT).elements // words.per_word) * words.per_word
            )
            offsets = [
                words.offset(self.batch, self._column(start + column), step + depth)
                for start in self.share.starts
            ]
            return [read_lanes(words.memory, offset, unit.item, unit.instruction.width) for offset in offsets]

        def word(start: int, across: int, down: int) -> Value:
            number, lane = self._find(start, across)
            offset = words.offset(self.batch, self._vectors[number], step + unit.place(RIGHT)[1] + down)
            return k.once((self, offset), lambda: words.memory.load(offset)).lane(lane)

        places = unit.offsets(RIGHT)[:: words.per_word]
        return [vector([word(start, *place) for place in places]) for start in self.share.starts]

    @property
    def _vectors(self) -> list[Expr]:
        """This work-item's columns, which interleaving has put side by side."""
        order = self.order
        own = order.column(0, self.unit.place(RIGHT)[0]) + self.k.lane(order.fragments * order.own)
        return [self._column(start + own) for start in self.share.starts[:: order.fragments]]

    def _find(self, start: int, across: int) -> tuple[int, int]:
        """Which of `_vectors`, and which lane, has a column of the instruction at `start`."""
        return divmod(self.order.column(start, Expr.of(across)).offset, self.order.fragments * self.unit.n)

    def _column(self, column: Expr) -> Expr:
        share = self.share
        return within(share.corner + share.along + column, share.tile[0], self.words.gemm.readable(RIGHT))[0]

    def _within(self, step: Expr) -> Expr:
        padding = WORDS_PER_STEP * self.words.per_word
        return within(step, self.share.tile[1], ceil_div(self.words.gemm.depth.size, padding) * padding)[0]


class Expanded(Packed):
    """A quantized weight, whose codes a work-item turns into halves two at a time, in its own registers.

    Four work-items share a column, and each loads eight steps of it. One mask takes two codes from the two
    halves of a word. So the steps come in an order of their own, in which the left operand must come too.
    """

    words: Codes
    RUN = 32

    def __init__(self, share: Share, codes: Codes, batch: Expr, order: Interleaving) -> None:
        super().__init__(share, codes, batch, order, self.RUN)
        self._scale_type = element_of(codes.scale_access(batch, ZERO, ZERO).tensor)

    @staticmethod
    def suits(instruction: MatrixInstruction) -> bool:
        return (
            instruction.kind == "cooperative"
            and bool(instruction.layouts)
            and all(layout.column.startswith("e0 w0 w1") for layout in instruction.layouts or ())
        )

    @staticmethod
    def shuffle(codes: Codes, depth: Expr) -> Expr:
        """Where the instructions have the step `depth`."""
        half, own = codes.per_word // 2, depth % 8
        pair = own // codes.per_word * half + own % half
        return depth // Expanded.RUN * Expanded.RUN + pair * 8 + depth // 8 % 4 * 2 + own // half % 2

    def _load(self, step: Expr) -> list[Value]:
        """For each of `_vectors`, its scales and then its words."""
        codes, loaded = self.words, []
        first, (group, _) = (
            self._within(step) + self.unit.item % 4 * 8,
            within(step, self.share.tile[1], codes.padded_depth),
        )
        for columns in self._vectors:
            loaded.append(codes.stored_scales(self.batch, columns, group).reinterpret("i32"))
            loaded += [codes.words(self.batch, columns, first + at) for at in range(0, 8, codes.per_word)]
        return loaded

    def _fragments(self, loaded: list[Value], step: Expr, round: Round) -> Iterator[list[Fragment]]:
        unit, count = self.unit, 1 + 8 // self.words.per_word
        for first in range(0, self.RUN, unit.depth):

            def element(start: int, across: int, down: int, first: int = first) -> Value:
                number, lane = self._find(start, across)
                scales, *words = loaded[number * count : (number + 1) * count]
                key = self, scales, lane, (pair := (first + down) // 8)
                return self.k.once(key, lambda: self._pair(words, scales, lane, pair)).lane(down % 2)

            yield [
                unit.fragment(RIGHT, [element(start, *at) for at in unit.offsets(RIGHT)])
                for start in self.share.starts
            ]

    def _pair(self, words: list[Value], scales: Value, lane: int, pair: int) -> Value:
        """Each code goes into the mantissa of 1024. The scale is raised, or it could underflow."""
        bits, (number, place) = self.words.bits, divmod(pair, self.words.per_word // 2)
        k, half, (byte, at) = self.k, 1 << bits - 1, divmod(place * bits, 8)
        codes = words[number].lane(lane).shift_in_zeros(byte * 8) & (2 * half - 1 << at) * 0x10001
        biased = (codes ^ k.second_constant((0x6400 + (half << at)) * 0x10001)).reinterpret("f16")
        raised = k.once(
            (self, scales), lambda: (scales.reinterpret(self._scale_type).to("f32") * half).to("f16")
        )
        return biased.fma(1 / (half << at), -1024 / (half << at) - 1) * raised.lane(lane)


class Shuffled(Direct):
    """The left operand beside `Expanded`, where its rows are so few that staging would only add barriers.

    A work-item loads the same eight steps of its rows as of its columns.
    """

    def __init__(self, share: Share, operand: Operand, codes: Codes) -> None:
        super().__init__(share, Expanded.RUN)
        self._operand, downs = operand, dict.fromkeys(row for row, _ in self.unit.offsets(LEFT))
        self._rows = [start + down for start in share.starts for down in downs]
        self._steps = {Expanded.shuffle(codes, Expr.of(step)).offset: step for step in range(8)}
        """By where the instructions have them."""

    def _load(self, step: Expr) -> list[Value]:
        """Two vectors of each row."""
        k, share, operand, loaded = self.k, self.share, self._operand, []
        first_row = share.corner + share.along + self.unit.place(LEFT)[0]
        for row, at in product(self._rows, (0, 4)):
            depth, conditions = within(
                step + self.unit.item % 4 * 8 + at + k.lane(4), share.tile[1], operand.depth
            )
            value = operand.load(within(first_row + row, share.tile[0], operand.side)[0], depth).spread(4)
            loaded.append(
                (exists.select(value, 0) if (exists := k.holds(conditions)) else value).reinterpret("i32")
            )
        return loaded

    def _fragments(self, loaded: list[Value], step: Expr, round: Round) -> Iterator[list[Fragment]]:
        unit, halves = self.unit, [each.reinterpret("f16") for each in loaded]

        def element(row: int, place: int) -> Value:
            number, lane = divmod(self._steps[place], 4)
            return halves[2 * self._rows.index(row) + number].lane(lane)

        for first in range(0, Expanded.RUN, unit.depth):
            yield [
                unit.fragment(LEFT, [element(start + row, first + at) for row, at in unit.offsets(LEFT)])
                for start in self.share.starts
            ]


def from_words(share: Share, loaded: Value, step: Expr, words: Words, round: Round) -> Fragment:
    """A packed weight's fragment."""
    if round.is_ragged:
        _, depth = share.unit.place(RIGHT, share.unit.k.lane(loaded.type.lanes) * words.per_word)
        loaded = words.without_padding(loaded, step + depth)
    return share.unit.from_words(RIGHT, loaded)
