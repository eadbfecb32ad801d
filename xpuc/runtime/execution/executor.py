"""A variant on an open device: each entry point is recorded once for a set of input shapes, then replayed."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import DTYPES, Array, HostBytes, as_bytes, count_bytes
from xpuc.format.manifest import Kernel, Launch, Manifest, Program, Variant, Weight
from xpuc.format.sizes import evaluate, evaluate_or_zero
from xpuc.format.symbols import Shape, bind_symbols, smallest_symbols, too_large
from xpuc.format.weight_store import WeightStore
from xpuc.format.weights import as_stored, seeded
from xpuc.runtime.drivers.protocol import (
    BorrowingKernel,
    Copy,
    Device,
    DeviceBuffer,
    DeviceKernel,
    Download,
    KernelSource,
    Loan,
    NativeSource,
    PartlyRun,
    Upload,
)
from xpuc.runtime.execution.loans import large_temporaries, lend_input, lend_new, lendable
from xpuc.runtime.execution.memory import FAULT_BYTES, Memory, describe_buffer, fault_error
from xpuc.runtime.execution.state import State
from xpuc.runtime.execution.submissions import Submissions, check_launches, dispatches, run_copies
from xpuc.support import interrupts
from xpuc.support.errors import XpucError
from xpuc.support.wording import format_bytes

RECORDINGS_KEPT = 32

_Item = TypeVar("_Item")
_Transfers: TypeAlias = list[tuple[int, int]]
"""The index of a buffer, and how many of its bytes."""


class Residence(NamedTuple):
    """The numbers of the inputs that are on the device already, and of the outputs that stay there."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


_ALL_ON_HOST = Residence()


class Plan(NamedTuple):
    """An entry point, ready for inputs of certain shapes."""

    program: Program
    symbols: dict[str, int]
    outputs: tuple[tuple[Shape, str], ...]
    """The shape and the dtype of each."""
    uploads: tuple[Loan | None, ...]
    """For each input that comes from the host."""
    downloads: tuple[tuple[Shape, np.dtype[Any], int, Loan | None], ...]
    """For each output that goes to the host, with its bytes."""
    temporaries: tuple[tuple[Loan, int], ...]
    """The large ones, with their bytes."""
    residence: Residence
    submissions: Submissions
    is_fragile: bool
    """True if it writes state in place over several submissions, so that stopping leaves that half done."""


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
        self._signatures = artifact.manifest.signatures
        self._plans: OrderedDict[tuple[str, tuple[Shape, ...], Residence], Plan] = OrderedDict()

        weights = {weight.name: weight for weight in artifact.manifest.weights}
        self._weights = {i: weights[b.name] for i, b in enumerate(variant.buffers) if b.kind == "weight"}
        self._places = {weight.name: index for index, weight in self._weights.items()}
        # What `reset` and `load_checkpoint` go back to must outlast an overwritten file.
        trains = artifact.manifest.training is not None
        self._arrays = WeightStore.of(arrays).detached(
            name for name, each in weights.items() if each.mutable or (trains and not each.persistent)
        )

        sources = [kernel_source(kernel, artifact.modules) for kernel in variant.kernels]
        self.kernels = device.build(sources) if sources else []
        self._borrows = all(isinstance(each, BorrowingKernel) and each.borrows for each in self.kernels)
        self.memory = Memory(device, variant)
        self.state = State(device, self.memory, self._weights)
        initialize(self.memory, device, self.kernels, artifact.manifest, variant, self._arrays)
        for entry, signature in self._signatures.items():
            if not signature.symbols:
                self.plan(
                    entry, tuple(tuple(evaluate(n, {}) for n in spec.shape) for spec in signature.inputs)
                )

    def plan(self, entry: str, shapes: tuple[Shape, ...], residence: Residence = _ALL_ON_HOST) -> Plan:
        """The recorded call for these shapes, valid until another is asked for. Wrong shapes are refused."""
        key = (entry, shapes, residence)
        plan = self._plans.get(key)
        if plan is None:
            self.state.settle()
            try:
                with interrupts.held():
                    plan = self._plans[key] = self._make_plan(*key)
            except ZeroDivisionError as error:
                raise XpucError(f"a size in the model divides by zero for the shapes {shapes}") from error
        self._plans.move_to_end(key)
        return plan

    def run(self, plan: Plan, inputs: Sequence[Array]) -> list[Array]:
        """Make one call. It takes the inputs that are on the host, and returns the outputs that go there."""
        dense, uploads = list(map(as_bytes, inputs)), []
        for data, loan in zip(dense, plan.uploads, strict=True):
            if loan:
                lend_input(loan, data)
            elif data.size:
                uploads.append(data)
        for loan, _ in plan.temporaries:
            loan.address = 0
        return self._submit(plan, uploads)

    def run_at(self, entry: str, shapes: tuple[Shape, ...], addresses: Sequence[int]) -> list[Array] | None:
        """A call on row-major inputs at these aligned addresses, or None if kernels cannot read there.

        It is for one graph among several, and so keeps no large temporary afterwards.
        """
        plan = self.plan(entry, shapes)
        for loan, address, shape in zip(plan.uploads, addresses, shapes, strict=True):
            if loan:
                loan.address = address
            elif 0 not in shape:
                return None
        _alive = [lend_new(loan, (nbytes,), DTYPES["uint8"], nbytes) for loan, nbytes in plan.temporaries]
        return self._submit(plan, [])

    def _submit(self, plan: Plan, uploads: Sequence[HostBytes]) -> list[Array]:
        program, state = plan.program, self.state
        if state.unchecked or state.torn_by:
            state.settle()
        outputs, downloads = [], []
        for shape, dtype, nbytes, loan in plan.downloads:
            outputs.append(array := lend_new(loan, shape, dtype, nbytes) if loan else np.empty(shape, dtype))
            if nbytes and not loan:
                downloads.append(as_bytes(array))
        if program.faults:
            fault = np.zeros(1, np.int32)
            downloads.append(as_bytes(fault))
            state.unchecked = program
        try:
            if plan.is_fragile:
                with state.writing("a call"):
                    plan.submissions.run(uploads, downloads)
            else:
                plan.submissions.run(uploads, downloads)
        except PartlyRun:
            state.torn_by = "a call" if program.updates else ""
            raise
        if program.faults and fault[0]:
            state.settle()
            raise fault_error(program.faults, int(fault[0]), outputs)
        state.unchecked = None
        return outputs

    def copy_in(self, plan: Plan, inputs: Mapping[int, DeviceBuffer], nbytes: Sequence[int]) -> None:
        """Before `run`: the inputs that are on the device."""
        places = plan.program.inputs
        run_copies(
            self._device, [Copy(buffer, self.memory[places[i]], nbytes[i]) for i, buffer in inputs.items()]
        )

    def copy_out(self, plan: Plan, outputs: Mapping[int, DeviceBuffer]) -> None:
        """After `run`: the outputs that stay."""
        places, nbytes = plan.program.outputs, [count_bytes(dtype, shape) for shape, dtype in plan.outputs]
        run_copies(
            self._device, [Copy(self.memory[places[i]], buffer, nbytes[i]) for i, buffer in outputs.items()]
        )

    def read_weight(self, weight: Weight) -> Array:
        """Its current value, in the stored dtype. One that init consumed is read where it was loaded from."""
        self.state.settle()
        index = self._places.get(weight.name)
        if index is not None and index in self.memory:
            return self.memory.read(index, weight.dtype, weight.shape)
        return as_stored(self._arrays[weight.name], weight).copy()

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
                    self.memory.write(index, as_stored(self._arrays[weight.name], weight))

    def restart(self, changed: Mapping[str, Array]) -> None:
        """Start as if loaded with these weights. Init runs again, since it folds and packs some."""
        arrays = self._arrays | changed
        with self.state.writing("loading the weights"):
            self.state.unchecked = None
            self._arrays = arrays
            self._free_temporaries()
            self.memory.free_all()
            initialize(self.memory, self._device, self.kernels, self._manifest, self._variant, self._arrays)

    def _make_plan(self, entry: str, shapes: Sequence[Shape], residence: Residence) -> Plan:
        signature, program = self._signatures[entry], self._variant.programs[entry]
        symbols = bind_symbols(signature, shapes)
        check_launches(program.launches, symbols, self._device.info)
        outputs = tuple((tuple(evaluate(n, symbols) for n in s.shape), s.dtype) for s in signature.outputs)
        for spec, (shape, _) in zip(signature.outputs, outputs, strict=True):
            if min(shape, default=0) < 0:
                raise XpucError(f"the inputs are too small: {spec.name!r} would have shape {list(shape)}")

        input_bytes = [count_bytes(spec.dtype, shapes[i]) for i, spec in enumerate(signature.inputs)]
        output_bytes = [count_bytes(dtype, shape) for shape, dtype in outputs]
        uploads = list(zip(program.inputs, input_bytes, strict=True))
        downloads = list(zip(program.outputs, output_bytes, strict=True))
        arenas = self._arena_sizes(program, symbols, uploads + downloads)
        uploads, downloads = _without(uploads, residence.inputs), _without(downloads, residence.outputs)
        large = large_temporaries(program, arenas) if self._borrows else set()
        lent = large | lendable(program, arenas, uploads + downloads) if self._borrows else set()
        flag = [(self.memory.fault, FAULT_BYTES)] if program.faults and self.memory.fault is not None else []
        loans: dict[int, Loan] = {}

        def record() -> Submissions:
            try:
                self._make_room(arenas)
                loans.update((index, Loan(self.memory[index])) for index in lent)
                return self._record(program, symbols, uploads, downloads + flag, loans)
            except XpucError:
                self._free_temporaries()
                raise

        has_others = bool(self._plans)
        try:
            submissions = record()
        except XpucError:
            if not has_others:
                raise
            # The memory that it lacked may have been that of other shapes, or the room to grow in.
            submissions = record()
        uploaded = tuple(loans.get(index) for index, _ in uploads)
        downloaded = tuple(
            (shape, DTYPES[dtype], nbytes, loans.get(index))
            for (shape, dtype), (index, nbytes) in zip(
                _without(outputs, residence.outputs), downloads, strict=True
            )
        )
        temporaries = tuple((loans[index], arenas[index]) for index in large)
        is_fragile = submissions.is_split and any(each.source == each.state for each in program.updates)
        return Plan(
            program, symbols, outputs, uploaded, downloaded, temporaries, residence, submissions, is_fragile
        )

    def _record(
        self,
        program: Program,
        symbols: Mapping[str, int],
        uploads: _Transfers,
        downloads: _Transfers,
        loans: Mapping[int, Loan],
    ) -> Submissions:
        return Submissions(
            self._device,
            dispatches(program.launches, self.kernels, self.memory, symbols, self._device, loans),
            before=[
                *(Upload(self.memory[index], nbytes) for index, nbytes in uploads if index not in loans),
                *self.state.before(program),
            ],
            after=[
                *(Download(self.memory[index], nbytes) for index, nbytes in downloads if index not in loans),
                *self.state.after(program),
            ],
        )

    def _arena_sizes(
        self, program: Program, symbols: Mapping[str, int], transfers: _Transfers
    ) -> dict[int, int]:
        buffers = self._variant.buffers
        sizes = {index: evaluate(buffers[index].nbytes, symbols) for index in program.named_buffers()}
        copies = [(update.source, self.state.nbytes(update.state)) for update in program.updates]
        for index, nbytes in transfers + copies:
            if nbytes > max(sizes[index], 0):
                raise XpucError(f"the artifact is damaged: {nbytes} bytes do not fit buffer {index}")

        arenas = {index: nbytes for index, nbytes in sizes.items() if buffers[index].kind == "arena"}
        largest, limit = max(arenas.values(), default=0), self._device.info.max_allocation
        if largest > limit:
            name = describe_buffer(self._variant, self._manifest, max(arenas, key=arenas.__getitem__))
            problem = (
                f"{name} would take {format_bytes(largest)}, and the device allows {format_bytes(limit)}"
            )
            raise too_large(symbols, problem)
        return arenas

    def _make_room(self, arenas: Mapping[int, int]) -> None:
        if self.memory.holds(arenas):
            self._forget_plans(keep=RECORDINGS_KEPT - 1)
        else:
            # Recordings name the buffers that are about to be replaced.
            self._forget_plans(keep=0)
            self.memory.grow(arenas)

    def _free_temporaries(self) -> None:
        self._forget_plans(keep=0)
        for index, buffer in enumerate(self._variant.buffers):
            if buffer.kind == "arena":
                self.memory.free(index)

    def _forget_plans(self, keep: int) -> None:
        while len(self._plans) > keep:
            _, plan = self._plans.popitem(last=False)
            plan.submissions.close()


def _without(items: Sequence[_Item], places: Sequence[int]) -> list[_Item]:
    return [item for place, item in enumerate(items) if place not in places]


# Bringing the weights onto a device and running the init program, a piece at a time.
#
# Most weights are read once, by the launch that packs them. Uploading each just before that and freeing it
# just after keeps the device's peak near one copy of the model.

CHUNK_BYTES = 32 * 2**20
"""How much fresh memory a submission may need: enough to hide its fixed cost."""


def initialize(
    memory: Memory,
    device: Device,
    kernels: Sequence[DeviceKernel],
    manifest: Manifest,
    variant: Variant,
    arrays: Mapping[str, Array],
) -> None:
    """Give an empty `memory` the buffers that entry points name, filled, except for their arenas."""
    if memory.fault is not None:
        memory.allocate(memory.fault, FAULT_BYTES)
        memory.clear_fault()
    weights = {weight.name: weight for weight in manifest.weights}
    symbols = smallest_symbols(manifest.signatures)
    sizes = [evaluate_or_zero(buffer.nbytes, symbols) for buffer in variant.buffers]

    def bring(indices: set[int]) -> None:
        for index in sorted(index for index in indices if index not in memory):
            interrupts.allow()
            memory.allocate(index, sizes[index])
            buffer = variant.buffers[index]
            if buffer.kind == "weight":
                memory.write(index, as_stored(arrays[buffer.name], weights[buffer.name]))

    lasting = {index for index in variant.entry_buffers() if variant.buffers[index].kind != "arena"}
    check_launches(variant.init.launches, {}, device.info)
    chunks = list(_split(variant.init.launches, sizes))
    last_use = {index: chunk for chunk in chunks for launch in chunk for index in launch.buffers}
    for chunk in chunks:
        used = {index for launch in chunk for index in launch.buffers}
        bring(used)
        with closing(Submissions(device, dispatches(chunk, kernels, memory, {}, device))) as submissions:
            submissions.run()
        for index in used - lasting:
            if last_use[index] is chunk and index != memory.fault:
                memory.free(index)
    bring(lasting)

    if variant.init.faults and (code := memory.read_fault()):
        raise fault_error(variant.init.faults, code)


def _split(launches: Sequence[Launch], sizes: Sequence[int]) -> Iterator[list[Launch]]:
    chunk: list[Launch] = []
    seen: set[int] = set()
    total = 0
    for launch in launches:
        fresh = sum(sizes[index] for index in set(launch.buffers) - seen)
        if chunk and total + fresh > CHUNK_BYTES:
            yield chunk
            chunk, total = [], 0
        chunk.append(launch)
        seen.update(launch.buffers)
        total += fresh
    if chunk:
        yield chunk
