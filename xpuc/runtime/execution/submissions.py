"""From a program's launches to recorded commands, in pieces short enough for a GPU's watchdog.

An operating system resets a GPU that spends too long on one piece of work: Linux's i915 after 0.64 s without
a chance to preempt, Windows after 2 s. Ordinary calls are far below the bounds here, and are one submission.
A processor has no watchdog, but work that has been submitted to it cannot be stopped by Ctrl-C.
"""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from xpuc.format import manifest
from xpuc.format.dtypes import HostBytes
from xpuc.format.manifest import Launch
from xpuc.format.sizes import DEVICE_LANES, SizeValues, evaluate
from xpuc.format.symbols import INT32, too_large
from xpuc.runtime.drivers.protocol import (
    Barrier,
    Command,
    Copy,
    Device,
    DeviceInfo,
    DeviceKernel,
    Dispatch,
    Loan,
    Recording,
)
from xpuc.runtime.execution.memory import Memory
from xpuc.support import interrupts
from xpuc.support.errors import XpucError

MOST_GROUPS = 65535
"""The work-groups along one axis that every Vulkan device takes."""


class Budget(NamedTuple):
    """The most work in one dispatch and in one submission, in the multiply-adds of `Launch.work`."""

    dispatch: float
    submission: float
    least_groups: int = 1
    """The fewest work-groups in a slice of a dispatch."""


_CORES = os.cpu_count() or 1

BUDGETS = {
    # A tenth and four tenths of a second at 40 billion a second, a tenth of a small integrated GPU's peak.
    "integrated": Budget(2**32, 2**34),
    "discrete": Budget(2**35, 2**37),
    # A quarter of a second at 35 billion a second on each core, in slices that leave no core idle for long.
    "cpu": Budget(_CORES * 2**33, _CORES * 2**33, least_groups=16 * _CORES),
    "software": Budget(_CORES * 2**28, _CORES * 2**28, least_groups=4 * _CORES),
}


class Submissions:
    """A call's commands, as one recording or several. `before` holds the uploads, `after` the downloads."""

    def __init__(
        self,
        device: Device,
        work: Iterable[tuple[Command, int]],
        before: Sequence[Command] = (),
        after: Sequence[Command] = (),
    ) -> None:
        batches, spent, budget = [[*before, Barrier()]], 0, _budget_of(device.info)
        for command, cost in work:
            if spent and spent + cost > budget.submission:
                batches.append([])
                spent = 0
            batches[-1].append(command)
            spent += cost
        batches[-1] += [Barrier(), *after]
        self._recordings: list[Recording] = []
        try:
            for commands in filter(None, map(_tidy, batches)):
                self._recordings.append(device.record(commands))
        except BaseException:
            self.close()
            raise
        self.is_split = len(self._recordings) > 1

    def run(self, uploads: Sequence[HostBytes] = (), downloads: Sequence[HostBytes] = ()) -> None:
        last = len(self._recordings) - 1
        if not last:
            self._recordings[0].run(uploads, downloads)
            return
        for place, recording in enumerate(self._recordings):
            interrupts.allow()
            recording.run(() if place else uploads, downloads if place == last else ())

    def close(self) -> None:
        for recording in self._recordings:
            recording.close()


def has_groups(launch: Launch, symbols: Mapping[str, int]) -> bool:
    """A launch without work-groups is skipped."""
    return all(evaluate(size, symbols) > 0 for size in launch.groups)


def run_copies(device: Device, copies: Sequence[Copy]) -> None:
    """Copy between device buffers, and wait. It makes a recording, so the caller must hold interrupts."""
    if copies:
        with closing(Submissions(device, (), after=copies)) as submissions:
            submissions.run()


def dispatches(
    steps: Iterable[Launch | manifest.Copy],
    kernels: Sequence[DeviceKernel],
    memory: Memory,
    symbols: Mapping[str, int],
    device: Device,
    loans: Mapping[int, Loan] | None = None,
) -> Iterator[tuple[Command, int]]:
    """The commands for `steps`, each with its share of the work. `loans` are by their buffer's index."""
    symbols = {**symbols, DEVICE_LANES: device.info.vector_lanes}
    budget, value_of = _budget_of(device.info), SizeValues(symbols).__getitem__
    is_idle = False
    for launch in steps:
        if isinstance(launch, manifest.Copy):
            nbytes = 0 if launch.source == launch.destination else max(value_of(launch.nbytes), 0)
            copy = Copy(memory[launch.source], memory[launch.destination], nbytes)
            yield from ((Barrier(), 0), (copy, 0), (Barrier(), 0))
            continue
        if launch.barrier and not is_idle:
            yield Barrier(), 0
        is_idle |= launch.barrier
        x, y, z = map(value_of, launch.groups)
        if min(x, y, z) <= 0:
            continue
        is_idle = False
        kernel = kernels[launch.kernel]
        buffers = tuple(
            loans[index] if loans and index in loans else memory[index] for index in launch.buffers
        )
        scalars = tuple(map(value_of, launch.scalars[:-1]))
        work = value_of(launch.work)
        slices = max(work / budget.dispatch, 1)
        step = min(max(math.ceil(x / math.ceil(slices)), budget.least_groups), MOST_GROUPS)
        for first in range(0, x, step):
            count = min(step, x - first)
            share = work * count // x
            yield Dispatch(kernel, buffers, (*scalars, first), (count, y, z), launch, symbols, share), share


def check_launches(launches: Iterable[Launch], values: SizeValues, device: DeviceInfo) -> None:
    for launch in launches:
        for size in launch.scalars + launch.groups:
            if size != DEVICE_LANES and (value := values[size]) not in INT32:
                raise too_large(
                    values.symbols, f"a kernel would have to count to {value}, which is past int32"
                )
        if device.max_iterations and (count := values[launch.iterations]) > device.max_iterations:
            raise XpucError(
                f"the kernel for {', '.join(launch.sources or launch.operators)} may loop {count:,} times, "
                f"and the driver of {device.name} would stop it after {device.max_iterations:,}",
                "use the device `cpu`, or update Mesa to 26.2 or later",
            )


def _budget_of(info: DeviceInfo) -> Budget:
    """A processor that imitates a GPU is many times slower than one that runs its own kernels."""
    imitates = info.emulates or (info.kind, info.flavour) == ("cpu", "shader")
    return BUDGETS["software" if imitates else info.kind]


def _tidy(commands: Iterable[Command]) -> list[Command]:
    """Without empty transfers, which drivers do not take, and without barriers that order nothing."""
    kept: list[Command] = []
    barrier = False
    for command in commands:
        if isinstance(command, Barrier):
            barrier = bool(kept)
        elif isinstance(command, Dispatch) or command.nbytes:
            kept += [Barrier(), command] if barrier else [command]
            barrier = False
    return kept
