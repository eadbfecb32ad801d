"""The most that a device computes and moves in a second, measured on the spot."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from xpuc.runtime.drivers.protocol import Barrier, Command, Copy, Device, Dispatch
from xpuc.tools.measure.copy_kernel import GROUP_BYTES, copy_kernel
from xpuc.tools.measure.peak_kernel import peak_kernel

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
class Ceilings:
    gflops: float
    """Of float32 multiply-adds in registers, each counted as two operations."""
    gbps: float
    """Of a kernel's copy or the driver's, whichever is faster, counting what it reads and what it writes."""


def measure_ceilings(device: Device) -> Ceilings:
    return Ceilings(_compute(device), _bandwidth(device))


def _compute(device: Device) -> float:
    peak, groups = peak_kernel(device.info), _GROUPS[device.info.kind]
    items = groups * peak.source.group_size
    [kernel] = device.build([peak.source])
    with closing(kernel), closing(device.allocate(4 * items)) as sums:
        rate = _best_rate(
            device, lambda rounds: [Dispatch(kernel, (sums,), (rounds,), (groups, 1, 1))], _MOST_ROUNDS
        )
    return rate * items * peak.flops / 1e9


def _bandwidth(device: Device) -> float:
    """A GPU's driver may copy with an engine far slower than the memory, and a CPU's with one core."""
    info = device.info
    groups = min(_COPY_BYTES[info.kind], info.max_allocation, info.memory // 8) // GROUP_BYTES
    nbytes = groups * GROUP_BYTES
    [kernel] = device.build([copy_kernel(info, groups)])
    with closing(kernel), closing(device.allocate(nbytes)) as one, closing(device.allocate(nbytes)) as other:
        # Both ways, since reading memory that was never written may read one page over and over.
        ways = ((one, other), (other, one))
        by_kernel = _copy_rate(device, *(Dispatch(kernel, way, (), (groups, 1, 1)) for way in ways))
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
