"""Reads through tensors of indices, each checked against its axis."""

from collections.abc import Sequence

import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.dialects import arith, cf, linalg, tensor

from xpuc.compiler.frontend.decompositions.rules import aten
from xpuc.compiler.frontend.lowering.direct.builder import (
    Builder,
    broadcast_loops,
    example_of,
    lowers,
    shape_of,
)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(b: Builder, node: fx.Node, x: fx.Node, indices: Sequence[fx.Node | None]) -> ir.Value | None:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(example_of(index).dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    return _gather(b, node, x, given, from_end=True)


@lowers(aten.index_select.default)
def _index_select(b: Builder, node: fx.Node, x: fx.Node, dim: int, index: fx.Node) -> ir.Value | None:
    rank = len(shape_of(x))
    return _gather(b, node, x, {dim % rank: index}, from_end=False) if rank else None


@lowers(aten.embedding.default)
def _embedding(b: Builder, node: fx.Node, table: fx.Node, index: fx.Node, *_: object) -> ir.Value:
    return _gather(b, node, table, {0: index}, from_end=False)


def _gather(b: Builder, node: fx.Node, x: fx.Node, indices: dict[int, fx.Node], from_end: bool) -> ir.Value:
    """NumPy's advanced indexing. With `from_end`, a negative index counts from the end of its axis."""
    source, shape = shape_of(x), shape_of(node)
    whole_axes = [axis for axis in range(len(source)) if axis not in indices]
    # The indices' common shape takes the place of their axes if those are adjacent, and else goes first.
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0
    stop = start + len(shape) - len(whole_axes)
    whole_loops = [*range(start), *range(stop, len(shape))]
    values, extents = b.tensor(x), {axis: b.integer(source[axis]) for axis in indices}

    def read(*elements: ir.Value) -> ir.Value:
        place = {
            axis: linalg.IndexOp(loop).result for axis, loop in zip(whole_axes, whole_loops, strict=True)
        }
        for axis, element in zip(indices, elements, strict=False):
            place[axis] = _checked(element, extents[axis], from_end)
        return tensor.extract(values, [place[axis] for axis in range(len(source))])

    inputs = [(b.tensor(index), broadcast_loops(shape_of(index), shape[:stop])) for index in indices.values()]
    output = (b.empty(shape, values.type.element_type), range(len(shape)))
    return b.generic([*inputs, output], len(shape), read)


def _checked(index: ir.Value, extent: ir.Value, from_end: bool) -> ir.Value:
    if index.type != extent.type:
        index = arith.extsi(extent.type, index)
    if from_end:
        negative = arith.cmpi(arith.CmpIPredicate.slt, index, arith.constant(index.type, 0))
        index = arith.select(negative, arith.addi(index, extent), index)
    # Read as unsigned, a negative index is beyond any extent.
    cf.assert_(arith.cmpi(arith.CmpIPredicate.ult, index, extent), "index out of range")
    return arith.index_cast(ir.IndexType.get(), index)
