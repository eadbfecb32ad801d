"""Buffers and scratch arrays. The form of an offset decides between a scalar, a vector and a gather."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

from torch_mlir import ir

from xpuc.compiler.codegen.spirv.builder import KernelBuilder, Value, enum, vector
from xpuc.compiler.codegen.spirv.types import I32, Type
from xpuc.format.spirv import PREFETCH
from xpuc.ir.expr import Expr

_PHYSICAL = "PhysicalStorageBuffer"


class Memory(ABC):
    """A flat array of scalars. A bool takes a byte."""

    def __init__(self, k: KernelBuilder, element: str) -> None:
        self.k, self.element = k, element
        self.stored = Type("i8" if element == "i1" else element)

    def load(self, offset: Expr) -> Value:
        lanes = self.k.lanes_of(offset)
        start = self._vector_start(offset, lanes)
        if start is not None:
            value = self._load(start, lanes)
        else:
            value = vector([self._load(each, 1) for each in self._lane_offsets(offset, lanes)])
        return value.to(self.element)

    def store(self, offset: Expr, value: Value) -> None:
        lanes = self.k.lanes_of(offset)
        start = self._vector_start(offset, lanes)
        value = value.to(self.stored.element)
        if start is not None:
            self._store(start, value.spread(lanes))
        else:
            for lane, each in enumerate(self._lane_offsets(offset, lanes)):
                self._store(each, value.lane(lane))

    def store_where(self, condition: Value, offset: Expr, value: Value) -> None:
        """Store the lanes in which `condition` holds."""
        if condition.type.lanes == 1:
            with self.k.when(condition):
                self.store(offset, value)
            return
        flags = condition.to("i32")
        for lane, each in enumerate(self._lane_offsets(offset, condition.type.lanes)):
            with self.k.when(flags.lane(lane).to("i1")):
                self.store(each, value.lane(lane))

    def _vector_start(self, offset: Expr, lanes: int) -> Expr | None:
        """Where the lanes start, if one access can take them all."""
        start = offset - self.k.lane(lanes)
        together = self.k.lanes_of(start) == 1 and (lanes == 1 or self._takes_vector(start, lanes))
        return start if together else None

    def _lane_offsets(self, offset: Expr, lanes: int) -> list[Expr]:
        k = self.k
        stride = offset.terms.get(tuple(k.lane(lanes).atoms), 0)
        start = offset - stride * k.lane(lanes)
        if k.lanes_of(start) == 1:
            return [start + stride * lane for lane in range(lanes)]
        return [k.bind(k.index(offset).lane(lane), None) for lane in range(lanes)]

    def _load(self, offset: Expr, lanes: int) -> Value:
        type = self.stored.with_lanes(lanes)
        load = self.k.op(
            "Load", self.k.types.value(type), self.pointer(offset, lanes), **self.access(offset, lanes)
        )
        return Value(self.k, load.result, type)

    def _store(self, offset: Expr, value: Value) -> None:
        lanes = value.type.lanes
        self.k.op("Store", None, self.pointer(offset, lanes), value.handle, **self.access(offset, lanes))

    def _takes_vector(self, start: Expr, lanes: int) -> bool:
        # A CPU loads vectors from any address, once told that they are not aligned.
        return start.content % lanes == 0 or self.k.target.family == "cpu"

    def access(self, offset: Expr, lanes: int) -> dict[str, ir.Attribute]:
        """The memory operands of a load or store."""
        alignment = self.stored.nbytes * (lanes if offset.content % lanes == 0 else 1)
        return {
            "memory_access": enum("memory_access", "Aligned"),
            "alignment": self.k.integer(min(alignment, 64)),
        }

    @property
    def words(self) -> "Memory":
        """A buffer's bytes as int32."""
        raise NotImplementedError

    @property
    def coherent(self) -> "Memory":
        """The same buffer, for writes that a barrier shows to the rest of the work-group."""
        return self

    @abstractmethod
    def pointer(self, offset: Expr, lanes: int) -> ir.Value: ...


class PointerMemory(Memory):
    """Memory in the Kernel flavour, which has pointer arithmetic and casts."""

    def __init__(self, k: KernelBuilder, element: str, base: ir.Value, storage: str) -> None:
        super().__init__(k, element)
        self._base, self._storage = base, storage

    def load(self, offset: Expr) -> Value:
        """A CPU takes the same byte of neighbouring words, as packed codes lie, from one vector."""
        k = self.k
        if self.element == "i8" and k.target.family == "cpu" and (lanes := k.lanes_of(offset)) > 1:
            start = offset - 4 * k.lane(lanes)
            if k.lanes_of(start) == 1:
                return (self.words.load(start // 4 + k.lane(lanes)) >> k.index(start % 4 * 8)).to("i8")
        return super().load(offset)

    def pointer(self, offset: Expr, lanes: int) -> ir.Value:
        k = self.k
        # The constant part is added last and in 64 bits, so that it can become part of the instruction.
        varying = offset - offset.offset
        pointer = self._advance(
            k.once((self, varying), lambda: self._advance(self._base, varying)), offset - varying
        )
        if lanes == 1:
            return pointer
        return k.op("Bitcast", k.types.pointer(self.stored.with_lanes(lanes), self._storage), pointer).result

    @property
    def words(self) -> Memory:
        k = self.k

        def cast() -> Memory:
            base = k.op("Bitcast", k.types.pointer(I32, self._storage), self._base).result
            return PointerMemory(k, "i32", base, self._storage)

        return self if self.element == "i32" else k.once((self, "words"), cast)

    def prefetch(self, offset: Expr) -> None:
        """Have a CPU bring a line of a buffer to its second cache. It need not lie within the buffer."""
        k = self.k
        pointer = self.pointer(offset, 1)
        if self.stored != I32:
            pointer = k.op("Bitcast", k.types.pointer(I32, self._storage), pointer).result
        to_read, second_cache, data = (k.constant(number, I32).handle for number in (0, 2, 1))
        k.call_imported(PREFETCH, None, pointer, to_read, second_cache, data)

    def _advance(self, pointer: ir.Value, offset: Expr) -> ir.Value:
        if offset == 0:
            return pointer
        return self.k.op(
            "PtrAccessChain", pointer.type, pointer, self.k.index(offset).to("i64").handle
        ).result


def rebased(buffer: Memory, offset: Expr) -> PointerMemory:
    """A CPU's buffer or array from `offset` on. With a pointer of its own, it costs a loop no arithmetic."""
    assert isinstance(buffer, PointerMemory)
    return PointerMemory(buffer.k, buffer.element, buffer.pointer(offset, 1), buffer._storage)


class AddressMemory(Memory):
    """A buffer in the Shader flavour, reached through its device address."""

    def __init__(self, k: KernelBuilder, element: str, address: Value) -> None:
        super().__init__(k, element)
        self._address = address

    def _load(self, offset: Expr, lanes: int) -> Value:
        """A shader's vector has four halves at most, and NVIDIA's driver does not join two such loads.

        So where both may be wanted, they are loaded as words. A driver drops the words that nothing uses.
        They may lie past a tensor's end, but not past its buffer's, which is rounded up to whole loads.
        """
        if (self.stored.nbytes, lanes) != (2, 4) or (offset - offset.offset).content % 8:
            return super()._load(offset, lanes)
        start, half = (offset - offset.offset % 8) // 2, offset.offset % 8 // 2
        both = self.k.once((self, "words", start), lambda: self.words.load(start + self.k.lane(4)))
        return both.shuffle([half, half + 1]).reinterpret(self.stored.element)

    @cached_property
    def words(self) -> Memory:
        return AddressMemory(self.k, "i32", self._address)

    @property
    def coherent(self) -> Memory:
        return _CoherentMemory(self.k, self.element, self._address)

    def access(self, offset: Expr, lanes: int) -> dict[str, ir.Attribute]:
        """All the alignment that is known, since a driver needs it to join neighbouring accesses."""
        alignment = math.gcd(offset.content * self.stored.nbytes, 16)
        return super().access(offset, lanes) | {"alignment": self.k.integer(alignment)}

    def pointer(self, offset: Expr, lanes: int) -> ir.Value:
        return self._pointer_to(self.k.types.pointer(self.stored.with_lanes(lanes), _PHYSICAL), offset)

    def _pointer_to(self, type: ir.Type, offset: Expr) -> ir.Value:
        k, size = self.k, self.stored.nbytes
        varying = offset - offset.offset
        address = k.once((self, varying), lambda: self._address + k.index(varying).to("i64") * size)
        if offset.offset:
            address += offset.offset * size
        return k.op("ConvertUToPtr", type, address.handle).result


class _CoherentMemory(AddressMemory):
    """Without the Vulkan memory model, it takes a decoration, which only a block's member can have."""

    def pointer(self, offset: Expr, lanes: int) -> ir.Value:
        k, type = self.k, self.stored.with_lanes(lanes)
        block = f"!spirv.ptr<!spirv.struct<({k.types.value(type)} [0, Coherent]), Block>, {_PHYSICAL}>"
        base = self._pointer_to(ir.Type.parse(block), offset)
        return k.op("AccessChain", k.types.pointer(type, _PHYSICAL), base, k.index(0).handle).result


class LocalMemory(Memory):
    """`count` scalars that a work-group shares, as an array of vectors: shaders cannot cast pointers."""

    def __init__(self, k: KernelBuilder, type: Type, count: int) -> None:
        super().__init__(k, type.element)
        self._vector = self.stored.with_lanes(type.lanes)
        vectors = -(-count // type.lanes)
        self._array = k.declare_global(k.types.pointer(self._vector, "Workgroup", vectors), "Workgroup")
        k.local_memory += vectors * self._vector.nbytes

    def _takes_vector(self, start: Expr, lanes: int) -> bool:
        return lanes == self._vector.lanes and start.content % lanes == 0

    def access(self, offset: Expr, lanes: int) -> dict[str, ir.Attribute]:
        # Under the Vulkan memory model, which matrices require, a barrier orders only accesses so marked.
        return {"memory_access": enum("memory_access", "NonPrivatePointer")} if self.k.uses_matrices else {}

    def pointer(self, offset: Expr, lanes: int) -> ir.Value:
        k, width = self.k, self._vector.lanes
        if k.target.flavour == "kernel":
            # With pointer arithmetic, a constant part of the offset becomes part of the instruction.
            return k.once(self, self._as_scalars).pointer(offset, lanes)
        path = [offset // width] if lanes == width else [offset // width, offset % width]
        pointer = k.types.pointer(self.stored.with_lanes(lanes), "Workgroup")
        return k.op("AccessChain", pointer, self._array, *(k.index(step).handle for step in path)).result

    def _as_scalars(self) -> PointerMemory:
        base = self.k.op("Bitcast", self.k.types.pointer(self.stored, "Workgroup"), self._array).result
        return PointerMemory(self.k, self.element, base, "Workgroup")


class Overlay(Memory):
    """Words of local memory, seen as another type of 32 bits."""

    def __init__(self, words: LocalMemory, element: str) -> None:
        super().__init__(words.k, element)
        self._words = words

    def pointer(self, offset: Expr, lanes: int) -> ir.Value:
        return self._words.pointer(offset, lanes)

    def load(self, offset: Expr) -> Value:
        return self._words.load(offset).bitcast(self.element)

    def store(self, offset: Expr, value: Value) -> None:
        self._words.store(offset, value.bitcast(self._words.element))


def private_memory(k: KernelBuilder, type: Type, count: int) -> Memory:
    """`count` scalars of a work-item's own, aligned for vectors of `type`."""
    array = k.declare_private(k.types.pointer(type, "Function", -(-count // type.lanes)))
    base = k.op("Bitcast", k.types.pointer(type.with_lanes(1), "Function"), array).result
    return PointerMemory(k, type.element, base, "Function")
