"""Bring the imported module to the few forms that the other passes know."""

from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.functions import programs
from xpuc.ir.ops import create, data_of, run_upstream
from xpuc.passes.base import Pass

_MOST_PIECES = 8


@dataclass(frozen=True)
class Normalize(Pass):
    """Every linalg op becomes a generic, and a long concatenation a tree, as a kernel takes few buffers."""

    name = "normalize"

    def apply(self, module: ir.Module) -> None:
        run_upstream(module, "func.func(linalg-generalize-named-ops)")
        for function in programs(module):
            for op in function.operations:
                if op.name == "tensor.concat" and len(op.operands) > _MOST_PIECES:
                    with ir.InsertionPoint(op), op.location:
                        op.result.replace_all_uses_with(_nest(op))
                    op.erase()


def _nest(concat: ir.Operation) -> ir.Value:
    def join(pieces: list[ir.Value]) -> ir.Value:
        dim, shape = data_of(concat, "dim", int), concat.result.type.shape
        extents = [piece.type.shape[dim] for piece in pieces]
        shape[dim] = sum(extents) if min(extents) >= 0 else min(extents)
        type = ir.RankedTensorType.get(shape, concat.result.type.element_type)
        return create("tensor.concat", type, *pieces, dim=concat.attributes["dim"]).result

    pieces = list(concat.operands)
    while len(pieces) > _MOST_PIECES:
        pieces = [join(pieces[start : start + _MOST_PIECES]) for start in range(0, len(pieces), _MOST_PIECES)]
    return create("tensor.concat", concat.result.type, *pieces, dim=concat.attributes["dim"]).result
