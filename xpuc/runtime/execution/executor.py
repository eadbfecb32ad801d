"""A variant on an open device. A call is one stretch or several, each recorded once and then replayed."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from xpuc.format import manifest
from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import DTYPES, Array, HostBytes, as_bytes, count_bytes
from xpuc.format.manifest import Kernel, Launch, Manifest, Program, Read, Variant, Weight
from xpuc.format.pipelines import Training
from xpuc.format.sizes import Symbols, evaluate, evaluate_or_zero, symbols_in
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
from xpuc.runtime.execution.footprint import Footprint
from xpuc.runtime.execution.interpreter import Interpreter, Stretch
from xpuc.runtime.execution.loans import large_temporaries, lend_input, lend_new, lendable
from xpuc.runtime.execution.memory import FAULT_BYTES, Memory, describe_buffer, fault_error
from xpuc.runtime.execution.state import State
from xpuc.runtime.execution.submissions import Submissions, check_launches, dispatches, run_copies
from xpuc.support import interrupts
from xpuc.support.errors import XpucError
from xpuc.support.wording import format_bytes

RECORDINGS_KEPT = 32
"""Of calls' first stretches, which depend only on the inputs' shapes."""
LATER_RECORDINGS_KEPT = 256
_MOST_HELD = 128 * 2**20
"""The bytes that the recordings of later stretches may hold: for their commands, and to stage downloads."""
_STEP_BYTES = 1024

_Item = TypeVar("_Item")
_Transfers: TypeAlias = list[tuple[int, int]]
"""The index of a buffer, and how many of its bytes."""
Outputs: TypeAlias = tuple[tuple[Shape, str], ...]
"""The shape and the dtype of each."""


class Residence(NamedTuple):
    """The numbers of the inputs that are on the device already, and of the outputs that stay there."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


_ALL_ON_HOST = Residence()


class Recorded(NamedTuple):
    """A stretch, ready to replay."""

    submissions: Submissions
    buffers: frozenset[int]
    reads: tuple[Read, ...]
    outputs: Outputs | None
    """Set if it is a call's last."""
    downloads: tuple[tuple[Shape, np.dtype[Any], int, Loan | None], ...]
    """For each read, or each output that goes to the host, with its bytes."""
    fetches_fault: bool
    writes_state: bool
    is_fragile: bool
    """True if it writes state in place before a call's last submission, so stopping leaves it half done."""
    loans: Mapping[int, Loan]
    temporaries: tuple[tuple[Loan, int], ...]
    """The large ones, with their bytes."""
    held_bytes: int


class Plan(NamedTuple):
    """An entry point, ready for inputs of certain shapes."""

    entry: str
    program: Program
    residence: Residence
    uploads: tuple[Loan | None, ...]
    """For each input that comes from the host."""
    first: Recorded
    """The whole call, unless the program reads a scalar or has a long loop."""
    symbols: Symbols
    place: int | None
    """Where the program goes on after `first`, with those `symbols`."""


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
        self._interpreters = {
            entry: Interpreter(program.instructions, variant.buffers)
            for entry, program in variant.programs.items()
        }
        self._plans: OrderedDict[tuple[str, tuple[Shape, ...], Residence], Plan] = OrderedDict()
        self._later: OrderedDict[tuple[str, Stretch, Outputs | None, Residence], Recorded] = OrderedDict()

        weights = {weight.name: weight for weight in artifact.manifest.weights}
        self._weights = {i: weights[b.name] for i, b in enumerate(variant.buffers) if b.kind == "weight"}
        self._places = {weight.name: index for index, weight in self._weights.items()}
        # What `reset` and `load_checkpoint` go back to must outlast an overwritten file.
        trains = Training.member in artifact.modules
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

    def run(
        self, plan: Plan, inputs: Sequence[Array], prepare: Callable[[Outputs], None] | None = None
    ) -> tuple[list[Array], Symbols]:
        """Make one call. It takes the inputs that are on the host, and returns the outputs that go there.

        `prepare` learns the shapes of all outputs before the last stretch, and so before state is updated.
        """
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
                for read, array in zip(recorded.reads, arrays, strict=True):
                    symbols[read.symbol] = float(array) if "float" in read.dtype else int(array)
                stretch, place = self._interpreters[plan.entry].follow(place, symbols)
                recorded, uploads = self._later_stretch(plan, stretch, symbols, is_last=place is None), ()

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

    def copy_in(self, plan: Plan, inputs: Mapping[int, DeviceBuffer], nbytes: Sequence[int]) -> None:
        """Before `run`: the inputs that are on the device."""
        places = plan.program.inputs
        run_copies(
            self._device, [Copy(buffer, self.memory[places[i]], nbytes[i]) for i, buffer in inputs.items()]
        )

    def copy_out(self, plan: Plan, outputs: Mapping[int, tuple[DeviceBuffer, int]]) -> None:
        """After `run`: the outputs that stay, each with its bytes."""
        places = plan.program.outputs
        run_copies(self._device, [Copy(self.memory[places[i]], *each) for i, each in outputs.items()])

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
        symbols: Symbols = bind_symbols(signature, shapes)
        input_bytes = [count_bytes(spec.dtype, shapes[i]) for i, spec in enumerate(signature.inputs)]
        inputs = list(zip(program.inputs, input_bytes, strict=True))
        stretch, place = self._interpreters[entry].follow(0, symbols)
        outputs = self._outputs(entry, symbols) if place is None else None
        first = self._record(entry, stretch, symbols, inputs, outputs, residence)
        while len(self._plans) >= RECORDINGS_KEPT:
            self._plans.popitem(last=False)[1].first.submissions.close()
        uploads = tuple(first.loans.get(index) for index in _without(program.inputs, residence.inputs))
        return Plan(entry, program, residence, uploads, first, symbols, place)

    def _later_stretch(self, plan: Plan, stretch: Stretch, symbols: Symbols, *, is_last: bool) -> Recorded:
        outputs = self._outputs(plan.entry, symbols) if is_last else None
        key = (plan.entry, stretch, outputs, plan.residence)
        if recorded := self._later.get(key):
            self._later.move_to_end(key)
            return recorded
        with interrupts.held():
            recorded = self._record(plan.entry, stretch, symbols, None, outputs, plan.residence)
            held = recorded.held_bytes + sum(each.held_bytes for each in self._later.values())
            while self._later and (held > _MOST_HELD or len(self._later) >= LATER_RECORDINGS_KEPT):
                _, oldest = self._later.popitem(last=False)
                oldest.submissions.close()
                held -= oldest.held_bytes
            self._later[key] = recorded
        return recorded

    def _outputs(self, entry: str, symbols: Symbols) -> Outputs:
        specs = self._signatures[entry].outputs
        outputs = tuple((tuple(evaluate(n, symbols) for n in spec.shape), spec.dtype) for spec in specs)
        for spec, (shape, _) in zip(specs, outputs, strict=True):
            if min(shape, default=0) < 0:
                raise XpucError(f"the inputs are too small: {spec.name!r} would have shape {list(shape)}")
        return outputs

    def _record(
        self,
        entry: str,
        stretch: Stretch,
        symbols: Symbols,
        inputs: _Transfers | None,
        outputs: Outputs | None,
        residence: Residence,
    ) -> Recorded:
        """A call's first stretch has the `inputs`, and its last the `outputs`."""
        program, memory, state = self._variant.programs[entry], self.memory, self.state
        is_first, is_last = inputs is not None, outputs is not None
        updates = program.updates if is_last else ()
        sources = program.outputs if is_last else [read.buffer for read in stretch.reads]
        arrays = [((), read.dtype) for read in stretch.reads] if outputs is None else list(outputs)
        results = [(i, count_bytes(dtype, shape)) for i, (shape, dtype) in zip(sources, arrays, strict=True)]
        transfers = [
            *(inputs or ()),
            *results,
            *((each.source, state.nbytes(each.state)) for each in updates),
        ]
        blocks = list(stretch.blocks())
        footprint = self._footprint(entry, blocks, transfers, symbols)
        arenas = footprint.arenas

        staying = residence.outputs if is_last else ()
        uploads, downloads = _without(inputs or (), residence.inputs), _without(results, staying)
        large, lent = set[int](), set[int]()
        if self._borrows and is_first and is_last:
            large = large_temporaries(program, arenas) - footprint.unlendable
            lent = large | lendable(program, footprint.written, arenas, uploads + downloads)
        fetches_fault = bool(program.faults) and (is_last or bool(stretch.reads))
        flag = [(memory.fault, FAULT_BYTES)] if fetches_fault and memory.fault is not None else []

        def record() -> tuple[Submissions, dict[int, Loan]]:
            try:
                self._make_room(arenas, keeps_contents=not is_first)
                loans = {index: Loan(memory[index]) for index in lent - footprint.unlendable}
                work = (
                    command
                    for steps, values in blocks
                    for command in dispatches(steps, self.kernels, memory, values, self._device, loans)
                )
                before = [Upload(memory[index], nbytes) for index, nbytes in uploads if index not in loans]
                after = [Download(memory[i], nbytes) for i, nbytes in downloads + flag if i not in loans]
                backups = state.before(program) if is_first else ()
                commits = state.after(program) if is_last else ()
                return Submissions(self._device, work, [*before, *backups], [*after, *commits]), loans
            except XpucError:
                self._free_temporaries()
                raise

        has_others = bool(self._plans or self._later)
        try:
            submissions, loans = record()
        except XpucError:
            if not (has_others and is_first):
                raise
            # The memory that it lacked may have been that of other shapes, or the room to grow in.
            submissions, loans = record()
        in_place = any(each.source == each.state in footprint.written for each in program.updates)
        return Recorded(
            submissions,
            frozenset(arenas),
            stretch.reads,
            outputs,
            downloads=tuple(
                (shape, DTYPES[dtype], nbytes, loans.get(index))
                for (shape, dtype), (index, nbytes) in zip(_without(arrays, staying), downloads, strict=True)
            ),
            fetches_fault=fetches_fault,
            writes_state=in_place or bool(updates),
            is_fragile=in_place and (submissions.is_split or not is_last),
            loans=loans,
            temporaries=tuple((loans[index], arenas[index]) for index in large),
            held_bytes=sum(n for _, n in downloads) + _STEP_BYTES * sum(len(steps) for steps, _ in blocks),
        )

    def _footprint(
        self,
        entry: str,
        blocks: Iterable[tuple[Sequence[Launch | manifest.Copy], Symbols]],
        transfers: _Transfers,
        symbols: Symbols,
    ) -> Footprint:
        """What the device cannot run or hold is refused."""
        footprint, info = Footprint(self._variant), self._device.info
        for steps, values in blocks:
            check_launches((step for step in steps if isinstance(step, Launch)), values, info)
            for step in steps:
                footprint.add(step, values)
        footprint.need(transfers)

        given = {symbol.name for symbol in self._signatures[entry].symbols}
        for index, nbytes in transfers:
            room = self._variant.buffers[index].nbytes
            if symbols_in(room) <= given and nbytes > max(evaluate(room, symbols), 0):
                raise XpucError(f"the artifact is damaged: {nbytes} bytes do not fit buffer {index}")

        arenas = footprint.arenas
        largest, limit = max(arenas.values(), default=0), info.max_allocation
        if largest > limit:
            name = describe_buffer(self._variant, self._manifest, max(arenas, key=arenas.__getitem__))
            problem = (
                f"{name} would take {format_bytes(largest)}, and the device allows {format_bytes(limit)}"
            )
            raise too_large(symbols, problem)
        return footprint

    def _make_room(self, arenas: Mapping[int, int], *, keeps_contents: bool) -> None:
        if lacking := self.memory.lacking(arenas):
            self._forget(lambda recorded: not recorded.buffers.isdisjoint(lacking))
            for index, nbytes in lacking.items():
                self.memory.grow(index, nbytes, keeps_contents=keeps_contents)

    def _free_temporaries(self) -> None:
        self._forget(lambda _: True)
        for index, buffer in enumerate(self._variant.buffers):
            if buffer.kind == "arena":
                self.memory.free(index)

    def _forget(self, is_stale: Callable[[Recorded], bool]) -> None:
        """A recording must go before a buffer that it names."""
        for shapes in [key for key, plan in self._plans.items() if is_stale(plan.first)]:
            self._plans.pop(shapes).first.submissions.close()
        for stretch in [key for key, recorded in self._later.items() if is_stale(recorded)]:
            self._later.pop(stretch).submissions.close()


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
