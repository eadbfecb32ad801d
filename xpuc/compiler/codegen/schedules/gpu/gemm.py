"""Contractions on a GPU: a work-group multiplies tiles in local memory while it fetches the next ones."""

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.epilogue import Corner, TileSums
from xpuc.compiler.codegen.schedules.common.gemm import Contraction
from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import (
    PADDING_BYTES,
    GpuTile,
    ranked_tiles,
    sharers,
    uses_matrix_unit,
    worker_size,
)
from xpuc.compiler.codegen.schedules.gpu.local_tiles import LocalTile, Operand, Stage
from xpuc.compiler.codegen.schedules.gpu.multipliers import multiplier_for, worker_of
from xpuc.compiler.codegen.spirv.builder import KernelBuilder
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory, Overlay
from xpuc.compiler.codegen.spirv.types import F32, Type
from xpuc.ir.expr import Expr, ceil_div, delinearize, minimum, product


def emit_gpu_contraction(kernel: Kernel, evaluator: Evaluator) -> str:
    k, contraction = kernel.k, Contraction(evaluator)
    k.uses_matrices = uses_matrix_unit(contraction.elements, k.target)
    ranked = ranked_tiles(contraction, k.target)
    # `xpuc tune` times a kernel by itself, which would pick too small a tile for one that shares the device.
    is_tunable = sharers(contraction, k.target) == 1
    tile = kernel.choose(contraction.problem, ranked) if is_tunable else ranked[0]

    threads = tile.workers * worker_size(k.target, matrices=k.uses_matrices)
    tiles = contraction.count_tiles(tile.rows, tile.columns)
    group, thread = kernel.grid(product(tiles), threads)
    batch, row, column = delinearize(group, tiles)
    work = _Group(contraction, tile, thread, threads, (batch, row * tile.rows, column * tile.columns))
    work.multiply()
    work.write()
    return f"contraction {tile}" + ", matrix unit" * k.uses_matrices


class _Group:
    """Round `n` comes through the registers of slot `n % ahead`, and lies in page `n % pages`."""

    def __init__(
        self, contraction: Contraction, tile: GpuTile, thread: Expr, threads: int, corner: Corner
    ) -> None:
        k = self.k = contraction.evaluator.k
        self.tile, self.thread, self.threads, self.corner = tile, thread, threads, corner
        self.rounds = ceil_div(contraction.depth.size, tile.depth)
        self.ahead = int(min(tile.ahead, max(self.rounds.interval[1], 1)))

        operands = [Operand.of(contraction, operand, corner[0]) for operand in range(2)]
        *memories, for_sums = _overlays(k, tile, operands) if k.uses_matrices else (None, None, None)
        left, right = (
            LocalTile(
                k,
                each.element,
                side,
                tile.depth,
                along_depth=each.along_depth,
                pages=tile.pages,
                memory=memory,
            )
            for each, side, memory in zip(operands, (tile.rows, tile.columns), memories, strict=True)
        )
        self.slots = [
            (Stage(left, operands[0], thread, threads), Stage(right, operands[1], thread, threads))
            for _ in range(self.ahead)
        ]
        self.patch = tile.patch_of(worker_of(k, thread, tile.workers))
        self.multiplier = multiplier_for(left, right, tile)
        self.sums = TileSums(contraction, *tile.section, tile.split, PADDING_BYTES // F32.nbytes, for_sums)

    def multiply(self) -> None:
        k, tile = self.k, self.tile
        for slot in range(self.ahead):
            self._fetch(slot, Expr.of(slot))
        if tile.ahead > 1 and len(tile.sections) == 1:
            self.sums.prefetch(self.corner, self.thread, self.threads)
        with k.loop(ceil_div(self.rounds, self.ahead)) as lap:
            for slot in range(self.ahead):
                number = lap * self.ahead + slot
                with k.when(k.below(number, self.rounds) if slot else None):
                    self._round(slot, number)
        # The sums are about to take the operands' place.
        if k.uses_matrices and not self._waits_after_round:
            k.barrier()

    def _fetch(self, slot: int, number: Expr) -> None:
        """Past the last round, a lone slot fetches that one again, which saves a branch."""
        with self.k.when(self.k.below(number, self.rounds) if self.ahead > 1 else None):
            for stage, start in zip(self.slots[slot], self.corner[1:], strict=True):
                stage.fetch(start, minimum(number, self.rounds - 1) * self.tile.depth)

    def _round(self, slot: int, number: Expr) -> None:
        tile, (piece, row, column) = self.tile, self.patch
        page = number % tile.pages
        for stage in self.slots[slot]:
            stage.publish(page)
        self.k.barrier()
        if self.rounds.interval[1] > self.ahead + slot:
            self._fetch(slot, number + self.ahead)
        self.multiplier.accumulate(row, column, piece * tile.share, tile.share, page)
        if self._waits_after_round:
            self.k.barrier()

    @property
    def _waits_after_round(self) -> bool:
        """With two pages, the next round's barrier already lies between reading a page and filling it."""
        return self.rounds != 1 and self.tile.pages == 1

    def write(self) -> None:
        k, tile, sums, (batch, row, column) = self.k, self.tile, self.sums, self.corner
        (high, wide), has_several = tile.section, len(tile.sections) > 1
        # A loop, so that the epilogue is emitted once. Only the choice of registers has to be spelled out.
        with k.loop(len(tile.sections)) as turn:
            for place, section in enumerate(tile.sections):
                with k.when(k.index(turn).equals(place) if has_several else None):
                    self.multiplier.spill(sums.memory, sums.offset(*self.patch), sums.stride, section)
            corner = (batch, row + turn // tile.across * high, column + turn % tile.across * wide)
            sums.write(corner, self.thread, self.threads)
            if has_several:
                k.barrier()


def _overlays(k: KernelBuilder, tile: GpuTile, operands: list[Operand]) -> tuple[Overlay, Overlay, Overlay]:
    """For the two operands, and for the sums, which take their place."""
    left, right, sums = tile.local_bytes(2, [each.along_depth for each in operands])
    words = LocalMemory(k, Type("i32", 2), max(left + right, sums) // 4)
    return Overlay(words, "f16"), Overlay(words, "f16", left // 4), Overlay(words, "f32")
