"""Contractions on a GPU: a work-group multiplies tiles in local memory while it fetches the next ones."""

from xpuc.compiler.codegen.builder import KernelBuilder
from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.kernel import Kernel
from xpuc.compiler.codegen.memory import LocalMemory, Overlay
from xpuc.compiler.codegen.schedules.contraction import Contraction
from xpuc.compiler.codegen.schedules.gpu_tiles import (
    PADDING_BYTES,
    GpuTile,
    ranked_tiles,
    sharers,
    uses_matrix_unit,
)
from xpuc.compiler.codegen.schedules.multipliers import MatrixMultiplier, Multiplier, VectorMultiplier
from xpuc.compiler.codegen.schedules.staging import LocalTile, Operand, Stage
from xpuc.compiler.codegen.schedules.tile_sums import TileSums
from xpuc.compiler.codegen.types import Type
from xpuc.passes.expr import Expr, ceil_div, delinearize, minimum


def emit_gpu_contraction(kernel: Kernel, evaluator: Evaluator) -> str:
    k, contraction = kernel.k, Contraction(evaluator)
    k.uses_matrices = uses_matrix_unit(contraction, k.target)
    ranked = ranked_tiles(contraction, k.target)
    # `xpuc tune` times a kernel by itself, which would pick too small a tile for one that shares the device.
    is_tunable = sharers(contraction, k.target) == 1
    tile = kernel.choose(contraction.problem, ranked) if is_tunable else ranked[0]
    threads = tile.workers * (k.target.subgroup_size or 1 if k.uses_matrices else 1)
    tiles = [
        contraction.batch.size,
        ceil_div(contraction.rows.size, tile.rows),
        ceil_div(contraction.columns.size, tile.columns),
    ]
    rounds = ceil_div(contraction.depth.size, tile.depth)

    group, thread = kernel.grid(tiles[0] * tiles[1] * tiles[2], threads)
    batch, row, column = delinearize(group, tiles)
    row, column = row * tile.rows, column * tile.columns
    operands = [Operand.of(contraction, operand, batch) for operand in range(2)]
    memories = _overlays(k, tile, operands) if k.uses_matrices else (None, None, None)
    left, right = (
        LocalTile(
            k, each.element, side, tile.depth, along_depth=each.along_depth, pages=tile.pages, memory=memory
        )
        for each, side, memory in zip(operands, (tile.rows, tile.columns), memories, strict=False)
    )
    ahead = int(min(tile.ahead, max(rounds.interval[1], 1)))
    slots = [
        (Stage(left, operands[0], thread, threads), Stage(right, operands[1], thread, threads))
        for _ in range(ahead)
    ]

    worker = k.bind(k.builtin("SubgroupId", None), tile.workers - 1) if k.uses_matrices else thread
    piece, patch_row, patch_column = tile.patch_of(worker)
    multiplier: Multiplier = (MatrixMultiplier if k.uses_matrices else VectorMultiplier)(left, right, tile)

    high, wide = tile.section
    sums = TileSums(contraction, high, wide, tile.split, PADDING_BYTES // 4, memories[2])

    def fetch(slot: int, number: Expr) -> None:
        with k.when(k.below(number, rounds) if ahead > 1 else None):
            for stage, start in zip(slots[slot], (row, column), strict=True):
                stage.fetch(start, minimum(number, rounds - 1) * tile.depth)

    for slot in range(ahead):
        fetch(slot, Expr.of(slot))
    is_early = tile.ahead > 1 and tile.down * tile.across == 1
    if is_early:
        sums.prefetch((batch, row, column), thread, threads)
    with k.loop(ceil_div(rounds, ahead)) as lap:
        for slot in range(ahead):
            number = lap * ahead + slot
            with k.when(k.below(number, rounds) if slot else None):
                for stage in slots[slot]:
                    stage.publish(number % tile.pages)
                k.barrier()
                if rounds.interval[1] > ahead + slot:
                    fetch(slot, number + ahead)
                multiplier.accumulate(
                    patch_row, patch_column, piece * tile.share, tile.share, number % tile.pages
                )
                if rounds != 1 and tile.pages == 1:
                    k.barrier()

    if k.uses_matrices and (rounds == 1 or tile.pages > 1):
        k.barrier()
    sections = [(down, across) for down in range(tile.down) for across in range(tile.across)]
    # A loop, so that the epilogue is emitted once. Only the choice of registers has to be spelled out.
    with k.loop(len(sections)) as turn:
        corner = (batch, row + turn // tile.across * high, column + turn % tile.across * wide)
        for place, section in enumerate(sections):
            with k.when(k.index(turn).equals(place) if sections[1:] else None):
                multiplier.spill(
                    sums.memory, sums.offset(piece, patch_row, patch_column), sums.stride, section
                )
        sums.write(corner, thread, threads)
        if sections[1:]:
            k.barrier()
    return f"contraction {tile}" + ", matrix unit" * k.uses_matrices


def _overlays(k: KernelBuilder, tile: GpuTile, operands: list[Operand]) -> tuple[Overlay, Overlay, Overlay]:
    """For the two operands, and for the sums, which take their place."""
    left, right, sums = tile.local_bytes(2, [each.along_depth for each in operands])
    words = LocalMemory(k, Type("i32", 2), max(left + right, sums) // 4)
    return Overlay(words, "f16"), Overlay(words, "f16", left // 4), Overlay(words, "f32")
