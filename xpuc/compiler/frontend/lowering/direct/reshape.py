"""A reshape between symbolic shapes, as one `tensor.collapse_shape` and one `tensor.expand_shape`."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import sympy
from torch_mlir import ir
from torch_mlir.dialects import tensor

from xpuc.compiler.frontend.lowering.direct.builder import Builder

Shape: TypeAlias = Sequence[sympy.Expr]
Groups: TypeAlias = list[list[int]]


def reshape(b: Builder, value: ir.Value, source: Shape, target: Shape) -> ir.Value:
    element = value.type.element_type
    dynamic, static = b.split(target)
    merged, split = _match_axes(source, target)
    if len(merged) < len(source):
        value = tensor.collapse_shape(_grouped(value.type.shape, merged, element), value, merged)
    if value.type != _grouped(static, split, element):
        value = tensor.cast(_grouped(static, split, element), value)
    if len(split) < len(target):
        value = tensor.expand_shape(ir.RankedTensorType.get(static, element), value, split, dynamic, static)
    return value


def _match_axes(source: Shape, target: Shape) -> tuple[Groups, Groups]:
    """Cut both shapes into short runs of axes, so that their nth runs hold equally many elements."""
    if not source or not target:
        return [], []
    before = [sympy.expand(math.prod(source[:axis])) for axis in range(len(source))]
    cuts = [(0, 0)]
    for axis in range(1, len(target)):
        elements = sympy.expand(math.prod(target[:axis]))
        matches = [cut for cut in range(cuts[-1][0] + 1, len(source)) if before[cut] == elements]
        # An axis of 1 stays with its neighbour, unless the other shape has one there too.
        for cut in matches:
            if (source[cut] == 1) == (target[axis] == 1):
                cuts.append((cut, axis))
                break
    cuts.append((len(source), len(target)))
    runs = list(itertools.pairwise(cuts))
    return [list(range(a[0], b[0])) for a, b in runs], [list(range(a[1], b[1])) for a, b in runs]


def _grouped(shape: list[int], groups: Groups, element: ir.Type) -> ir.RankedTensorType:
    unknown = ir.ShapedType.get_dynamic_size()
    runs = [[shape[axis] for axis in group] for group in groups]
    return ir.RankedTensorType.get([unknown if unknown in run else math.prod(run) for run in runs], element)
