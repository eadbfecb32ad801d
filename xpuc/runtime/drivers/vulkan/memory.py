"""Buffers as spans of large blocks: allocations are slow, and a device may allow as few as 4096."""

import bisect
from ctypes import byref, c_void_p
from dataclasses import dataclass

import numpy as np

from xpuc.format.dtypes import HostBytes
from xpuc.runtime.drivers.native import Resource, copy_bytes, view_memory
from xpuc.runtime.drivers.vulkan import api as vk
from xpuc.runtime.drivers.vulkan import structs
from xpuc.runtime.drivers.vulkan.context import ALIGNMENT, Context

_DEVICE_BLOCK_BYTES = 64 * 2**20
_HOST_BLOCK_BYTES = 4 * 2**20

_TRANSFER_USAGE = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
_KERNEL_USAGE = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT


def align(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class FreeList:
    """The free ranges of a block, in order, with neighbours merged."""

    def __init__(self, start: int, nbytes: int) -> None:
        self._whole = (start, start + nbytes)
        self._ranges = [self._whole]

    @property
    def is_whole(self) -> bool:
        return self._ranges == [self._whole]

    def take(self, nbytes: int) -> int | None:
        for index, (start, end) in enumerate(self._ranges):
            if start + nbytes <= end:
                self._ranges[index : index + 1] = [(start + nbytes, end)] if start + nbytes < end else []
                return start
        return None

    def give_back(self, start: int, nbytes: int) -> None:
        end = start + nbytes
        index = bisect.bisect(self._ranges, (start, end))
        if index < len(self._ranges) and self._ranges[index][0] == end:
            end = self._ranges.pop(index)[1]
        if index > 0 and self._ranges[index - 1][1] == start:
            index -= 1
            start = self._ranges.pop(index)[0]
        self._ranges.insert(index, (start, end))


def choose_memory_type(memory: structs.VkPhysicalDeviceMemoryProperties, allowed: int, on_host: bool) -> int:
    """Vulkan promises every buffer a device-local type and a mappable one.

    Among equals the first is best, since a type with further properties must come later.
    """
    needed = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT if on_host else vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
    choices = []
    for index, kind in enumerate(memory.memoryTypes[: memory.memoryTypeCount]):
        if allowed >> index & 1 and kind.propertyFlags & needed == needed:
            # Reading uncached memory is many times slower than the transfer itself. Where the GPU does not
            # share the processor's cache, as on some of Intel's, no memory is both cached and coherent.
            slow = on_host and not kind.propertyFlags & vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
            remote = on_host and bool(kind.propertyFlags & vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
            incoherent = on_host and not kind.propertyFlags & vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
            choices.append((slow, remote, incoherent, -memory.memoryHeaps[kind.heapIndex].size, index))
    return min(choices)[-1]


class Block(Resource):
    """One allocation with one buffer over it. `address` is the host's for host memory, else the device's."""

    def __init__(self, context: Context, capacity: int, on_host: bool) -> None:
        super().__init__(context)
        self._context = context
        # Vulkan does not promise that a buffer's address is aligned as kernels need it.
        size = capacity + ALIGNMENT
        usage = _TRANSFER_USAGE if on_host else _TRANSFER_USAGE | _KERNEL_USAGE
        with self.closing_on_error():
            request = structs.VkBufferCreateInfo(size=size, usage=usage)
            self.buffer = context.create(self, "vkCreateBuffer", byref(request))
            self._bind_memory(context, on_host)
            self.address = self._map() if on_host else _device_address(context, self.buffer)
        self.free = FreeList(-self.address % ALIGNMENT, capacity)

    def synchronize(self, function: str, offset: int, nbytes: int) -> None:
        """Flush or invalidate the host's cache, in whole atoms or up to the end of the allocation."""
        if not self._is_coherent:
            atom = self._context.adapter.properties.limits.nonCoherentAtomSize
            start, end = offset // atom * atom, min(-(-(offset + nbytes) // atom) * atom, self._size)
            mapped = structs.VkMappedMemoryRange(memory=self._memory, offset=start, size=end - start)
            self._context.call(function, 1, byref(mapped))

    def _bind_memory(self, context: Context, on_host: bool) -> None:
        needs = structs.VkMemoryRequirements()
        context.call("vkGetBufferMemoryRequirements", self.buffer, byref(needs))
        index = choose_memory_type(context.adapter.memory, needs.memoryTypeBits, on_host)
        request = structs.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index)
        if not on_host:
            flags = structs.VkMemoryAllocateFlagsInfo(flags=vk.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
            request.pNext = structs.ref(flags)
        self._memory, self._size = context.create(self, "vkAllocateMemory", byref(request)), needs.size
        properties = context.adapter.memory.memoryTypes[index].propertyFlags
        self._is_coherent = bool(properties & vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT)
        context.call("vkBindBufferMemory", self.buffer, self._memory, 0)

    def _map(self) -> int:
        address = c_void_p()
        self._context.call("vkMapMemory", self._memory, 0, self._size, 0, byref(address))
        return address.value or 0


def _device_address(context: Context, buffer: c_void_p) -> int:
    request = structs.VkBufferDeviceAddressInfo(buffer=buffer)
    return int(context.api["vkGetBufferDeviceAddress"](context.handle, byref(request)))


@dataclass(frozen=True)
class Span:
    block: Block
    offset: int
    nbytes: int

    @property
    def address(self) -> int:
        return self.block.address + self.offset

    def part(self, start: int, nbytes: int) -> "Span":
        return Span(self.block, self.offset + start, nbytes)


class Staging:
    """The host's side of a span in host memory.

    Each write is flushed at once, so invalidating an atom that two spans share loses nothing.
    """

    def __init__(self, span: Span) -> None:
        self.span = span
        self._bytes: HostBytes = np.frombuffer(view_memory(span.address, span.nbytes), np.uint8)

    def write(self, data: HostBytes) -> None:
        """Fill it with `data`, for the next submission to read."""
        span = self.span
        copy_bytes(self._bytes, data)
        span.block.synchronize("vkFlushMappedMemoryRanges", span.offset, span.nbytes)

    def read(self, into: HostBytes) -> None:
        """Fill `into` with what a finished submission has written."""
        span = self.span
        span.block.synchronize("vkInvalidateMappedMemoryRanges", span.offset, span.nbytes)
        copy_bytes(into, self._bytes)


class Pool:
    """Either device-local memory, or host memory that stays mapped. A block goes with its last span."""

    def __init__(self, context: Context, on_host: bool) -> None:
        self._context = context
        self._on_host = on_host
        self._block_bytes = _HOST_BLOCK_BYTES if on_host else _DEVICE_BLOCK_BYTES
        self.blocks: list[Block] = []

    def allocate(self, nbytes: int) -> Span:
        size = align(nbytes or 1)
        for block in self.blocks:
            if (offset := block.free.take(size)) is not None:
                return Span(block, offset, nbytes)
        # A large span gets a block of its own, which wastes nothing and comes back whole.
        capacity = size if size > self._block_bytes // 4 else self._block_bytes
        self.blocks.append(Block(self._context, capacity, self._on_host))
        return self.allocate(nbytes)

    def free(self, span: Span) -> None:
        span.block.free.give_back(span.offset, align(span.nbytes or 1))
        if span.block.free.is_whole:
            self.blocks.remove(span.block)
            span.block.close()
