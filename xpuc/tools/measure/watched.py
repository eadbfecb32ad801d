"""A wrapper around a device that records its peak memory and kernel times, so the runtime needs no hooks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from xpuc.format.dtypes import HostBytes
from xpuc.runtime.drivers.native import Resource, expect
from xpuc.runtime.drivers.protocol import (
    Barrier,
    Command,
    DeviceBuffer,
    DeviceKernel,
    Dispatch,
    KernelSource,
    Recording,
    TimedRecording,
    TimingDevice,
)


@dataclass(frozen=True)
class Span:
    dispatch: Dispatch
    start: float
    end: float
    """Both in nanoseconds."""


class WatchedDevice:
    """With `timed`, kernels run one at a time: the spans of two that overlap would say little of either."""

    def __init__(self, device: TimingDevice, *, timed: bool) -> None:
        self.info, self.peak_bytes = device.info, 0
        self._device, self._timed, self._held = device, timed, 0
        self._ran: list[_WatchedRecording] = []

    def allocate(self, nbytes: int) -> DeviceBuffer:
        buffer = self._device.allocate(nbytes)
        self._count(nbytes)
        expect(Resource, buffer).on_close(partial(self._count, -nbytes))
        return buffer

    def build(self, sources: Sequence[KernelSource]) -> list[DeviceKernel]:
        return self._device.build(sources)

    def record(self, commands: Sequence[Command]) -> Recording:
        dispatches = [command for command in commands if isinstance(command, Dispatch)]
        if not (self._timed and dispatches):
            return self._device.record(commands)
        apart: list[Command] = []
        for command in commands:
            if apart and isinstance(command, Dispatch) and not isinstance(apart[-1], Barrier):
                apart.append(Barrier())
            apart.append(command)
        return _WatchedRecording(self._device.record_timed(apart), dispatches, self._ran)

    def close(self) -> None:
        self._device.close()

    def forget_spans(self) -> None:
        self._ran.clear()

    def spans(self) -> list[Span]:
        """The kernels of the one call since `forget_spans`. Several submissions are laid end to end."""
        found: list[Span] = []
        for each in self._ran:
            offset = found[-1].end if found else 0
            for dispatch, (start, end) in zip(each.dispatches, each.recording.spans(), strict=True):
                found.append(Span(dispatch, offset + start, offset + end))
        return found

    def _count(self, nbytes: int) -> None:
        self._held += nbytes
        self.peak_bytes = max(self.peak_bytes, self._held)


@dataclass(eq=False)
class _WatchedRecording:
    recording: TimedRecording
    dispatches: list[Dispatch]
    ran: list["_WatchedRecording"]

    def run(self, uploads: Sequence[HostBytes], downloads: Sequence[HostBytes]) -> None:
        self.recording.run(uploads, downloads)
        self.ran.append(self)

    def close(self) -> None:
        self.recording.close()
