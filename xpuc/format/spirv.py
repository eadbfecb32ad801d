"""SPIR-V binaries, as far as they are read and written without MLIR. Numbers are the specification's."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from xpuc.targets.profiles import Flavour

ENTRY = "xpuc_kernel"
"""The name of every kernel's entry point."""

PUSH_CONSTANT_BYTES = 128
"""The least that Vulkan guarantees (`maxPushConstantsSize`)."""

MAGIC = 0x07230203
HEADER_WORDS = 5
EXECUTION_MODELS: dict[Flavour, int] = {"shader": 5, "kernel": 6}
BUILT_IN = 11
FLOAT64 = 10
"""The capability of using float64."""
PREFETCH = "llvm.prefetch.p1"
"""What a CPU's kernel imports to prefetch. Intel's runtime compiles OpenCL's own `prefetch` to nothing."""
PMADDWD, PMADDUBSW = "llvm.x86.sse2.pmadd.wd", "llvm.x86.ssse3.pmadd.ub.sw.128"
CPU_IMPORTS = {PREFETCH, PMADDWD, PMADDUBSW}
"""Every processor that Intel's runtime supports has these."""

_FLAVOURS = {model: flavour for flavour, model in EXECUTION_MODELS.items()}
_WORKGROUP, _PUSH_CONSTANT = 4, 9
_LOCAL_SIZE, _SUBGROUP_SIZE = 17, 35
_LINKAGE_ATTRIBUTES, _IMPORT = 41, 1
_USER_SEMANTIC = 5635


class Op(IntEnum):
    Name = 5
    Extension = 10
    ExtInst = 12
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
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
    FunctionCall = 57
    Variable = 59
    Load = 61
    Store = 62
    PtrAccessChain = 67
    Decorate = 71
    VectorShuffle = 79
    CompositeConstruct = 80
    CompositeExtract = 81
    CopyObject = 83
    UConvert = 113
    FConvert = 115
    ConvertPtrToU = 117
    ConvertUToPtr = 120
    Bitcast = 124
    FNegate = 127
    FAdd = 129
    FSub = 131
    FMul = 133
    FDiv = 136
    Select = 169
    IEqual = 170
    ControlBarrier = 224
    Label = 248
    Return = 253
    ConstantFunctionPointerINTEL = 5600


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


def annotate_entry_point(spirv: bytes, text: str) -> bytes:
    """Give it a `UserSemantic` decoration, for which MLIR has no attribute. Decorations precede the types."""
    module = list(instructions(spirv))
    function = next(operands[1] for opcode, operands in module if opcode == Op.EntryPoint)
    place = next(place for place, (opcode, _) in enumerate(module) if opcode == Op.Decorate)
    module.insert(place, Instruction(Op.Decorate, [function, _USER_SEMANTIC, *literal(text)]))
    return assemble(spirv, module)


def literal(text: str) -> list[int]:
    data = text.encode()
    return array("I", data + bytes(4 - len(data) % 4)).tolist()


_TYPES = range(Op.TypeBool, Op.TypeFunction + 1)
_OTHERS = (Op.EntryPoint, Op.ExecutionMode, Op.Capability, Op.Constant, Op.Function, Op.Variable, Op.Decorate)
_OF_INTEREST = frozenset(map(int, (*_TYPES, *_OTHERS)))


@dataclass
class Declarations:
    """What a module with one entry point declares. A malformed one raises `LookupError` or `ValueError`."""

    version: tuple[int, int]
    entry: str | None = None
    flavour: Flavour | None = None
    capabilities: set[int] = field(default_factory=set)
    types: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """By id, the opcode and the operands after the id."""
    imports: list[str] = field(default_factory=list)
    """The functions that the driver must supply."""
    built_ins: set[int] = field(default_factory=set)
    group_size: int | None = None
    subgroup_size: int | None = None
    local_memory: int = 0
    arguments: tuple[int, ...] = ()
    """The bytes of each of the entry point's parameters, or of a shader's push constants."""
    _constants: dict[int, int] = field(default_factory=dict)
    _sizes: dict[int, int] = field(default_factory=dict)

    @classmethod
    def read(cls, spirv: bytes) -> "Declarations":
        module, entry, linked = cls((spirv[6], spirv[5])), 0, {}
        for opcode, operands in _instructions(spirv):
            match opcode, *operands:
                case Op.Constant, _, result, low_word, *_:
                    module._constants[result] = low_word
                case Op.EntryPoint, model, function, *name:
                    entry, module.entry, module.flavour = function, _text(name), _FLAVOURS.get(model)
                case Op.Decorate, target, decoration, *name, linkage if decoration == _LINKAGE_ATTRIBUTES:
                    if linkage == _IMPORT:
                        linked[target] = _text(name)
                case Op.Function, _, function, _, signature if function == entry:
                    module.arguments += module._sizes_of(module.types[signature][2:])
                    # Every declaration comes before the first function that has a body.
                    break
                case Op.Function, _, function, *_ if function in linked:
                    module.imports.append(linked[function])
                case _:
                    module._declare(opcode, operands)
        return module

    def _declare(self, opcode: int, operands: list[int]) -> None:
        match opcode, *operands:
            case _ if opcode in _TYPES:
                self.types[operands[0]] = (opcode, *operands[1:])
                self._sizes[operands[0]] = min(self._size(opcode, operands[1:]), 2**64)
            case Op.Capability, capability:
                self.capabilities.add(capability)
            case Op.Decorate, _, decoration, built_in if decoration == BUILT_IN:
                self.built_ins.add(built_in)
            case Op.ExecutionMode, _, mode, x, y, z if mode == _LOCAL_SIZE:
                self.group_size = x * y * z
            case Op.ExecutionMode, _, mode, size if mode == _SUBGROUP_SIZE:
                self.subgroup_size = size
            case Op.Variable, pointer, _, storage, *_ if storage == _WORKGROUP:
                self.local_memory += self._sizes[self.types[pointer][2]]
            case Op.Variable, pointer, _, storage, *_ if storage == _PUSH_CONSTANT:
                self.arguments = self._sizes_of(self.types[self.types[pointer][2]][1:])

    def _sizes_of(self, type_ids: Iterable[int]) -> tuple[int, ...]:
        return tuple(self._sizes.get(type_id, 1) for type_id in type_ids)

    def _size(self, opcode: int, operands: list[int]) -> int:
        match opcode:
            case Op.TypeInt | Op.TypeFloat:
                return operands[0] // 8
            case Op.TypeVector:
                # A vector of three takes the room of four.
                return self._sizes[operands[0]] * (operands[1] + (operands[1] == 3))
            case Op.TypeArray:
                return self._sizes.get(operands[0], 1) * self._constants[operands[1]]
            case Op.TypeStruct:
                return sum(self._sizes_of(operands))
            case Op.TypePointer:
                return 8
        return 1


def _instructions(spirv: bytes) -> Iterator[tuple[int, list[int]]]:
    """Those of interest. Unlike `instructions`, it costs nothing for the code that is not reached."""
    words, position = memoryview(spirv).cast("I"), HEADER_WORDS
    while position < len(words):
        length, opcode = divmod(words[position], 1 << 16)
        if opcode in _OF_INTEREST:
            yield opcode, words[position + 1 : position + length].tolist()
        position += length or 1


def _text(words: list[int]) -> str:
    return b"".join(word.to_bytes(4, "little") for word in words).partition(b"\0")[0].decode()
