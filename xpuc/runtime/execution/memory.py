"""A variant's buffers on a device."""

from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np

from xpuc.format.dtypes import DTYPES, Array, as_bytes
from xpuc.format.manifest import Manifest, Variant
from xpuc.runtime.drivers.protocol import BUFFER_ALIGNMENT, READ_SLACK, Copy, Device, DeviceBuffer
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some

FAULT_BYTES = 4


class Memory:
    """The buffers that exist at the moment, by their index in the variant."""

    def __init__(self, device: Device, variant: Variant) -> None:
        self._device = device
        self._buffers: dict[int, DeviceBuffer] = {}
        self.capacities: dict[int, int] = {}
        kinds = [buffer.kind for buffer in variant.buffers]
        self.fault = kinds.index("fault") if "fault" in kinds else None

    def __contains__(self, index: int) -> bool:
        return index in self._buffers

    def __getitem__(self, index: int) -> DeviceBuffer:
        return self._buffers[index]

    def allocate(self, index: int, nbytes: int) -> None:
        """Replace the buffer with one of at least `nbytes`. Drivers take no empty buffer."""
        self.free(index)
        capacity = max(nbytes + -nbytes % BUFFER_ALIGNMENT, BUFFER_ALIGNMENT)
        info = self._device.info
        slack = READ_SLACK if info.flavour == "kernel" and info.kind != "cpu" else 0
        self._buffers[index] = self._device.allocate(min(capacity + slack, info.max_allocation))
        self.capacities[index] = min(capacity, info.max_allocation)

    def free(self, index: int) -> None:
        if index in self._buffers:
            del self.capacities[index]
            self._buffers.pop(index).close()

    def free_all(self) -> None:
        for index in list(self._buffers):
            self.free(index)

    def lacking(self, sizes: Mapping[int, int]) -> dict[int, int]:
        return {index: nbytes for index, nbytes in sizes.items() if nbytes > self.capacities.get(index, -1)}

    def grow(self, index: int, nbytes: int, *, keeps_contents: bool) -> None:
        """It grows by half, so that slowly rising sizes seldom need it. A failure loses the buffer."""
        capacity = self.capacities.get(index, 0)
        if not (keeps_contents and capacity):
            self.allocate(index, max(nbytes, capacity * 3 // 2))
            return
        del self.capacities[index]
        with closing(self._buffers.pop(index)) as old:
            try:
                self.allocate(index, max(nbytes, capacity * 3 // 2))
            except XpucError:
                self.allocate(index, nbytes)
            with closing(self._device.record([Copy(old, self[index], capacity)])) as recording:
                recording.run((), ())

    def write(self, index: int, array: Array) -> None:
        if array.size:
            self[index].write(as_bytes(array))

    def read(self, index: int, dtype: str, shape: Sequence[int]) -> Array:
        array = np.empty(shape, DTYPES[dtype])
        if array.size:
            self[index].read(as_bytes(array))
        return array

    def read_fault(self) -> int:
        return 0 if self.fault is None else int(self.read(self.fault, "int32", ()))

    def clear_fault(self) -> None:
        if self.fault is not None:
            self.write(self.fault, np.zeros(1, np.int32))


def describe_buffer(variant: Variant, manifest: Manifest, index: int) -> str:
    """What a buffer holds, in the model's names. An arena holds several tensors in turn."""
    buffer = variant.buffers[index]
    if buffer.kind == "weight":
        return f"{'a part of ' if buffer.part else ''}the weight {buffer.name!r}"
    if buffer.kind == "derived" and (sources := weights_behind(variant, index)):
        return f"the repacked weight {list_some(map(repr, sources))}"
    for entry, program in variant.programs.items():
        signature = manifest.signatures[entry]
        for split in program.cases:
            ends = ("input", signature.inputs, split.inputs), ("result", signature.outputs, split.outputs)
            for role, specs, cuts in ends:
                for spec, cut in zip(specs, cuts, strict=True):
                    if index in cut.buffers:
                        return f"{'a part of ' if cut.bounds else ''}the {role} {spec.name!r}"
    launches = [
        launch for program in (variant.init, *variant.programs.values()) for launch in program.launches
    ]
    operators = dict.fromkeys(name for each in launches if index in each.buffers for name in each.operators)
    return "an intermediate tensor" + (f" of {list_some(operators)}" if operators else "")


def weights_behind(variant: Variant, index: int) -> list[str]:
    first = next((launch.buffers for launch in variant.init.launches if index in launch.buffers), ())
    return [variant.buffers[other].name for other in first if variant.buffers[other].kind == "weight"]


# The errors for the faults that kernels report: a failed assert stores its number in the fault buffer.

OVERFLOW = "an operand is beyond 65504, the largest fp16"
"""The message of the assert on a value that `precision="fp16"` cannot hold."""


class Fp16OverflowError(XpucError):
    outputs: Sequence[Array] = ()
    """What the call computed all the same, for `xpuc verify` to compare."""


def fault_error(faults: Sequence[str], code: int, outputs: Sequence[Array] = ()) -> XpucError:
    """`faults` are the messages of a program's asserts, and `code` is the value in the fault buffer."""
    if not 0 < code <= len(faults):
        return XpucError(f"a kernel reported the unknown fault {code}")
    message = faults[code - 1]
    if OVERFLOW not in message:
        return XpucError(message, "check the values of the inputs, such as indices, labels and divisors")
    error = Fp16OverflowError(
        message, "compile with the precision bf16, or with inputs as large as these as the example"
    )
    error.outputs = outputs
    return error
