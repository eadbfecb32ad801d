import numpy as np
import pytest

from xpuc.runtime.drivers.vulkan.memory import FreeList, choose_memory_type
from xpuc.runtime.drivers.vulkan.structs import VkPhysicalDeviceMemoryProperties

LOCAL, VISIBLE, COHERENT, CACHED = 0x1, 0x2, 0x4, 0x8
MAPPABLE = VISIBLE | COHERENT


def memory_of(heap_sizes, types):
    return VkPhysicalDeviceMemoryProperties(
        len(types), tuple(types), len(heap_sizes), tuple((size, 0) for size in heap_sizes)
    )


DISCRETE = memory_of(
    [80 << 30, 128 << 30, 256 << 20],
    [(0, 1), (LOCAL, 0), (MAPPABLE, 1), (MAPPABLE | CACHED, 1), (LOCAL | MAPPABLE, 2)],
)
INTEGRATED = memory_of([8 << 30], [(LOCAL, 0), (LOCAL | MAPPABLE, 0), (LOCAL | MAPPABLE | CACHED, 0)])
# A GPU that does not share the processor's cache. A later driver adds the last type.
APART = memory_of(
    [8 << 30], [(LOCAL | MAPPABLE, 0), (LOCAL | VISIBLE | CACHED, 0), (LOCAL | MAPPABLE | CACHED, 0)]
)


@pytest.mark.parametrize(
    ("memory", "allowed", "device_type", "host_type"),
    [
        (DISCRETE, 0b11111, 1, 3),
        (DISCRETE, 0b10101, 4, 2),
        (INTEGRATED, 0b111, 0, 2),
        (APART, 0b011, 0, 1),
        (APART, 0b111, 0, 2),
    ],
)
def test_buffers_are_local_and_staging_is_cached(memory, allowed, device_type, host_type):
    assert choose_memory_type(memory, allowed, on_host=False) == device_type
    assert choose_memory_type(memory, allowed, on_host=True) == host_type


def test_free_list_agrees_with_a_map_of_its_bytes():
    random = np.random.default_rng(0)
    free, used, taken = FreeList(0, 200), bytearray(200), []
    for _ in range(2000):
        if taken and random.random() < 0.45:
            start, nbytes = taken.pop(random.integers(len(taken)))
            free.give_back(start, nbytes)
            used[start : start + nbytes] = bytes(nbytes)
        else:
            nbytes = int(random.integers(1, 40))
            start = used.find(bytes(nbytes))
            assert free.take(nbytes) == (None if start < 0 else start)
            if start >= 0:
                used[start : start + nbytes] = b"x" * nbytes
                taken.append((start, nbytes))
        assert free.is_whole == (not taken)
