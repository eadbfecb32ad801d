"""The most that a device computes and moves in a second, measured on the spot.

The two kernels that measure it are in `kernels/`, so that this works where there is no compiler.
`build_kernels.py` generates them.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal

from xpuc.format.spirv import ENTRY
from xpuc.runtime.drivers.protocol import Barrier, Command, Copy, Device, DeviceInfo, Dispatch, KernelSource

PEAK_STEPS = 8
"""The FMAs on each accumulator in one round of the loop, so that the loop's own instructions hardly count."""

_TARGETS = {"kernel": "intel-gpu", "shader": "vulkan"}
"""For each flavour of SPIR-V, the target whose kernels run on any device that takes it."""
_SECONDS = 0.02
"""Long enough to hide the cost of a submission, and far too short for a watchdog."""
_TRIES = 3
_MOST_ROUNDS = 2**15
"""Older lavapipe ends a loop after twice as many."""
_MOST_COPIES = 256
_GROUPS = {"discrete": 2**13, "integrated": 2**10, "cpu": 2**8}
_COPY_BYTES = {"discrete": 2**28, "integrated": 2**27, "cpu": 2**27}
"""Beyond the caches of most devices."""


@dataclass(frozen=True)
class CeilingKernel:
    """Each work-item works on `vectors` vectors of `lanes` float32."""

    job: Literal["peak", "copy"]
    target: str
    group_size: int
    lanes: int
    vectors: int

    @property
    def file_name(self) -> str:
        return f"{self.job}-{self.target}-{self.lanes}.spv"

    @property
    def group_elements(self) -> int:
        return self.group_size * self.vectors * self.lanes

    def source(self) -> KernelSource:
        spirv = (files("xpuc.tools.measure") / "kernels" / self.file_name).read_bytes()
        return KernelSource(spirv, ENTRY, self.group_size)


GPU_PEAKS = {flavour: CeilingKernel("peak", target, 128, 4, 3) for flavour, target in _TARGETS.items()}
CPU_PEAKS = {lanes: CeilingKernel("peak", "cpu", 1, lanes, 12) for lanes in (4, 8, 16)}
"""Twelve accumulators keep two FMA pipelines full, and fit in sixteen registers."""
COPIES = {flavour: CeilingKernel("copy", target, 128, 4, 4) for flavour, target in _TARGETS.items()}


@dataclass(frozen=True)
class Ceilings:
    gflops: float
    """Of float32 multiply-adds in registers, each counted as two operations."""
    gbps: float
    """Of a kernel's copy or the driver's, whichever is faster, counting what it reads and what it writes."""


def measure_ceilings(device: Device) -> Ceilings:
    return Ceilings(_compute(device), _bandwidth(device))


def peak_kernel(info: DeviceInfo) -> CeilingKernel:
    is_processor = info.flavour == "kernel" and info.kind == "cpu" and info.vector_lanes in CPU_PEAKS
    return CPU_PEAKS[info.vector_lanes] if is_processor else GPU_PEAKS[info.flavour]


def _compute(device: Device) -> float:
    peak, groups = peak_kernel(device.info), _GROUPS[device.info.kind]
    [kernel] = device.build([peak.source()])
    with closing(kernel), closing(device.allocate(4 * groups * peak.group_size)) as sums:
        rate = _best_rate(
            device, lambda rounds: [Dispatch(kernel, (sums,), (rounds,), (groups, 1, 1))], _MOST_ROUNDS
        )
    return rate * groups * peak.group_elements * PEAK_STEPS * 2 / 1e9


def _bandwidth(device: Device) -> float:
    """A GPU's driver may copy with an engine far slower than the memory, and a CPU's with one core."""
    info, copy = device.info, COPIES[device.info.flavour]
    group_bytes = 4 * copy.group_elements
    groups = min(_COPY_BYTES[info.kind], info.max_allocation, info.memory // 8) // group_bytes
    nbytes = groups * group_bytes
    [kernel] = device.build([copy.source()])
    with closing(kernel), closing(device.allocate(nbytes)) as one, closing(device.allocate(nbytes)) as other:
        # Both ways, since reading memory that was never written may read one page over and over.
        ways = ((one, other), (other, one))
        by_kernel = _copy_rate(device, *(Dispatch(kernel, way, (groups,), (groups, 1, 1)) for way in ways))
        by_driver = _copy_rate(device, *(Copy(*way, nbytes) for way in ways))
    return max(by_kernel, by_driver) * 4 * nbytes / 1e9


def _copy_rate(device: Device, there: Command, back: Command) -> float:
    commands = [there, Barrier(), back, Barrier()]
    return _best_rate(device, lambda rounds: (commands * rounds)[:-1], _MOST_COPIES)


def _best_rate(device: Device, commands: Callable[[int], Sequence[Command]], most: int) -> float:
    """Rounds a second. Their number doubles until they take long enough."""
    rounds = 1
    while True:
        with closing(device.record(commands(rounds))) as recording:
            times = []
            for _ in range(_TRIES):
                start = time.perf_counter()
                recording.run((), ())
                times.append(time.perf_counter() - start)
        if min(times) >= _SECONDS or rounds >= most:
            return rounds / min(times)
        rounds *= 2
