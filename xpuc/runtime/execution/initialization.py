"""Bringing the weights onto a device and running the init program, a piece at a time.

Most weights are read once, by the launch that packs them. Uploading each just before that and freeing it
just after keeps the device's peak near one copy of the model.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing

from xpuc.format.manifest import Launch, Manifest, Variant
from xpuc.format.sizes import SizeValues, evaluate_or_zero
from xpuc.format.symbols import smallest_symbols
from xpuc.format.weight_store import WeightStore
from xpuc.format.weights import as_stored
from xpuc.runtime.drivers.protocol import (
    Device,
    DeviceKernel,
)
from xpuc.runtime.execution.memory import FAULT_BYTES, Memory, fault_error
from xpuc.runtime.execution.submissions import Submissions, check_launches, dispatches
from xpuc.support import interrupts

CHUNK_BYTES = 32 * 2**20
"""How much fresh memory a submission may need: enough to hide its fixed cost."""


def initialize(
    memory: Memory,
    device: Device,
    kernels: Sequence[DeviceKernel],
    manifest: Manifest,
    variant: Variant,
    arrays: WeightStore,
) -> None:
    """Give an empty `memory` the buffers that entry points name, filled, except for their arenas."""
    if memory.fault is not None:
        memory.allocate(memory.fault, FAULT_BYTES)
        memory.clear_fault()
    weights = {weight.name: weight for weight in manifest.weights}
    sizes = smallest_sizes(variant, manifest)

    def bring(indices: set[int]) -> None:
        for index in sorted(index for index in indices if index not in memory):
            interrupts.allow()
            memory.allocate(index, sizes[index])
            buffer = variant.buffers[index]
            if buffer.kind == "weight":
                memory.write(index, as_stored(arrays.held_by(buffer), weights[buffer.name]))

    lasting = lasting_buffers(variant)
    check_launches(variant.init.launches, SizeValues({}), device.info)
    chunks = split_init(variant.init.launches, sizes)
    last_use = {index: chunk for chunk in chunks for launch in chunk for index in launch.buffers}
    for chunk in chunks:
        used = {index for launch in chunk for index in launch.buffers}
        bring(used)
        with closing(Submissions(device, dispatches(chunk, kernels, memory, {}, device))) as submissions:
            submissions.run()
        for index in used - lasting:
            if last_use[index] is chunk and index != memory.fault:
                memory.free(index)
    bring(lasting)

    if variant.init.faults and (code := memory.read_fault()):
        raise fault_error(variant.init.faults, code)


def smallest_sizes(variant: Variant, manifest: Manifest) -> list[int]:
    """The bytes of each buffer, for the smallest inputs."""
    symbols = smallest_symbols(manifest.signatures)
    return [evaluate_or_zero(buffer.nbytes, symbols) for buffer in variant.buffers]


def lasting_buffers(variant: Variant) -> set[int]:
    """Those that init leaves on the device."""
    return {index for index in variant.entry_buffers() if variant.buffers[index].kind != "arena"}


def split_init(launches: Sequence[Launch], sizes: Sequence[int]) -> list[list[Launch]]:
    """The launches of each submission. `sizes` are the buffers' bytes.

    A weight is there twice while it is packed, so the largest go first, onto a device that is still empty.
    """
    seen: set[int] = set()
    ranked = []
    for chunk in _chunks(launches, sizes):
        used = {index for launch in chunk for index in launch.buffers}
        ranked.append((sum(sizes[index] for index in used) if seen.isdisjoint(used) else 0, chunk))
        seen |= used
    return [chunk for _, chunk in sorted(ranked, key=lambda each: -each[0])]


def _chunks(launches: Sequence[Launch], sizes: Sequence[int]) -> Iterator[list[Launch]]:
    chunk: list[Launch] = []
    seen: set[int] = set()
    total = 0
    for launch in launches:
        fresh = sum(sizes[index] for index in set(launch.buffers) - seen)
        if chunk and total + fresh > CHUNK_BYTES:
            yield chunk
            chunk, total = [], 0
        chunk.append(launch)
        seen.update(launch.buffers)
        total += fresh
    if chunk:
        yield chunk
