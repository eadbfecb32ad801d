"""Operators that see a float's bits and not its value."""

import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.dialects import arith, math

from xpuc.compiler.frontend.decompositions.rules import aten
from xpuc.compiler.frontend.lowering.direct.builder import Builder, example_of, lowers
from xpuc.compiler.frontend.lowering.direct.elementwise import map_elements


@lowers(aten.copysign.Tensor, aten.copysign.Scalar)
def _copy_sign(b: Builder, node: fx.Node, x: fx.Node, sign: fx.Node | float) -> ir.Value | None:
    dtype = example_of(node).dtype
    return map_elements(b, node, [(x, dtype), (sign, dtype)], math.copysign, dtype)


@lowers(aten.view.dtype)
def _reinterpret(b: Builder, node: fx.Node, x: fx.Node, dtype: torch.dtype) -> ir.Value | None:
    """Between types of one width. A decomposition brings the other cases to that."""
    source, element = example_of(x).dtype, b.element(dtype)
    if source.itemsize != dtype.itemsize:
        return None
    if b.element(source) == element:
        return b.tensor(x)
    if torch.bool in (source, dtype):
        return map_elements(b, node, [(x, dtype)], lambda value: value, dtype)
    return map_elements(b, node, [(x, source)], lambda value: arith.bitcast(element, value), dtype)
