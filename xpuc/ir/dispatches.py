"""A typed view of a dispatch: a private function of fused ops, which becomes one kernel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from torch_mlir import ir

from xpuc.ir.dialect import (
    ALONGSIDE,
    DOMAIN,
    PAIRED,
    POSITION,
    REDUCED,
    RUNS,
    STOPS_AFTER_FAULT,
    ValueAttributes,
)
from xpuc.ir.expansions import Expansion
from xpuc.ir.expr import Expr, Index, from_size, product
from xpuc.ir.functions import Function, callee_of
from xpuc.ir.generics import Generic, Roles, by_name
from xpuc.ir.layout import Layout
from xpuc.ir.ops import element_bytes, element_of, is_tensor, producer, walk
from xpuc.ir.root_ops import (
    ATTENTION,
    SCAN,
    Attention,
    Scan,
    Scatter,
    domain_loops,
    ordered_loops,
    result_index,
    root_reads,
    scatter_of,
)
from xpuc.ir.shapes import Shapes
from xpuc.ir.views import Read, trace


@dataclass(frozen=True)
class Access:
    """An element of one of the dispatch's buffers, in terms of the domain's loops."""

    tensor: ir.Value
    index: Index
    offset: Expr


class Dispatch:
    """Its *domain* is the kernel's loops. `root_ops` explains its roots and their positions."""

    def __init__(self, function: Function, shapes: Shapes) -> None:
        self.function, self.shapes = function, shapes
        self.arguments, self.results = function.arguments, function.results
        self.extents = tuple(from_size(size, shapes.symbols) for size in DOMAIN.of(function.op))
        self.loops = domain_loops(self.extents)
        self.reduced = REDUCED.of(function.op)
        self.parallel = tuple(dim for dim in range(len(self.extents)) if dim not in self.reduced)
        self.stops_after_fault = STOPS_AFTER_FAULT.is_on(function.op)
        self.alongside = ALONGSIDE.get(function.op, 1)

    @cached_property
    def roots(self) -> list[ir.Operation]:
        return [op for op in self.function.operations if POSITION.is_on(op)]

    @cached_property
    def reductions(self) -> list[Generic]:
        generics = [self.shapes.generic(root) for root in self.roots if root.name == "linalg.generic"]
        return [generic for generic in generics if generic.reduced]

    @cached_property
    def products(self) -> list[Generic]:
        """Its first reduction if that is a product, and after it the other of a pair of GEMVs."""
        paired = [each for each in self.reductions[1:] if PAIRED.is_on(each.op)]
        return [each for each in (*self.reductions[:1], *paired) if each.is_product]

    @cached_property
    def asserts(self) -> list[ir.Operation]:
        return [op for op in walk(self.function.op) if op.name == "cf.assert"]

    @cached_property
    def scatter(self) -> Scatter | None:
        """Its one root, if that is a scatter."""
        return scatter_of(self.results[0])

    @cached_property
    def scan(self) -> Scan | None:
        """Its one root, if that is a scan."""
        return Scan(self.roots[0]) if self.roots[0].name == SCAN else None

    @property
    def runs_in_order(self) -> bool:
        """Whether each step of its reduced loop writes something, which depends on the steps before it."""
        return bool(ordered_loops(self.roots[0]))

    @cached_property
    def runs(self) -> Generic | None:
        """Its one reduction, if that folds runs, whose bounds are data."""
        return next((each for each in self.reductions if RUNS.is_on(each.op)), None)

    @property
    def expert(self) -> int | None:
        """The loop over its GEMM's experts, if that has any."""
        return self.reductions[0].expert if self.reductions else None

    @property
    def steps(self) -> Expr:
        """Of the domain. Runs together pass once over the reduced loop, and a row meets one expert."""
        skipped = 0 if self.runs else self.expert
        return product(extent for dim, extent in enumerate(self.extents) if dim != skipped)

    @cached_property
    def attention(self) -> Attention | None:
        """Its first root, if that is an attention. The other roots are then its epilogue."""
        return Attention(self.roots[0]) if self.roots[0].name == ATTENTION else None

    @cached_property
    def roles(self) -> Roles | None:
        """The loops as a GEMM's, if its reduction is one that is worth tiling."""
        if self.reductions and self.shapes.is_contraction(self.reductions[0]):
            return Roles.of(self.reductions[0], self.extents)
        return None

    @cached_property
    def matrix_elements(self) -> tuple[str, ...]:
        """The types in which a matrix unit could take the right operand of its product or attention."""
        if self.attention:
            return _common_half(self.attention.factors)
        if not self.products:
            return ()
        (left, right), roles = self.expansions(self.products[0]), Roles.of(self.products[0], self.extents)
        codes = (
            (f"i{right.coding.word_bits}",)
            if right and roles.columns and (left or self.shapes.has_few_rows(self.products[0]))
            else ()
        )
        return codes + (_common_half(self.reductions[0].operands[:2]) if self.roles else ())

    def expansions(self, product: Generic) -> list[Expansion | None]:
        """The operands that are expansions, where K runs through their groups."""
        *windows, last = Roles.of(product, self.extents).depth or [product.reduced[0]]

        def grouped(place: int) -> Expansion | None:
            found = Expansion.behind(self._operand(product, place), self.shapes)
            if not found or not found.is_grouped_along(self.loops[last]):
                return None
            return None if windows and self.extents[last].content % found.coding.run else found

        return [grouped(0), grouped(1)]

    def layout(self, tensor: ir.Value) -> Layout:
        if producer(tensor) is None:
            return layout_of(tensor, self.function.argument_attributes[tensor.arg_number])
        return layout_of(tensor, self.function.result_attributes[self.results.index(tensor)])

    def offset(self, tensor: ir.Value, index: Index) -> Expr:
        return self.layout(tensor).offset(index, self.shapes.of(tensor))

    def nbytes(self, tensor: ir.Value) -> Expr:
        return self.layout(tensor).count(self.shapes.of(tensor)) * element_bytes(tensor)

    def position(self, root: ir.Operation, loops: Index) -> Index:
        names = {**self.shapes.symbols, **by_name(loops)}
        return tuple(from_size(size, names) for size in POSITION.of(root))

    def index_of(self, result: ir.Value, loops: Index) -> Index:
        """The element of a root's result that belongs to the step `loops` of the domain."""
        return result_index(result, self.position(result.owner.operation, loops), self.shapes)

    def spans_reduction(self, result: ir.Value) -> bool:
        """Whether `result` has an element for every step of the reduced loops too, as a softmax has."""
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

    def operand_loads(self, place: int, reduction: Generic | None = None) -> list[Access]:
        """What it loads for an operand of a reduction, by default its first."""
        return self.loads([self._operand(reduction or self.reductions[0], place)])

    def _operand(self, reduction: Generic, place: int) -> Read:
        return Read(
            reduction.operands[place], reduction.index(place, self.position(reduction.op, self.loops))
        )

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


def dispatches_of(program: Function, shapes: Shapes) -> dict[ir.Operation, Dispatch]:
    """The calls of a fused program, in order, each with the dispatch that it runs."""
    return {call: Dispatch(shapes.functions[callee_of(call)], shapes) for call in program.calls}


def layout_of(tensor: ir.Value, attributes: ValueAttributes) -> Layout:
    return attributes.layout or Layout(tuple(range(tensor.type.rank)))


def _is_buffer(value: ir.Value) -> bool:
    return is_tensor(value) and producer(value) is None


def _common_half(factors: Iterable[ir.Value]) -> tuple[str, ...]:
    elements = set(map(element_of, factors))
    return tuple(elements) if elements in ({"f16"}, {"bf16"}) else ()
