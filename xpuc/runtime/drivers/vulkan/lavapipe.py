"""What older releases of lavapipe, Mesa's software device, get wrong.

They end a work-item's loops after a fixed number of iterations. And where they know an operand to be zero,
they skip the arithmetic, whatever the shader asks for: NaN * 0, 0 / 0 and -3 * 0 all give 0.
"""

from array import array
from collections.abc import Iterator

from xpuc.format.spirv import HEADER_WORDS, Instruction, Op, assemble, instructions

MOST_ITERATIONS = 65535
"""Of all of a work-item's loops together. Leaving a loop takes one."""

_DRIVER_ID = 13
"""VK_DRIVER_ID_MESA_LLVMPIPE."""
_FIRST_SOUND_RELEASE = 26 << 22 | 2 << 12
"""The earliest that is known to have neither fault."""

_BOUND = 3
"""The word of the header that is above every id."""
_BUILT_IN, _WORKGROUP_ID, _FUNCTION_STORAGE, _FMA = 11, 26, 7, 50
_ARITHMETIC = (Op.FAdd, Op.FSub, Op.FMul, Op.FDiv)
_OPERANDS_OF_MOVES: dict[int, slice] = {
    **dict.fromkeys((Op.CompositeExtract, Op.Bitcast, Op.FConvert, Op.FNegate), slice(2, 3)),
    Op.VectorShuffle: slice(2, 4),
    Op.CompositeConstruct: slice(2, None),
}


def is_faulty(driver_id: int, driver_version: int) -> bool:
    return driver_id == _DRIVER_ID and driver_version < _FIRST_SOUND_RELEASE


def hide_zeros(spirv: bytes) -> bytes:
    """The module with `true ? x : -x` for each operand `x` that the driver could work out to be zero.

    The condition is that the work-group's number along y is 0, which the driver cannot know.
    """
    rewriter = _Rewriter(spirv)
    if rewriter.group_id is None:
        return spirv
    body = list(rewriter.rewrite())
    header = array("I", spirv[: 4 * HEADER_WORDS])
    header[_BOUND] = rewriter.bound
    return assemble(header.tobytes(), body)


class _Rewriter:
    def __init__(self, spirv: bytes) -> None:
        self._module = list(instructions(spirv))
        self.bound = array("I", spirv[: 4 * HEADER_WORDS])[_BOUND]
        built_ins = (each[0] for each in self._all(Op.Decorate) if each[1:] == [_BUILT_IN, _WORKGROUP_ID])
        self.group_id = next(built_ins, None)
        self._floats = {each[0] for each in self._all(Op.TypeFloat)}
        self._floats |= {each[0] for each in self._all(Op.TypeVector) if each[1] in self._floats}
        self._private = {each[1] for each in self._all(Op.Variable) if each[2] == _FUNCTION_STORAGE}
        self._nonzero = {each[1] for each in self._all(Op.Constant) if any(each[2:])}
        composites = self._all(Op.ConstantComposite)
        self._nonzero |= {each[1] for each in composites if self._nonzero.issuperset(each[2:])}
        self._unknown: set[int] = set()
        """The values that only a run can tell."""

    def rewrite(self) -> Iterator[Instruction]:
        pointer = next(each[0] for each in self._all(Op.Variable) if each[1] == self.group_id)
        vector = next(each[2] for each in self._all(Op.TypePointer) if each[0] == pointer)
        integer = next(each[1] for each in self._all(Op.TypeVector) if each[0] == vector)
        first = next(place for place, each in enumerate(self._module) if each.opcode == Op.Function)
        yield from self._module[:first]
        if not (boolean := next((each[0] for each in self._all(Op.TypeBool)), 0)):
            yield Instruction(Op.TypeBool, [boolean := self._new_id()])
        yield Instruction(Op.Constant, [integer, zero := self._new_id(), 0])

        true = 0
        for each in self._module[first:]:
            if each.opcode == Op.Function:
                true = 0
            elif not true and each.opcode not in (Op.FunctionParameter, Op.Label, Op.Variable):
                yield Instruction(Op.Load, [vector, group := self._new_id(), self.group_id or 0])
                yield Instruction(Op.CompositeExtract, [integer, row := self._new_id(), group, 1])
                yield Instruction(Op.IEqual, [boolean, true := self._new_id(), row, zero])
            yield from self._guard(each, true)

    def _guard(self, instruction: Instruction, true: int) -> Iterator[Instruction]:
        """The instruction, after those that hide its operands."""
        opcode, operands = instruction.opcode, list(instruction.operands)
        is_fma = opcode == Op.ExtInst and operands[3] == _FMA
        if (is_fma or opcode in _ARITHMETIC) and operands[0] in self._floats:
            type, result = operands[:2]
            for place in (4, 5) if is_fma else (2, 3):
                if (x := operands[place]) in self._nonzero:
                    continue
                self._unknown.add(result)
                if x not in self._unknown:
                    operands[place] = self._new_id()
                    yield Instruction(Op.FNegate, [type, negated := self._new_id(), x])
                    yield Instruction(Op.Select, [type, operands[place], true, x, negated])
        elif self._fetches_unknown(opcode, operands):
            self._unknown.add(operands[1])
        yield Instruction(opcode, operands)

    def _fetches_unknown(self, opcode: int, operands: list[int]) -> bool:
        if opcode == Op.Load:
            return operands[2] not in self._private
        return opcode in _OPERANDS_OF_MOVES and self._unknown.issuperset(operands[_OPERANDS_OF_MOVES[opcode]])

    def _all(self, opcode: Op) -> list[list[int]]:
        return [each.operands for each in self._module if each.opcode == opcode]

    def _new_id(self) -> int:
        self.bound += 1
        return self.bound - 1
