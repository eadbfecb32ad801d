"""A model that is loaded to be measured, on a device that records its peak memory and kernel times."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import Array, HostBytes
from xpuc.format.symbols import bind_symbols
from xpuc.runtime.arguments import build_tree, name_inputs
from xpuc.runtime.drivers.native import Resource, expect
from xpuc.runtime.drivers.protocol import (
    Barrier,
    Command,
    CountingDevice,
    DeviceBuffer,
    DeviceKernel,
    Dispatch,
    KernelSource,
    Recording,
    TimedRecording,
    TimingDevice,
    timing_error,
)
from xpuc.runtime.leases import SharedDevice
from xpuc.runtime.model import CompiledModel
from xpuc.runtime.placement import Placement, place
from xpuc.runtime.selection import requested_device
from xpuc.runtime.splitting.model import SplitModel, listed_devices, place_layers
from xpuc.support.errors import XpucError
from xpuc.tools.sample_inputs import sample_inputs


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
        self._ran: list[_Run] = []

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
            for dispatch, (start, end) in zip(each.dispatches, each.times, strict=True):
                found.append(Span(dispatch, offset + start, offset + end))
        return found

    def _count(self, nbytes: int) -> None:
        self._held += nbytes
        self.peak_bytes = max(self.peak_bytes, self._held)


@dataclass(eq=False)
class _Run:
    recording: TimedRecording
    dispatches: list[Dispatch]

    @cached_property
    def times(self) -> list[tuple[float, float]]:
        return self.recording.spans()


@dataclass(eq=False)
class _WatchedRecording:
    recording: TimedRecording
    dispatches: list[Dispatch]
    ran: list[_Run]
    last: _Run | None = None

    def run(self, uploads: Sequence[HostBytes], downloads: Sequence[HostBytes]) -> None:
        self._keep_times()
        self.recording.run(uploads, downloads)
        self.last = _Run(self.recording, self.dispatches)
        self.ran.append(self.last)

    def close(self) -> None:
        self._keep_times()
        self.recording.close()

    def _keep_times(self) -> None:
        """A loop may replay or drop a recording within one call, and it knows only its last run."""
        if self.last and self.last in reversed(self.ran):
            _ = self.last.times


@dataclass(frozen=True)
class Request:
    """What to measure: an artifact, where it runs, and its inputs."""

    path: Path
    device: str | None = None
    target: str | None = None
    weights: Path | None = None
    threads: int | None = None
    entry: str | None = None
    inputs: Sequence[tuple[str | None, Array]] = ()
    """Those without a name fill the first places that the named ones leave. The rest are generated."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    seed: int = 0


class Subject:
    """A model that is loaded as by `load_compiled`, but on a `WatchedDevice`.

    Unless it is `timed`, it may have several `devices`. `candidate`, `variant` and `device` are the first's.
    """

    def __init__(self, request: Request, *, timed: bool) -> None:
        start = time.perf_counter()
        self.artifact = Artifact.load(request.path)
        self.counter: CountingDevice | None = None
        self.devices: list[WatchedDevice] = []

        def watch(placement: Placement) -> SharedDevice:
            opened = placement.candidate.open()
            if isinstance(opened, CountingDevice):
                self.counter = opened
            self.devices.append(WatchedDevice(opened, timed=timed and not self.counter))
            return SharedDevice(self.devices[-1])

        options = request.target, request.weights, request.seed, request.threads
        self.model: CompiledModel
        if names := listed_devices(requested_device(request.device), self.artifact.manifest):
            if timed:
                raise XpucError("kernels are timed on one device, not on a list", "choose one")
            stages = place_layers(self.artifact, names, *options)
            self.model = SplitModel(self.artifact.manifest, stages, watch)
        else:
            stages = [place(self.artifact, request.device, *options)]
            self.model = CompiledModel(stages[0], watch(stages[0]))
        self.candidate, self.variant, self.device = stages[0].candidate, stages[0].variant, self.devices[0]
        self.load_seconds = time.perf_counter() - start
        try:
            self._choose_inputs(request)
        except BaseException:
            self.close()
            raise

    def warm_up(self, seconds: float) -> None:
        """An idle device runs at a low clock."""
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            self.time_call()

    def time_call(self) -> float:
        """In seconds, from host arrays to host arrays."""
        if self.counter:
            raise timing_error()
        arguments = self._arguments()
        self.device.forget_spans()
        start = time.perf_counter()
        self._call(*arguments)
        return time.perf_counter() - start

    def count_call(self, counter: CountingDevice) -> list[tuple[Dispatch, Counter[str]]]:
        counter.counted = []
        self._call(*self._arguments())
        return counter.counted

    def describe(self) -> dict[str, Any]:
        """The keys that the reports of `bench` and `profile` begin with."""
        return {
            "device": self.model.device,
            "device_name": ", ".join(each.info.name for each in self.devices),
            "target": self.model.target,
            "entry": self.entry,
            "inputs": [
                {"name": spec.name, "dtype": spec.dtype, "shape": list(array.shape)}
                for spec, array in zip(self.signature.inputs, self.arrays, strict=True)
            ],
            "sizes": self.symbols,
        }

    def close(self) -> None:
        self.model.close()

    def _arguments(self) -> list[Any]:
        arrays = list(self.arrays)
        for written, _ in self.signature.mutations:
            arrays[written] = arrays[written].copy()
        return list(build_tree(self.signature.arguments, arrays, {}).values())

    def _choose_inputs(self, request: Request) -> None:
        manifest = self.artifact.manifest
        self.entry = manifest.main if request.entry is None else request.entry
        self._call, self.signature = self.model.entry(self.entry), manifest.signatures[self.entry]
        given = name_inputs(self.signature, request.inputs)
        self.arrays = sample_inputs(
            self.model, self.artifact, self.entry, given=given, sizes=request.sizes, seed=request.seed
        )
        self.symbols = bind_symbols(self.signature, [array.shape for array in self.arrays])
