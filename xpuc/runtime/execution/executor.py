"""A variant on an open device. A call is one stretch or several, each recorded once and then replayed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import DTYPES, Array, HostBytes, as_bytes
from xpuc.format.manifest import Kernel, Program, Variant, Weight
from xpuc.format.pipelines import Training
from xpuc.format.sizes import Symbols, evaluate
from xpuc.format.symbols import Shape
from xpuc.format.weight_store import WeightStore
from xpuc.format.weights import as_stored, seeded
from xpuc.runtime.drivers.protocol import (
    Copy,
    Device,
    DeviceBuffer,
    KernelSource,
    NativeSource,
    PartlyRun,
)
from xpuc.runtime.execution.initialization import initialize
from xpuc.runtime.execution.interpreter import Blocks
from xpuc.runtime.execution.loans import lend_input, lend_new
from xpuc.runtime.execution.memory import Memory, fault_error
from xpuc.runtime.execution.parts import on_host, put_together, take_apart
from xpuc.runtime.execution.recorder import Outputs, Plan, Recorded, Recorder
from xpuc.runtime.execution.state import State
from xpuc.runtime.execution.submissions import run_copies
from xpuc.support.errors import XpucError


def kernel_source(kernel: Kernel, modules: Mapping[str, bytes]) -> KernelSource:
    native = kernel.native
    prebuilt = NativeSource(modules[native.member], native.entry, native.chip) if native else None
    return KernelSource(
        modules[kernel.module], kernel.entry, kernel.group_size, kernel.subgroup_size, prebuilt, kernel.module
    )


class Executor:
    """It builds the kernels, uploads the weights and runs calls. One thread may use it at a time."""

    def __init__(
        self, device: Device, artifact: Artifact, variant: Variant, arrays: Mapping[str, Array]
    ) -> None:
        self._device = device
        self._manifest, self._variant = artifact.manifest, variant

        weights = {weight.name: weight for weight in artifact.manifest.weights}
        self._weights = {
            i: b.held(weights[b.name]) for i, b in enumerate(variant.buffers) if b.kind == "weight"
        }
        self._places: dict[str, list[int]] = {}
        for index, weight in self._weights.items():
            self._places.setdefault(weight.name, []).append(index)
        # What `reset` and `load_checkpoint` go back to must outlast an overwritten file.
        trains = Training.member in artifact.modules
        self._arrays = WeightStore.of(arrays).detached(
            name for name, each in weights.items() if each.mutable or (trains and not each.persistent)
        )

        sources = [kernel_source(kernel, artifact.modules) for kernel in variant.kernels]
        self.kernels = device.build(sources) if sources else []
        self.memory = Memory(device, variant)
        self.state = State(device, self.memory, self._weights)
        self.recorder = Recorder(device, artifact.manifest, variant, self.kernels, self.memory, self.state)
        self.plan = self.recorder.plan
        initialize(self.memory, device, self.kernels, artifact.manifest, variant, self._arrays)
        for entry, signature in artifact.manifest.signatures.items():
            if not signature.symbols:
                self.plan(
                    entry, tuple(tuple(evaluate(n, {}) for n in spec.shape) for spec in signature.inputs)
                )

    def run(
        self, plan: Plan, inputs: Sequence[Array], prepare: Callable[[Outputs], None] | None = None
    ) -> tuple[list[Array], Symbols]:
        """Make one call. It takes the inputs that are on the host, and returns the outputs that go there.

        `prepare` learns the shapes of all outputs before the last stretch, and so before state is updated.
        """
        if plan.split.has_parts:
            inputs = take_apart(inputs, on_host(plan.split.inputs, plan.residence.inputs))
        dense, uploads = list(map(as_bytes, inputs)), []
        for data, loan in zip(dense, plan.uploads, strict=True):
            if loan:
                lend_input(loan, data)
            elif data.size:
                uploads.append(data)
        for loan, _ in plan.first.temporaries:
            loan.address = 0
        return self._call(plan, uploads, prepare)

    def run_at(self, entry: str, shapes: tuple[Shape, ...], addresses: Sequence[int]) -> list[Array] | None:
        """A call on row-major inputs at these aligned addresses, or None if kernels cannot read there.

        It is for one graph among several, and so keeps no large temporary afterwards.
        """
        plan = self.plan(entry, shapes)
        if plan.split.has_parts:
            return None
        for loan, address, shape in zip(plan.uploads, addresses, shapes, strict=True):
            if loan:
                loan.address = address
            elif 0 not in shape:
                return None
        _alive = [
            lend_new(loan, (nbytes,), DTYPES["uint8"], nbytes) for loan, nbytes in plan.first.temporaries
        ]
        return self._call(plan, [], None)[0]

    def _call(
        self, plan: Plan, uploads: Sequence[HostBytes], prepare: Callable[[Outputs], None] | None
    ) -> tuple[list[Array], Symbols]:
        program, state, first, symbols = plan.program, self.state, plan.first, plan.symbols
        if state.unchecked or state.torn_by:
            state.settle()
        if plan.place is None and not (first.is_fragile or prepare):
            outputs, fault = self._submit(program, first, uploads)
        else:
            symbols = dict(symbols)
            outputs, fault = self._submit_each(plan, uploads, symbols, prepare)
        if plan.split.has_parts and outputs:
            outputs = put_together(outputs, on_host(plan.split.outputs, plan.residence.outputs))
        if fault:
            state.settle()
            raise fault_error(program.faults, fault, outputs)
        state.unchecked = None
        return outputs, symbols

    def _submit_each(
        self,
        plan: Plan,
        uploads: Sequence[HostBytes],
        symbols: Symbols,
        prepare: Callable[[Outputs], None] | None,
    ) -> tuple[list[Array], int]:
        """Run stretches up to the end or a fault. Gives the outputs and the fault word."""
        recorded, place = plan.first, plan.place
        with ExitStack() as writing:
            while True:
                if prepare and recorded.outputs is not None:
                    prepare(recorded.outputs)
                if recorded.is_fragile and not self.state.torn_by:
                    writing.enter_context(self.state.writing("a call"))
                arrays, fault = self._submit(plan.program, recorded, uploads)
                if place is None:
                    return arrays, fault
                if fault:
                    return [], fault
                recorded.stretch.assign(arrays, symbols)
                try:
                    recorded, place = self.recorder.go_on(plan, place, symbols)
                except XpucError:
                    writing.close()  # As after a fault, only writes through indices stand.
                    raise
                uploads = ()

    def _submit(
        self, program: Program, recorded: Recorded, uploads: Sequence[HostBytes]
    ) -> tuple[list[Array], int]:
        arrays, downloads = [], []
        for shape, dtype, nbytes, loan in recorded.downloads:
            arrays.append(array := lend_new(loan, shape, dtype, nbytes) if loan else np.empty(shape, dtype))
            if nbytes and not loan:
                downloads.append(as_bytes(array))
        if program.faults:
            self.state.unchecked = program
        if recorded.fetches_fault:
            fault = np.zeros(1, np.int32)
            downloads.append(as_bytes(fault))
        try:
            recorded.submissions.run(uploads, downloads)
        except PartlyRun:
            if recorded.writes_state:
                self.state.torn_by = "a call"
            raise
        return arrays, int(fault[0]) if recorded.fetches_fault else 0

    def step_through(self, entry: str, inputs: Sequence[Array]) -> Iterator[Blocks]:
        """For tools: each stretch of a call, with room made for it. They run it before taking the next.

        No state is updated but what kernels write in place, and no fault is raised.
        """
        plan = self.plan(entry, tuple(array.shape for array in inputs))
        for index, array in zip(plan.split.input_buffers, take_apart(inputs, plan.split.inputs), strict=True):
            self.memory.write(index, array.astype(array.dtype.newbyteorder("=")))
        stretch, place, symbols = plan.first.stretch, plan.place, dict(plan.symbols)
        yield stretch.blocks()
        while place is not None:
            stretch.assign([self.memory.read(each.buffer, each.dtype, ()) for each in stretch.reads], symbols)
            recorded, place = self.recorder.go_on(plan, place, symbols)
            yield (stretch := recorded.stretch).blocks()

    def copy_in(self, plan: Plan, inputs: Mapping[int, DeviceBuffer], nbytes: Sequence[int]) -> None:
        """Before `run`: the inputs that are on the device."""
        places = [cut.buffers[0] for cut in plan.split.inputs]
        run_copies(
            self._device, [Copy(buffer, self.memory[places[i]], nbytes[i]) for i, buffer in inputs.items()]
        )

    def copy_out(self, plan: Plan, outputs: Mapping[int, tuple[DeviceBuffer, int]]) -> None:
        """After `run`: the outputs that stay, each with its bytes."""
        places = [cut.buffers[0] for cut in plan.split.outputs]
        run_copies(self._device, [Copy(self.memory[places[i]], *each) for i, each in outputs.items()])

    def read_weight(self, weight: Weight) -> Array:
        """Its current value, in the stored dtype. One that init consumed is read where it was loaded from."""
        self.state.settle()
        buffers = self._variant.buffers
        places = [index for index in self._places.get(weight.name, ()) if index in self.memory]
        if places and not buffers[places[0]].part:
            return self.memory.read(places[0], weight.dtype, weight.shape)
        array = as_stored(self._arrays[weight.name], weight).copy()
        for index in places:
            array[buffers[index].index] = self.memory.read(index, weight.dtype, self._weights[index].shape)
        return array

    def reset(self, seed: int | None = None) -> None:
        if seed is not None:
            self._arrays = seeded(self._arrays, seed)
        if self.state.torn_by:
            self.restart({})
            return
        self.state.settle()
        with self.state.writing("a reset"):
            for index, weight in self._weights.items():
                if weight.mutable and index in self.memory:
                    held = self._arrays.held_by(self._variant.buffers[index])
                    self.memory.write(index, as_stored(held, weight))

    def restart(self, changed: Mapping[str, Array]) -> None:
        """Start as if loaded with these weights. Init runs again, since it folds and packs some."""
        arrays = self._arrays | changed
        with self.state.writing("loading the weights"):
            self.state.unchecked = None
            self._arrays = arrays
            self.recorder.free_temporaries()
            self.memory.free_all()
            initialize(self.memory, self._device, self.kernels, self._manifest, self._variant, self._arrays)
