"""Between a SPIR-V binary and its instructions. The numbers are those of the specification, section 3."""

from array import array
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from xpuc.runtime.targets import Flavour

MAGIC = 0x07230203
HEADER_WORDS = 5
EXECUTION_MODELS: dict[Flavour, int] = {"shader": 5, "kernel": 6}


class Op(IntEnum):
    Name = 5
    ExtInstImport = 11
    ExtInst = 12
    MemoryModel = 14
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
    TypeVoid = 19
    TypeBool = 20
    TypeInt = 21
    TypeFloat = 22
    TypeVector = 23
    TypeArray = 28
    TypeStruct = 30
    TypePointer = 32
    TypeFunction = 33
    Constant = 43
    ConstantComposite = 44
    Function = 54
    FunctionParameter = 55
    FunctionEnd = 56
    Variable = 59
    Load = 61
    Store = 62
    AccessChain = 65
    PtrAccessChain = 67
    Decorate = 71
    MemberDecorate = 72
    VectorShuffle = 79
    CompositeConstruct = 80
    CompositeExtract = 81
    ConvertUToF = 112
    FConvert = 115
    Bitcast = 124
    FNegate = 127
    IAdd = 128
    FAdd = 129
    FSub = 131
    FMul = 133
    FDiv = 136
    Select = 169
    IEqual = 170
    ULessThan = 176
    ControlBarrier = 224
    Phi = 245
    LoopMerge = 246
    Label = 248
    Branch = 249
    BranchConditional = 250
    Return = 253


class Instruction(NamedTuple):
    opcode: int
    operands: list[int]


def has_header(spirv: bytes) -> bool:
    return len(spirv) % 4 == 0 and len(spirv) >= 4 * HEADER_WORDS and array("I", spirv[:4])[0] == MAGIC


def instructions(spirv: bytes) -> Iterator[Instruction]:
    """Raises `ValueError` where an instruction has no length or runs past the end."""
    words = array("I", spirv).tolist()
    for start, end in pairwise(boundaries(words)):
        yield Instruction(words[start] & 0xFFFF, words[start + 1 : end])


def boundaries(words: list[int]) -> list[int]:
    """Where each instruction starts, and then the module's end."""
    position, size = HEADER_WORDS, len(words)
    found = [position]
    while position < size and (length := words[position] >> 16):
        position += length
        found.append(position)
    if position != size:
        raise ValueError("a SPIR-V instruction has a wrong length")
    return found


def assemble(original: bytes, body: Iterable[Instruction]) -> bytes:
    """A module with the header of `original`."""
    words = array("I", original[: 4 * HEADER_WORDS])
    for opcode, operands in body:
        words.append((len(operands) + 1) << 16 | opcode)
        words.extend(operands)
    return words.tobytes()


def rename_entry_point(spirv: bytes, old: str, new: str) -> bytes:
    """Older compilers take a kernel's name from its OpName, so that changes too."""
    before, after = literal(old), literal(new)
    name_positions: dict[int, int] = {Op.Name: 1, Op.EntryPoint: 2}
    module = list(instructions(spirv))
    for opcode, operands in module:
        if (start := name_positions.get(opcode)) and operands[start : start + len(before)] == before:
            operands[start : start + len(before)] = after
    return assemble(spirv, module)


def literal(text: str) -> list[int]:
    data = text.encode()
    return array("I", data + bytes(4 - len(data) % 4)).tolist()
