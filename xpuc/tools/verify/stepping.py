"""One call, a launch at a time, keeping what each launch wrote."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from xpuc.format.dtypes import Array, HostBytes
from xpuc.format.manifest import Launch
from xpuc.format.sizes import evaluate
from xpuc.runtime.drivers.protocol import Device
from xpuc.runtime.execution.executor import Executor
from xpuc.runtime.execution.submissions import Submissions, dispatches, has_groups
from xpuc.runtime.placement import Placement

_UNWRITTEN = 0x7FA5
"""Repeated, it is NaN in the half types and in float32, and none that arithmetic makes."""


@dataclass(frozen=True, eq=False)
class Step:
    index: int
    """The launch's place in its program."""
    launch: Launch
    results: dict[int, HostBytes]
    """By buffer."""
    parents: tuple["Step", ...]
    """Those whose results it read."""

    @property
    def is_blank(self) -> bool:
        """Whether it wrote nothing to one of its results."""
        return any(data.size > 1 and not _written(data).any() for data in self.results.values())


class Stepper:
    """A result's buffer is filled before its launch, so that what an earlier one left cannot pass for it."""

    def __init__(self, device: Device, placement: Placement) -> None:
        self._device, self._variant = device, placement.variant
        self._executor = Executor(device, placement.artifact, placement.variant, placement.arrays)
        self._symbols: Mapping[str, int] = {}
        self._held: dict[int, int] = {}
        """How many bytes of an arena its present value takes."""
        self.writers: dict[int, Step] = {}
        """By buffer, the last step to write it."""

    def run(self, entry: str, inputs: Sequence[Array]) -> list[Step]:
        plan = self._executor.plan(entry, tuple(array.shape for array in inputs))
        self._symbols = plan.symbols
        for buffer, array in zip(plan.program.inputs, inputs, strict=True):
            self._executor.memory.write(buffer, array.astype(array.dtype.newbyteorder("=")))
        steps = []
        for index, launch in enumerate(plan.program.launches):
            if has_groups(launch, self._symbols):
                steps.append(self._step(index, launch))
        return steps

    def read(self, buffer: int, nbytes: int | None = None) -> HostBytes:
        nbytes = self._size(buffer) if nbytes is None else min(nbytes, self._size(buffer))
        return self._executor.memory.read(buffer, "uint8", (max(nbytes, 0),))

    def _step(self, index: int, launch: Launch) -> Step:
        sizes = {buffer: evaluate(size, self._symbols) for buffer, size in launch.writes}
        written = list(sizes) or self._find_results(launch)
        operands = Counter(launch.buffers) - Counter(written)
        for buffer in written:
            if buffer not in operands:
                self._executor.memory.write(buffer, _unwritten(self._size(buffer)))
        self._launch(launch)
        for buffer in written:
            if buffer in sizes or buffer not in operands:
                self._held[buffer] = sizes[buffer] if buffer in sizes else self._extent(buffer)

        parents = dict.fromkeys(self.writers[buffer] for buffer in operands if buffer in self.writers)
        results = {buffer: self.read(buffer, self._held.get(buffer)) for buffer in written}
        step = Step(index, launch, results, tuple(parents))
        self.writers.update(dict.fromkeys(written, step))
        return step

    def _find_results(self, launch: Launch) -> list[int]:
        """Where the manifest does not list them: the last buffer, and those that a trial changes."""
        memory = self._executor.memory
        buffers = [buffer for buffer in launch.buffers if buffer != memory.fault]
        before = {each: self.read(each) for each in buffers if self._variant.buffers[each].kind != "derived"}
        self._launch(launch)
        changed = [buffer for buffer, data in before.items() if not np.array_equal(data, self.read(buffer))]
        for buffer in changed:
            memory.write(buffer, before[buffer])
        return list(dict.fromkeys([*changed, *buffers[-1:]]))

    def _extent(self, buffer: int) -> int:
        """Up to the last pair of bytes that was written, or all of it if none was."""
        data = self.read(buffer)
        written = np.flatnonzero(_written(data))
        end = int(written[-1]) + 1 if written.size else data.size
        return min(end + end % 2, data.size)

    def _launch(self, launch: Launch) -> None:
        executor = self._executor
        work = dispatches([launch], executor.kernels, executor.memory, self._symbols, self._device)
        with closing(Submissions(self._device, work)) as submissions:
            submissions.run()

    def _size(self, buffer: int) -> int:
        return max(evaluate(self._variant.buffers[buffer].nbytes, self._symbols), 0)


def _unwritten(nbytes: int) -> HostBytes:
    return np.full((nbytes + 1) // 2, _UNWRITTEN, "<u2").view(np.uint8)[:nbytes]


def _written(data: HostBytes) -> Array:
    return np.asarray(data != _unwritten(data.size))
