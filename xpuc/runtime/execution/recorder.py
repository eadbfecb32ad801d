"""Recording the stretches of calls, making room for them, and keeping the recent ones."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xpuc.format.dtypes import DTYPES
from xpuc.format.manifest import Launch, Manifest, Program, Split, Variant
from xpuc.format.sizes import SizeValues, Symbols, evaluate
from xpuc.format.symbols import Shape, bind_symbols, too_large
from xpuc.runtime.drivers.protocol import (
    BorrowingKernel,
    Device,
    DeviceKernel,
    Download,
    Loan,
    Upload,
)
from xpuc.runtime.execution.footprint import Footprint
from xpuc.runtime.execution.interpreter import Blocks, Interpreter, Stretch
from xpuc.runtime.execution.loans import large_temporaries, lendable
from xpuc.runtime.execution.memory import FAULT_BYTES, Memory, describe_buffer
from xpuc.runtime.execution.parts import Transfer, transfers_of
from xpuc.runtime.execution.state import State
from xpuc.runtime.execution.submissions import Submissions, check_launches, dispatches
from xpuc.support import interrupts
from xpuc.support.errors import XpucError
from xpuc.support.wording import format_bytes

RECORDINGS_KEPT = 32
"""Of calls' first stretches, which depend only on the inputs' shapes."""
LATER_RECORDINGS_KEPT = 256
_MOST_HELD = 128 * 2**20
"""The bytes that the recordings of later stretches may hold: for their commands, and to stage downloads."""
_STEP_BYTES = 1024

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
    """The arenas that it names."""
    stretch: Stretch
    outputs: Outputs | None
    """Set if it is a call's last."""
    downloads: tuple[tuple[Shape, np.dtype[Any], int, Loan | None], ...]
    """For each read, or each output or part of one that goes to the host, with its bytes."""
    fetches_fault: bool
    writes_state: bool
    is_fragile: bool
    """True if it writes state in place before a call's last submission, so stopping leaves it half done."""
    loans: Mapping[int, Loan]
    temporaries: tuple[tuple[Loan, int], ...]
    """The large ones, with their bytes."""
    held_bytes: int
    """An estimate of the memory that the driver holds for it."""


class Plan(NamedTuple):
    """An entry point, ready for inputs of certain shapes."""

    entry: str
    program: Program
    split: Split
    """Where the inputs and the outputs lie."""
    residence: Residence
    uploads: tuple[Loan | None, ...]
    """For each input or part of one that comes from the host."""
    first: Recorded
    """The whole call, unless the program reads a scalar or has a long loop."""
    symbols: Symbols
    place: int | None
    """Where the program goes on after `first`, with those `symbols`."""


class Recorder:
    def __init__(
        self,
        device: Device,
        manifest: Manifest,
        variant: Variant,
        kernels: Sequence[DeviceKernel],
        memory: Memory,
        state: State,
    ) -> None:
        self._device, self._manifest, self._variant = device, manifest, variant
        self._kernels, self._memory, self._state = kernels, memory, state
        self._borrows = all(isinstance(each, BorrowingKernel) and each.borrows for each in kernels)
        self._interpreters = {
            entry: Interpreter(program.instructions, variant.buffers)
            for entry, program in variant.programs.items()
        }
        self._plans: OrderedDict[tuple[str, tuple[Shape, ...], Residence], Plan] = OrderedDict()
        self._later: OrderedDict[tuple[int, Stretch, Outputs | None, Residence], Recorded] = OrderedDict()

    def plan(self, entry: str, shapes: tuple[Shape, ...], residence: Residence = _ALL_ON_HOST) -> Plan:
        """The recorded call for these shapes, valid until another is asked for. Wrong shapes are refused."""
        key = (entry, shapes, residence)
        plan = self._plans.get(key)
        if plan is None:
            self._state.settle()
            try:
                with interrupts.held():
                    plan = self._plans[key] = self._make_plan(*key)
            except ZeroDivisionError as error:
                raise XpucError(f"a size in the model divides by zero for the shapes {shapes}") from error
        self._plans.move_to_end(key)
        return plan

    def go_on(self, plan: Plan, start: int, symbols: Symbols) -> tuple[Recorded, int | None]:
        """In the middle of a call: the stretch at `start`, and where the next is. It updates `symbols`."""
        stretch, place = self._interpreters[plan.entry].follow(start, symbols)
        outputs = self._outputs(plan.entry, symbols) if place is None else None
        key = (id(plan.split), stretch, outputs, plan.residence)  # A split is of one entry point.
        if recorded := self._later.get(key):
            self._later.move_to_end(key)
            return recorded, place
        with interrupts.held():
            recorded = self._record(plan.entry, plan.split, stretch, symbols, None, outputs, plan.residence)
            held = recorded.held_bytes + sum(each.held_bytes for each in self._later.values())
            while self._later and (held > _MOST_HELD or len(self._later) >= LATER_RECORDINGS_KEPT):
                _, oldest = self._later.popitem(last=False)
                oldest.submissions.close()
                held -= oldest.held_bytes
            self._later[key] = recorded
        return recorded, place

    def free_temporaries(self) -> None:
        self._forget(lambda _: True)
        for index, buffer in enumerate(self._variant.buffers):
            if buffer.kind == "arena":
                self._memory.free(index)

    def _make_plan(self, entry: str, shapes: Sequence[Shape], residence: Residence) -> Plan:
        signature, program = self._manifest.signatures[entry], self._variant.programs[entry]
        symbols: Symbols = bind_symbols(signature, shapes)
        split = program.split_at(symbols)
        inputs = list(transfers_of(signature.inputs, split.inputs, shapes, residence.inputs))
        stretch, place = self._interpreters[entry].follow(0, symbols)
        outputs = self._outputs(entry, symbols) if place is None else None
        record = partial(self._record, entry, split, stretch, symbols, inputs, outputs, residence)
        had_others = bool(self._plans or self._later)
        try:
            first = record()
        except XpucError:
            if not had_others or self._plans or self._later:
                raise
            # The memory that it lacked may have been that of other shapes, which is now free.
            first = record()
        while len(self._plans) >= RECORDINGS_KEPT:
            self._plans.popitem(last=False)[1].first.submissions.close()
        uploads = tuple(first.loans.get(each.buffer) for each in inputs if not each.stays)
        return Plan(entry, program, split, residence, uploads, first, symbols, place)

    def _outputs(self, entry: str, symbols: Symbols) -> Outputs:
        specs = self._manifest.signatures[entry].outputs
        outputs = tuple((tuple(evaluate(n, symbols) for n in spec.shape), spec.dtype) for spec in specs)
        for spec, (shape, _) in zip(specs, outputs, strict=True):
            if min(shape, default=0) < 0:
                raise XpucError(f"the inputs are too small: {spec.name!r} would have shape {list(shape)}")
        return outputs

    def _record(
        self,
        entry: str,
        split: Split,
        stretch: Stretch,
        symbols: Symbols,
        inputs: Sequence[Transfer] | None,
        outputs: Outputs | None,
        residence: Residence,
    ) -> Recorded:
        """A call's first stretch has the `inputs`, and its last the `outputs`.

        If the device fails, all temporaries are freed.
        """
        program, memory, state = self._variant.programs[entry], self._memory, self._state
        is_first, is_last, blocks = inputs is not None, outputs is not None, stretch.blocks()
        if outputs is None:
            results = [Transfer(read.buffer, (), read.dtype) for read in stretch.reads]
        else:
            specs, shapes = self._manifest.signatures[entry].outputs, [shape for shape, _ in outputs]
            results = list(transfers_of(specs, split.outputs, shapes, residence.outputs))
        ends = [(each.buffer, each.nbytes) for each in (*(inputs or ()), *results)]
        updates = [(each.source, state.nbytes(each.state)) for each in program.updates if is_last]
        footprint = self._footprint(program, blocks, ends + updates, symbols)
        arenas = footprint.arenas

        fetched = [each for each in results if not each.stays]
        uploads = [(each.buffer, each.nbytes) for each in inputs or () if not each.stays]
        downloads = [(each.buffer, each.nbytes) for each in fetched]
        large, lent = set[int](), set[int]()
        if self._borrows and is_first and is_last:
            large = large_temporaries(program, split, arenas) - footprint.unlendable
            lent = lendable(program, split, footprint.written, arenas, uploads + downloads)
            lent -= footprint.unlendable
        fetches_fault = bool(program.faults) and (is_last or bool(stretch.reads))
        flag = [(memory.fault, FAULT_BYTES)] if fetches_fault and memory.fault is not None else []
        try:
            self._make_room(arenas, keeps_contents=not is_first)
            loans = {index: Loan(memory[index]) for index in large | lent}
            work = (
                dispatches(steps, self._kernels, memory, own, self._device, loans) for steps, own in blocks
            )
            submissions = Submissions(
                self._device,
                chain.from_iterable(work),
                before=[
                    *(Upload(memory[index], nbytes) for index, nbytes in uploads if index not in loans),
                    *(state.before(program) if is_first else ()),
                ],
                after=[
                    *(Download(memory[i], nbytes) for i, nbytes in downloads + flag if i not in loans),
                    *(state.after(program) if is_last else ()),
                ],
            )
        except XpucError:
            self.free_temporaries()
            raise

        in_place = any(
            each.source == each.state for each in program.updates if each.state in footprint.written
        )
        return Recorded(
            submissions,
            frozenset(arenas),
            stretch,
            outputs,
            downloads=tuple(
                (each.shape, DTYPES[each.dtype], each.nbytes, loans.get(each.buffer)) for each in fetched
            ),
            fetches_fault=fetches_fault,
            writes_state=in_place or bool(updates),
            is_fragile=in_place and (submissions.is_split or not is_last),
            loans=loans,
            temporaries=tuple((loans[index], arenas[index]) for index in large),
            held_bytes=sum(n for _, n in downloads) + _STEP_BYTES * sum(len(steps) for steps, _ in blocks),
        )

    def _footprint(
        self, program: Program, blocks: Blocks, transfers: _Transfers, symbols: Symbols
    ) -> Footprint:
        """What the device cannot run or hold is refused."""
        footprint, info = Footprint(self._variant), self._device.info
        for steps, own in blocks:
            values = SizeValues(own)
            check_launches((step for step in steps if isinstance(step, Launch)), values, info)
            footprint.add(steps, values)
        footprint.need(transfers)
        for index, nbytes in transfers if program.is_straight else ():
            if nbytes > max(evaluate(self._variant.buffers[index].nbytes, symbols), 0):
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
        if lacking := self._memory.lacking(arenas):
            self._forget(lambda recorded: not recorded.buffers.isdisjoint(lacking))
            for index, nbytes in lacking.items():
                self._memory.grow(index, nbytes, keeps_contents=keeps_contents)

    def _forget(self, is_stale: Callable[[Recorded], bool]) -> None:
        """A recording must go before a buffer that it names."""
        for shapes in [key for key, plan in self._plans.items() if is_stale(plan.first)]:
            self._plans.pop(shapes).first.submissions.close()
        for stretch in [key for key, recorded in self._later.items() if is_stale(recorded)]:
            self._later.pop(stretch).submissions.close()
