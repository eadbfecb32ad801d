"""An operand's tile on its way from device memory, through registers, to local memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from xpuc.compiler.codegen.schedules.common.gemm import Gemm
from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import PADDING_BYTES
from xpuc.compiler.codegen.spirv.builder import KernelBuilder, Value, Variable
from xpuc.compiler.codegen.spirv.memory import LocalMemory, SharedMemory
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.ir.expr import ZERO, Expr, delinearize
from xpuc.ir.views import confine

LANES = 4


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

    @staticmethod
    def of(gemm: Gemm, operand: int, batch: Expr) -> "Operand":
        return Operand(
            gemm.elements[operand],
            gemm.runs_along_depth(operand),
            gemm.readable(operand),
            gemm.depth.size,
            partial(gemm.load, operand, batch),
            gemm.panel if operand else 0,
        )


class LocalTile:
    """With two buffers, one can be filled while the other is read."""

    def __init__(
        self,
        k: KernelBuilder,
        element: str,
        side: int,
        depth: int,
        *,
        along_depth: bool,
        buffers: int = 1,
        memory: SharedMemory | None = None,
    ) -> None:
        self.k, self.type, self.along_depth = k, Type(element, LANES), along_depth
        self.side, self.depth = side, depth
        self.lines, self.length = (side, depth) if along_depth else (depth, side)
        self.stride = self.length + PADDING_BYTES * LANES // self.type.nbytes
        self.memory = memory or LocalMemory(k, self.type, buffers * self.lines * self.stride)

    def offset(self, along: Expr, depth: Expr, buffer: Expr = ZERO) -> Expr:
        line, place = (along, depth) if self.along_depth else (depth, along)
        return (buffer * self.lines + line) * self.stride + place


class TileLoader:
    """A work-item's share of a tile, in registers. Its vectors lie as they do in memory, and move whole."""

    def __init__(self, tile: LocalTile, operand: Operand, item: Expr, group_size: int) -> None:
        self.k, self.tile, self.operand = tile.k, tile, operand
        side, depth = tile.side, tile.depth
        # Neighbouring vectors of a half type go to one work-item, which loads them together.
        run = 16 // tile.type.nbytes if side * depth * tile.type.nbytes >= 16 * LANES * group_size else 1
        # Neighbouring work-items read neighbouring memory, so they finish one panel before the next.
        width = math.gcd(tile.length, 0 if tile.along_depth else operand.panel)
        extents = [Expr.of(each) for each in (tile.length // width, tile.lines, width // (run * LANES))]
        count = side * depth // (run * LANES)
        self._share: list[tuple[Expr, Expr]] = []
        """This work-item's vectors, as places along the side and the depth. Spare work-items repeat some."""
        for first in range(0, count, group_size):
            panel, line, within = delinearize((first + item) % count, extents)
            for each in range(run):
                start = panel * width + (within * run + each) * LANES + self.k.lane(LANES)
                self._share.append((line, start) if tile.along_depth else (start, line))
        self._registers = [Variable(self.k.constant(0, tile.type)) for _ in self._share]

    def fetch(self, first_along: Expr, first_depth: Expr) -> None:
        """Past the end of the depth come zeros. Past the end of the side comes what no result will use."""
        side, size = self.operand.side, self.operand.depth
        for register, (along, step) in zip(self._registers, self._share, strict=True):
            along, step, exists = first_along + along, first_depth + step, None
            if not _is_whole(self.tile.side, side):
                along = confine(along, side)[0]
            if not _is_whole(self.tile.depth, size):
                step, conditions = confine(step, size)
                exists = self.k.holds(conditions)
            value = self.operand.load(along, step)
            register.set(exists.select(value, 0) if exists else value)

    def store(self, buffer: Expr = ZERO) -> None:
        for register, place in zip(self._registers, self._share, strict=True):
            self.tile.memory.store(self.tile.offset(*place, buffer), register.get())


def _is_whole(tile: int, size: Expr) -> bool:
    """Whether every tile lies within `size`. The first is fetched even if there turn out to be none."""
    return divides(tile, size) and size.interval[0] >= 1
