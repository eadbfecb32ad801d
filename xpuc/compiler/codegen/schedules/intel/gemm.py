"""GEMMs on Intel's matrix unit: each sub-group multiplies operands that it reads into its registers.

Block reads reach device memory only, so the cache, not local memory, shares operands between sub-groups.
The operands' layouts are those of `cl_intel_subgroup_matrix_multiply_accumulate`, and the rules for block
reads those of `cl_intel_spirv_subgroups`.
"""

from collections.abc import Iterator

from torch_mlir import ir

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.epilogue import Corner, Epilogue
from xpuc.compiler.codegen.schedules.common.gemm import Gemm
from xpuc.compiler.codegen.schedules.common.space import divides
from xpuc.compiler.codegen.schedules.intel.tiles import XmxTile, ranked_xmx_tiles, windows_of
from xpuc.compiler.codegen.spirv.builder import Value, Variable, vector
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import Memory, PointerMemory, SharedMemory
from xpuc.compiler.codegen.spirv.types import F32, Type
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import ONE, Atom, Expr, Index, ceil_div, delinearize, product
from xpuc.ir.views import confine, reads
from xpuc.targets.profiles import Target

MATRIX_DEPTH = 16

_MANGLED_PARAMETERS = {8: "Dv8_iS_Dv8_f", 16: "Dv8_sDv8_iDv8_f"}
"""By the sub-group's width: `(int8, int8, float8)` and `(short8, int8, float8)`."""

_BLOCK_WORDS = (1, 2, 4, 8)


class Subgroup:
    """Its work-items must all reach every block read and every multiplication."""

    def __init__(self, kernel: Kernel, width: int) -> None:
        self.k, self.width = kernel.k, width
        kernel.require_subgroups(width)
        self.item = self.k.bind(self.k.builtin("SubgroupLocalInvocationId", None), width - 1)
        self._uniform: set[Atom] = set()

    def agrees_on(self, *indices: Expr) -> None:
        """Promise that these indices, and the variables in them, are the same in all of its work-items."""
        self._uniform.update(variable for index in indices for variable in index.variables)

    def is_uniform(self, index: Expr) -> bool:
        return index.variables <= self._uniform

    def multiply(self, element: str, left: Value, right: Value, accumulators: Value) -> Value:
        """`accumulators + left @ right`, for 8 rows, a column for each work-item, and 16 steps of the depth.

        `left` has a word for each row, and the work-items' words side by side make up the row. `right` is
        this work-item's column, two steps to a word, and `accumulators` its column of the result.
        """
        name = f"intel_sub_group_{element}_{element}_matrix_mad_k16"
        mangled = f"_Z{len(name)}{name}{_MANGLED_PARAMETERS[self.width]}"
        call = self.k.call_imported(
            mangled, accumulators.handle.type, left.handle, right.handle, accumulators.handle
        )
        return Value(self.k, call.result, accumulators.type)


class BlockMemory(Memory):
    """A buffer of 16-bit elements. A load becomes a block read where its offset has the form of one.

    In a block, the work-items' first words lie side by side, then their second words, and so on. A word is
    one element or two.
    """

    def __init__(self, buffer: Memory, subgroup: Subgroup) -> None:
        super().__init__(buffer.k, buffer.element)
        self._buffer, self._subgroup = buffer, subgroup

    def pointer(self, offset: Expr, lanes: int) -> ir.Value:
        return self._buffer.pointer(offset, lanes)

    def _load(self, offset: Expr, lanes: int) -> Value:
        return self._read_block(offset + self.k.lane(lanes), lanes) or super()._load(offset, lanes)

    def load(self, offset: Expr) -> Value:
        return self._read_block(offset, self.k.lanes_of(offset)) or super().load(offset)

    def _read_block(self, offset: Expr, lanes: int) -> Value | None:
        subgroup, lane = self._subgroup, self.k.lane(lanes)
        for per_word in (2, 1):
            word = lane // per_word * subgroup.width + subgroup.item
            start = offset - word * per_word - lane % per_word
            # A block starts at a multiple of four bytes.
            if lanes / per_word in _BLOCK_WORDS and subgroup.is_uniform(start) and start.content % 2 == 0:
                return self._read_words(start, Type(f"i{16 * per_word}", lanes // per_word))
        return None

    def _read_words(self, start: Expr, type: Type) -> Value:
        k, pointer = self.k, self.pointer(start, 1)
        if type.carrier != self.stored.carrier:
            pointer = k.op("Bitcast", k.types.pointer(type.with_lanes(1), "CrossWorkgroup"), pointer).result
        words = k.op("INTEL.SubgroupBlockRead", k.types.value(type), pointer).result
        return Value(k, words, type).reinterpret(self.element)


_ROWS = 8
"""Of one instruction."""


def xmx_width(target: Target) -> int:
    """The columns of its instruction, which is also the size of a sub-group; 0 if the target has no XMX."""
    return target.matrix[1] if target.flavour == "kernel" and target.matrix else 0


def uses_xmx(dispatch: Dispatch, target: Target) -> bool:
    # In this order, so that other kernels do not come to depend on the profile's matrix unit.
    return dispatch.matrix_element is not None and xmx_width(target) > 0


def emit_xmx_gemm(kernel: Kernel, evaluator: Evaluator) -> str:
    k, gemm = kernel.k, Gemm(evaluator)
    subgroup = Subgroup(kernel, xmx_width(k.target))
    tile = kernel.choose(gemm.problem, ranked_xmx_tiles(gemm, k.target))
    tiles = gemm.count_tiles(tile.rows, tile.columns)
    group_size = tile.subgroups * subgroup.width

    group, item = kernel.grid(product(tiles), group_size)
    patch_number = k.bind(k.builtin("SubgroupId", None), tile.subgroups - 1)
    subgroup.agrees_on(group, patch_number, *evaluator.shapes.symbols.values())
    batch, row, column = delinearize(group, tiles)
    row, column = row * tile.rows, column * tile.columns
    piece, down, across = delinearize(patch_number, [Expr.of(count) for count in tile.patches])
    down, across = down * tile.patch_rows, across * tile.patch_columns

    operands = Gemm(_OperandEvaluator(kernel, evaluator, subgroup))
    patch = _Patch(operands, subgroup, tile, (batch, row + down, column + across))
    for first in _whole_rounds(gemm, subgroup, tile, piece):
        patch.accumulate(first, tile.steps)
    if not divides(MATRIX_DEPTH, depth := gemm.depth.size):
        with k.when(k.holds([depth % MATRIX_DEPTH - 1, piece - tile.split_k + 1])):
            patch.accumulate(depth // MATRIX_DEPTH * MATRIX_DEPTH, 1, ragged=True)

    epilogue = Epilogue(gemm, tile.rows, tile.columns, tile.split_k)
    patch.store(epilogue.memory, epilogue.offset(piece, down, across), tile.columns)
    epilogue.write((batch, row, column), item, group_size)
    return f"GEMM {tile}, matrix unit"


class _OperandEvaluator(Evaluator):
    """Loads by block reads where it can, and keeps the two elements of a word together."""

    def __init__(self, kernel: Kernel, evaluator: Evaluator, subgroup: Subgroup) -> None:
        buffers = {
            argument: BlockMemory(buffer, subgroup) if buffer.stored.bits == 16 else buffer
            for argument, buffer in zip(evaluator.dispatch.arguments, kernel.buffers, strict=False)
        }
        super().__init__(kernel.k, evaluator.dispatch, buffers, evaluator.faults)

    def _through_view(self, op: ir.Operation, index: Index) -> Value:
        *earlier, last = reads(op, index, self.shapes)
        result = self.element(last.source, last.index)
        for read in reversed(earlier):
            result = _select(self.k.holds(read.conditions), self.element(read.source, read.index), result)
        return result


def _select(condition: Value | None, yes: Value, no: Value) -> Value:
    """By whole words. To select the halves of one, Intel's compiler takes six instructions."""
    if condition is None:
        return yes
    yes, no = yes.align(no)
    if condition.type.lanes > 1 or yes.type.bits != 16 or yes.type.lanes == 1:
        return condition.select(yes, no)
    return condition.select(yes.reinterpret("i32"), no.reinterpret("i32")).reinterpret(yes.type.element)


def _whole_rounds(gemm: Gemm, subgroup: Subgroup, tile: XmxTile, piece: Expr) -> Iterator[Expr]:
    """Loops over one slice of the depth. The caller's body is given the start of a round.

    A convolution's window is a loop around its channels, so that addresses and pads are worked out there.
    """
    k, (windows, run) = subgroup.k, windows_of(gemm)
    rounds = run // (tile.steps * MATRIX_DEPTH)
    if rounds == 0:
        return
    shared, own = (rounds, ONE) if windows == 1 else (windows, rounds)
    with k.loop(ceil_div(shared - piece, tile.split_k)) as turn:
        outer = k.bind(k.index(turn * tile.split_k + piece), shared - 1)
        with k.loop(own) as inner:
            subgroup.agrees_on(outer, inner)
            yield (outer * own + inner) * tile.steps * MATRIX_DEPTH


class _Patch:
    """A sub-group's accumulators. Past the end of a side it reads what no result will use."""

    def __init__(self, gemm: Gemm, subgroup: Subgroup, tile: XmxTile, corner: Corner) -> None:
        self.gemm, self.subgroup, self.k = gemm, subgroup, subgroup.k
        self.batch, row, column = corner
        self.rows = [self._within(0, tile.rows, row + each) for each in range(tile.patch_rows)]
        self.columns = [
            self._within(1, tile.columns, column + each + subgroup.item)
            for each in range(0, tile.patch_columns, subgroup.width)
        ]
        self.totals = {
            (down, across): Variable(self.k.constant(0, F32.with_lanes(_ROWS)))
            for across in range(len(self.columns))
            for down in range(0, tile.patch_rows, _ROWS)
        }

    def _within(self, operand: int, tile_side: int, along: Expr) -> Expr:
        side = self.gemm.readable(operand)
        return along if divides(tile_side, side) else confine(along, side)[0]

    def accumulate(self, first: Expr, steps: int, *, ragged: bool = False) -> None:
        """Add the products of `steps` instructions' depth from `first`."""
        element = self.gemm.elements[0]
        rows = [self._row(row, first, steps, ragged) for row in self.rows]
        for step in range(steps):
            words = [row.lane(step) for row in rows]
            lefts = {down: vector(words[down : down + _ROWS]) for down in range(0, len(rows), _ROWS)}
            for across, column in enumerate(self.columns):
                right = self._column(column, first + step * MATRIX_DEPTH, ragged)
                for down, left in lefts.items():
                    total = self.totals[down, across]
                    total.set(self.subgroup.multiply(element, left, right, total.get()))

    def _row(self, row: Expr, first: Expr, steps: int, ragged: bool) -> Value:
        """This work-item's word of the row for each step: two elements among 8 work-items, one among 16."""
        per_word = MATRIX_DEPTH // self.subgroup.width
        lane = self.k.lane(steps * per_word)
        depth = first + lane // per_word * MATRIX_DEPTH + self.subgroup.item * per_word + lane % per_word
        elements = self._load(0, row, depth, ragged).spread(steps * per_word)
        return elements.reinterpret(f"i{16 * per_word}")

    def _column(self, column: Expr, first: Expr, ragged: bool) -> Value:
        elements = self._load(1, column, first + self.k.lane(MATRIX_DEPTH), ragged)
        return elements.spread(MATRIX_DEPTH).reinterpret("i32")

    def _load(self, operand: int, along: Expr, depth: Expr, ragged: bool) -> Value:
        """Past the end of the depth both operands are zero, since a zero would not cancel a NaN."""
        exists = None
        if ragged:
            depth, conditions = confine(depth, self.gemm.depth.size)
            exists = self.k.holds(conditions)
        value = self.gemm.load(operand, self.batch, along, depth)
        return exists.select(value, 0) if exists else value

    def store(self, accumulators: SharedMemory, start: Expr, stride: int) -> None:
        # From this work-item's first element on, every offset is a constant.
        own = PointerMemory(self.k, "f32", accumulators.pointer(start + self.subgroup.item, 1), "Workgroup")
        for (down, across), total in self.totals.items():
            values = total.get()
            for row in range(_ROWS):
                own.store(Expr.of((down + row) * stride + across * self.subgroup.width), values.lane(row))
