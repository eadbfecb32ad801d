"""Split-K: a GEMM with a long K and a small result becomes a batch of shorter ones, which are added."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from torch_mlir import ir

from xpuc.ir.expansions import Expansion
from xpuc.ir.expr import Expr, Index
from xpuc.ir.functions import Function
from xpuc.ir.generics import Generic, make_generic
from xpuc.ir.ops import copy_op, create, element_of
from xpuc.ir.shapes import Shapes, make_accumulator, make_empty
from xpuc.ir.verifier import GENERICS, RESOLVED_SHAPES, TENSORS_ONLY, UNFUSED
from xpuc.ir.views import Read, anywhere, make_cut
from xpuc.passes.base import ProgramPass

_TILE = 96
"""The side of the smallest tile with which a matrix unit, rather than the cache, sets the pace."""
_SMALLEST_SIDE = 64
_RESIDENT = 3
"""With fewer such tiles to a compute unit, it waits for memory in every round."""
_MOST_PIECES = 8
_MOST_PLACES = 9
"""Of a window, that become pieces."""
_ALIGNMENT = 16


@dataclass(frozen=True)
class SplitK(ProgramPass):
    """To fill a large GPU otherwise takes small tiles, which read the operands many times over.

    The sum of the pieces is elementwise, so it fuses into what follows, which is often a norm.
    """

    name = "split-k"
    needs = (GENERICS, RESOLVED_SHAPES, UNFUSED, TENSORS_ONLY)
    compute_units: int = 128
    shortest: int = 768
    """The least K of a piece."""
    long: int = 5120
    """From this K on, the time that larger tiles save is several times that of a kernel to add the pieces."""

    def rewrite(self, program: Function, shapes: Shapes) -> None:
        for generic in shapes.generics(program):
            if _is_static_half_gemm(generic, shapes):
                with ir.InsertionPoint(generic.op), generic.op.location:
                    if (total := self._split(generic, shapes)) is not None:
                        generic.op.result.replace_all_uses_with(total)

    def _split(self, generic: Generic, shapes: Shapes) -> ir.Value | None:
        """Its result as a sum of pieces, if that pays."""
        extents = [each.offset for each in shapes.extents(generic)]
        roles = shapes.roles(generic)
        batch, rows, columns, depth = (
            math.prod(extents[loop] for loop in loops)
            for loops in (roles.batch, roles.rows, roles.columns, roles.depth)
        )
        if min(rows, columns) < _SMALLEST_SIDE or not batch:
            return None
        is_long, tiles = depth >= self.long, batch * -(-rows // _TILE) * -(-columns // _TILE)
        room = self.compute_units * (_RESIDENT if is_long else 1) // tiles
        longest = min(depth // self.shortest, _MOST_PLACES)

        if _is_matmul(generic):
            counts = range(2, min(room, longest, _MOST_PIECES) + 1)
            if pieces := max((count for count in counts if depth % (count * _ALIGNMENT) == 0), default=0):
                return _add_pieces(_partial_gemms(generic, pieces, shapes), generic.op.operands[2], shapes)
        elif is_long and _is_convolution(generic, shapes) and extents[roles.depth[-1]] % _ALIGNMENT == 0:
            # A window cannot be cut finely, so a side of it is taken whenever half of the room is left.
            loops, pieces = [], 1
            for loop in roles.depth[:-1]:
                if 2 * pieces <= room and pieces * extents[loop] <= longest:
                    loops.append(loop)
                    pieces *= extents[loop]
            if loops:
                return _add_pieces(_partial_windows(generic, loops, shapes), generic.op.operands[2], shapes)
        return None


def _is_static_half_gemm(generic: Generic, shapes: Shapes) -> bool:
    return (
        generic.is_product
        and all(element_of(factor) == "f16" for factor in generic.operands[:2])
        and all(extent.constant is not None for extent in shapes.extents(generic))
    )


def _is_matmul(generic: Generic) -> bool:
    """Whether it has one loop for K."""
    return len(generic.reduced) == 1 and all(
        not generic.is_windowed(place) and generic.plain_loops(place).count(generic.reduced[0]) == 1
        for place in range(2)
    )


def _is_convolution(generic: Generic, shapes: Shapes) -> bool:
    """Whether K runs through a window and then the channels, of filters that are not quantized."""
    filters, plain = generic.operands[1], generic.plain_loops(0)
    depth = shapes.roles(generic).depth
    return (
        generic.is_windowed(0)
        and [loop for loop in depth if loop in plain] == [depth[-1]]
        and Expansion.behind(Read(filters, anywhere(filters, shapes)), shapes) is None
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
    maps = [ir.AffineMap.get(generic.rank + 1, 0, index) for index in indices]
    iterators = ["reduction" if loop == depth else "parallel" for loop in range(-1, generic.rank)]
    return _batched(generic, factors, (Expr.of(pieces), *shapes.of(generic.op.result)), maps, iterators)


def _partial_windows(generic: Generic, loops: Sequence[int], shapes: Shapes) -> ir.Value:
    """One convolution for each step of some of the window's loops, along new first axes.

    The filters stay whole, so that an entry point that does not split them shares their packed copy.
    """
    *maps, result = (each.value for each in generic.op.attributes["indexing_maps"])
    maps.append(ir.AffineMap.get(generic.rank, 0, [*map(ir.AffineDimExpr.get, loops), *result.results]))
    iterators = [
        "parallel" if loop in (*generic.parallel, *loops) else "reduction" for loop in range(generic.rank)
    ]
    shape = (*(shapes.extents(generic)[loop] for loop in loops), *shapes.of(generic.op.result))
    return _batched(generic, generic.operands[:2], shape, maps, iterators)


def _batched(
    generic: Generic, factors: list[ir.Value], shape: Index, maps: list[ir.AffineMap], iterators: list[str]
) -> ir.Value:
    """The same products over other loops, summed from zero."""

    def compute(*scalars: ir.Value) -> ir.Value:
        copies = dict(zip(generic.body.arguments, scalars, strict=True))
        for step in generic.steps:
            copy_op(step, copies, ir.InsertionPoint.current)
        return copies[generic.yielded[0]]

    start = make_accumulator("arith.addf", shape, generic.yielded[0].type)
    return make_generic(factors, start, compute, maps, iterators)


def _add_pieces(partials: ir.Value, start: ir.Value, shapes: Shapes) -> ir.Value:
    """Over the axes that `partials` has before those of `start`."""

    def compute(*scalars: ir.Value) -> ir.Value:
        return reduce(lambda total, term: create("arith.addf", total.type, total, term).result, scalars[:-1])

    rank = start.type.rank
    pieces = list(itertools.product(*map(range, partials.type.shape[:-rank])))
    loops = [ir.AffineDimExpr.get(loop) for loop in range(rank)]
    maps = [ir.AffineMap.get(rank, 0, [*map(ir.AffineConstantExpr.get, each), *loops]) for each in pieces]
    maps += [ir.AffineMap.get_identity(rank)] * 2
    return make_generic(
        [*[partials] * len(pieces), start], make_empty(start.type, shapes.of(start)), compute, maps
    )
