"""XMX, through the built-ins of `cl_intel_subgroup_matrix_multiply_accumulate`. A fragment is one vector.

They are the one form that both old and new drivers accept.
"""

from collections.abc import Sequence

from xpuc.compiler.codegen.schedules.intel.blocks import read_block
from xpuc.compiler.codegen.schedules.matrix.local_tiles import LocalTile
from xpuc.compiler.codegen.schedules.matrix.unit import Fragment, MatrixUnit
from xpuc.compiler.codegen.spirv.builder import Value, vector
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.ir.expr import ZERO, Expr
from xpuc.ir.layout import WORDS_PER_STEP
from xpuc.targets.matrices import LEFT, RESULT

_ROWS = 8
_MANGLED_ELEMENTS = {"i16": "s", "i32": "i", "f32": "f"}


class XmxUnit(MatrixUnit):
    def _join(self, kernel: Kernel, item: Expr) -> tuple[Expr, Expr]:
        kernel.require_subgroups(self.instruction.width)
        return super()._join(kernel, item)

    def multiply(self, left: Fragment, right: Fragment, result: Fragment) -> Fragment:
        instruction = self.instruction
        operands = (*right, *left, *result) if instruction.is_transposed else (*left, *right, *result)
        split = "split_" * instruction.in_pairs
        name = f"intel_sub_group_{instruction.left}_{instruction.right}_{split}matrix_mad_k{self.depth}"
        mangled = _mangled(name, [each.type for each in operands])
        call = self.k.call_imported(mangled, result[0].handle.type, *(each.handle for each in operands))
        return (Value(self.k, call.result, result[0].type),)

    def load(self, tile: LocalTile, along: Expr, depth: Expr, shift: Expr = ZERO) -> Fragment:
        """The tile lies as the registers do, so that one block read takes a fragment."""
        count = WORDS_PER_STEP
        if self._is_rows(tile.role) and self.instruction.in_pairs:
            # An even sub-group brings the first four rows, and the next one the others.
            count = _ROWS // 2
            along += self.team % 2 * count
        return (read_block(tile.words, tile.word(along, depth, shift), Type(self.piece(tile.role), count)),)

    def fragment(self, role: int, elements: Sequence[Value]) -> Fragment:
        whole = vector(elements)
        return (whole if role == RESULT else whole.reinterpret(self.piece(role)),)

    def from_words(self, role: int, words: Value) -> Fragment:
        return (words,)

    def elements(self, result: Fragment) -> list[Value]:
        return [result[0].lane(row) for row in range(result[0].type.lanes)]

    def piece(self, role: int) -> str:
        """The integer in which a work-item holds an operand. A row of 32 bytes is shared among them all."""
        return f"i{8 * 32 // self.instruction.width}" if self._is_rows(role) else "i32"

    def _is_rows(self, role: int) -> bool:
        return (role == LEFT) != self.instruction.is_transposed


def _mangled(name: str, parameters: Sequence[Type]) -> str:
    """As the Itanium ABI has it: a vector type that came before is `S_`, `S0_` and so on."""
    seen: list[Type] = []
    text = f"_Z{len(name)}{name}"
    for type in parameters:
        if type.lanes == 1:
            text += _MANGLED_ELEMENTS[type.element]
        elif type in seen:
            text += ("S_", "S0_")[seen.index(type)]
        else:
            seen.append(type)
            text += f"Dv{type.lanes}_{_MANGLED_ELEMENTS[type.element]}"
    return text
