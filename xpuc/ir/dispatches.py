"""A typed view of one dispatch, and of how its tensors lie in memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from torch_mlir import ir

from xpuc.ir.attention import ATTENTION, Attention
from xpuc.ir.expr import Expr, Index, ceil_div, from_size, linearize, maximum, product
from xpuc.ir.functions import Function, Notes
from xpuc.ir.generics import Generic, Roles, by_name
from xpuc.ir.groups import domain_loops, is_contraction, result_index, root_reads
from xpuc.ir.ops import data_of, element_bytes, element_of, is_tensor, producer, walk
from xpuc.ir.scatter import Scatter, scatter_of
from xpuc.ir.shapes import Shapes
from xpuc.ir.views import Read, confined_reach, trace

MATRIX_DEPTH = 16
"""The steps of the depth in one instruction of Intel's matrix unit, for fp16 and bf16."""


@dataclass(frozen=True)
class Layout:
    """The dimensions from outermost to innermost.

    With a `panel`, the outermost is cut into pieces of that many, and the place in the piece goes innermost.
    The last piece is padded with whatever memory held.

    A matrix unit wants two steps of the depth in a word. So the `paired` last dimensions count as one, padded
    to whole instructions, and each two of its elements lie side by side, inside the place in the panel.
    """

    order: tuple[int, ...]
    panel: int = 0
    paired: int = 0

    @staticmethod
    def of(tensor: ir.Value, notes: Notes) -> Layout:
        return Layout(**notes.get("xpuc.layout", {"order": tuple(range(tensor.type.rank))}))

    def notes(self) -> Notes:
        is_default = not self.panel and list(self.order) == sorted(self.order)
        paired = {"paired": self.paired} if self.paired else {}
        return {} if is_default else {"xpuc.layout": {"order": self.order, "panel": self.panel, **paired}}

    def _stored_shape(self, shape: Index) -> list[Expr]:
        extents = [shape[dim] for dim in self.order]
        if self.paired:
            pairs = ceil_div(product(extents[-self.paired :]), MATRIX_DEPTH) * (MATRIX_DEPTH // 2)
            extents[-self.paired :] = [pairs]
        if self.panel:
            extents = [ceil_div(extents[0], self.panel), *extents[1:], Expr.of(self.panel)]
        return extents + [Expr.of(2)] * bool(self.paired)

    def offset(self, index: Index, shape: Index) -> Expr:
        place = [index[dim] for dim in self.order]
        in_pair = []
        if self.paired:
            depth = linearize(place[-self.paired :], [shape[dim] for dim in self.order[-self.paired :]])
            place[-self.paired :], in_pair = [depth // 2], [depth % 2]
        if self.panel:
            place = [place[0] // self.panel, *place[1:], place[0] % self.panel]
        return linearize(place + in_pair, self._stored_shape(shape))

    def count(self, shape: Index) -> Expr:
        """Elements to allocate, so that an index which is confined to an empty dimension is safe to read."""
        return product(maximum(extent, confined_reach(extent)) for extent in self._stored_shape(shape))


@dataclass(frozen=True)
class Access:
    """An element of one of the dispatch's buffers, in terms of the domain's loops."""

    tensor: ir.Value
    index: Index
    offset: Expr


class Dispatch:
    def __init__(self, function: Function, shapes: Shapes) -> None:
        self.function, self.shapes = function, shapes
        self.arguments, self.results = function.arguments, function.results
        self.extents = tuple(from_size(size, shapes.symbols) for size in data_of(function.op, "xpuc.domain"))
        self.loops = domain_loops(self.extents)
        self.reduced: tuple[int, ...] = data_of(function.op, "xpuc.reduced")
        self.parallel = tuple(dim for dim in range(len(self.extents)) if dim not in self.reduced)

    @cached_property
    def roots(self) -> list[ir.Operation]:
        return [op for op in self.function.operations if "xpuc.position" in op.attributes]

    @cached_property
    def reductions(self) -> list[Generic]:
        generics = [self.shapes.generic(root) for root in self.roots if root.name == "linalg.generic"]
        return [generic for generic in generics if generic.reduced]

    @cached_property
    def asserts(self) -> list[ir.Operation]:
        return [op for op in walk(self.function.op) if op.name == "cf.assert"]

    @cached_property
    def scatter(self) -> Scatter | None:
        """A scatter has a dispatch to itself."""
        return scatter_of(self.results[0])

    @cached_property
    def attention(self) -> Attention | None:
        """It comes first in its dispatch, and the other roots are its epilogue."""
        return Attention(self.roots[0]) if self.roots[0].name == ATTENTION else None

    @property
    def stops_after_fault(self) -> bool:
        """Whether it does nothing once an assert has failed, because it writes over state."""
        return "xpuc.stops_after_fault" in self.function.op.attributes

    @property
    def alongside(self) -> int:
        """How many contractions of its size share the device at once, as a query's, key's and value's do."""
        return int(data_of(self.function.op, "xpuc.alongside", 1))

    @cached_property
    def roles(self) -> Roles | None:
        """Set if its one reduction is a contraction."""
        if self.reductions and is_contraction(self.reductions[0], self.shapes):
            return Roles.of(self.reductions[0], self.extents)
        return None

    @cached_property
    def matrix_element(self) -> str | None:
        """The type of a contraction's operands, if both are fp16 or both bf16."""
        if self.roles is None:
            return None
        left, right = map(element_of, self.reductions[0].operands[:2])
        return left if left == right and left in ("f16", "bf16") else None

    def layout(self, tensor: ir.Value) -> Layout:
        if producer(tensor) is None:
            return Layout.of(tensor, self.function.argument_notes[tensor.arg_number])
        return Layout.of(tensor, self.function.result_notes[self.results.index(tensor)])

    def offset(self, tensor: ir.Value, index: Index) -> Expr:
        return self.layout(tensor).offset(index, self.shapes.of(tensor))

    def nbytes(self, tensor: ir.Value) -> Expr:
        return self.layout(tensor).count(self.shapes.of(tensor)) * element_bytes(tensor)

    def position(self, root: ir.Operation, loops: Index) -> Index:
        names = {**self.shapes.symbols, **by_name(loops)}
        return tuple(from_size(size, names) for size in data_of(root, "xpuc.position"))

    def index_of(self, result: ir.Value, loops: Index) -> Index:
        """The element of a root's result that belongs to the step `loops` of the domain."""
        return result_index(result, self.position(result.owner.operation, loops), self.shapes)

    def spans_reduction(self, result: ir.Value) -> bool:
        """Whether it has an element for every step of the reduced loops too, as a softmax has."""
        index = self.index_of(result, self.loops)
        return any(at.depends_on(self.loops[dim]) for at in index for dim in self.reduced)

    def stores(self) -> list[Access]:
        return [self._access(result, self.index_of(result, self.loops)) for result in self.results]

    def reads_of(self, roots: Iterable[ir.Operation], loops: Index) -> list[Read]:
        return [read for root in roots for read in root_reads(root, self.position(root, loops), self.shapes)]

    def loads(self, wanted: list[Read] | None = None) -> list[Access]:
        """What it loads for `wanted`, or for all of its roots. The largest tensor comes first."""
        if wanted is None:
            wanted = self.reads_of(self.roots, self.loops)
        roots = set(self.roots)
        leaves = trace(wanted, lambda value: producer(value) in roots, self.shapes)
        found = [self._access(read.source, read.index) for read in leaves if _is_buffer(read.source)]
        return sorted(
            found, key=lambda access: (-self.shapes.count(access.tensor).typical, access.tensor.arg_number)
        )

    def operand_loads(self, place: int) -> list[Access]:
        """What it loads for an operand of its first reduction."""
        lead = self.reductions[0]
        return self.loads([Read(lead.operands[place], lead.index(place, self.position(lead.op, self.loops)))])

    def stride(self, offset: Expr, dim: int) -> int:
        """How far `offset` moves with a step of one loop.

        It is taken mid-domain, away from pads, and over two steps, since one may cross into another panel.
        """
        variables = [each for loop in self.loops for each in loop.variables]
        middle = {each: Expr.of(max(each.operands[1].typical, 0) // 2) for each in variables}
        first, second, third = (
            offset.substitute(
                middle | {each: middle[each] + step for each in self.loops[dim].variables}
            ).typical
            for step in range(3)
        )
        return min(filter(None, (abs(second - first), abs(third - second))), default=0)

    def _access(self, tensor: ir.Value, index: Index) -> Access:
        return Access(tensor, index, self.offset(tensor, index))


def _is_buffer(value: ir.Value) -> bool:
    return is_tensor(value) and producer(value) is None
