"""Many dispatches in one launch, on Intel's CPU runtime.

A launch there costs as much as a small kernel's work, and a language model makes hundreds for a token. So a
kernel is built as a plain function, and the kernel in `player.spvasm` calls such functions by their
addresses, from a script. The addresses come from SPV_INTEL_function_pointers.
"""

import ctypes
import sys
from array import array
from collections.abc import Sequence
from functools import cache
from itertools import count, product
from pathlib import Path

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.spirv import BUILT_IN, Declarations, Instruction, Op, assemble, instructions, literal

ENTRY = b"play"
CONVENTION = "player 1"
"""Part of a function's key in the cache. It must change with what `as_function` makes."""

_WORKGROUP_ID = 26
_CROSS_WORKGROUP, _CODE_SECTION = 5, 5605
_FUNCTION_POINTERS = 5603
_END = (Instruction(Op.Return, []), Instruction(Op.FunctionEnd, []))


class Script:
    """Dispatches, in the waves that barriers part them into."""

    def __init__(self) -> None:
        self.widest = 0
        """The most work-groups in a wave. More threads would find nothing to do."""
        self._words: list[int] = []
        self._wave: list[int] = []
        self._groups = self._wave_start = 0

    def add(self, function: int, arguments: Sequence[int], groups: tuple[int, int, int]) -> None:
        for y, z in product(range(groups[1]), range(groups[2])):
            words = [self._groups, groups[0], function, *arguments, y, z]
            self._wave += [1 + len(words), *words]
            self._groups += groups[0]
        self.widest = max(self.widest, self._groups - self._wave_start)

    def barrier(self) -> None:
        if self._wave:
            self._words += [2 + len(self._wave), self._groups, *self._wave]
            self._wave, self._wave_start = [], self._groups

    def finish(self) -> Array:
        self.barrier()
        return np.array([*self._words, 0], np.int64)


def make_counts(threads: int) -> Array:
    """They must be zero at each launch. Each has two cache lines, as a core fetches those in pairs."""
    return np.zeros((1 + threads, 16), np.int64)


def read_module() -> bytes:
    return Path(__file__).with_suffix(".spv").read_bytes()


@cache
def yield_address() -> int:
    """Of the system's function that offers a thread's core to others."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def is_playable(spirv: bytes) -> bool:
    """Whether a module asks the runtime for nothing but its work-group's number, like those for `cpu`."""
    module = Declarations.read(spirv)
    return module.group_size == 1 and module.built_ins == {_WORKGROUP_ID} and not module.local_memory


def as_function(spirv: bytes) -> bytes:
    """A playable module, with its work in a function. The entry point only stores that function's address."""
    module = list(instructions(spirv))
    fresh = count(array("I", spirv[12:16])[0])

    def find(opcode: Op, place: int, *wanted: int) -> list[int]:
        return next(
            operands
            for each, operands in module
            if each == opcode and operands[place : place + len(wanted)] == list(wanted)
        )

    def emit(into: list[Instruction], opcode: Op, type: int | None, *operands: int) -> int:
        result = next(fresh)
        into.append(Instruction(opcode, [*([] if type is None else [type]), result, *operands]))
        return result

    entry, variable = find(Op.EntryPoint, 0)[1], find(Op.Decorate, 1, BUILT_IN, _WORKGROUP_ID)[0]
    triple = find(Op.TypePointer, 0, find(Op.Variable, 1, variable)[0])[2]
    word, header = find(Op.TypeVector, 0, triple)[1], find(Op.Function, 1, entry)
    _, void, *parameters = find(Op.TypeFunction, 0, header[3])
    pointers = {operands[0] for opcode, operands in module if opcode == Op.TypePointer}

    # The kernel becomes a function, with the work-group's number as its first parameter.
    declarations: list[Instruction] = []
    body, group = next(fresh), next(fresh)
    place = module.index(Instruction(Op.Function, header))
    header[1:] = body, header[2], emit(declarations, Op.TypeFunction, None, void, triple, *parameters)
    module.insert(place + 1, Instruction(Op.FunctionParameter, [triple, group]))
    for place, (opcode, operands) in enumerate(module):
        if opcode == Op.Load and operands[2] == variable:
            module[place] = Instruction(Op.CopyObject, [*operands[:2], group])

    # What the player calls has the arguments in an array.
    words = emit(declarations, Op.TypePointer, None, _CROSS_WORKGROUP, word)
    signature = emit(declarations, Op.TypeFunction, None, void, words, word)
    function = emit(module, Op.Function, void, 0, signature)
    table, x = emit(module, Op.FunctionParameter, words), emit(module, Op.FunctionParameter, word)
    emit(module, Op.Label, None)
    offsets = [emit(declarations, Op.Constant, word, at, 0) for at in range(len(parameters) + 2)]
    *values, y, z = (
        emit(module, Op.Load, word, emit(module, Op.PtrAccessChain, words, table, at)) for at in offsets
    )
    arguments = [
        value
        if type == word
        else emit(module, Op.ConvertUToPtr if type in pointers else Op.UConvert, type, value)
        for type, value in zip(parameters, values, strict=True)
    ]
    ids = emit(module, Op.CompositeConstruct, triple, x, y, z)
    emit(module, Op.FunctionCall, void, body, ids, *arguments)
    module += _END

    # The new kernel takes over the id of the old one, and so its name.
    code = emit(declarations, Op.TypePointer, None, _CODE_SECTION, signature)
    pointer = emit(declarations, Op.ConstantFunctionPointerINTEL, code, function)
    own_signature = emit(declarations, Op.TypeFunction, None, void, words)
    module.append(Instruction(Op.Function, [void, entry, 0, own_signature]))
    result = emit(module, Op.FunctionParameter, words)
    emit(module, Op.Label, None)
    address = emit(module, Op.ConvertPtrToU, word, pointer)
    module += [Instruction(Op.Store, [result, address]), *_END]

    opcodes = [opcode for opcode, _ in module]
    functions, capabilities = opcodes.index(Op.Function), opcodes.count(Op.Capability)
    module[functions:functions] = declarations
    module[capabilities:capabilities] = [
        Instruction(Op.Capability, [_FUNCTION_POINTERS]),
        Instruction(Op.Extension, literal("SPV_INTEL_function_pointers")),
    ]
    return assemble(spirv[:12] + array("I", [next(fresh), 0]).tobytes(), module)
