"""A very long reduction becomes many short ones and a reduction of their results."""

from dataclasses import dataclass
from typing import Annotated

from torch_mlir import ir
from torch_mlir.dialects import tensor

from xpuc.ir.dialect import RUNS
from xpuc.ir.expr import ZERO, Expr, Index, maximum, product
from xpuc.ir.functions import Function
from xpuc.ir.generics import Fold, Generic, make_generic
from xpuc.ir.ops import copy_op, create, to_attribute
from xpuc.ir.shapes import (
    LARGEST_INDEX,
    Shapes,
    declared_shape,
    make_accumulator,
    make_empty,
    split_sizes,
    tensor_type,
)
from xpuc.ir.verifier import GENERICS
from xpuc.ir.views import make_slice
from xpuc.passes.base import ProgramPass

_FEW_ROWS = 8


@dataclass(frozen=True)
class SplitReductions(ProgramPass):
    """One work-group sweeps a whole row, so a few long rows leave a device idle and trip its watchdog."""

    name = "split-reductions"
    needs = (GENERICS,)
    longest: int = 2**17
    """Rows up to this long stay whole, so that a softmax over a vocabulary is one kernel."""
    chunk: Annotated[int, range(2, 2**31)] = 2**13

    def rewrite(self, program: Function, shapes: Shapes) -> None:
        for generic in shapes.generics(program):
            if (
                generic.reduced
                and generic.fold
                and not RUNS.is_on(generic.op)
                and generic.expert is None
                and self._is_long(generic, shapes)
            ):
                with ir.InsertionPoint(generic.op), generic.op.location:
                    self._split(generic, generic.fold, shapes)

    def _is_long(self, generic: Generic, shapes: Shapes) -> bool:
        """A length that is only possibly long counts if it runs across the batch, or if the rows are few."""
        extents = shapes.extents(generic)
        rows, length = (product(extents[n] for n in loops) for loops in (generic.parallel, generic.reduced))
        # A contraction would lose its tiles, as the gradient of a small weight would for every batch.
        is_tiled = shapes.is_contraction(generic)
        cautious = (generic.reduced[0] == 0 and not is_tiled) or rows.interval[1] <= _FEW_ROWS
        expected = length.interval[1] if cautious else length.typical
        # Beyond this a contraction has many tiles, and its terms could not be counted.
        is_large = is_tiled and (rows * length).interval[1] > LARGEST_INDEX
        return expected > self.longest and rows != 0 and not is_large

    def _split(self, generic: Generic, fold: Fold, shapes: Shapes) -> None:
        """What the whole chunks leave joins their results as it is, so that no chunk needs a mask."""
        extents = shapes.extents(generic)
        rows = tuple(extents[loop] for loop in generic.parallel)
        length = product(extents[loop] for loop in generic.reduced)
        chunks = maximum(length - 1, 0) // self.chunk
        covered = chunks * self.chunk

        # Each part has terms of its own, because shared ones might be worth storing in fusion's eyes.
        head = _slice(_terms(generic, fold, shapes), rows, ZERO, covered)
        partials = _reduce_chunks(head, (*rows, chunks, Expr.of(self.chunk)), fold.combiner)
        tail = _slice(_terms(generic, fold, shapes), rows, covered, length - covered)
        joined = tensor_type((*rows, chunks + length - covered), fold.term.type)
        both = create("tensor.concat", joined, partials, tail, dim=to_attribute(len(rows))).result

        places = [
            ir.AffineConstantExpr.get(0)
            if loop is None
            else ir.AffineDimExpr.get(generic.parallel.index(loop))
            for loop in generic.plain_loops(generic.inputs)
        ]
        total = _reduce_last(both, generic.op.operands[generic.inputs], places, fold.combiner)
        generic.op.result.replace_all_uses_with(total)


def _terms(generic: Generic, fold: Fold, shapes: Shapes) -> ir.Value:
    """All that it combines, with an axis for each parallel loop and a last one for the reduced loops."""
    inputs = list(generic.op.operands)[: generic.inputs]

    def compute(*scalars: ir.Value) -> ir.Value:
        copies = dict(zip(generic.body.arguments, scalars, strict=True))
        for step in generic.steps:
            if generic.yielded[0] not in list(step.results):
                copy_op(step, copies, ir.InsertionPoint.current)
        return copies.get(fold.term, fold.term)

    extents, order = shapes.extents(generic), generic.parallel + generic.reduced
    shape = tuple(extents[loop] for loop in order)
    maps = [each.value for each in generic.op.attributes["indexing_maps"]][: generic.inputs]
    empty = make_empty(tensor_type(shape, fold.term.type), shape)
    terms = make_generic(inputs, empty, compute, [*maps, ir.AffineMap.get_permutation(order)])

    rows = len(generic.parallel)
    flat = declared_shape((*shape[:rows], product(shape[rows:])))
    groups = [*([dim] for dim in range(rows)), list(range(rows, len(shape)))]
    return tensor.collapse_shape(ir.RankedTensorType.get(flat, fold.term.type), terms, groups)


def _slice(terms: ir.Value, rows: Index, start: Expr, length: Expr) -> ir.Value:
    return make_slice(terms, (*[ZERO] * len(rows), start), (*rows, length))


def _reduce_chunks(terms: ir.Value, shape: Index, combiner: str) -> ir.Value:
    element, rows = terms.type.element_type, len(shape) - 2
    groups = [*([dim] for dim in range(rows)), [rows, rows + 1]]
    chunked = tensor.expand_shape(tensor_type(shape, element), terms, groups, *split_sizes(shape))
    start = make_accumulator(combiner, shape[:-1], element)
    return _reduce_last(chunked, start, [ir.AffineDimExpr.get(dim) for dim in range(rows + 1)], combiner)


def _reduce_last(terms: ir.Value, start: ir.Value, places: list[ir.AffineExpr], combiner: str) -> ir.Value:
    def combine(term: ir.Value, total: ir.Value) -> ir.Value:
        return create(combiner, total.type, total, term).result

    rank = terms.type.rank
    maps = [ir.AffineMap.get_identity(rank), ir.AffineMap.get(rank, 0, places)]
    return make_generic([terms], start, combine, maps, ["parallel"] * (rank - 1) + ["reduction"])
