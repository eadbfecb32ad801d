"""A model that is loaded to be measured, with its inputs."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import Array
from xpuc.format.symbols import bind_symbols
from xpuc.runtime.arguments import build_tree, name_inputs
from xpuc.runtime.drivers.protocol import CountingDevice, Dispatch, timing_error
from xpuc.runtime.leases import SharedDevice
from xpuc.runtime.model import CompiledModel
from xpuc.runtime.placement import place
from xpuc.tools.measure.watched import WatchedDevice
from xpuc.tools.sample_inputs import sample_inputs


@dataclass(frozen=True)
class Request:
    """What to measure: an artifact, where it runs, and its inputs."""

    path: Path
    device: str | None = None
    target: str | None = None
    weights: Path | None = None
    entry: str | None = None
    inputs: Sequence[tuple[str | None, Array]] = ()
    """Those without a name fill the first places that the named ones leave. The rest are generated."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    seed: int = 0


class Subject:
    """A model that is loaded as by `load_compiled`, but on a `WatchedDevice`."""

    def __init__(self, request: Request, *, timed: bool) -> None:
        start = time.perf_counter()
        self.artifact = Artifact.load(request.path)
        placement = place(self.artifact, request.device, request.target, request.weights, request.seed)
        self.candidate, self.variant = placement.candidate, placement.variant
        opened = self.candidate.open()
        self.counter = opened if isinstance(opened, CountingDevice) else None
        self.device = WatchedDevice(opened, timed=timed and not self.counter)
        self.model = CompiledModel(placement, SharedDevice(self.device))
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
            "device": self.candidate.name,
            "device_name": self.candidate.info.name,
            "target": self.variant.target,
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
            self.model, manifest, self.entry, given=given, sizes=request.sizes, seed=request.seed
        )
        self.symbols = bind_symbols(self.signature, [array.shape for array in self.arrays])
