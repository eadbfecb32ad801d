"""Split each program into dispatches: private functions that become one kernel each."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.dialect import DOMAIN, PAIRED, POSITION, REDUCED, ROUTINE, SIZE, ValueAttributes
from xpuc.ir.expr import to_size
from xpuc.ir.functions import Function, programs
from xpuc.ir.generics import Generic
from xpuc.ir.host_ops import HOST_OPS, assignments, scopes_of, variable_of
from xpuc.ir.ops import copy_op, dependencies, erase_unused, producer
from xpuc.ir.origin import Refusal, refusal_error
from xpuc.ir.root_ops import ATTENTION, SCAN, SCATTER, SOLITARY, Scatter, is_plain_scan, scatter_of
from xpuc.ir.shapes import Shapes
from xpuc.ir.verifier import FUSED, GENERICS, RESOLVED_SHAPES, TENSORS_ONLY, UNFUSED, WELL_FORMED
from xpuc.ir.views import JOINS, VIEWS, Read, anywhere, make_copy, trace
from xpuc.passes.base import Pass
from xpuc.passes.fusion.groups import Group
from xpuc.passes.fusion.roots import find_roots

_MOST_ROOTS = 16
_MOST_BUFFERS = 48
_KNOWN = {*VIEWS, *JOINS, ATTENTION, SIZE, "tensor.empty", "tensor.extract", "tensor.from_elements"}


@dataclass(frozen=True)
class Fuse(Pass):
    """A root joins the last kernel that it depends on, where `groups` finds that it can.

    A dispatch records its loops in `xpuc.domain` and `xpuc.reduced`, and each root its `xpuc.position`.
    """

    name = "fuse"
    needs = (GENERICS, RESOLVED_SHAPES, UNFUSED, TENSORS_ONLY)
    ensures = (WELL_FORMED, FUSED)
    pairs_gemvs: bool = False
    """Whether two GEMVs whose results meet, as a gated MLP's do, share a kernel. That saves a barrier."""

    def apply(self, module: ir.Module) -> None:
        shapes = Shapes(module)
        found = programs(module)
        _refuse_unknown([op for program in found for op in program.operations], shapes)
        for program in found:
            _copy_destinations(program, shapes)
            _copy_results(program, shapes)
            _copy_host_operands(program, shapes)
            _Fusion(module, program, shapes, self.pairs_gemvs).run()
        for program in found:
            erase_unused(program.body)


def _refuse_unknown(ops: list[ir.Operation], shapes: Shapes) -> None:
    def is_known(op: ir.Operation) -> bool:
        if op.name == "linalg.generic":
            generic = shapes.generic(op)
            return all(
                _fills(generic, place, shapes) for place in range(generic.inputs, len(generic.operands))
            )
        if op.name == SCAN:
            return is_plain_scan(op)
        return op.name in (*_KNOWN, *SOLITARY, *HOST_OPS) or op.name.startswith(("arith.", "math."))

    if unknown := [Refusal.of(op) for op in ops if not is_known(op)]:
        raise refusal_error(unknown)


def _fills(generic: Generic, output: int, shapes: Shapes) -> bool:
    """Whether its parallel loops reach each element of an output exactly once."""
    axes = list(zip(generic.plain_loops(output), shapes.of(generic.operands[output]), strict=True))
    loops = sorted(loop for loop, _ in axes if loop is not None)
    return loops == generic.parallel and all(loop is not None or extent == 1 for loop, extent in axes)


def _copy_destinations(program: Function, shapes: Shapes) -> None:
    """A scatter writes into a copy, unless the original is expendable. Most of these copies fuse away."""
    expendable = _expendable_destinations(program)
    for scatter in [Scatter(op) for op in program.operations if op.name == SCATTER]:
        with ir.InsertionPoint(scatter.op), scatter.op.location:
            if scatter.destination not in expendable:
                scatter.op.operands[1] = make_copy(scatter.destination, shapes)
            elif not scatter.is_sole_user:
                scatter.op.operands[0] = make_copy(scatter.values, shapes)


def _expendable_destinations(program: Function) -> set[ir.Value]:
    """Destinations that nothing reads later: a scatter's result, or state or a variable that it renews.

    A scatter that combines gets a copy of state, so that a call that faults can be made again.
    """
    scopes = scopes_of(program.operations)
    unshared = {
        scatter.destination
        for scatter in (Scatter(op) for op in scopes if op.name == SCATTER)
        if scopes[scatter.op] == scopes.get(producer(scatter.destination), ()) and scatter.is_last_user()
    }
    found = set(filter(scatter_of, unshared))
    for op, place, variable in assignments(program.operations):
        value = op.operands[place]
        while (scatter := scatter_of(value)) and scatter.destination in unshared:
            value = scatter.destination
        if value in unshared and variable_of(value) == variable:
            found.add(value)
    for value, attributes in program.returns:
        while (scatter := scatter_of(value)) and scatter.destination in unshared and not scatter.combiner:
            value = scatter.destination
        if value in unshared and program.states.get(value, "") == attributes.state:
            found.add(value)
    return found


def _copy_results(program: Function, shapes: Shapes) -> None:
    """Each result needs a buffer of its own, even one that is a view. Most of these copies fuse away."""
    claimed = set()
    for place, (result, attributes) in enumerate(program.returns):
        if result not in claimed and _has_its_buffer(result, attributes, program):
            claimed.add(result)
        else:
            with program.end, result.location:
                program.terminator.operands[place] = make_copy(result, shapes)


def _copy_host_operands(program: Function, shapes: Shapes) -> None:
    """So does what the host reads or assigns, unless that is in the variable's buffer already."""
    for _, run in itertools.groupby(program.operations, lambda op: op.name):
        ops = [op for op in run if op.name in HOST_OPS]
        for op in ops:
            variables = {place: variable for _, place, variable in assignments([op])}
            for place, value in enumerate(op.operands):
                if variable_of(_written_into(value)) != variables.get(place, -1):
                    # Reads that stand together stay so.
                    with ir.InsertionPoint(op if variables else ops[0]), op.location:
                        op.operands[place] = make_copy(value, shapes)


def _written_into(value: ir.Value) -> ir.Value:
    while scatter := scatter_of(value):
        value = scatter.destination
    return value


def _has_its_buffer(result: ir.Value, attributes: ValueAttributes, program: Function) -> bool:
    """Whether it is a variable, or a scatter wrote it into a buffer that it can keep: no other state's."""
    if variable_of(result) is not None:
        return True
    base = _written_into(result)
    is_own = producer(base) is not None or program.states.get(base, "") == attributes.state
    return base != result and is_own and attributes.derived is None


class _Fusion:
    def __init__(self, module: ir.Module, program: Function, shapes: Shapes, pairs_gemvs: bool) -> None:
        self.module, self.program, self.shapes, self.pairs_gemvs = module, program, shapes, pairs_gemvs
        self.order = {op: place for place, op in enumerate(program.operations)}
        self.roots = dict.fromkeys(find_roots(program, shapes))
        self.cones = {root: self._cone(root) for root in self.roots}

    def _cone(self, root: ir.Operation) -> tuple[set[ir.Operation], set[ir.Value]]:
        """The ops computed on the spot for `root`, and the arguments and roots' results that they read."""
        ops, leaves, pending = {root}, set(), dependencies(root)
        while pending:
            value = pending.pop()
            op = producer(value)
            if op is None or op in self.roots:
                leaves.add(value)
            elif op not in ops:
                ops.add(op)
                pending += dependencies(op)
        return ops, leaves

    def run(self) -> None:
        steps = self._group()
        wanted = set(self.program.results)
        wanted |= {result for root in self.roots if root.name == ROUTINE for result in root.results}
        for step in steps:
            if isinstance(step, Group):
                wanted |= {leaf for leaf in self._leaves(step) if producer(leaf) not in step.positions}
            else:
                wanted.update(step.operands)
        values, numbers = {argument: argument for argument in self.program.arguments}, itertools.count()
        for step in steps:
            if isinstance(step, Group):
                name = f"{self.program.name}_{next(numbers)}"
                while name in self.shapes.functions:
                    name += "_"
                self._outline(step, name, wanted, values)
            else:
                step.move_before(self.program.terminator)
                values.update((result, result) for result in step.results)
                for place, operand in enumerate(step.operands):
                    step.operands[place] = values[operand]
        self.program.set_results(
            [values[each] for each in self.program.results], self.program.result_attributes
        )

    def _leaves(self, group: Group) -> set[ir.Value]:
        return {leaf for root in group.positions for leaf in self.cones[root][1]}

    def _group(self) -> list[Group | ir.Operation]:
        """The kernels and the host's ops, in their order. No root moves past one of those."""
        runs = itertools.groupby(self.roots, lambda op: op.name in HOST_OPS)
        return [step for is_host, ops in runs for step in (ops if is_host else self._group_stretch(ops))]

    def _group_stretch(self, roots: Iterable[ir.Operation]) -> list[Group]:
        groups: list[Group] = []
        home: dict[ir.Operation | None, int] = {}
        for root in roots:
            leaves = self.cones[root][1]
            last = max((home.get(producer(leaf), -1) for leaf in leaves), default=-1)
            if groups and self._unpacks_with(groups[-1], root):
                last = len(groups) - 1
            if self.pairs_gemvs and last > 0 and (pair := self._pair(groups[last - 1], groups[last], root)):
                groups[last - 1 : last + 1] = [pair]
                home = {each: number for number, group in enumerate(groups) for each in group.positions}
            elif (
                last >= 0
                and self._has_room(groups[last], leaves)
                and (joined := groups[last].joined_by(root))
            ):
                groups[last], home[root] = joined, last
            else:
                home[root] = len(groups)
                groups.append(Group.around(root, self.shapes, self.roots).start(root))
        return groups

    def _pair(self, first: Group, second: Group, root: ir.Operation) -> Group | None:
        """One group for both and `root`, if that reads both, and they are GEMVs of weights."""
        leaves = self.cones[root][1]
        if any(each.positions.keys().isdisjoint(map(producer, leaves)) for each in (first, second)):
            return None
        pair = first.paired_with(second)
        if pair and self._has_room(pair, leaves) and all(map(self._streams_weight, (first, second))):
            return pair.joined_by(root)
        return None

    def _streams_weight(self, gemv: Group) -> bool:
        right = next(iter(gemv.positions)).operands[1]
        reads = trace(
            [Read(right, anywhere(right, self.shapes))], lambda v: producer(v) in self.roots, self.shapes
        )
        return not any(
            op in self.roots
            if (op := producer(each.source))
            else self.program.takes[each.source].derived is None
            for each in reads
        )

    def _unpacks_with(self, group: Group, root: ir.Operation) -> bool:
        """Whether both read one scan, as the values and the indices of a running maximum do."""
        shared = self._leaves(group) & self.cones[root][1]
        return not group.reduced and any((op := producer(leaf)) and op.name == SCAN for leaf in shared)

    def _has_room(self, group: Group, leaves: set[ir.Value]) -> bool:
        return len(group.positions) < _MOST_ROOTS and len(self._leaves(group) | leaves) <= _MOST_BUFFERS

    def _outline(
        self, group: Group, name: str, wanted: set[ir.Value], values: dict[ir.Value, ir.Value]
    ) -> None:
        """Copy the group into a function and call that. `values` maps the program's old values to new."""
        dispatch = Function.create(self.module, name, private=True)
        ops = sorted(
            {op for root in group.positions for op in self.cones[root][0]}, key=self.order.__getitem__
        )
        copies: dict[ir.Value, ir.Value] = {}
        arguments, end = [], dispatch.end
        for op in ops:
            for value in dependencies(op):
                if value not in copies:
                    copies[value] = dispatch.add_argument(value.type, self.shapes.argument_for(value))
                    arguments.append(values[value])
            copy = copy_op(op, copies, end)
            if group.paired and op == group.paired:
                PAIRED.set(copy, True)
            if op in group.positions:
                POSITION.set(copy, tuple(map(to_size, group.positions[op])))

        results = [result for root in group.positions for result in root.results if result in wanted]
        dispatch.set_results([copies[result] for result in results], [ValueAttributes() for _ in results])
        DOMAIN.set(dispatch.op, tuple(map(to_size, group.extents)))
        REDUCED.set(dispatch.op, tuple(group.reduced))
        dispatch.commit()
        callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
        call = ir.Operation.create(
            "func.call", [each.type for each in results], arguments, callee, ip=self.program.end
        )
        values.update(zip(results, call.results, strict=True))
