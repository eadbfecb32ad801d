"""GEMMs and convolutions on any GPU: each team of a work-group multiplies a patch of its tile."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import islice

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.gemm import Codes, Corner, Gemm
from xpuc.compiler.codegen.schedules.common.row_spans import RowSpan
from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.compiler.codegen.schedules.gpu.epilogue import Epilogue, write_from_registers
from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import ROW_SCALES, GpuTile, Planner
from xpuc.compiler.codegen.schedules.intel.surfaces import FromSurface
from xpuc.compiler.codegen.schedules.matrix.local_tiles import (
    PADDING_BYTES,
    WORDS,
    CodeLoader,
    LocalTile,
    Operand,
    TileLoader,
    within,
)
from xpuc.compiler.codegen.schedules.matrix.patch import Interleaving, Patch, Step
from xpuc.compiler.codegen.schedules.matrix.sources import (
    Expanded,
    Gathered,
    Packed,
    Round,
    Share,
    Shuffled,
    Source,
    Staged,
)
from xpuc.compiler.codegen.schedules.matrix.units import unit_for
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory, Overlay
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.dialect import PROBE
from xpuc.ir.expr import ZERO, Expr, ceil_div, delinearize, minimum, product
from xpuc.targets.matrices import LEFT, RIGHT

_BAND = 8
"""Tiles go down this far before they go across, so that those which run at once share both operands."""


def emit_gpu_gemm(kernel: Kernel, evaluator: Evaluator, span: RowSpan | None = None) -> str:
    gemm = Gemm(evaluator)
    planner = Planner(gemm, kernel.k.target, span)
    if probe := PROBE.get(gemm.dispatch.function.op, ""):
        tile = planner.for_a_probe(gathers=probe == "gathered")
    elif planner.sharers > 1:
        # `xpuc tune` times a kernel alone, and would pick too small a tile for one that shares the device.
        tile = planner.ranked()[0]
    else:
        tile = kernel.choose(gemm.problem + (span.name if span else ""), planner.ranked())
    work = _Group(kernel, planner, tile)
    work.multiply()
    work.write()
    return f"GEMM {tile}" + ", matrix unit" * (planner.instruction.kind != "fma")


class _Group:
    """Round `n` goes to the registers of slot `n % slots`, and if staged to buffer `n % buffers`."""

    def __init__(self, kernel: Kernel, planner: Planner, tile: GpuTile) -> None:
        k, gemm = self.k, self.gemm = kernel.k, planner.gemm
        self.planner, self.tile, instruction = planner, tile, planner.instruction_for(tile)
        self.group_size = tile.patch_count * instruction.width
        tiles = gemm.count_tiles(tile.rows, tile.columns)
        group, self.item = kernel.grid(product(tiles), self.group_size)
        kernel.doubles_registers = planner.doubles_registers(tile)
        band = math.gcd(_BAND, tiles[1].content)
        batch, bands, column, row = delinearize(group, [tiles[0], tiles[1] // band, tiles[2], Expr.of(band)])
        gemm.enter(batch, tile.rows)
        self.corner: Corner = batch, (bands * band + row) * tile.rows, column * tile.columns
        self.rounds = ceil_div(gemm.depth.size, tile.depth)
        self.slots = int(min(tile.prefetch_rounds, max(self.rounds.interval[1], 1)))

        unit = self.unit = unit_for(kernel, instruction, self.item, tile.patch_count)
        self.place = tile.patch_of(unit.team)
        starts = tile.starts(unit.m, unit.n)
        is_interleaved = tile.direct[RIGHT] and instruction.kind == "cooperative"
        order = Interleaving.for_vectors(unit, len(starts[RIGHT])) if is_interleaved else None
        self.patch = Patch(unit, *starts, order)

        nbytes = planner.local_bytes(tile)
        self.memory = LocalMemory(k, WORDS, nbytes // 4) if nbytes else None
        self._used_bytes = 0
        self.staged: list[Staged] = []
        self.sources = [self._source(role, self._share(role, starts[role])) for role in (LEFT, RIGHT)]
        self.row_scales = self._stage_scales() if instruction.is_integer else None
        self.epilogue = None
        if self.memory and not planner.leaves_from_registers(tile):
            padding = PADDING_BYTES // F32.nbytes
            self.epilogue = Epilogue(gemm, *tile.section, tile.split_k, padding, Overlay(self.memory, "f32"))

    # Where the operands come from

    def _share(self, role: int, starts: list[int]) -> Share:
        tile, (piece, *along) = self.tile, self.place
        origin, extents = self.corner[1 + role], (tile.side(role), tile.depth)
        return Share(self.unit, role, origin, extents, along[role], starts, piece * tile.share, tile.share)

    def _source(self, role: int, share: Share) -> Source:
        gemm, tile, batch = self.gemm, self.tile, self.corner[0]
        if not tile.direct[role]:
            return self._stage(share, local := self._local_tile(role), self._loader(role, local))
        if self.planner.surfaces[role]:
            other = 2 - role
            turn = self.place[other] // (tile.patch_rows, tile.patch_columns)[other - 1]
            return FromSurface(share, gemm, batch, turn, tile.patches[other])
        if role == RIGHT and self.planner.expanded:
            return Expanded(share, self.planner.expanded, batch, self.patch.order)
        if role == RIGHT and gemm.words:
            return Packed(share, gemm.words, batch, self.patch.order)
        if self.planner.expanded:
            return Shuffled(share, Operand.of(gemm, role, batch), self.planner.expanded)
        return Gathered(share, Operand.of(gemm, role, batch))

    def _loader(self, role: int, local: LocalTile) -> Callable[[Expr, int], TileLoader]:
        batch, codes = self.corner[0], self.gemm.codes[role]
        if codes and role == RIGHT:
            return partial(CodeLoader, local, codes, batch)
        if codes and self.unit.instruction.is_integer:
            return partial(TileLoader, local, _codes_of(codes, batch))
        if self.planner.expanded:
            local = local.shuffled(partial(Expanded.shuffle, self.planner.expanded))
        return partial(TileLoader, local, Operand.of(self.gemm, role, batch))

    def _local_tile(self, role: int) -> LocalTile:
        assert self.memory is not None
        shape = self.planner.tile_shapes(self.tile)[role]
        self._used_bytes += shape.nbytes
        return LocalTile(shape, self.memory, self._used_bytes - shape.nbytes)

    def _stage(self, share: Share, local: LocalTile, loader: Callable[[Expr, int], TileLoader]) -> Staged:
        self.staged.append(
            Staged(share, local, [loader(self.item, self.group_size) for _ in range(self.slots)])
        )
        return self.staged[-1]

    def _stage_scales(self) -> Staged:
        """Those of the left operand, of which every work-item needs one for each row."""
        gemm, codes, batch = self.gemm, self.gemm.codes[LEFT], self.corner[0]
        local = self._local_tile(ROW_SCALES)
        assert codes is not None

        def load(row: Expr, group: Expr) -> Value:
            return codes.scales(batch, row, group * codes.group)

        operand = Operand("f32", False, gemm.rows.size, ceil_div(gemm.depth.size, codes.group), load)
        return self._stage(
            replace(self.sources[LEFT].share, first=ZERO), local, partial(TileLoader, local, operand)
        )

    # The loop over the depth

    def multiply(self) -> None:
        k, tile = self.k, self.tile
        for slot in range(self.slots):
            with self._when_there_is(Expr.of(slot)):
                for source in dict.fromkeys([*self.staged, *self.sources]):
                    source.start(slot)
        if self.epilogue and tile.prefetch_rounds > 1 and len(tile.sections) == 1:
            self.epilogue.prefetch(self.corner, self.item, self.group_size)
        self._store(0)
        # A packed weight's padding must be masked, which only a last round outside the loop then pays for.
        has_tail = bool(tile.direct[RIGHT] and self.gemm.words) and not divides(
            tile.depth, self.gemm.depth.size
        )
        rounds = self.rounds - has_tail
        if rounds != 0:
            is_tight, is_rolled = self.unit.instruction.kind == "xmx", self.planner.is_rolled(tile)
            with k.loop(ceil_div(rounds, self.slots), is_tight=is_tight, is_rolled=is_rolled) as lap:
                for slot in range(self.slots):
                    with k.when(k.below(lap * self.slots + slot, rounds) if slot else None):
                        self._round(lap * self.slots + slot, slot)
        if has_tail:
            self._wait()
            self._accumulate(Round(rounds, rounds.offset % self.slots, is_ragged=True))
        if self.epilogue:
            self._wait()  # The accumulators are about to take the operands' place.

    def _round(self, number: Expr, slot: int) -> None:
        """Past the last round, a lone slot fetches and stores that one again, which saves a branch."""
        following = minimum(number + self.slots, self.rounds - 1)
        is_refilled = self.rounds.interval[1] > self.slots + slot
        self._wait()
        if is_refilled:
            with self._when_there_is(number + self.slots):
                for source in self.staged:
                    source.fetch(slot, following)
        self._accumulate(Round(number, slot, following if is_refilled else None))
        if self.rounds.interval[1] > slot + 1:
            if self.tile.buffers == 1:
                self._wait()
            for source in self.staged:
                source.switch_buffers()
            with self._when_there_is(number + 1):
                self._store((slot + 1) % self.slots)

    def _when_there_is(self, round: Expr) -> AbstractContextManager[None]:
        return self.k.when(self.k.below(round, self.rounds) if self.slots > 1 else None)

    def _store(self, slot: int) -> None:
        for source in self.staged:
            source.store(slot)

    def _wait(self) -> None:
        if self.staged:
            self.k.barrier()

    def _accumulate(self, round: Round) -> None:
        steps = zip(self.sources[LEFT].steps(round), self.sources[RIGHT].steps(round), strict=True)
        if self.row_scales and (codes := self.gemm.codes[RIGHT]):
            self._accumulate_groups(round, steps, self.row_scales, codes)
        else:
            self.patch.accumulate(steps)

    def _accumulate_groups(
        self, round: Round, steps: Iterator[Step], row_scales: Staged, codes: Codes
    ) -> None:
        """Each group of codes is summed in integers, and then scaled for its row and its column."""
        tile, (piece, down, across), lanes, local = self.tile, self.place, WORDS.lanes, row_scales.tile
        batch, first_column = self.corner[0], self.corner[2] + across + self.patch.origin[1]
        columns = {
            at: within(first_column + at, tile.columns, self.gemm.readable(1))[0] for at in self.patch.columns
        }
        for at in range(0, tile.share, codes.group):
            first = piece * tile.share + at
            of_rows: dict[int, Value] = {}
            for row in range(0, tile.patch_rows, lanes):
                word = local.word(down + row, first // codes.group, row_scales.shift)
                scales = local.words.load(word + self.k.lane(lanes)).bitcast("f32")
                of_rows |= {row + lane: scales.lane(lane) for lane in range(lanes)}
            depth, _ = within(round.number * tile.depth + first, tile.depth, codes.padded_depth)
            of_columns = {place: codes.scales(batch, column, depth) for place, column in columns.items()}
            self.patch.accumulate_codes(islice(steps, codes.group // self.unit.depth), of_rows, of_columns)

    def write(self) -> None:
        k, tile, epilogue, (batch, row, column) = self.k, self.tile, self.epilogue, self.corner
        if epilogue is None:
            write_from_registers(self.gemm, self.patch, (batch, row + self.place[1], column + self.place[2]))
            return
        (high, wide), has_several = tile.section, len(tile.sections) > 1
        # A loop, so that the epilogue is emitted once. Only the choice of registers has to be spelled out.
        with k.loop(len(tile.sections)) as turn:
            for number, (down, across) in enumerate(tile.sections):
                with k.when(k.index(turn).equals(number) if has_several else None):
                    section = range(down * high, (down + 1) * high), range(across * wide, (across + 1) * wide)
                    self.patch.store(epilogue.memory, epilogue.offset(*self.place), epilogue.stride, *section)
            corner = (batch, row + turn // tile.across * high, column + turn % tile.across * wide)
            epilogue.write(corner, self.item, self.group_size)
            if has_several:
                k.barrier()


def _codes_of(codes: Codes, batch: Expr) -> Operand:
    """Activations' codes, which are stored in whole groups."""
    return Operand("i8", True, codes.gemm.rows.size, codes.padded_depth, partial(codes.bytes, batch))
