"""What a sub-group of an Intel GPU does as one: block reads, and the matrix built-in.

The operands' layouts are those of `cl_intel_subgroup_matrix_multiply_accumulate`, and the rules for block
reads those of `cl_intel_spirv_subgroups`.
"""

from torch_mlir import ir

from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import Memory
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.ir.expr import Atom, Expr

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
