"""Those of xpuc's own operators that become one op each."""

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch_mlir import ir
from torch_mlir.dialects import arith, cf, linalg, tensor

from xpuc.compiler.frontend import primitives
from xpuc.compiler.frontend.lowering.direct.builder import Builder, broadcast_loops, lowers, shape_of
from xpuc.ir.dialect import CAUSAL, SCALE
from xpuc.ir.root_ops import ATTENTION


@lowers(primitives.put)
def _put(
    b: Builder, node: fx.Node, x: fx.Node, dims: Sequence[int], indices: fx.Node, values: fx.Node
) -> ir.Value:
    return tensor.scatter(
        b.type_of(node), b.tensor(values), b.tensor(x), b.tensor(indices), dims, unique=True
    )


@lowers(primitives.attention)
def _attention(b: Builder, node: fx.Node, *arguments: Any) -> ir.Value:
    *tensors, scale, is_causal = arguments
    inputs = [b.tensor(each) for each in tensors if each is not None]
    attributes = {
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(inputs), 1]),
        SCALE.name: ir.FloatAttr.get_f32(scale),
    } | ({CAUSAL.name: ir.UnitAttr.get()} if is_causal else {})
    output = b.empty(shape_of(node), b.type_of(node).element_type)
    return ir.Operation.create(ATTENTION, [output.type], [*inputs, output], attributes).result


@lowers(primitives.checked)
def _checked(b: Builder, node: fx.Node, x: fx.Node, holds: fx.Node, fault: str) -> ir.Value:
    def pass_on(element: ir.Value, condition: ir.Value, _: ir.Value) -> ir.Value:
        cf.assert_(condition, fault)
        return element

    shape = shape_of(node)
    loops = range(len(shape))
    inputs = [(b.tensor(x), loops), (b.tensor(holds), broadcast_loops(shape_of(holds), shape))]
    return b.generic([*inputs, (b.empty(shape, b.type_of(node).element_type), loops)], len(shape), pass_on)


@lowers(primitives.join)
def _join(b: Builder, node: fx.Node, real: fx.Node, imag: fx.Node) -> ir.Value:
    """The parts go side by side along a new last axis."""
    shape = shape_of(node)
    last = len(shape) - 1

    def pick(first: ir.Value, second: ir.Value, _: ir.Value) -> ir.Value:
        place = linalg.IndexOp(last).result
        is_first = arith.cmpi(arith.CmpIPredicate.eq, place, arith.constant(place.type, 0))
        return arith.select(is_first, first, second)

    inputs = [(b.tensor(each), range(last)) for each in (real, imag)]
    output = (b.empty(shape, b.type_of(node).element_type), range(len(shape)))
    return b.generic([*inputs, output], len(shape), pick)
