"""Whether some roots can share a kernel, and where in its loops each one is computed.

A kernel has one domain: the loops of its first reduction, or of its first root if it has none. A root's
*position* gives its own loops in terms of the domain's. Roots may share a kernel if each one reads the others
only at their positions, for then no work-item needs what another computed.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from torch_mlir import ir

from xpuc.ir.dialect import RUNS
from xpuc.ir.expr import Index, product
from xpuc.ir.generics import Generic
from xpuc.ir.ops import producer
from xpuc.ir.root_ops import (
    ATTENTION,
    SOLITARY,
    domain_loops,
    extents_of,
    ordered_loops,
    result_index,
    root_reads,
)
from xpuc.ir.shapes import Shapes
from xpuc.ir.views import RESHAPES, reshape, trace


@dataclass
class Group:
    """The roots of one kernel, each with its position."""

    shapes: Shapes
    all_roots: Container[ir.Operation]
    extents: Index
    reduced: list[int]
    is_open: bool
    """Whether it is a plain reduction, which more reductions and results as large as its input may join."""
    positions: dict[ir.Operation, Index] = field(default_factory=dict)
    paired: ir.Operation | None = None
    """The second of a pair of GEMVs."""

    @staticmethod
    def around(lead: ir.Operation, shapes: Shapes, all_roots: Container[ir.Operation]) -> "Group":
        """An empty group with the domain of `lead`."""
        generic = _reduction(lead, shapes)
        reduced, is_open = (
            (generic.reduced, _is_plain(generic, shapes)) if generic else (ordered_loops(lead), False)
        )
        return Group(shapes, all_roots, extents_of(lead, shapes), reduced, is_open)

    def joined_by(self, root: ir.Operation) -> "Group | None":
        """This group with `root` in it, if it can take it."""
        lead = next(iter(self.positions)).name
        if root.name in (*SOLITARY, ATTENTION) or lead in SOLITARY:
            return None
        if self.reduced or not _reduction(root, self.shapes):
            return self if self.add(root) else None
        if lead == ATTENTION:
            return None
        wider = Group.around(root, self.shapes, self.all_roots)
        return wider if wider.is_open and all(map(wider.add, [*self.positions, root])) else None

    def paired_with(self, other: "Group") -> "Group | None":
        """A new group with the roots of both, if each is a GEMV and they have the same loops."""
        lead, *rest = roots = [*self.positions, *other.positions]
        reductions = sum(bool(_reduction(root, self.shapes)) for root in roots)
        first, second = (self.shapes.gemm(next(iter(each.positions))) for each in (self, other))
        if not (first and second and reductions == 2 and first.expert is None):
            return None
        is_batch = self.shapes.is_decoded(product(self.extents)) and self.shapes.has_few_rows(first)
        if not (self.is_open or is_batch):
            return None
        if (first.maps, self.extents, self.reduced) != (second.maps, other.extents, other.reduced):
            return None
        pair = Group.around(lead, self.shapes, self.all_roots).start(lead)
        pair.paired = second.op
        return pair if all(map(pair.add, rest)) else None

    def start(self, lead: ir.Operation) -> "Group":
        self.positions[lead] = domain_loops(self.extents)
        return self

    def add(self, root: ir.Operation) -> bool:
        for position in self._candidates(root):
            if self._reads_in_place(root, position):
                self.positions[root] = position
                return True
        return False

    def _candidates(self, root: ir.Operation) -> Iterator[Index]:
        """Positions that reach each of its elements exactly once."""
        extents, everything = extents_of(root, self.shapes), list(range(len(self.extents)))
        parallel = [dim for dim in everything if dim not in self.reduced]
        if generic := _reduction(root, self.shapes):
            rows = self._in_order(parallel, tuple(extents[loop] for loop in generic.parallel))
            steps = self._in_order(self.reduced, tuple(extents[loop] for loop in generic.reduced))
            is_welcome = (self.paired and root == self.paired) or (
                self.is_open and _is_plain(generic, self.shapes)
            )
            if is_welcome and rows is not None and steps is not None:
                loops = dict(zip(generic.parallel + generic.reduced, rows + steps, strict=True))
                yield tuple(loops[loop] for loop in range(generic.rank))
            return
        natural = [self._in_order(dims, extents) for dims in [parallel] + [everything] * self.is_open]
        yield from (position for position in (self._carried_to(root, {}), *natural) if position is not None)

    def _in_order(self, dims: list[int], extents: Index) -> Index | None:
        """The index in `extents` that counts through it as the domain's `dims` do, if they are as many."""
        own, loops = tuple(self.extents[dim] for dim in dims), domain_loops(self.extents)
        return (
            reshape(tuple(loops[dim] for dim in dims), own, extents)
            if product(own) == product(extents)
            else None
        )

    def _carried_to(self, op: ir.Operation, known: dict[ir.Value, Index | None]) -> Index | None:
        """The position that reshapes, transposes and elementwise ops carry from a member to `op`."""
        if op.name in RESHAPES:
            index = self._index_of(op.operands[0], known)
            return (
                None
                if index is None
                else reshape(index, self.shapes.of(op.operands[0]), self.shapes.of(op.result))
            )
        if op.name == "linalg.generic":
            generic = self.shapes.generic(op)
            count = product(self.shapes.extents(generic))
            for place, operand in enumerate(generic.operands[: generic.inputs]):
                one_to_one = self.shapes.count(operand) == count and self._covers(generic, place)
                if one_to_one and (index := self._index_of(operand, known)) is not None:
                    return generic.loops_at(place, index)
        return None

    def _covers(self, generic: Generic, place: int) -> bool:
        plain = generic.plain_loops(place)
        return all(loop in plain or extent == 1 for loop, extent in enumerate(self.shapes.extents(generic)))

    def _index_of(self, value: ir.Value, known: dict[ir.Value, Index | None]) -> Index | None:
        if value not in known:
            op = producer(value)
            if op is None:
                return None
            position = self.positions.get(op) if op in self.all_roots else self._carried_to(op, known)
            known[value] = None if position is None else result_index(value, position, self.shapes)
        return known[value]

    def _reads_in_place(self, root: ir.Operation, position: Index) -> bool:
        def is_root(value: ir.Value) -> bool:
            return producer(value) in self.all_roots

        for read in trace(root_reads(root, position, self.shapes), is_root, self.shapes):
            own = self.positions.get(producer(read.source))
            if own is not None and read.index != result_index(read.source, own, self.shapes):
                return False
        return True


def _reduction(root: ir.Operation, shapes: Shapes) -> Generic | None:
    generic = shapes.generic(root) if root.name == "linalg.generic" else None
    return generic if generic and generic.reduced else None


def _is_plain(generic: Generic, shapes: Shapes) -> bool:
    is_windowed = RUNS.is_on(generic.op) or any(map(generic.is_windowed, range(generic.inputs)))
    return not shapes.is_contraction(generic) and not is_windowed
