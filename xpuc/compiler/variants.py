"""From a planned module to one target's variant: its kernels, buffers and launches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from torch_mlir import ir

from xpuc.compiler.codegen.cache import KernelCache, generate_with
from xpuc.compiler.codegen.generate import Generated, refusals_of
from xpuc.compiler.codegen.schedules.common.row_spans import RowSpan, row_spans
from xpuc.compiler.codegen.spirv.kernel import Binary
from xpuc.compiler.debug_info import DebugInfoWriter
from xpuc.compiler.instructions import InstructionWriter
from xpuc.compiler.probes import PROBE_SHAPE, KnownAnswerTest
from xpuc.compiler.splits import call_fits, either, with_buffers
from xpuc.compiler.steps import Step, steps_of
from xpuc.format.manifest import (
    MAIN,
    SPLITS,
    WEIGHT_PARTS,
    Buffer,
    Kernel,
    Launch,
    Probe,
    Program,
    Trial,
    Update,
    Variant,
    VariantFeature,
)
from xpuc.format.spirv import ENTRY
from xpuc.ir.dialect import BARRIER, BUFFERS, INTO, LARGER_CALLS, VARIABLES
from xpuc.ir.dispatches import Dispatch, dispatches_of
from xpuc.ir.expr import is_nonnegative, maximum, to_size
from xpuc.ir.functions import INIT, Function, programs
from xpuc.ir.ops import data_of, element_bytes, is_tensor
from xpuc.ir.origin import Refusal, origins_of, refusal_error
from xpuc.ir.requirements import SMALLER_PIECES, is_beyond_indices
from xpuc.ir.shapes import Shapes
from xpuc.runtime.execution.memory import FAULT_BYTES
from xpuc.support.progress import add_kernels
from xpuc.targets.profiles import Target

_MOST_TRIALS = 8


@dataclass(frozen=True)
class _Shared:
    """What dispatches have in common that read the same, apart from their names and locations."""

    steps: list[Step]
    telling: list[int]
    """The places of the ops whose origins name a launch."""
    has_asserts: bool


@dataclass
class VariantBuilder:
    target: Target
    cache: KernelCache
    dump: Callable[[str, str], None] | None = None
    """Told each kernel's name and its text in the `spirv` dialect."""
    tunable: bool = False
    reserves: Mapping[int, int] = field(default_factory=dict)
    """By a kernel's number, the registers that it is to leave free."""
    modules: dict[str, bytes] = field(default_factory=dict)
    _shared: dict[str, _Shared] = field(default_factory=dict)
    _described: list[Kernel] = field(default_factory=list)
    _trials: list[Trial] = field(default_factory=list)
    _buffers: list[Buffer] = field(default_factory=list)
    _named: dict[tuple[str, object], int] = field(default_factory=dict)
    _refusals: list[Refusal] = field(default_factory=list)
    _debug: DebugInfoWriter = field(default_factory=DebugInfoWriter)
    _prefix: str = ""
    """Put before the names of kernels, to tell a probe's from the model's."""

    def build(self, module: ir.Module, plan: Callable[[KnownAnswerTest], ir.Module]) -> Variant:
        """`plan` takes a known-answer test through the passes."""
        buffers, built = self._programs(module)
        self.modules |= self._debug.members(self.target.name)  # Before the probes add their launches.
        used = {binary.instruction.right for binary in self._binaries() if binary.instruction}
        tests = [
            test
            for each in self.target.matrices
            if each.right in used
            for test in KnownAnswerTest.all_of(each)
        ]
        probes = tuple(self._probe(test, plan(test)) for test in tests)
        if self._refusals:
            raise refusal_error(self._refusals, f"cannot be compiled for {self.target.name}")
        features: set[VariantFeature] = {each for binary in self._binaries() for each in binary.features}
        if any(buffer.part for buffer in buffers):
            features.add(WEIGHT_PARTS)
        if any(program.splits for program in built.values()):
            features.add(SPLITS)
        return Variant(
            self.target.name,
            self.target.flavour,
            self.target.family,
            features=tuple(sorted(features)),
            subgroup_size=self.target.subgroup_size if used else None,
            matrix=self.target.matrix if used else None,
            kernels=tuple(self._described),
            buffers=buffers,
            init=built.pop(INIT),
            programs=built,
            probes=probes,
            trials=tuple(self._trials),
        )

    def _binaries(self) -> list[Binary]:
        return [step.generated.binary for each in self._shared.values() for step in each.steps]

    def _programs(self, module: ir.Module, prefix: str = "") -> tuple[tuple[Buffer, ...], dict[str, Program]]:
        self._buffers, self._named, self._prefix = [], {}, prefix
        with module.context, ir.Location.unknown():
            shapes = Shapes(module)
            ordered = sorted(programs(module), key=lambda function: function.name != INIT)
            copies = {LARGER_CALLS.of(each.op)[0] for each in ordered if LARGER_CALLS.is_on(each.op)}
            built = {each.name: self._entry(each, shapes) for each in ordered if each.name not in copies}
        return tuple(self._buffers), built

    def _probe(self, test: KnownAnswerTest, module: ir.Module) -> Probe:
        buffers, built = self._programs(module, f"probe_{test.name}_")
        return Probe(test.dtype, *PROBE_SHAPE, buffers, built[INIT], built[MAIN])

    def _buffer(self, key: tuple[str, object], buffer: Buffer) -> int:
        if key not in self._named:
            self._named[key] = len(self._buffers)
            self._buffers.append(buffer)
        return self._named[key]

    def _entry(self, function: Function, shapes: Shapes) -> Program:
        program = self._program(function.name, function, shapes, [])
        if not LARGER_CALLS.is_on(function.op):
            return program
        copy = shapes.functions[LARGER_CALLS.of(function.op)[0]]
        larger = self._program(function.name, copy, shapes, list(program.faults))
        return either(call_fits(function, shapes, self.target.max_allocation), program, larger)

    def _program(self, entry: str, function: Function, shapes: Shapes, faults: list[str]) -> Program:
        """Its own `faults` follow those given."""
        places, variables = self._place(function, shapes)
        dispatches, writer = dispatches_of(function, shapes), InstructionWriter(places, variables, shapes)
        if oversized := [each for dispatch in dispatches.values() for each in self._oversized(dispatch)]:
            raise refusal_error(oversized, f"cannot be compiled for {self.target.name}", SMALLER_PIECES)
        barrier = False
        for call in function.operations:
            if (dispatch := dispatches.get(call)) is None:
                writer.add_host_op(call)
                continue
            barrier |= BARRIER.is_on(call)
            if all(shapes.count(result) == 0 for result in dispatch.results):
                continue
            buffers = [places[value] for value in (*call.operands, *call.results)]
            if shared := self._share(dispatch):
                first, *others = self._launches(function.name, dispatch, shared, buffers, faults)
                writer.add(replace(first, barrier=barrier), *others)
                self._debug.add_launches(entry, call, dispatch, shared.steps)
                barrier = shared.steps[-1].merges  # The next launch may write the same partial results.

        returns = function.returns
        updates = (
            Update(self._named["weight", each.state], places[value]) for value, each in returns if each.state
        )
        return with_buffers(
            Program(writer.finish(), updates=tuple(updates), faults=tuple(faults)),
            [(places[value], each) for value, each in function.takes.items() if each.input is not None],
            [(places[value], each) for value, each in returns if not each.state and each.derived is None],
        )

    def _place(self, function: Function, shapes: Shapes) -> tuple[dict[ir.Value, int], dict[int, int]]:
        """The variant's buffer for each of a program's values, and for each of its variables."""
        numbers = {
            result: number
            for call in function.calls
            for result, number in zip(call.results, INTO.of(call), strict=True)
        }
        derived = {
            numbers[value]: each.derived for value, each in function.returns if each.derived is not None
        }
        planned = []
        for number, nbytes in enumerate(BUFFERS.of(function.op)):
            if number in derived:
                planned.append(self._buffer(("derived", derived[number]), Buffer("derived", nbytes)))
            else:
                planned.append(self._buffer((function.name, number), Buffer("arena", nbytes)))

        places: dict[ir.Value, int] = {}
        for value, each in function.takes.items():
            if each.buffer is not None:
                places[value] = planned[each.buffer]
            elif each.derived is not None:
                places[value] = self._named["derived", each.derived]
            elif name := each.weight or each.state:
                nbytes = shapes.count(value).offset * element_bytes(value)
                held = Buffer("weight", nbytes, *(each.part or (name, None)))
                places[value] = self._buffer(("weight", name), held)
        for value, into in numbers.items():
            places[value] = self._named["weight", into] if isinstance(into, str) else planned[into]
        return places, {variable: planned[number] for variable, number in VARIABLES.get(function.op, ())}

    def _oversized(self, dispatch: Dispatch) -> list[Refusal]:
        """Its results that no call could allocate. The runtime checks those that depend on the call."""
        limit = self.target.max_allocation
        reason = f"its result cannot be split into allocations of {limit:,} bytes and 2**31 - 1 elements"
        return [
            Refusal.of(result.owner, reason)
            for result in dispatch.results
            if is_nonnegative(dispatch.nbytes(result) - limit - 1)
            or is_beyond_indices(dispatch.nbytes(result) // element_bytes(result))
        ]

    def _launches(
        self, program: str, dispatch: Dispatch, shared: _Shared, buffers: list[int], faults: list[str]
    ) -> Iterator[Launch]:
        ops, count = dispatch.function.operations, len(dispatch.arguments)
        origins = [origin for place in shared.telling for origin in origins_of(ops[place])]
        has_flag = shared.has_asserts or dispatch.stops_after_fault
        flag = [self._buffer(("fault", None), Buffer("fault", FAULT_BYTES))] if has_flag else []
        first_fault = [len(faults) + 1] * shared.has_asserts
        faults += map(_fault_message, dispatch.asserts if shared.has_asserts else ())
        for step in shared.steps:
            writes, partials = list(zip(buffers[count:], step.result_bytes, strict=True)), []
            if step.partials:
                room = Buffer("arena", to_size(maximum(step.partial_bytes, 16)))
                partials.append(self._buffer((program, step.partial_bytes), room))
                writes[:0] = [] if step.merges else [(partials[0], to_size(step.partial_bytes))]
            yield replace(
                step.launch,
                buffers=(*buffers[:count], *partials, *buffers[count:], *flag),
                # The runtime puts the first group of each slice last.
                scalars=(*step.generated.symbols, *first_fault, 0),
                operators=tuple(dict.fromkeys(origin.operator for origin in origins)),
                sources=tuple(dict.fromkeys(origin.site for origin in origins if origin.site)),
                writes=tuple(writes),
            )

    def _share(self, dispatch: Dispatch) -> _Shared | None:
        function = dispatch.function
        text = function.op.get_asm(use_local_scope=True, assume_verified=True).replace(
            f"@{function.name}(", "("
        )
        if text not in self._shared:
            if refusals := refusals_of(dispatch):
                self._refusals += refusals
                return None
            spans = row_spans(dispatch, self.target) or (None,)
            steps = [step for span in spans for step in self._generate(text, dispatch, span)]
            self._shared[text] = _Shared(steps, _telling_ops(dispatch), bool(dispatch.asserts))
        return self._shared[text]

    def _generate(self, text: str, dispatch: Dispatch, span: RowSpan | None) -> Iterator[Step]:
        generated = self.cache.generate(
            text, dispatch, self.target, span, self.reserves.get(len(self._described), 0)
        )
        for step in steps_of(dispatch, self.target, generated, span, len(self._described)):
            suffix = "_merge" * step.merges + (span.name.replace(" ", "_") if span else "")
            name = self._prefix + dispatch.function.name + suffix
            self._described.append(self._add_module(name, step.generated))
            if self.tunable and not self._prefix:
                self._add_trials(name, dispatch, step.generated, span)
            add_kernels()
            if self.dump:
                self.dump(name, step.generated.binary.text)
            yield step

    def _add_module(self, name: str, generated: Generated) -> Kernel:
        member, binary = f"{self.target.name}/{name}.spv", generated.binary
        self.modules[member] = binary.spirv
        subgroup_size = self.target.subgroup_size if binary.instruction else None
        return Kernel(
            member, ENTRY, binary.group_size, binary.local_memory, generated.schedule, subgroup_size
        )

    def _add_trials(self, name: str, dispatch: Dispatch, own: Generated, span: RowSpan | None) -> None:
        """For the first kernel with each problem: itself, and the most promising of the other tiles."""
        choice, described = own.choice, self._described[-1]
        if (
            choice is None
            or not choice.ranked[1:]
            or any(each.problem == choice.problem for each in self._trials)
        ):
            return
        for number, tile in enumerate(dict.fromkeys((choice.chosen, *choice.ranked[:_MOST_TRIALS]))):
            generated = generate_with(tile, dispatch, self.target, span) if number else own
            kernel = self._add_module(f"{name}_trial_{number}", generated) if number else described
            groups = (to_size(generated.binary.groups), 1, 1)
            self._trials.append(Trial(described.module, choice.problem, tile, kernel, groups))


def _telling_ops(dispatch: Dispatch) -> list[int]:
    """Equal fills are one op, with the first one's origin. So a fill counts only where it is all there is."""

    def is_fill(op: ir.Operation) -> bool:
        if op.name != "linalg.generic":
            return False
        generic = dispatch.shapes.generic(op)
        reads = (generic.reads(place) and is_tensor(each) for place, each in enumerate(generic.operands))
        return not any(reads) and all(step.name == "arith.constant" for step in generic.steps)

    ops = dispatch.function.operations
    places = [place for place, op in enumerate(ops) if op.name not in ("arith.constant", "tensor.empty")]
    return [place for place in places if not is_fill(ops[place])] or places


def _fault_message(op: ir.Operation) -> str:
    origin = Refusal.of(op).origin
    return f"{origin.operator}: {data_of(op, 'msg', str)}" + f" ({origin.site})" * bool(origin.site)
