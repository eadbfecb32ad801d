"""What the runtime asks of a driver.

A kernel takes its buffers, then its int32 scalars. In the Kernel flavour these are the function's
arguments. In the Shader flavour they form one block, the buffers' 64-bit device addresses and then the
scalars, with no padding. A block of at most `PUSH_CONSTANT_BYTES` is the push constants; a larger one lies
in device memory, and its address is the only push constant.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from xpuc.format.dtypes import HostBytes
from xpuc.format.manifest import Launch
from xpuc.support.errors import XpucError
from xpuc.targets.matrices import MatrixShape
from xpuc.targets.profiles import Feature, Flavour

BUFFER_ALIGNMENT = 64
"""Kernels assume that every buffer starts at a multiple of this."""

READ_SLACK = 256
"""How far past its last element a kernel may load on an Intel GPU. The compiler joins neighbouring loads in
one block, whose length it rounds up to a power of two of at most this many bytes."""

INTEL_BUILD_FLAGS = "-ze-fp32-correctly-rounded-divide-sqrt"
"""For Level Zero and ocloc alike, which else multiply by a reciprocal and can get floor(x / y) wrong."""


@dataclass(frozen=True)
class DeviceInfo:
    driver: Literal["level_zero", "vulkan", "opencl", "emulator"]
    index: int
    """Its place among the driver's devices."""
    name: str
    kind: Literal["discrete", "integrated", "cpu"]
    vendor_id: int
    device_id: int
    driver_version: str
    flavour: Flavour
    features: frozenset[Feature]
    subgroup_sizes: frozenset[int]
    """The sizes that `KernelSource.subgroup_size` may ask for."""
    matrix_shapes: frozenset[MatrixShape]
    max_group_size: int
    local_memory: int
    max_allocation: int
    memory: int
    emulates: str | None = None
    """For the emulator: the family of GPUs whose native binaries it runs. It takes no SPIR-V."""
    vector_lanes: int = 1
    """How many float32 one of a CPU's vector registers holds."""
    threads: int | None = None
    """How many threads run kernels, where that can be chosen. A driver opens the device with fewer too."""
    matrix_problem: str | None = None
    """Why this driver must not build code for the matrix unit that the device has."""
    max_iterations: int | None = None
    """Set if the driver ends a work-item's loops, without an error, after so many in all."""

    @property
    def identity(self) -> tuple[str | int, ...]:
        """Devices that agree in this build a module alike.

        Some distributions give every release of Intel's driver one version, which so does not tell an XMX
        binary that may be run from one that may not.
        """
        is_sound = self.matrix_problem is None
        return self.driver, self.driver_version, self.vendor_id, self.device_id, self.name, is_sound


@dataclass(frozen=True)
class NativeSource:
    """A kernel in a binary from ocloc, which may hold others too."""

    binary: bytes
    entry: str
    chip: str
    """What it was built for, as ocloc names it."""


@dataclass(frozen=True)
class KernelSource:
    spirv: bytes
    entry: str
    group_size: int
    subgroup_size: int | None = None
    """When set, the kernel relies on full sub-groups of this size."""
    native: NativeSource | None = None
    """The same kernel, already built. A driver is free to pass it over."""
    module: str = ""
    """The archive member that `spirv` came from."""

    @property
    def name(self) -> str:
        """For messages. The compiler gives every kernel the same entry, so only the module tells which."""
        return self.module or self.entry


class DeviceBuffer(Protocol):
    def write(self, data: HostBytes) -> None:
        """Copy `data` to the start of the buffer, and wait."""

    def read(self, into: HostBytes) -> None:
        """Fill `into` from the start of the buffer, and wait."""

    def close(self) -> None: ...


class DeviceKernel(Protocol):
    def close(self) -> None: ...


@runtime_checkable
class BorrowingKernel(Protocol):
    borrows: bool
    """Whether it runs in the host's memory, so that its dispatches take a `Loan` for a buffer."""


@dataclass(eq=False)
class Loan:
    """A buffer for which an array of the host may stand in."""

    buffer: DeviceBuffer
    address: int = 0
    """Of the array for the next runs, a multiple of `BUFFER_ALIGNMENT`. With 0 they use the buffer."""


@dataclass(frozen=True)
class Dispatch:
    kernel: DeviceKernel
    buffers: tuple[DeviceBuffer | Loan, ...]
    scalars: tuple[int, ...]
    groups: tuple[int, int, int]
    launch: Launch | None = field(default=None, compare=False)
    """What it is the whole or a slice of, for the tools that report on it."""
    symbols: Mapping[str, int] = field(default_factory=dict, compare=False)
    """The values that the launch's sizes have."""
    work: float = field(default=math.inf, compare=False)
    """Roughly how long it takes, in multiply-adds, if that is known."""

    @property
    def is_first_slice(self) -> bool:
        """Of a launch, whose last scalar is the number of the slice's first group."""
        return self.scalars[-1] == 0


@dataclass(frozen=True)
class Upload:
    """Takes the next of a run's `uploads`."""

    buffer: DeviceBuffer
    nbytes: int


@dataclass(frozen=True)
class Download:
    """Fills the next of a run's `downloads`."""

    buffer: DeviceBuffer
    nbytes: int


@dataclass(frozen=True)
class Copy:
    source: DeviceBuffer
    destination: DeviceBuffer
    nbytes: int


@dataclass(frozen=True)
class Barrier:
    """Later commands see all that earlier ones did. Commands between two barriers may run in any order."""


Command: TypeAlias = Dispatch | Upload | Download | Copy | Barrier
"""No command is empty: every byte count and group count is above zero."""


class PartlyRun(XpucError):
    """A recording failed after some of its commands may have run, on a device that can still be used."""


class Recording(Protocol):
    def run(self, uploads: Sequence[HostBytes], downloads: Sequence[HostBytes]) -> None:
        """Replay the commands as one submission, and wait. They see all that the device did before.

        After an interrupt at any point, or an error other than `PartlyRun`, all of them run or none does.
        They may still be running then, but touch neither `uploads` nor `downloads`.
        """

    def close(self) -> None: ...


class TimedRecording(Recording, Protocol):
    def spans(self) -> list[tuple[float, float]]:
        """When each dispatch of the last run began and ended, in nanoseconds since the first began."""


class Device(Protocol):
    """An open device, used by one thread at a time. Every failure is an `XpucError`."""

    @property
    def info(self) -> DeviceInfo: ...

    def allocate(self, nbytes: int) -> DeviceBuffer: ...

    def build(self, sources: Sequence[KernelSource]) -> list[DeviceKernel]: ...

    def record(self, commands: Sequence[Command]) -> Recording: ...

    def close(self) -> None:
        """Release the device, and whatever was made on it and is still open."""


class TimingDevice(Device, Protocol):
    def record_timed(self, commands: Sequence[Command]) -> TimedRecording:
        """With the device's own timestamps. There is a dispatch, and a barrier between any two."""


@runtime_checkable
class CountingDevice(Protocol):
    """The emulator, which counts what kernels do instead of timing it."""

    counted: list[tuple[Dispatch, Counter[str]]] | None
    """While this is a list, each dispatch is added to it with its counts."""


def timing_error() -> XpucError:
    return XpucError(
        "the emulator tells nothing about time",
        "choose another device, or count its instructions with `xpuc profile`",
    )


class Driver(Protocol):
    def devices(self) -> list[DeviceInfo]:
        """The usable devices. When there are none, an `XpucError` says why and what to install."""

    def open(self, info: DeviceInfo) -> TimingDevice: ...


@runtime_checkable
class BudgetingDriver(Protocol):
    def free_memory(self, info: DeviceInfo) -> int:
        """What this and other processes have left of `info.memory`, as far as the driver tells."""
