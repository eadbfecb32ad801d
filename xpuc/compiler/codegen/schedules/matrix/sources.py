"""The ways in which an operand reaches a matrix unit, a round of the depth at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xpuc.compiler.codegen.schedules.common.gemm import Words
from xpuc.compiler.codegen.schedules.intel.blocks import read_lanes
from xpuc.compiler.codegen.schedules.matrix.local_tiles import LocalTile, Operand, TileLoader, within
from xpuc.compiler.codegen.schedules.matrix.patch import Interleaving
from xpuc.compiler.codegen.schedules.matrix.unit import Fragment, MatrixUnit
from xpuc.compiler.codegen.spirv.builder import Value, Variable, vector
from xpuc.compiler.codegen.spirv.types import I32
from xpuc.ir.expr import ZERO, Expr, ceil_div
from xpuc.ir.layout import WORDS_PER_STEP
from xpuc.targets.matrices import RIGHT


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

    def __init__(self, share: Share, slots: Sequence[TileLoader]) -> None:
        super().__init__(share)
        self._slots, self.tile = slots, slots[0].tile
        self._writes = _Cursor(self.tile, self.tile.word(*slots[0].corners[0]))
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


class Packed(Source):
    """A weight that lies in the instruction's words goes straight to registers. The cache shares it out.

    With `slots`, a step's registers are filled again for a later round as soon as they have been multiplied.
    """

    def __init__(self, share: Share, words: Words, batch: Expr, order: Interleaving, slots: int) -> None:
        super().__init__(share)
        self._words, self._batch, self._order = words, batch, order
        self._count = self.unit.layout(RIGHT).elements // words.per_word
        """The words of a fragment."""
        zero = self.k.constant(0, I32.with_lanes(self._count))
        self._held = [
            [[Variable(zero) for _ in share.starts] for _ in share.steps(ZERO)] for _ in range(slots)
        ]

    def start(self, slot: int) -> None:
        for registers, step in zip(
            self._held[slot] if self._held else (), self.share.steps(Expr.of(slot)), strict=False
        ):
            self._fill(registers, step)

    def steps(self, round: Round) -> Iterator[Sequence[Fragment]]:
        for number, step in enumerate(self.share.steps(round.number)):
            registers = self._held[round.slot][number] if self._held else []
            loaded = [each.get() for each in registers] or self._load(step)
            yield [from_words(self.share, each, step, self._words, round) for each in loaded]
            if registers and round.following is not None:
                self._fill(registers, self.share.steps(round.following)[number])

    def _fill(self, registers: Sequence[Variable], step: Expr) -> None:
        for register, words in zip(registers, self._load(step), strict=True):
            register.set(words)

    def _load(self, step: Expr) -> list[Value]:
        k, unit, share, words = self.k, self.unit, self.share, self._words
        padding = WORDS_PER_STEP * words.per_word
        step, _ = within(step, share.tile[1], ceil_div(words.gemm.depth.size, padding) * padding)

        def address(column: Expr, depth: Expr) -> Expr:
            column, _ = within(share.corner + share.along + column, share.tile[0], words.gemm.readable(1))
            return words.offset(self._batch, column, step + depth)

        if not self._order.fragments:
            column, depth = unit.place(RIGHT, k.lane(self._count) * words.per_word)
            offsets = [address(start + column, depth) for start in share.starts]
            return [read_lanes(words.memory, offset, unit.item, unit.instruction.width) for offset in offsets]

        lanes, (own_column, own_depth) = self._order.fragments * self._order.own, unit.place(RIGHT)

        def word(start: int, across: int, down: int) -> Value:
            column = self._order.column(start, Expr.of(across)).offset
            first = self._order.column(0, own_column) + column - column % lanes
            offset = address(first + k.lane(lanes), own_depth + down)
            return k.once((self, offset), lambda: words.memory.load(offset)).lane(column % lanes)

        places = unit.offsets(RIGHT)[:: words.per_word]
        return [vector([word(start, *place) for place in places]) for start in share.starts]


def from_words(share: Share, loaded: Value, step: Expr, words: Words, round: Round) -> Fragment:
    """A packed weight's fragment."""
    if round.is_ragged:
        _, depth = share.unit.place(RIGHT, share.unit.k.lane(loaded.type.lanes) * words.per_word)
        loaded = words.without_padding(loaded, step + depth)
    return share.unit.from_words(RIGHT, loaded)
