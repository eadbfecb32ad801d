"""Split-K: a GEMM with a long K and a small result becomes a batch of shorter ones, which are added."""

import math
from dataclasses import dataclass
from functools import reduce

from torch_mlir import ir

from xpuc.ir.expr import Expr
from xpuc.ir.functions import Function
from xpuc.ir.generics import Generic, Roles, make_generic
from xpuc.ir.ops import copy_op, create, element_of
from xpuc.ir.shapes import Shapes, make_accumulator, make_empty
from xpuc.ir.verifier import GENERICS, RESOLVED_SHAPES, TENSORS_ONLY, UNFUSED
from xpuc.ir.views import make_cut
from xpuc.passes.base import ProgramPass

_TILE = 96
"""The side of the smallest tile with which a matrix unit, rather than the cache, sets the pace."""
_SMALLEST_SIDE = 64
_MOST_PIECES = 8
_ALIGNMENT = 16


@dataclass(frozen=True)
class SplitK(ProgramPass):
    """To fill a large GPU otherwise takes small tiles, which read the operands many times over.

    The sum of the pieces is elementwise, so it fuses into what follows, which is often a layer norm.
    """

    name = "split-k"
    needs = (GENERICS, RESOLVED_SHAPES, UNFUSED, TENSORS_ONLY)
    compute_units: int = 128
    shortest: int = 768
    """The least K of a piece."""

    def rewrite(self, program: Function, shapes: Shapes) -> None:
        for generic in shapes.generics(program):
            if _is_half_matmul(generic, shapes) and (pieces := self._pieces(generic, shapes)) > 1:
                with ir.InsertionPoint(generic.op), generic.op.location:
                    partials = _partial_gemms(generic, pieces, shapes)
                    total = _add_pieces(partials, generic.op.operands[2], shapes)
                generic.op.result.replace_all_uses_with(total)

    def _pieces(self, generic: Generic, shapes: Shapes) -> int:
        extents = shapes.extents(generic)
        roles = Roles.of(generic, extents)
        batch, rows, columns, depth = (
            math.prod(extents[loop].offset for loop in loops)
            for loops in (roles.batch, roles.rows, roles.columns, roles.depth)
        )
        if min(rows, columns) < _SMALLEST_SIDE or not batch:
            return 1
        tiles = batch * -(-rows // _TILE) * -(-columns // _TILE)
        most = min(self.compute_units // tiles, depth // self.shortest, _MOST_PIECES)
        return max((count for count in range(2, most + 1) if depth % (count * _ALIGNMENT) == 0), default=1)


def _is_half_matmul(generic: Generic, shapes: Shapes) -> bool:
    """Whether it is an fp16 GEMM of static sizes, with one loop for K."""
    if not generic.is_product or len(generic.reduced) != 1 or any(map(generic.is_windowed, range(2))):
        return False
    left, right = generic.operands[:2]
    return (
        element_of(left) == element_of(right) == "f16"
        and all(extent.constant is not None for extent in shapes.extents(generic))
        and all(generic.plain_loops(place).count(generic.reduced[0]) == 1 for place in range(2))
    )


def _partial_gemms(generic: Generic, pieces: int, shapes: Shapes) -> ir.Value:
    """One GEMM for each piece of K, along a new first axis and a new first loop."""
    piece, (depth,) = ir.AffineDimExpr.get(0), generic.reduced
    indices = [
        [
            ir.AffineConstantExpr.get(entry) if loop is None else ir.AffineDimExpr.get(loop + 1)
            for entry, loop in zip(generic.maps[place], generic.plain_loops(place), strict=True)
        ]
        for place in range(3)
    ]
    factors = []
    for place in range(2):
        axis = generic.plain_loops(place).index(depth)
        factors.append(make_cut(generic.op.operands[place], axis, pieces, shapes))
        indices[place].insert(axis, piece)
    indices[2].insert(0, piece)

    def compute(*scalars: ir.Value) -> ir.Value:
        copies = dict(zip(generic.body.arguments, scalars, strict=True))
        for step in generic.steps:
            copy_op(step, copies, ir.InsertionPoint.current)
        return copies[generic.yielded[0]]

    shape, element = (Expr.of(pieces), *shapes.of(generic.op.result)), generic.yielded[0].type
    start = make_accumulator("arith.addf", shape, element)
    maps = [ir.AffineMap.get(generic.rank + 1, 0, index) for index in indices]
    iterators = ["reduction" if loop == depth else "parallel" for loop in range(-1, generic.rank)]
    return make_generic(factors, start, compute, maps, iterators)


def _add_pieces(partials: ir.Value, start: ir.Value, shapes: Shapes) -> ir.Value:
    def compute(*scalars: ir.Value) -> ir.Value:
        return reduce(lambda total, term: create("arith.addf", total.type, total, term).result, scalars[:-1])

    pieces, rank = partials.type.shape[0], start.type.rank
    loops = [ir.AffineDimExpr.get(loop) for loop in range(rank)]
    maps = [ir.AffineMap.get(rank, 0, [ir.AffineConstantExpr.get(piece), *loops]) for piece in range(pieces)]
    maps += [ir.AffineMap.get_identity(rank)] * 2
    return make_generic(
        [*[partials] * pieces, start], make_empty(start.type, shapes.of(start)), compute, maps
    )
