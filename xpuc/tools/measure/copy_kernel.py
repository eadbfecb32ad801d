"""A kernel that copies its first buffer to its second, to measure the memory's bandwidth."""

from xpuc.runtime.drivers.protocol import DeviceInfo, KernelSource
from xpuc.tools.measure.assembler import Assembler

_GROUP_SIZE, _LANES = 128, 4
_VECTORS = 4
"""Of each work-item. It loads them all before it stores one, so that their latencies overlap."""

GROUP_BYTES = _GROUP_SIZE * _VECTORS * _LANES * 4


def copy_kernel(info: DeviceInfo, groups: int) -> KernelSource:
    """Neighbouring work-items take neighbouring vectors, so one item's vectors lie a whole grid apart."""
    k = Assembler(info.flavour, _LANES)
    buffers = k.begin(k.vector, buffers=2, scalars=0)
    item = k.item()
    source, destination = (k.advance(buffer, item) for buffer in buffers)
    offsets = [k.integer(n * groups * _GROUP_SIZE) for n in range(_VECTORS)]
    vectors = [k.load(k.advance(source, offset)) for offset in offsets]
    for offset, vector in zip(offsets, vectors, strict=True):
        k.store(k.advance(destination, offset), vector)
    return k.finish("copy", _GROUP_SIZE)
