"""Two ways to multiply a patch of the tiles in local memory: multiply-adds, and cooperative matrices."""

from collections.abc import Mapping
from typing import Protocol, TypeVar

from torch_mlir import ir

from xpuc.compiler.codegen.schedules.gpu.gemm_tiles import GpuTile
from xpuc.compiler.codegen.schedules.gpu.local_tiles import LANES, LocalTile
from xpuc.compiler.codegen.spirv.builder import KernelBuilder, Value, Variable, enum, vector
from xpuc.compiler.codegen.spirv.memory import SharedMemory
from xpuc.compiler.codegen.spirv.types import F32
from xpuc.ir.expr import ZERO, Expr

T = TypeVar("T")


class Multiplier(Protocol):
    def accumulate(self, row: Expr, column: Expr, first: Expr, depth: int, buffer: Expr = ZERO) -> None:
        """Add the products over `depth` steps from `first` to each patch at `row` and `column`."""

    def store(
        self, accumulators: SharedMemory, start: Expr, stride: int, section: tuple[int, int] = (0, 0)
    ) -> None:
        """Write the patch in one section to local memory, where its first element is at `start`."""


def multiplier_for(left: LocalTile, right: LocalTile, tile: GpuTile) -> Multiplier:
    return (_MatrixMultiplier if left.k.uses_matrices else _VectorMultiplier)(left, right, tile)


def patch_of_work_item(k: KernelBuilder, item: Expr, patch_count: int) -> Expr:
    """The number of the patch that a work-item computes, alone or with its sub-group."""
    return k.bind(k.builtin("SubgroupId", None), patch_count - 1) if k.uses_matrices else item


def _starts(tile: GpuTile, rows: int, columns: int) -> tuple[list[int], list[int]]:
    """Where a patch's pieces of this size start in the tile, counted from its first."""
    high, wide = tile.section
    return (
        [section * high + row for section in range(tile.down) for row in range(0, tile.patch_rows, rows)],
        [
            section * wide + at
            for section in range(tile.across)
            for at in range(0, tile.patch_columns, columns)
        ],
    )


def _within(
    tile: GpuTile, section: tuple[int, int], totals: Mapping[tuple[int, int], T]
) -> dict[tuple[int, int], T]:
    """Those of `totals` that lie in the section, by their places in it."""
    high, wide = tile.section
    return {
        (row % high, column % wide): total
        for (row, column), total in totals.items()
        if (row // high, column // wide) == section
    }


class _VectorMultiplier:
    """A work-item's patches of 4 by 4, in fused multiply-adds."""

    def __init__(self, left: LocalTile, right: LocalTile, tile: GpuTile) -> None:
        self.k, self.left, self.right, self.tile = left.k, left, right, tile
        self.rows, self.columns = _starts(tile, LANES, LANES)
        zero = self.k.constant(0, F32.with_lanes(LANES))
        self.totals = {
            (row + each, column): Variable(zero)
            for row in self.rows
            for each in range(LANES)
            for column in self.columns
        }

    def accumulate(self, row: Expr, column: Expr, first: Expr, depth: int, buffer: Expr = ZERO) -> None:
        accumulators = {place: total.get() for place, total in self.totals.items()}
        for start in range(0, depth, LANES):
            rights = {n: self._square(self.right, column + n, first + start, buffer) for n in self.columns}
            for m in self.rows:
                for step, left in enumerate(self._square(self.left, row + m, first + start, buffer)):
                    for each in range(LANES):
                        factor = left.lane(each).spread(LANES)
                        for n, right in rights.items():
                            accumulators[m + each, n] = factor.fma(right[step], accumulators[m + each, n])
        for place, total in self.totals.items():
            total.set(accumulators[place])

    def _square(self, local: LocalTile, along: Expr, depth: Expr, buffer: Expr) -> list[Value]:
        """For each of four steps of the depth, a vector along the side."""
        lanes = self.k.lane(LANES)
        places = [
            (along + n, depth + lanes) if local.along_depth else (along + lanes, depth + n)
            for n in range(LANES)
        ]
        lines = [local.memory.load(local.offset(*place, buffer)).to("f32") for place in places]
        return (
            [vector([line.lane(n) for line in lines]) for n in range(LANES)] if local.along_depth else lines
        )

    def store(
        self, accumulators: SharedMemory, start: Expr, stride: int, section: tuple[int, int] = (0, 0)
    ) -> None:
        for (row, _), total in _within(self.tile, section, self.totals).items():
            accumulators.store(start + row * stride + self.k.lane(LANES), total.get())


class _MatrixMultiplier:
    """A sub-group's patches, in cooperative matrices with fp16 operands and fp32 accumulators."""

    def __init__(self, left: LocalTile, right: LocalTile, tile: GpuTile) -> None:
        k = self.k = left.k
        self.left, self.right, self.tile = left, right, tile
        assert k.target.matrix is not None
        self.m, self.n, self.depth = k.target.matrix
        self.rows, self.columns = _starts(tile, self.m, self.n)
        self.type = _matrix(self.m, self.n, "f32", "MatrixAcc")
        pointer = ir.Type.parse(f"!spirv.ptr<{self.type}, Function>")
        self.totals = {
            (row, column): k.declare_private(pointer) for row in self.rows for column in self.columns
        }
        zero = k.op("CompositeConstruct", self.type, k.constant(0, F32).handle).result
        for total in self.totals.values():
            k.op("Store", None, total, zero)

    def accumulate(self, row: Expr, column: Expr, first: Expr, depth: int, buffer: Expr = ZERO) -> None:
        k = self.k
        left_type, right_type = (
            _matrix(self.m, self.depth, "f16", "MatrixA"),
            _matrix(self.depth, self.n, "f16", "MatrixB"),
        )
        for step in range(0, depth, self.depth):
            lefts = {n: self._load(self.left, left_type, row + n, first + step, buffer) for n in self.rows}
            rights = {
                n: self._load(self.right, right_type, column + n, first + step, buffer) for n in self.columns
            }
            for (m, n), total in self.totals.items():
                so_far = k.op("Load", self.type, total).result
                k.op(
                    "Store",
                    None,
                    total,
                    k.op("KHR.CooperativeMatrixMulAdd", self.type, lefts[m], rights[n], so_far).result,
                )

    def _load(self, local: LocalTile, type: ir.Type, along: Expr, depth: Expr, buffer: Expr) -> ir.Value:
        pointer = local.memory.pointer(local.offset(along, depth, buffer), LANES)
        row_major = local.along_depth == (local is self.left)
        stride = self.k.index(local.memory.pitch(local.stride)).handle
        return self.k.op("KHR.CooperativeMatrixLoad", type, pointer, stride, **_operands(row_major)).result

    def store(
        self, accumulators: SharedMemory, start: Expr, stride: int, section: tuple[int, int] = (0, 0)
    ) -> None:
        k = self.k
        for (row, column), total in _within(self.tile, section, self.totals).items():
            pointer = accumulators.pointer(start + row * stride + column, LANES)
            matrix = k.op("Load", self.type, total).result
            k.op(
                "KHR.CooperativeMatrixStore",
                None,
                pointer,
                matrix,
                k.index(accumulators.pitch(stride)).handle,
                **_operands(True),
            )


def _matrix(rows: int, columns: int, element: str, use: str) -> ir.Type:
    return ir.Type.parse(f"!spirv.coopmatrix<{rows}x{columns}x{element}, Subgroup, {use}>")


def _operands(row_major: bool) -> dict[str, ir.Attribute]:
    return {
        "matrix_layout": enum("coop_matrix_layout_khr", "RowMajor" if row_major else "ColumnMajor"),
        "memory_operand": enum("memory_access", "NonPrivatePointer"),
    }
