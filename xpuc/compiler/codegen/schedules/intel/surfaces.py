"""GEMM operands that 2D block loads bring straight to registers, with zeros past their ends."""

from collections.abc import Iterator, Sequence

from xpuc.compiler.codegen.schedules.common.gemm import Gemm
from xpuc.compiler.codegen.schedules.intel.blocks import LINE_BYTES, Surface
from xpuc.compiler.codegen.schedules.matrix.sources import Round, Share, Source, from_words
from xpuc.compiler.codegen.schedules.matrix.unit import Fragment
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.ir.expr import ONE, ZERO, Expr, ceil_div, minimum, variable
from xpuc.targets.matrices import LEFT, RIGHT

LINE = LINE_BYTES // 2
"""Halves. It is also the depth that one load takes: two instructions."""
_PANEL = 16
_MOST_LINES = 32
_ROUNDS_AHEAD = 3
_ROWS, _COLUMNS = Type("i16", 8), Type("i32", 8)
"""The fragments of the left operand and of the right."""


def has_surface(gemm: Gemm, role: int) -> bool:
    """Whether the operand can be loaded so. No load transposes halves for the left one."""
    batch, tile = variable("batch", 0, gemm.batch.size - 1), variable("tile", 0, None)
    surface = _surface(gemm, role, batch, tile * _PANEL, _PANEL)
    return surface is not None and surface.is_legal and (role == RIGHT or gemm.runs_along_depth(role))


def _surface(gemm: Gemm, role: int, batch: Expr, corner: Expr, tile: int) -> Surface | None:
    """If its lines run along the depth, it starts at the tile, to stay under the greatest height."""
    if not gemm.is_a_view(role):
        return None
    side, depth, lines = gemm.sides[role].size, gemm.depth.size, minimum(gemm.readable(role) - corner, tile)

    def offset(along: Expr, step: Expr) -> Expr:
        return gemm.accesses(role, batch, along, step)[0].offset

    memory, start = gemm.evaluator.buffers[gemm.dispatch.operand_loads(role)[0].tensor], offset(ZERO, ZERO)
    if role == RIGHT and gemm.packed:
        height = (
            offset(corner + (lines // _PANEL - 1) * _PANEL, ZERO) - offset(corner, ZERO)
        ) // LINE + ceil_div(depth, 2)
        surface = Surface(memory, offset(corner, ZERO), Expr.of(LINE), height, Expr.of(LINE))
        return surface if gemm.panel == _PANEL else None
    along, step = variable("along", 0, side - 1), variable("step", 0, depth - 1)
    moved = offset(along, step) - start
    for line, within in (along, step), (step, along):
        pitch = (moved - within).substitute(dict.fromkeys(line.variables, ONE))
        if moved == line * pitch + within and not pitch.depends_on(within):
            if line is along:
                return Surface(memory, start + corner * pitch, depth, lines, pitch)
            return Surface(memory, start, side, depth, pitch) if depth.interval[0] >= 1 else None
    return None


class FromSurface(Source):
    """The `sharers` teams that read the same lines take turns to prefetch them. This one's is `turn`."""

    def __init__(self, share: Share, gemm: Gemm, batch: Expr, turn: Expr, sharers: int) -> None:
        super().__init__(share)
        surface = _surface(gemm, share.role, batch, share.corner, share.tile[0])
        assert surface is not None
        self._surface, self._gemm, self._batch, self._turn, self._sharers = (
            surface,
            gemm,
            batch,
            turn,
            sharers,
        )
        self._words = gemm.packed if share.role == RIGHT else None
        self._along_depth = gemm.runs_along_depth(share.role)
        self._extent = len(share.starts) * self.unit.instruction.shape[share.role]

    def start(self, slot: int) -> None:
        for number in range(1, _ROUNDS_AHEAD):
            self._prefetch(Expr.of(number))

    def steps(self, round: Round) -> Iterator[Sequence[Fragment]]:
        steps = self.share.steps(round.number)
        for first, second in zip(steps[::2], steps[1::2], strict=True):
            loaded = self._read(first)
            if first is steps[0] and not round.is_ragged:
                self._prefetch(round.number + _ROUNDS_AHEAD)
            for step, values in zip((first, second), loaded, strict=True):
                words = self._words
                yield [
                    from_words(self.share, each, step, words, round) if words else (each,) for each in values
                ]

    def _position(self, along: Expr, depth: Expr) -> tuple[Expr, Expr]:
        """In the surface, of a place along the patch and the depth."""
        along += self.share.along
        if self._words:
            offset = self._words.offset(self._batch, self.share.corner + along, depth)
            return ZERO, (offset * 2 - self._surface.start) // LINE
        return (depth, along) if self._along_depth else (self.share.corner + along, depth)

    def _read(self, depth: Expr) -> tuple[Sequence[Value], Sequence[Value]]:
        """The fragments of two steps."""
        read, count = self._surface.read, len(self.share.starts)
        if self.share.role == LEFT:
            both = read(f"16b_{self._extent}r16x2c", *self._position(ZERO, depth), _ROWS, 2 * count)
            return both[:count], both[count:]
        columns = []
        for x, y in (self._position(Expr.of(start), depth) for start in self.share.starts):
            if self._words:
                columns.append(read("32b_16r16x1c", x, y, _COLUMNS, 2))
            elif self._along_depth:
                columns.append(
                    [read("transpose_32b_16r8x1c", x // 2 + at, y, _COLUMNS, 1)[0] for at in (0, 8)]
                )
            else:
                columns.append(read("transform_16b_32r16x1c", x, y, _COLUMNS, 2))
        first, second = zip(*columns, strict=True)
        return first, second

    def _prefetch(self, number: Expr) -> None:
        """A round of the patch is some strips of whole lines, side by side along the operand."""
        strip, lines = (
            (_PANEL, LINE // 2)
            if self._words
            else (self._extent, self._extent)
            if self._along_depth
            else (LINE, LINE)
        )
        total = -(-self._extent // strip) * lines
        count = min(max(total // self._sharers, 1), lines, _MOST_LINES)
        for depth in self.share.steps(number)[::2]:
            for first in range(0, total, count * self._sharers):
                line = (first + self._turn * count) % total
                x, y = self._position(line // lines * strip, depth)
                self._surface.prefetch(count, x, y + line % lines)
