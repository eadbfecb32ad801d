"""torch-mlir lacks `erfc`, and `1 - erf` would lose its tail."""

from torch import fx
from torch_mlir import ir
from torch_mlir.dialects import math

from xpuc.compiler.frontend.decompositions.rules import aten
from xpuc.compiler.frontend.lowering.direct.builder import Builder, lowers, shape_of


@lowers(aten.erfc.default)
def _erfc(b: Builder, node: fx.Node, x: fx.Node) -> ir.Value:
    loops, output = range(len(shape_of(x))), b.empty(shape_of(x), b.type_of(x).element_type)
    return b.generic([(b.tensor(x), loops), (output, loops)], len(loops), lambda value, _: math.erfc(value))
