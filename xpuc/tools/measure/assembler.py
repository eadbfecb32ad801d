"""SPIR-V for the kernels that measure a device, which must run where there is no compiler."""

import struct
from array import array
from collections.abc import Sequence
from itertools import count

from xpuc.format.spirv import MAGIC, Instruction, Op, assemble, literal
from xpuc.runtime.drivers.protocol import KernelSource

# The numbers below are those of the SPIR-V specification, section 3.
_VERSIONS = {"kernel": 0x10200, "shader": 0x10500}
_ADDRESSES, _KERNEL, _VECTOR_16, _INT_64, _SHADER, _BUFFER_ADDRESSES = 4, 6, 7, 11, 1, 5347
_INPUT, _CROSS_WORKGROUP, _PUSH_CONSTANT, _PHYSICAL_BUFFER = 1, 5, 9, 5349
_BLOCK, _ARRAY_STRIDE, _BUILT_IN, _OFFSET = 2, 6, 11, 35
_GLOBAL_INVOCATION_ID, _LOCAL_SIZE, _ALIGNED = 28, 17, 2
_LIBRARIES = {"kernel": ("OpenCL.std", 26), "shader": ("GLSL.std.450", 50)}
"""With the number of `fma` in each."""
_MODELS = {"kernel": (6, 2, 2), "shader": (5, 5348, 1)}
"""Of execution, addressing and memory."""


class Assembler:
    """One kernel, whose buffers hold float32 or vectors of them. Types and values are their ids."""

    def __init__(self, flavour: str, lanes: int) -> None:
        self._flavour, self._lanes, self._ids = flavour, lanes, count(1)
        self._notes: list[Instruction] = []
        self._globals: list[Instruction] = []
        self._interface: list[int] = []
        self.code: list[Instruction] = []
        self._library, self._function, self.entry_block = self.new_id(), self.new_id(), self.new_id()
        self.float32, self.int32 = self.type(Op.TypeFloat, 32), self.type(Op.TypeInt, 32, 0)
        self.vector = self.type(Op.TypeVector, self.float32, lanes)

    def begin(self, element: int, buffers: int, scalars: int) -> list[int]:
        """The kernel's arguments."""
        self._element, self._stride = element, 4 * (self._lanes if element == self.vector else 1)
        storage = _CROSS_WORKGROUP if self._flavour == "kernel" else _PHYSICAL_BUFFER
        self._pointer = self.type(Op.TypePointer, storage, element)
        kinds = [self._pointer] * buffers + [self.int32] * scalars
        if self._flavour == "kernel":
            return self._begin_function(kinds)

        block = self.type(Op.TypeStruct, *kinds)
        offsets = [*range(0, 8 * buffers, 8), *range(8 * buffers, 8 * buffers + 4 * scalars, 4)]
        self._notes += [
            Instruction(Op.Decorate, [self._pointer, _ARRAY_STRIDE, self._stride]),
            Instruction(Op.Decorate, [block, _BLOCK]),
            *(Instruction(Op.MemberDecorate, [block, n, _OFFSET, at]) for n, at in enumerate(offsets)),
        ]
        variable, arguments = self._variable(_PUSH_CONSTANT, block), []
        self._begin_function([])
        for member, kind in enumerate(kinds):
            pointer = self.type(Op.TypePointer, _PUSH_CONSTANT, kind)
            place = self.value(Op.AccessChain, pointer, variable, self.integer(member))
            arguments.append(self.value(Op.Load, kind, place))
        return arguments

    def finish(self, entry: str, group_size: int) -> KernelSource:
        self.do(Op.Return)
        self.do(Op.FunctionEnd)
        is_kernel = self._flavour == "kernel"
        execution, *models = _MODELS[self._flavour]
        capabilities = (
            (_ADDRESSES, _KERNEL, _VECTOR_16, _INT_64) if is_kernel else (_SHADER, _BUFFER_ADDRESSES)
        )
        preamble = [
            *(Instruction(Op.Capability, [each]) for each in capabilities),
            Instruction(Op.ExtInstImport, [self._library, *literal(_LIBRARIES[self._flavour][0])]),
            Instruction(Op.MemoryModel, models),
            Instruction(Op.EntryPoint, [execution, self._function, *literal(entry), *self._interface]),
            Instruction(Op.ExecutionMode, [self._function, _LOCAL_SIZE, group_size, 1, 1]),
        ]
        header = array("I", [MAGIC, _VERSIONS[self._flavour], 0, self.new_id(), 0]).tobytes()
        spirv = assemble(header, [*preamble, *self._notes, *self._globals, *self.code])
        return KernelSource(spirv, entry, group_size)

    def item(self) -> int:
        """The work-item's number among all."""
        index = self.type(Op.TypeInt, 64, 0) if self._flavour == "kernel" else self.int32
        triple = self.type(Op.TypeVector, index, 3)
        variable = self._variable(_INPUT, triple)
        self._notes.append(Instruction(Op.Decorate, [variable, _BUILT_IN, _GLOBAL_INVOCATION_ID]))
        return self.value(Op.CompositeExtract, index, self.value(Op.Load, triple, variable), 0)

    def advance(self, pointer: int, elements: int) -> int:
        return self.value(Op.PtrAccessChain, self._pointer, pointer, elements)

    def load(self, pointer: int) -> int:
        return self.value(Op.Load, self._element, pointer, _ALIGNED, self._stride)

    def store(self, pointer: int, element: int) -> None:
        self.do(Op.Store, pointer, element, _ALIGNED, self._stride)

    def fma(self, x: int, factor: int, term: int) -> int:
        return self.value(
            Op.ExtInst, self.vector, self._library, _LIBRARIES[self._flavour][1], x, factor, term
        )

    def integer(self, number: int) -> int:
        return self._global(Op.Constant, self.int32, number)

    def floats(self, values: Sequence[float]) -> int:
        words = struct.unpack(f"{len(values)}I", struct.pack(f"{len(values)}f", *values))
        lanes = [self._global(Op.Constant, self.float32, word) for word in words]
        return self._global(Op.ConstantComposite, self.vector, *lanes)

    def type(self, op: Op, *operands: int) -> int:
        self._globals.append(Instruction(op, [result := self.new_id(), *operands]))
        return result

    def value(self, op: Op, kind: int, *operands: int) -> int:
        self.do(op, kind, result := self.new_id(), *operands)
        return result

    def do(self, op: Op, *operands: int) -> None:
        self.code.append(Instruction(op, list(operands)))

    def new_id(self) -> int:
        return next(self._ids)

    def _begin_function(self, parameters: Sequence[int]) -> list[int]:
        void = self.type(Op.TypeVoid)
        self.do(Op.Function, void, self._function, 0, self.type(Op.TypeFunction, void, *parameters))
        arguments = [self.value(Op.FunctionParameter, kind) for kind in parameters]
        self.do(Op.Label, self.entry_block)
        return arguments

    def _variable(self, storage: int, kind: int) -> int:
        self._interface.append(self._global(Op.Variable, self.type(Op.TypePointer, storage, kind), storage))
        return self._interface[-1]

    def _global(self, op: Op, kind: int, *operands: int) -> int:
        self._globals.append(Instruction(op, [kind, result := self.new_id(), *operands]))
        return result
