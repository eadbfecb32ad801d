"""Compiling a computation for the chosen device, or finding it in the cache, and running it."""

import functools
import io
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from xpuc.compiler.frontend import Source
from xpuc.compiler.options import CompileOptions
from xpuc.compiler.pipeline import compile_model
from xpuc.format.archive import write_archive
from xpuc.format.artifact import Artifact
from xpuc.format.manifest import MAIN
from xpuc.format.symbols import Shape, accepts
from xpuc.format.weights import RANDOM_STATE
from xpuc.pipelines.load import load_compiled
from xpuc.runtime.devices import default_devices, named_devices
from xpuc.runtime.drivers.protocol import BUFFER_ALIGNMENT
from xpuc.runtime.model import CompiledModel, with_executor
from xpuc.runtime.selection import announce_matrix_problem, best_target, portable_target, requested_device
from xpuc.support.cache import CacheEntry
from xpuc.support.errors import XpucError
from xpuc.support.pages import release_free_memory
from xpuc.support.progress import showing, stage
from xpuc.targets.profiles import find_target
from xpuc.torch.backend.computation import Computation
from xpuc.version import __version__

_loaded: defaultdict[str | None, weakref.WeakSet[CompiledModel]] = defaultdict(weakref.WeakSet)
"""By the device that was asked for. They share one opening of it, and so can exchange tensors."""
_compiling = threading.RLock()


@dataclass(frozen=True)
class _Options:
    device: str | None = None
    target: str | None = None
    precision: str | None = None
    fp64: str = "auto"

    @staticmethod
    def of(given: Mapping[str, Any]) -> "_Options":
        names = [field.name for field in fields(_Options)]
        if unknown := [name for name in given if name not in names]:
            raise XpucError(
                f"the backend xpuc has no option {unknown[0]!r}", f"choose from {', '.join(names)}"
            )
        return _Options(**{**given, "device": requested_device(given.get("device"))})

    def for_compiler(self) -> CompileOptions:
        return CompileOptions(self._targets(), self.fp64, self.precision, scales_loss=True)

    def _targets(self) -> list[str]:
        if self.target is not None:
            return [self.target]
        devices = default_devices([]) if self.device is None else named_devices(self.device)
        device = next(iter(devices), None)
        if device is None:
            return ["cpu"]  # Loading says why there is none.
        best = find_target(best_target(device.info))
        if device.info.matrix_problem:
            announce_matrix_problem(device, best.name)
        # A matrix unit may fail its test at load.
        return [best.name, portable_target(device.info)] if best.matrix else [best.name]


class _Program:
    def __init__(self, artifact: Artifact, options: _Options, staying: Sequence[int], on_host: bool) -> None:
        others = _loaded[options.device]
        self._model = load_compiled(artifact, next(iter(others), options.device), options.target)
        others.add(self._model)
        self._entry = self._model.entry(on_device=staying)
        self._draws = RANDOM_STATE.name in artifact.weights
        self._dtypes = [getattr(torch, spec.dtype) for spec in self._model.signature.inputs]
        self._on_host = on_host

    def __call__(self, inputs: Sequence[Any], shapes: tuple[Shape, ...]) -> Any:
        if self._draws:
            self._model.reset(seed=int(torch.randint(2**63 - 1, (), device="cpu")))
        if self._on_host and [each.dtype for each in inputs] == self._dtypes:
            # Dynamo has checked the arguments. For a small graph, doing so again costs more than the kernels.
            dense = list(map(_dense, inputs))
            addresses = [each.data_ptr() for each in dense]
            if results := with_executor(
                self._model, lambda executor: executor.run_at(MAIN, shapes, addresses)
            ):
                return results
        return self._entry(*inputs)

    def takes(self, shapes: Sequence[Shape]) -> bool:
        return accepts(self._model.signature, shapes)


class Programs:
    """One usually serves all sizes. Where an operator fixes or bounds a size, others are added as needed."""

    def __init__(self, computation: Computation, options: Mapping[str, Any]) -> None:
        self._computation, self._options = computation, dict(options)
        self._programs: list[_Program] = []
        self._chosen: dict[tuple[Shape, ...], _Program] = {}

    @functools.cached_property
    def on_host(self) -> bool:
        """Whether the kernels work in the host's memory, where a device's tensor would only add copies."""
        return _Options.of(self._options).for_compiler().profiles[0].family == "cpu"

    def run(self, inputs: Sequence[Any]) -> Any:
        shapes = tuple([each.shape for each in inputs])
        if shapes not in self._chosen:
            # AOTAutograd watches a graph's first call through a dispatch mode, which would upset tracing.
            with _compiling, _disable_current_modes(), showing():
                self._chosen[shapes] = self._choose([tuple(shape) for shape in shapes])
        return self._chosen[shapes](inputs, shapes)

    def _choose(self, shapes: Sequence[Shape]) -> _Program:
        if found := next((each for each in self._programs if each.takes(shapes)), None):
            return found
        options = _Options.of(self._options)
        compiling = options.for_compiler()
        key = (*_tools(), repr(compiling), str(torch.get_default_dtype()), *self._computation.identity())
        staying = [
            place
            for place, port in enumerate(self._computation.results)
            if port.is_saved and not self.on_host
        ]
        while True:
            entry = CacheEntry("torch.compile", len(self._programs), *key)
            artifact = cached = _read(entry)
            if artifact is None:
                artifact = compile_model({"main": Source(self._computation.export(shapes))}, compiling, stage)
                _write(entry, artifact)
            self._programs.append(program := _Program(artifact, options, staying, self.on_host))
            release_free_memory()
            if cached is None or program.takes(shapes):
                return program


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Itself, or a copy, as kernels read it: row-major, aligned, and with no sign left to apply."""
    is_plain = tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())
    if is_plain and (address := tensor.data_ptr()) and not address % BUFFER_ALIGNMENT:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


@functools.cache
def _tools() -> tuple[str | int, ...]:
    """In a checkout, the compiler changes while its version does not."""
    changed = max(file.stat().st_mtime_ns for file in Path(__file__).parents[2].rglob("*.py"))
    return __version__, changed, torch.__version__, version("torch-mlir")


def _write(entry: CacheEntry, artifact: Artifact) -> None:
    file = io.BytesIO()
    write_archive(file, artifact.manifest, artifact.modules, artifact.weights)
    entry.write(file.getvalue())


def _read(entry: CacheEntry) -> Artifact | None:
    if (content := entry.read()) is None:
        return None
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "graph.xpu")
            path.write_bytes(content)
            return Artifact.load(path)
    except (OSError, XpucError):
        return None
