"""GEMMs on a CPU: the choice of a method, and the share of each work-item."""

from dataclasses import replace

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.gemm import Gemm
from xpuc.compiler.codegen.schedules.common.windows import Convolution
from xpuc.compiler.codegen.schedules.cpu.blocks import Block, StoredRows
from xpuc.compiler.codegen.schedules.cpu.direct_convolution import DirectTile
from xpuc.compiler.codegen.schedules.cpu.dot_products import DotProduct
from xpuc.compiler.codegen.schedules.cpu.integer_blocks import IntegerBlock
from xpuc.compiler.codegen.schedules.cpu.tiles import CpuTile
from xpuc.compiler.codegen.schedules.cpu.vectors import LANES, PAIR, chunk
from xpuc.compiler.codegen.schedules.cpu.winograd import WinogradTile
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.ir.expr import Expr, ceil_div, maximum, minimum
from xpuc.targets.profiles import Target

_FEW_WEIGHTS = 2**14


def emit_cpu_gemm(kernel: Kernel, evaluator: Evaluator) -> str:
    k, gemm = kernel.k, Gemm(evaluator)
    tiles: list[WinogradTile | DirectTile | CpuTile] = []
    if convolution := Convolution.of(gemm):
        tiles += [*WinogradTile.ranked(convolution, k.target), *DirectTile.ranked(convolution, k.target)]
    tile = kernel.choose(gemm.problem, tiles + CpuTile.ranked(gemm, k.target))
    if not isinstance(tile, CpuTile):
        assert convolution
        tile.emit(kernel, convolution)
        return f"GEMM {tile}"

    batches, row_blocks, _ = gemm.count_tiles(tile.rows, tile.columns)
    pairs = _pairs_at_run_time(gemm, tile, row_blocks, k.target)
    column_blocks = ceil_div(gemm.columns.size, tile.columns if pairs is None else pairs * PAIR)
    item, _ = kernel.grid(batches * row_blocks * column_blocks)
    row, batch = item // column_blocks % row_blocks, item // column_blocks // row_blocks
    gemm.enter(batch, tile.rows)
    across = item % column_blocks
    if pairs is None:
        column = across * tile.columns
        columns = chunk(gemm.columns.size, column, tile.columns)
    else:
        last_pair = ceil_div(gemm.columns.size, PAIR) - 1
        row, column = k.bind(k.index(row), row_blocks - 1), k.bind(k.index(across * pairs), last_pair) * PAIR
        columns = minimum(gemm.columns.size - column, k.bind(k.index(pairs), tile.columns // PAIR) * PAIR)
    row *= tile.rows
    if DotProduct.of(gemm):
        IntegerBlock(gemm, tile, (batch, row, column), columns).emit()
        return f"GEMM {tile}, in int8"
    band, stored = _band_of(gemm, tile), StoredRows.of(gemm, kernel)
    with k.loop(ceil_div(chunk(gemm.rows.size, row, tile.rows), band)) as number:
        corner = (batch, row + number * band, column)
        Block(gemm, replace(tile, rows=band), corner, columns, stored).emit()
    return f"GEMM {tile}"


def _band_of(gemm: Gemm, tile: CpuTile) -> int:
    """Rows to finish at a time. With few weights, a strip's accumulators need never leave the first cache."""
    is_ready = gemm.panel == LANES and gemm.is_stored
    weights = gemm.depth.size.typical * tile.columns
    return tile.strip if is_ready and weights <= _FEW_WEIGHTS else tile.rows


def _pairs_at_run_time(gemm: Gemm, tile: CpuTile, row_blocks: Expr, target: Target) -> Expr | None:
    """A block's width in pairs of panels, if a call with few rows needs narrower blocks to fill the cores."""
    others, widest = gemm.batch.size * row_blocks, tile.columns // PAIR
    if others.constant is not None or (columns := gemm.columns.size.constant) is None:
        return None
    narrowest = max(columns // (PAIR * target.compute_units), 2)
    pairs = minimum(maximum(others, 1) * narrowest, widest)
    return None if pairs == widest else pairs
