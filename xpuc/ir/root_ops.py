"""The roots of a dispatch, which are the ops that a kernel is built around: what each writes and reads.

A root is a generic, a view, or one of the ops below. Its *position* gives its own loops in terms of the
kernel's loops, which are called the *domain*.
"""

from torch_mlir import ir

from xpuc.ir.dialect import ALGORITHM, BUTTERFLIES, CAUSAL, IN_ORDER, ROUTINE, RUN, SCALE
from xpuc.ir.element_types import FLOAT_CONVERSIONS
from xpuc.ir.expr import ZERO, Expr, Index, variable
from xpuc.ir.generics import COMBINERS
from xpuc.ir.ops import body_of, data_of, is_used, operations, producer
from xpuc.ir.shapes import FEW_ROWS, Shapes
from xpuc.ir.views import JOINS, VIEWS, Read, anywhere, generic_reads, reads

ATTENTION = "tm_tensor.attention"
SCATTER = "tensor.scatter"
SCAN = "tm_tensor.scan"
SOLITARY = (SCATTER, SCAN, BUTTERFLIES, ROUTINE)
"""Roots that share their kernel with no other."""


class Attention:
    """`softmax(query @ key.T * scale + bias) @ value`, in f32. Its loops are the axes of its result.

    The scores are no tensor, so nothing has to store or even count them. All operands have the same batch
    axes. A row in which every score is -inf gives zeros.
    """

    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.inputs: list[ir.Value] = list(op.operands)[:-1]
        self.query, self.key, self.value = self.factors = self.inputs[:3]
        self.bias = self.inputs[3] if self.inputs[3:] else None
        self.scale = SCALE.get(op, 1.0)
        self.is_causal = CAUSAL.is_on(op)
        """Whether a row sees only the keys up to its own number."""

    def has_few_rows(self, shapes: Shapes) -> bool:
        """As in decoding. A tile of rows would then be nearly empty."""
        return bool(shapes.of(self.query)[-2].interval[1] <= FEW_ROWS)


class Scatter:
    """Writes into its destination's own buffer. Its loops are the axes of `values`, the writes first.

    A write whose index is out of range is dropped. The others must all name different places, except along
    the first loop of a scatter that runs in order.
    """

    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.values, self.destination, self.indices = op.operands
        self.dims: list[int] = list(op.attributes["scatter_dims"])
        self.in_order = IN_ORDER.is_on(op)
        self.combiner = IN_ORDER.of(op) if IN_ORDER.get(op, "") in COMBINERS else None
        self._indexing = self.indices.type.rank - 1
        """How many of the loops move through `indices`."""

    @property
    def is_sole_user(self) -> bool:
        """Of its destination."""
        return len(list(self.destination.uses)) == 1

    def is_last_user(self) -> bool:
        """Whether all else that reads its destination serves only to compute its `values`."""
        readers = self._other_readers()
        if self.indices == self.destination or producer(self.indices) in readers:
            return False
        return all(op.results and op.name != SCATTER for op in readers)

    def accumulates(self, shapes: Shapes) -> bool:
        """Whether it computes with its destination's elements, as `+=` does, rather than only moves them."""
        return bool(self.combiner) or not all(_only_moves(op, shapes) for op in self._other_readers())

    def _other_readers(self) -> set[ir.Operation]:
        """The ops that depend on its destination, but not through its own result."""
        pending, found = [self.destination], set()
        while pending:
            for use in pending.pop().uses:
                user = use.owner.operation
                while user.parent != self.op.parent:
                    user = user.parent
                if user != self.op and user not in found:
                    found.add(user)
                    pending += user.results
        return found

    def indices_at(self, loops: Index) -> list[Index]:
        """Where `indices` has the place along each of `dims`."""
        return [(*loops[: self._indexing], Expr.of(column)) for column in range(len(self.dims))]

    def target(self, loops: Index, places: Index) -> Index:
        """The element that is written, given its place along each of `dims`."""
        given, whole = dict(zip(self.dims, places, strict=True)), iter(loops[self._indexing :])
        return tuple(given[dim] if dim in given else next(whole) for dim in range(self.destination.type.rank))


class Scan:
    """Each element combined with all those before it along `dim`. Its loops are the axes of its result."""

    def __init__(self, op: ir.Operation) -> None:
        self.op, self.source, self.result = op, op.operands[0], op.results[0]
        self.dim = data_of(op, "dimension", int)
        self.combiner: str = operations(body_of(op))[0].name


class Butterflies:
    """A stage of Stockham's transform, which makes the transforms in each row `RADIX` times as long.

    Tensors are `[row, part, element]`. The source's elements are `[k, q, j]` and the result's `[p, k, j]`, in
    which `p` and `q` are below `RADIX` and `j` below `run`. Its loops are the row, and `k` and `j` as one.

    The source is the first of `sources` that is not empty, since a call may have no need of earlier stages.
    `twiddles[:, q, i]` is the forward root of unity of `q * i` steps, in a circle of a row's length.
    """

    RADIX = 16

    def __init__(self, op: ir.Operation) -> None:
        self.op, self.run = op, RUN.of(op)
        self.twiddles, *self.sources, _ = op.operands


class Routine:
    """An algorithm of `codegen.schedules.routines`. Its one loop is the first axis of its results.

    Its last operands only give the results their shapes. It may work in any result, so all need a buffer.
    """

    def __init__(self, op: ir.Operation) -> None:
        self.name, self.options = ALGORITHM.of(op)
        self.results: list[ir.Value] = list(op.results)
        self.inputs: list[ir.Value] = list(op.operands)[: -len(self.results)]


def _only_moves(op: ir.Operation, shapes: Shapes) -> bool:
    if op.name != "linalg.generic":
        return op.name in VIEWS | JOINS
    generic = shapes.generic(op)
    step = producer(generic.yielded[0])
    while step is not None and step.name in FLOAT_CONVERSIONS:
        step = producer(step.operands[0])
    return len(generic.yielded) == 1 and (step is None or step.name == "tensor.extract")


def is_plain_scan(op: ir.Operation) -> bool:
    """Whether it is a scan that `Scan` describes."""
    if op.name != SCAN or not data_of(op, "inclusive", bool) or is_used(op.results[1]):
        return False
    return len(operations(body_of(op))) == 2 and Scan(op).combiner in COMBINERS


def ordered_loops(root: ir.Operation) -> list[int]:
    """The loop of a scan or a scatter that one work-item must run from its start to its end, if any."""
    if root.name == SCAN:
        return [Scan(root).dim]
    return [0] if IN_ORDER.is_on(root) else []


def scatter_of(value: ir.Value) -> Scatter | None:
    op = producer(value)
    return Scatter(op) if op is not None and op.name == SCATTER else None


def domain_loops(extents: Index) -> Index:
    return tuple(
        variable(f"d{dim}", 0, extent - 1) if extent != 0 else ZERO for dim, extent in enumerate(extents)
    )


def extents_of(root: ir.Operation, shapes: Shapes) -> Index:
    if root.name == "linalg.generic":
        return shapes.extents(shapes.generic(root))
    if root.name == BUTTERFLIES:
        rows, _, length = shapes.of(root.result)
        return rows, length // Butterflies.RADIX
    if root.name == ROUTINE:
        return shapes.of(root.results[0])[:1]
    return shapes.of(Scatter(root).values if root.name == SCATTER else root.results[0])


def result_index(result: ir.Value, position: Index, shapes: Shapes) -> Index:
    """The element of a root's result that it computes at `position`."""
    root = result.owner.operation
    if root.name == SCATTER:
        scatter, unknown = Scatter(root), anywhere(result, shapes)
        return scatter.target(position, tuple(unknown[dim] for dim in scatter.dims))
    if root.name in (BUTTERFLIES, ROUTINE):
        return anywhere(result, shapes)
    if root.name != "linalg.generic":
        return position
    generic = shapes.generic(root)
    return generic.index(generic.inputs + result.result_number, position)


def root_reads(root: ir.Operation, position: Index, shapes: Shapes) -> list[Read]:
    if root.name == "linalg.generic":
        return generic_reads(shapes.generic(root), position, shapes)
    if root.name == SCATTER:
        scatter = Scatter(root)
        return [
            Read(scatter.values, position),
            *(Read(scatter.indices, at) for at in scatter.indices_at(position)),
        ]
    if root.name == SCAN:
        return [Read(Scan(root).source, position)]
    if root.name in (ATTENTION, BUTTERFLIES, ROUTINE):
        return [Read(each, anywhere(each, shapes)) for each in list(root.operands)[: -len(root.results)]]
    return reads(root, position, shapes)
