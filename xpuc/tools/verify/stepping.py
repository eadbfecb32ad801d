"""Running a call one launch at a time, and reading back what each launch wrote."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count

import numpy as np

from xpuc.format.debug import DebugInfo, LaunchResult, damaged_debug_info, debug_member, decode_debug_info
from xpuc.format.dtypes import DTYPES, Array, HostBytes
from xpuc.format.manifest import Copy, Launch
from xpuc.format.sizes import evaluate
from xpuc.ir.functions import INIT
from xpuc.ir.layout import WORDS_PER_STEP
from xpuc.runtime.drivers.protocol import Device
from xpuc.runtime.execution.executor import Executor
from xpuc.runtime.execution.submissions import Submissions, dispatches, has_groups
from xpuc.runtime.placement import Placement
from xpuc.support.errors import XpucError

_UNWRITTEN = 0x7FA5
"""Repeated, it is NaN in the half types and in float32, and none that arithmetic makes."""


@dataclass(frozen=True)
class Written:
    """A launch's result, in its logical shape."""

    array: Array
    is_partial: bool
    """True if it is a step inside an operator, which a later launch completes."""


@dataclass(frozen=True, eq=False)
class LaunchRun:
    index: int
    """The launch's place in its program."""
    launch: Launch
    results: list[Written]
    is_blank: bool
    """True if it wrote nothing to one of its results."""
    parents: tuple["LaunchRun", ...]
    """The launches whose results it read."""


class Stepper:
    """A result's buffer is filled before its launch, so that what an earlier one left cannot pass for it."""

    def __init__(self, device: Device, placement: Placement) -> None:
        self._device, self._variant, self._info = device, placement.variant, _debug_info(placement)
        self._executor = Executor(device, placement.artifact, placement.variant, placement.arrays)
        self._symbols: Mapping[str, int] = {}
        self.writers: dict[int, LaunchRun] = {}
        """By buffer, the last launch to write it."""

    def run(self, entry: str, inputs: Sequence[Array]) -> list[LaunchRun]:
        """The program has no branch and no loop."""
        runs, numbers = [], count()
        for blocks in self._executor.step_through(entry, inputs):
            for steps, self._symbols in blocks:
                for step in steps:
                    if isinstance(step, Copy):
                        self._copy(step)
                        continue
                    index = next(numbers)
                    if has_groups(step, self._symbols):
                        runs.append(self._run(entry, index, step))
        return runs

    def read(self, buffer: int, nbytes: int) -> HostBytes:
        return self._executor.memory.read(buffer, "uint8", (max(min(nbytes, self._size(buffer)), 0),))

    def prepared(self, buffer: int) -> tuple[int, Array]:
        """The launch of `init` that wrote a derived buffer, and what the buffer holds."""
        for index, launch in reversed(list(enumerate(self._variant.init.launches))):
            for place, (written, nbytes) in enumerate(launch.writes):
                if written == buffer:
                    data = self.read(buffer, evaluate(nbytes, {}))
                    return index, self._written(INIT, index, place, data).array
        raise damaged_debug_info(f"no launch writes buffer {buffer}")

    def _submit(self, step: Launch | Copy) -> None:
        work = dispatches([step], self._executor.kernels, self._executor.memory, self._symbols, self._device)
        with closing(Submissions(self._device, work)) as submissions:
            submissions.run()

    def _copy(self, copy: Copy) -> None:
        self._submit(copy)
        writer = self.writers.get(copy.source)
        self.writers.pop(copy.destination, None)
        if writer:
            self.writers[copy.destination] = writer

    def _run(self, entry: str, index: int, launch: Launch) -> LaunchRun:
        executor, sizes = self._executor, dict(launch.writes)
        operands = Counter(launch.buffers) - Counter(list(sizes))
        for buffer in sizes.keys() - operands:
            executor.memory.write(buffer, _unwritten(self._size(buffer)))
        self._submit(launch)

        contents = [self.read(buffer, evaluate(size, self._symbols)) for buffer, size in launch.writes]
        run = LaunchRun(
            index,
            launch,
            [self._written(entry, index, place, data) for place, data in enumerate(contents)],
            any(data.size > 1 and np.array_equal(data, _unwritten(data.size)) for data in contents),
            tuple(dict.fromkeys(self.writers[buffer] for buffer in operands if buffer in self.writers)),
        )
        self.writers.update(dict.fromkeys(sizes, run))
        return run

    def _written(self, program: str, index: int, place: int, data: HostBytes) -> Written:
        try:
            result = self._info.results[program][index][place]
            return Written(unpack(data, result, self._symbols), result.is_partial)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise damaged_debug_info(f"it does not describe launch {index} of {program}") from error

    def _size(self, buffer: int) -> int:
        memory = self._executor.memory
        return memory.capacities[buffer] if buffer in memory else 0


def unpack(data: HostBytes, result: LaunchResult, symbols: Mapping[str, int]) -> Array:
    """The tensor that `data` holds, with its dimensions in the model's order and without padding."""
    dtype, shape = DTYPES[result.dtype], [max(evaluate(size, symbols), 0) for size in result.shape]
    if 0 in shape:
        return np.empty(shape, dtype)
    ordered = [shape[dim] for dim in result.order]
    joined = [*ordered[: -result.paired], math.prod(ordered[-result.paired :])] if result.paired else ordered

    # Each of these cuts an axis in two, and stores the inner part after all the other axes.
    per_word = 4 // dtype.itemsize
    cuts = [(result.stacked, result.panel)] * bool(result.panel)
    cuts += [(len(joined) - 1, per_word)] * bool(result.paired)
    padded = list(joined)
    if result.panel:
        padded[result.stacked] += -padded[result.stacked] % result.panel
    if result.paired:
        padded[-1] += -padded[-1] % (WORDS_PER_STEP * per_word)
    stored = list(padded)
    for axis, width in cuts:
        stored[axis] //= width

    array = data[: math.prod(padded) * dtype.itemsize].view(dtype).reshape(stored + [n for _, n in cuts])
    for axis, _ in reversed(cuts):
        array = np.moveaxis(array, -1, axis + 1)
    unpadded = np.asarray(array.reshape(padded)[tuple(map(slice, joined))])
    return unpadded.reshape(ordered).transpose(np.argsort(result.order))


def _debug_info(placement: Placement) -> DebugInfo:
    member = placement.artifact.modules.get(debug_member(placement.variant.target))
    if member is None:
        raise XpucError("the artifact has no debug information; compile the model again to find the kernel")
    return decode_debug_info(member)


def _unwritten(nbytes: int) -> HostBytes:
    return np.full((nbytes + 1) // 2, _UNWRITTEN, "<u2").view(np.uint8)[:nbytes]
