"""Give every temporary a buffer, reusing those whose contents are dead, and place the barriers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.dialect import ALONGSIDE, BARRIER, BUFFERS, INTO, STOPS_AFTER_FAULT, ValueAttributes
from xpuc.ir.dispatches import Dispatch, dispatches_of, layout_of
from xpuc.ir.expr import Expr, maximum, to_size
from xpuc.ir.functions import INIT, Function, programs
from xpuc.ir.ops import element_bytes
from xpuc.ir.shapes import Shapes
from xpuc.ir.verifier import FUSED, PLANNED, WELL_FORMED
from xpuc.passes.base import Pass


@dataclass(frozen=True)
class PlanMemory(Pass):
    """Calls run in waves with a barrier between them, and a buffer is free once its last reader's wave ends.

    A program lists its buffers' sizes in `xpuc.buffers`. Each input names its own in `xpuc.buffer`, and each
    call those of its results in `xpuc.into`. A name there is the buffer of the state that has the name.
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
        self.sizes[best] = maximum(self.sizes[best], nbytes)
        return best


def _waves(
    calls: Mapping[ir.Operation, Dispatch], overwritten: Mapping[ir.Value, ir.Value]
) -> list[list[ir.Operation]]:
    """Runs of calls of which none writes what another reads. An assert writes the fault flag."""
    waves: list[list[ir.Operation]] = []
    read: set[ir.Value] = set()
    written: set[ir.Value] = set()
    may_fault = False
    for call, dispatch in calls.items():
        lost = [overwritten[result] for result in call.results if result in overwritten]
        awaits_flag = bool(lost) and may_fault and not dispatch.scatter
        if not waves or not written.isdisjoint(call.operands) or not read.isdisjoint(lost) or awaits_flag:
            waves.append([])
            read, written, may_fault = set(), set(), False
        waves[-1].append(call)
        read.update(call.operands)
        written.update(call.results)
        may_fault |= bool(dispatch.asserts)
    return waves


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
    # What init returns stays for good, so it gets a buffer of its exact size.
    apart = {value for value, each in program.returns if program.name == INIT or (on_host and not each.state)}
    for result in reversed(overwritten):
        if result in apart:
            apart.add(overwritten[result])
    kept = returned | set(live) if on_host else returned
    may_fault = any(dispatch.asserts for dispatch in calls.values())
    waves = _waves(calls, overwritten)
    last_wave = {
        value: number for number, wave in enumerate(waves) for call in wave for value in call.operands
    }
    for number, wave in enumerate(waves):
        _count_alongside([calls[call] for call in wave])
        for call in wave:
            function = calls[call].function
            for result, attributes in zip(call.results, function.result_attributes, strict=True):
                if (old := overwritten.get(result)) in states:
                    states[result] = states[old]
                elif old is not None:
                    live[result] = live.pop(old)
                else:
                    live[result] = (pool.add if result in apart else pool.take)(nbytes(result, attributes))
            INTO.set(call, tuple(states.get(each) or live[each] for each in call.results))
            if may_fault and any(result in states for result in call.results):
                STOPS_AFTER_FAULT.set(function.op, True)
        if number:
            BARRIER.set(wave[0], True)
        dead = [value for value in live if value not in kept and last_wave.get(value, 0) <= number]
        pool.free += [live.pop(value) for value in dead]

    BUFFERS.set(program.op, tuple(map(to_size, pool.sizes)))
    program.commit()


def _overwritten_values(
    program: Function, calls: Mapping[ir.Operation, Dispatch]
) -> dict[ir.Value, ir.Value]:
    """For each result that is written in place, the value that it overwrites: a destination, or state.

    State is written over only after the last assert, so that a call that faults can leave it as it was.
    """
    found = {
        call.result: call.operands[dispatch.scatter.destination.arg_number]
        for call, dispatch in calls.items()
        if dispatch.scatter
    }
    order = {call: place for place, call in enumerate(calls)}
    last_read = {value: order[call] for call in calls for value in call.operands}
    last_assert = max((order[call] for call, dispatch in calls.items() if dispatch.asserts), default=-1)
    states = {name: argument for argument, name in program.states.items()}
    for result, attributes in program.returns:
        if attributes.state not in states or result in found:
            continue
        call, old = result.owner.operation, states[attributes.state]
        is_late = last_assert < order[call] and last_read.get(old, 0) <= order[call]
        if is_late and _reads_only_what_it_replaces(call, calls[call], old, result):
            found[result] = old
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
