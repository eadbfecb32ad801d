"""GEMMs on a GPU: a work-group multiplies tiles in local memory while it fetches the next ones."""

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.epilogue import Corner, Epilogue
from xpuc.compiler.codegen.schedules.common.gemm import Gemm
from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import (
    PADDING_BYTES,
    GpuTile,
    items_per_patch,
    ranked_tiles,
    sharers,
    uses_matrix_unit,
)
from xpuc.compiler.codegen.schedules.gpu.local_tiles import LocalTile, Operand, TileLoader
from xpuc.compiler.codegen.schedules.gpu.multipliers import multiplier_for, patch_of_work_item
from xpuc.compiler.codegen.spirv.builder import KernelBuilder
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import LocalMemory, Overlay
from xpuc.compiler.codegen.spirv.types import F32, Type
from xpuc.ir.expr import Expr, ceil_div, delinearize, minimum, product


def emit_gpu_gemm(kernel: Kernel, evaluator: Evaluator) -> str:
    k, gemm = kernel.k, Gemm(evaluator)
    k.uses_matrices = uses_matrix_unit(gemm.elements, k.target)
    ranked = ranked_tiles(gemm, k.target)
    # `xpuc tune` times a kernel by itself, which would pick too small a tile for one that shares the device.
    is_tunable = sharers(gemm, k.target) == 1
    tile = kernel.choose(gemm.problem, ranked) if is_tunable else ranked[0]

    group_size = tile.patch_count * items_per_patch(k.target, matrices=k.uses_matrices)
    tiles = gemm.count_tiles(tile.rows, tile.columns)
    group, item = kernel.grid(product(tiles), group_size)
    batch, row, column = delinearize(group, tiles)
    work = _Group(gemm, tile, item, group_size, (batch, row * tile.rows, column * tile.columns))
    work.multiply()
    work.write()
    return f"GEMM {tile}" + ", matrix unit" * k.uses_matrices


class _Group:
    """Round `n` is loaded into the registers of slot `n % prefetch_rounds`, and then buffer `n % buffers`."""

    def __init__(self, gemm: Gemm, tile: GpuTile, item: Expr, group_size: int, corner: Corner) -> None:
        k = self.k = gemm.evaluator.k
        self.tile, self.item, self.group_size, self.corner = tile, item, group_size, corner
        self.rounds = ceil_div(gemm.depth.size, tile.depth)
        self.prefetch_rounds = int(min(tile.prefetch_rounds, max(self.rounds.interval[1], 1)))

        operands = [Operand.of(gemm, operand, corner[0]) for operand in range(2)]
        *memories, for_accumulators = _overlays(k, tile, operands) if k.uses_matrices else (None, None, None)
        left, right = (
            LocalTile(
                k,
                each.element,
                side,
                tile.depth,
                along_depth=each.along_depth,
                buffers=tile.buffers,
                memory=memory,
            )
            for each, side, memory in zip(operands, (tile.rows, tile.columns), memories, strict=True)
        )
        self.slots = [
            (
                TileLoader(left, operands[0], item, group_size),
                TileLoader(right, operands[1], item, group_size),
            )
            for _ in range(self.prefetch_rounds)
        ]
        self.patch = tile.patch_of(patch_of_work_item(k, item, tile.patch_count))
        self.multiplier = multiplier_for(left, right, tile)
        self.epilogue = Epilogue(
            gemm, *tile.section, tile.split_k, PADDING_BYTES // F32.nbytes, for_accumulators
        )

    def multiply(self) -> None:
        k, tile = self.k, self.tile
        for slot in range(self.prefetch_rounds):
            self._fetch(slot, Expr.of(slot))
        if tile.prefetch_rounds > 1 and len(tile.sections) == 1:
            self.epilogue.prefetch(self.corner, self.item, self.group_size)
        with k.loop(ceil_div(self.rounds, self.prefetch_rounds)) as lap:
            for slot in range(self.prefetch_rounds):
                number = lap * self.prefetch_rounds + slot
                with k.when(k.below(number, self.rounds) if slot else None):
                    self._round(slot, number)
        # The accumulators are about to take the operands' place.
        if k.uses_matrices and not self._waits_after_round:
            k.barrier()

    def _fetch(self, slot: int, number: Expr) -> None:
        """Past the last round, a lone slot fetches that one again, which saves a branch."""
        with self.k.when(self.k.below(number, self.rounds) if self.prefetch_rounds > 1 else None):
            for loader, start in zip(self.slots[slot], self.corner[1:], strict=True):
                loader.fetch(start, minimum(number, self.rounds - 1) * self.tile.depth)

    def _round(self, slot: int, number: Expr) -> None:
        tile, (piece, row, column) = self.tile, self.patch
        buffer = number % tile.buffers
        for loader in self.slots[slot]:
            loader.store(buffer)
        self.k.barrier()
        if self.rounds.interval[1] > self.prefetch_rounds + slot:
            self._fetch(slot, number + self.prefetch_rounds)
        self.multiplier.accumulate(row, column, piece * tile.share, tile.share, buffer)
        if self._waits_after_round:
            self.k.barrier()

    @property
    def _waits_after_round(self) -> bool:
        """With double buffering, the next round's barrier lies between reading a buffer and filling it."""
        return self.rounds != 1 and self.tile.buffers == 1

    def write(self) -> None:
        k, tile, epilogue, (batch, row, column) = self.k, self.tile, self.epilogue, self.corner
        (high, wide), has_several = tile.section, len(tile.sections) > 1
        # A loop, so that the epilogue is emitted once. Only the choice of registers has to be spelled out.
        with k.loop(len(tile.sections)) as turn:
            for place, section in enumerate(tile.sections):
                with k.when(k.index(turn).equals(place) if has_several else None):
                    self.multiplier.store(
                        epilogue.memory, epilogue.offset(*self.patch), epilogue.stride, section
                    )
            corner = (batch, row + turn // tile.across * high, column + turn % tile.across * wide)
            epilogue.write(corner, self.item, self.group_size)
            if has_several:
                k.barrier()


def _overlays(k: KernelBuilder, tile: GpuTile, operands: list[Operand]) -> tuple[Overlay, Overlay, Overlay]:
    """For the two operands, and for the accumulators, which take their place."""
    left, right, accumulators = tile.local_bytes(2, [each.along_depth for each in operands])
    words = LocalMemory(k, Type("i32", 2), max(left + right, accumulators) // 4)
    return Overlay(words, "f16"), Overlay(words, "f16", left // 4), Overlay(words, "f32")
