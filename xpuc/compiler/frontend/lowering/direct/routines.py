"""Routines on their way through torch-mlir, whose pipeline would not merge equal `xpuc.routine` ops.

Until it has run, each is a generic with a loop for every axis of every operand, which no pass can simplify.
"""

import itertools
from collections.abc import Sequence

from torch import fx
from torch_mlir import ir
from torch_mlir.dialects import linalg

from xpuc.compiler.frontend import primitives
from xpuc.compiler.frontend.lowering.direct.builder import Builder, lowers, shape_of
from xpuc.ir.dialect import ALGORITHM, ROUTINE, STANDS_FOR
from xpuc.ir.ops import walk


@lowers(primitives.routine_result)
def _routine_result(
    b: Builder,
    node: fx.Node,
    name: str,
    options: Sequence[int],
    inputs: Sequence[fx.Node],
    results: Sequence[fx.Node],
    which: int,
) -> ir.Value:
    """The results of one routine make equal ops, which the pipeline merges."""
    given = [b.tensor(each) for each in inputs]
    outputs = [b.empty(shape_of(each), b.type_of(each).element_type) for each in results]
    types = [each.type for each in (*given, *outputs)]
    rank, loops = sum(each.rank for each in types), map(ir.AffineDimExpr.get, itertools.count())
    maps = [ir.AffineMap.get(rank, 0, list(itertools.islice(loops, each.rank))) for each in types]
    generic = linalg.GenericOp(
        types[len(given) :], given, outputs, maps, [linalg.IteratorType.parallel] * rank
    )
    body = generic.regions[0].blocks.append(*(each.element_type for each in types))
    linalg.YieldOp(list(body.arguments)[len(given) :], ip=ir.InsertionPoint(body))
    STANDS_FOR.set(generic.operation, (name, tuple(options)))
    return generic.results[which]


def restore_routines(module: ir.Module) -> None:
    for generic in list(filter(STANDS_FOR.is_on, walk(module.operation))):
        with ir.InsertionPoint(generic), generic.location:
            routine = ir.Operation.create(
                ROUTINE, [each.type for each in generic.results], list(generic.operands)
            )
            ALGORITHM.set(routine, STANDS_FOR.of(generic))
        for old, new in zip(generic.results, routine.results, strict=True):
            old.replace_all_uses_with(new)
        generic.erase()
