"""Host memory that is cached and not coherent, as on some of Intel's GPUs. No device here has any."""

import ctypes

import numpy as np
import pytest

from tests.helpers.vulkan import validated
from tests.runtime.drivers import kernels
from tests.runtime.drivers.conformance import as_bytes, from_device, random_words, to_device
from xpuc.runtime.drivers.protocol import Barrier, Dispatch, Download, Upload
from xpuc.runtime.drivers.vulkan import api
from xpuc.runtime.drivers.vulkan.context import Context
from xpuc.runtime.drivers.vulkan.driver import VulkanDriver

FLUSH, INVALIDATE = "vkFlushMappedMemoryRanges", "vkInvalidateMappedMemoryRanges"


class HostCache:
    """The host maps a copy of the memory, which only a flush or an invalidation brings into step."""

    def __init__(self, context, atom, ignored):
        self._functions = {name: context.api[name] for name in ("vkMapMemory", FLUSH, INVALIDATE)}
        self._mappings, self._atom, self._ignored = {}, atom, ignored
        context.api["vkMapMemory"] = self._map
        for name in (FLUSH, INVALIDATE):
            context.api[name] = lambda *arguments, name=name: self._synchronize(name, *arguments)
        context.adapter.properties.limits.nonCoherentAtomSize = atom
        for kind in context.adapter.memory.memoryTypes:
            kind.propertyFlags &= ~api.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT

    def _map(self, device, memory, offset, size, flags, address):
        result = self._functions["vkMapMemory"](device, memory, offset, size, flags, address)
        ctypes.memset(address._obj.value, 0, size)  # It may still hold an earlier test's data.
        # At the least alignment that Vulkan promises, so that spans begin within an atom.
        storage = np.zeros(size + 256, np.uint8)
        copy = storage[(64 - storage.ctypes.data) % 256 :][:size]
        self._mappings[memory.value] = (address._obj.value, copy)
        address._obj.value = copy.ctypes.data
        return result

    def _synchronize(self, name, device, count, ranges):
        start, size = ranges._obj.offset, ranges._obj.size
        real, copy = self._mappings[ranges._obj.memory]
        assert count == 1 and start + size <= copy.size
        assert start % self._atom == 0 and (size % self._atom == 0 or start + size == copy.size)
        places = (real + start, copy.ctypes.data + start)
        if name != self._ignored:
            ctypes.memmove(*(places if name == FLUSH else reversed(places)), size)
        return self._functions[name](device, count, ranges)


def transfers_are_right(monkeypatch, atom, ignored=None):
    create = Context.__init__

    def create_incoherent(context, adapter):
        create(context, adapter)
        HostCache(context, atom, ignored)

    monkeypatch.setattr(Context, "__init__", create_incoherent)
    with validated():
        driver = VulkanDriver()
        device = driver.open(driver.devices()[0])
        # The last is larger than the staging area, and a recording gives it a block of its own.
        arrays = [random_words(size, size) for size in (1, 63, 64, 1001, 2**21 + 3)]
        buffers = [to_device(device, each) for each in arrays]
        right = [np.array_equal(from_device(b, a.size), a) for b, a in zip(buffers, arrays, strict=True)]

        [kernel] = device.build([kernels.affine("shader")])
        uploads, downloads = (
            [kind(b, a.nbytes) for b, a in zip(buffers, arrays, strict=True)] for kind in (Upload, Download)
        )
        double = Dispatch(kernel, (buffers[0],) * 2, (2, 0), (1, 1, 1))
        recording = device.record([*uploads, Barrier(), double, Barrier(), *downloads])
        for step in (1, 2):
            given, results = [each + step for each in arrays], [np.zeros_like(each) for each in arrays]
            recording.run(list(map(as_bytes, given)), list(map(as_bytes, results)))
            right += map(np.array_equal, results, [given[0] * 2, *given[1:]])
        device.close()
    return right


@pytest.mark.parametrize("atom", [64, 256])
def test_writes_are_flushed_and_reads_invalidate(monkeypatch, atom):
    assert all(transfers_are_right(monkeypatch, atom))


@pytest.mark.parametrize("ignored", [FLUSH, INVALIDATE])
def test_the_stand_in_loses_data_without_either(monkeypatch, ignored):
    assert not any(transfers_are_right(monkeypatch, 64, ignored)[-5:])
