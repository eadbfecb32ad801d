"""Give every temporary a buffer, reusing those whose contents are dead, and place the barriers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.dialect import ALONGSIDE, BARRIER, BUFFERS, INTO, STOPS_AFTER_FAULT, VARIABLES, ValueAttributes
from xpuc.ir.dispatches import Dispatch, dispatches_of, layout_of
from xpuc.ir.expr import ZERO, Expr, maximum, to_size
from xpuc.ir.functions import INIT, Function, programs
from xpuc.ir.host_ops import Get, While, assignments, host_op, scopes_of, variable_of
from xpuc.ir.ops import element_bytes, producer
from xpuc.ir.shapes import Shapes
from xpuc.ir.verifier import FUSED, PLANNED, WELL_FORMED
from xpuc.passes.base import Pass


@dataclass(frozen=True)
class PlanMemory(Pass):
    """Calls run in waves with a barrier between them, and a buffer is free once its last reader's wave ends.

    A program lists its buffers' sizes in `xpuc.buffers`. Each input names its own in `xpuc.buffer`, and each
    call those of its results in `xpuc.into`. A name there is the buffer of the state that has the name.
    A variable keeps one buffer, which `xpuc.variables` names.
    """

    name = "plan-memory"
    needs = (FUSED,)
    ensures = (WELL_FORMED, PLANNED)
    on_host: bool = False
    """Whether inputs and results get buffers of their own, for which the caller's arrays can stand in."""

    def apply(self, module: ir.Module) -> None:
        shapes = Shapes(module)
        for program in programs(module):
            _plan(program, shapes, self.on_host)


class _Pool:
    def __init__(self) -> None:
        self.sizes: list[Expr] = []
        self.free: list[int] = []

    def add(self, nbytes: Expr) -> int:
        self.sizes.append(nbytes)
        return len(self.sizes) - 1

    def take(self, nbytes: Expr) -> int:
        """The smallest free buffer that is large enough, or else the largest, grown."""
        if not self.free:
            return self.add(nbytes)
        spare = {buffer: self.sizes[buffer].typical - nbytes.typical for buffer in self.free}
        best = min(spare, key=lambda buffer: (spare[buffer] < 0, abs(spare[buffer])))
        self.free.remove(best)
        self.grow(best, nbytes)
        return best

    def grow(self, buffer: int, nbytes: Expr) -> None:
        self.sizes[buffer] = maximum(self.sizes[buffer], nbytes)


def _waves(
    program: Function, calls: Mapping[ir.Operation, Dispatch], overwritten: Mapping[ir.Value, ir.Value]
) -> list[list[ir.Operation]]:
    """Runs of calls of which none writes what another reads, and each run of the host's ops.

    An assert writes the fault flag.
    """
    waves: list[list[ir.Operation]] = []
    read: set[ir.Value] = set()
    written: set[ir.Value] = set()
    may_fault = False
    for call in program.operations:
        if not waves or (call in calls) != (waves[-1][0] in calls):
            waves.append([])
            read, written, may_fault = set(), set(), False
        if (dispatch := calls.get(call)) is None:
            waves[-1].append(call)
            continue
        lost = [overwritten[result] for result in call.results if result in overwritten]
        awaits_flag = bool(lost) and may_fault and not dispatch.scatter
        if not written.isdisjoint(call.operands) or not read.isdisjoint(lost) or awaits_flag:
            waves.append([])
            read, written, may_fault = set(), set(), False
        waves[-1].append(call)
        read.update(call.operands)
        written.update(call.results)
        may_fault |= bool(dispatch.asserts)
    return waves


def _last_waves(waves: list[list[ir.Operation]]) -> dict[ir.Value, int]:
    """When each value is last read. A loop reads what was made before it until its end."""
    numbers = {op: number for number, wave in enumerate(waves) for op in wave}
    scopes = scopes_of(list(numbers))
    ends = {opener: numbers[op] for op, scope in scopes.items() for opener in scope}
    last: dict[ir.Value, int] = {}
    for op, scope in scopes.items():
        for value in op.operands:
            entered = scope[len(scopes.get(producer(value), ())) :]
            loops = [ends[opener] for opener in entered if isinstance(host_op(opener), While)]
            last[value] = max([last.get(value, 0), numbers[op], *loops])
    return last


def _count_alongside(wave: list[Dispatch]) -> None:
    contractions = [dispatch for dispatch in wave if dispatch.roles]
    counts = Counter(dispatch.extents for dispatch in contractions)
    for dispatch in contractions:
        if counts[dispatch.extents] > 1:
            ALONGSIDE.set(dispatch.function.op, counts[dispatch.extents])


def _plan(program: Function, shapes: Shapes, on_host: bool) -> None:
    def nbytes(tensor: ir.Value, attributes: ValueAttributes) -> Expr:
        return layout_of(tensor, attributes).count(shapes.of(tensor)) * element_bytes(tensor)

    pool, returned = _Pool(), set(program.results)
    live: dict[ir.Value, int] = {}
    states = program.states
    for argument, attributes in program.takes.items():
        if attributes.input is not None:
            live[argument] = attributes.buffer = pool.add(nbytes(argument, attributes))

    calls = dispatches_of(program, shapes)
    overwritten = _overwritten_values(program, calls)
    variables: dict[int, int] = {}
    for op, place, variable in assignments(program.operations):
        if variable not in variables:
            variables[variable] = pool.add(ZERO)
        pool.grow(variables[variable], nbytes(op.operands[place], ValueAttributes()))
    assigned = _assigned_in_place(program, calls, overwritten)
    # What init returns stays for good, so it gets a buffer of its exact size.
    apart = {value for value, each in program.returns if program.name == INIT or (on_host and not each.state)}
    for result in reversed(overwritten):
        if result in apart:
            apart.add(overwritten[result])
    kept = returned | set(live) if on_host else returned
    may_fault = any(dispatch.asserts for dispatch in calls.values())
    waves = _waves(program, calls, overwritten)
    last_wave = _last_waves(waves)
    for number, wave in enumerate(waves):
        launched = [op for op in wave if op in calls]
        live |= {op.result: variables[get.variable] for op in wave if isinstance(get := host_op(op), Get)}
        _count_alongside([calls[call] for call in launched])
        for call in launched:
            function = calls[call].function
            for result, attributes in zip(call.results, function.result_attributes, strict=True):
                if (old := overwritten.get(result)) in states:
                    states[result] = states[old]
                elif result in assigned:
                    live[result] = variables[assigned[result]]
                elif old is not None:
                    live[result] = live.pop(old)
                else:
                    live[result] = (pool.add if result in apart else pool.take)(nbytes(result, attributes))
            INTO.set(call, tuple(states.get(each) or live[each] for each in call.results))
            if may_fault and any(result in states for result in call.results):
                STOPS_AFTER_FAULT.set(function.op, True)
        if number and launched:
            BARRIER.set(wave[0], True)
        dead = [value for value in live if value not in kept and last_wave.get(value, 0) <= number]
        pool.free += [buffer for buffer in map(live.pop, dead) if buffer not in variables.values()]

    if variables:
        VARIABLES.set(program.op, tuple(variables.items()))
    BUFFERS.set(program.op, tuple(map(to_size, pool.sizes)))
    program.commit()


def _overwritten_values(
    program: Function, calls: Mapping[ir.Operation, Dispatch]
) -> dict[ir.Value, ir.Value]:
    """For each result that is written in place, the value that it overwrites: a destination, or state.

    State is written over only after the last assert and the last of the host's ops, so that a call that
    fails can leave it as it was.
    """
    found = {
        call.result: call.operands[dispatch.scatter.destination.arg_number]
        for call, dispatch in calls.items()
        if dispatch.scatter
    }
    order = {op: place for place, op in enumerate(program.operations)}
    last_read = {value: order[call] for call in calls for value in call.operands}
    last_assert = max((order[op] for op in order if op not in calls or calls[op].asserts), default=-1)
    states = {name: argument for argument, name in program.states.items()}
    for result, attributes in program.returns:
        if attributes.state not in states or result in found or (call := producer(result)) not in calls:
            continue
        old = states[attributes.state]
        is_late = last_assert < order[call] and last_read.get(old, 0) <= order[call]
        if is_late and _reads_only_what_it_replaces(call, calls[call], old, result):
            found[result] = old
    return found


def _assigned_in_place(
    program: Function, calls: Mapping[ir.Operation, Dispatch], overwritten: dict[ir.Value, ir.Value]
) -> dict[ir.Value, int]:
    """The results that go straight into their variables. Those that replace a value join `overwritten`."""
    order = {op: place for place, op in enumerate(program.operations)}
    last_read = {value: order[op] for op in order for value in op.operands}
    scopes = scopes_of(program.operations)
    values = {(scopes[op], variable_of(each)): each for op in order for each in op.results}
    found = {}
    for assign, place, variable in assignments(program.operations):
        result = assign.operands[place]
        if (call := producer(result)) not in calls or result in overwritten:
            continue
        if (old := values.get((scopes[assign], variable))) is not None and order[producer(old)] < order[
            assign
        ]:
            is_late = last_read.get(old, 0) <= order[call]
            if not (is_late and _reads_only_what_it_replaces(call, calls[call], old, result)):
                continue
            overwritten[result] = old
        found[result] = variable
    return found


def _reads_only_what_it_replaces(
    call: ir.Operation, dispatch: Dispatch, old: ir.Value, new: ir.Value
) -> bool:
    if old not in list(call.operands):
        return True
    # The sweep that writes such a result comes after the row's own results are stored.
    if any(map(dispatch.spans_reduction, dispatch.results)):
        return False
    place = dispatch.stores()[new.result_number].offset
    loads = [load for load in dispatch.loads() if call.operands[load.tensor.arg_number] == old]
    return all(load.offset == place for load in loads)
