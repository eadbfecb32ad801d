"""Scatters that work out the same places do so once, as all the layers that write to a KV cache do."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.functions import Function
from xpuc.ir.host_ops import scopes_of
from xpuc.ir.ops import dependencies, element_type, structure
from xpuc.ir.root_ops import SCATTER, Scatter
from xpuc.ir.shapes import Shapes
from xpuc.ir.verifier import GENERICS
from xpuc.passes.base import ProgramPass


@dataclass(frozen=True)
class ShareIndices(ProgramPass):
    """Upstream's CSE keeps every op with an assert or a size. But of equal asserts, one is enough.

    Other equal ops stay apart, since fusion would store what has several readers.
    """

    name = "share-indices"
    needs = (GENERICS,)

    def rewrite(self, program: Function, shapes: Shapes) -> None:
        ops = program.operations
        scatters = [Scatter(op) for op in ops if op.name == SCATTER]
        needed, indexing = {each.indices for each in scatters}, []
        for op in reversed(ops) if scatters[1:] else ():
            if op.name != SCATTER and not needed.isdisjoint(filter(_is_integer, op.results)):
                needed.update(dependencies(op))
                indexing.append(op)

        known: dict[Hashable, ir.Operation] = {}
        scopes = scopes_of(ops)
        for op, scope in [(op, scopes[op]) for op in reversed(indexing)]:
            first = known.setdefault((scope, structure(op, {})), op)
            for own, earlier in zip(op.results, first.results, strict=True) if first != op else ():
                own.replace_all_uses_with(earlier)


def _is_integer(value: ir.Value) -> bool:
    return not isinstance(element_type(value.type), ir.FloatType)
