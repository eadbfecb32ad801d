"""A typed view of `tensor.scatter`, which a kernel carries out in its destination's own buffer.

A write whose index is out of range is dropped. The others must all name different places.
"""

from torch_mlir import ir

from xpuc.ir.expr import Expr, Index
from xpuc.ir.functions import Function
from xpuc.ir.ops import producer

SCATTER = "tensor.scatter"


class Scatter:
    """Its loops are the axes of `values`: the writes, and then the axes that are written whole."""

    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.values, self.destination, self.indices = op.operands
        self.dims: list[int] = list(op.attributes["scatter_dims"])

    def indices_at(self, loops: Index) -> list[Index]:
        """Where `indices` has the place along each of `dims`."""
        return [(loops[0], Expr.of(column)) for column in range(len(self.dims))]

    def target(self, loops: Index, places: Index) -> Index:
        """The element that is written, given its place along each of `dims`."""
        given, whole = dict(zip(self.dims, places, strict=True)), iter(loops[1:])
        return tuple(given[dim] if dim in given else next(whole) for dim in range(self.destination.type.rank))


def scatter_of(value: ir.Value) -> Scatter | None:
    op = producer(value)
    return Scatter(op) if op is not None and op.name == SCATTER else None


def expendable_destinations(program: Function) -> set[ir.Value]:
    """Those that nothing else reads: an earlier scatter's result, or state on the way to its new value."""
    scatters = [Scatter(op) for op in program.operations if op.name == SCATTER]
    unshared = {each.destination for each in scatters if len(list(each.destination.uses)) == 1}
    found = set(filter(scatter_of, unshared))
    for value, notes in zip(program.results, program.result_notes, strict=True):
        while (scatter := scatter_of(value)) and scatter.destination in unshared:
            value = scatter.destination
        if value in unshared and program.states.get(value, "") == notes.get("xpuc.state"):
            found.add(value)
    return found
