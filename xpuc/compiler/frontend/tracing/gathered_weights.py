"""A matmul with `weights[choices]` reads the chosen matrices where they lie, and copies none.

`bmm`, `matmul`, `linear` and `einsum` all trace to an `mm` or a `bmm` of some view of that gather. So each
axis of the gather is followed through the views, to learn what it is to the matmul.
"""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpuc.compiler.frontend.decompositions.experts import EXPERT_DTYPES, multiply_by_chosen
from xpuc.compiler.frontend.decompositions.linear_algebra import narrow_factors
from xpuc.compiler.frontend.decompositions.rules import aten
from xpuc.compiler.frontend.graphs import ancestors, named_arguments

Axes: TypeAlias = list[int]
"""Some of the gather's. Those of the choices count from 0, and those of a matrix from the end."""

_MATRIX = (-2, -1)
_RESHAPES = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.expand.default,
    aten.clone.default,
    aten.alias.default,
    aten.detach.default,
}


@dataclass(frozen=True)
class _Gathered:
    """A view of `weights[choices]`."""

    weights: fx.Node
    choices: fx.Node
    from_end: bool
    """Whether a negative choice counts from the end."""
    axes: list[Axes]
    """For each axis of the view, those that it joins. Axes of 1 are left out."""
    dtypes: tuple[torch.dtype, ...] = ()
    """What it is converted to, in order."""

    def extent(self, axis: int) -> Any:
        return _shape(self.weights if axis < 0 else self.choices)[axis]


def read_experts_in_place(graph: fx.Graph, input_count: int, table: Mapping[Any, Any]) -> None:
    """Under the modes in which the graph was traced. `table` has its decompositions."""
    inputs = set(list(graph.find_nodes(op="placeholder"))[:input_count])
    for node in [node for node in graph.nodes if node.target in (aten.mm.default, aten.bmm.default)]:
        factors = narrow_factors(node)
        for is_left in (False, True):
            gathered, x = _follow(factors[not is_left]), factors[is_left]
            if gathered and _is_a_weight(gathered, inputs) and x.meta["val"].dtype in EXPERT_DTYPES:
                *batch, depth, columns = gathered.axes
                depth, columns = (columns, depth) if is_left else (depth, columns)
                if all(sum(axis in _MATRIX for axis in side) == 1 for side in (depth, columns)):
                    ordered = replace(gathered, axes=[batch[0] if batch else [], depth, columns])
                    function = partial(_multiply, ordered, is_left, _shape(node))
                    _replace(node, function, (x, gathered.weights, gathered.choices), table)
                    break


def _is_a_weight(gathered: _Gathered, inputs: Container[fx.Node]) -> bool:
    return not any(node in inputs for node in ancestors([gathered.weights]))


def _follow(node: fx.Node) -> _Gathered | None:
    if node.target in (aten.index.Tensor, aten.index_select.default):
        return _gather(node)
    is_view = node.target in (*_RESHAPES, aten.permute.default, aten.transpose.int, aten.t.default)
    if not (is_view or node.target is aten._to_copy.default) or not (
        source := _follow(node.all_input_nodes[0])
    ):
        return None
    if node.target is aten._to_copy.default:
        return replace(source, dtypes=(*source.dtypes, node.meta["val"].dtype))
    if node.target in _RESHAPES:
        return _reshaped(source, _shape(node))
    arguments, order = named_arguments(node), list(range(len(source.axes)))
    first, second = arguments.get("dim0", 0), arguments.get("dim1", -1)
    order[first], order[second] = order[second], order[first]
    return replace(source, axes=[source.axes[axis] for axis in arguments.get("dims", order)])


def _gather(node: fx.Node) -> _Gathered | None:
    arguments = named_arguments(node)
    weights, (choices, *others) = arguments["self"], arguments.get("indices") or [arguments["index"]]
    if choices is None or any(others) or arguments.get("dim", 0) not in (0, -3) or len(_shape(weights)) != 3:
        return None
    if (
        choices.meta["val"].dtype not in (torch.int32, torch.int64)
        or not node.meta["val"].is_floating_point()
    ):
        return None
    if any(statically_known_true(extent == 0) for extent in (*_shape(weights), *_shape(choices))):
        return None
    axes = [[axis] for axis in (*range(len(_shape(choices))), *_MATRIX)]
    return _reshaped(_Gathered(weights, choices, node.target is aten.index.Tensor, axes), _shape(node))


def _reshaped(source: _Gathered, shape: Sequence[Any]) -> _Gathered | None:
    """None if it cuts an axis of the gather, or repeats elements."""
    left = [axis for joined in source.axes for axis in joined if not _equal(source.extent(axis), 1)]
    axes: list[Axes] = []
    for extent in shape:
        axes.append([])
        while not _equal(math.prod(map(source.extent, axes[-1])), extent):
            if not left:
                return None
            axes[-1].append(left.pop(0))
    return replace(source, axes=axes)


def _multiply(
    gathered: _Gathered, is_left: bool, shape: Sequence[Any], x: Tensor, weights: Tensor, choices: Tensor
) -> Tensor:
    """The choices may lie along the batch, K and the columns. Each gets a product of its own."""
    (batch, depth, columns), rows = gathered.axes, choices.ndim
    (k,), (n,) = ([axis for axis in side if axis in _MATRIX] for side in (depth, columns))
    x = x.mT if is_left else x
    extents = {axis: gathered.extent(axis) for axis in (*batch, *depth, *columns)} | {rows: x.shape[-2]}
    chosen = sorted(extents.keys() - {rows, k, n})

    def arranged(tensor: Tensor, has: Axes, wanted: Axes) -> Tensor:
        """It repeats along the axes that it lacks."""
        has_all = has + [axis for axis in wanted if axis not in has]
        tensor = tensor.reshape([extents[axis] if axis in has else 1 for axis in has_all])
        return tensor.permute([*map(has_all.index, wanted)]).expand([extents[axis] for axis in wanted])

    for dtype in gathered.dtypes:
        weights = weights.to(dtype)
    x = arranged(x, [*batch, rows, *depth], [*chosen, rows, k])
    x = x.reshape(choices.numel(), extents[rows], extents[k])
    weights = weights.mT if k == -1 else weights
    products = multiply_by_chosen(x, weights, choices.reshape(choices.numel()), gathered.from_end)
    summed = [axis for axis in depth if axis != k]
    products = arranged(products, [*chosen, rows, n], [*summed, *batch, rows, *columns])
    products = products.sum(list(range(len(summed)))) if summed else products
    return products.reshape(*shape[:-2], shape[-1], shape[-2]).mT if is_left else products.reshape(shape)


def _replace(node: fx.Node, function: Any, operands: Sequence[fx.Node], table: Mapping[Any, Any]) -> None:
    examples = [each.meta["val"] for each in operands]
    fresh = [each.new_empty(each.shape) for each in examples]
    # Tracing may add the host's checks of a size that comes from data.
    with node.graph.inserting_before(node):
        traced = make_fx(lambda x, weights, choices: function(x, weights, choices), table)(*fresh).graph
        for each in traced.nodes:
            each.meta["origin"] = node.meta["origin"]
        copies = dict(zip(traced.find_nodes(op="placeholder"), operands, strict=True))
        result: Any = node.graph.graph_copy(traced, copies)
    node.replace_all_uses_with(result)


def _shape(node: fx.Node) -> torch.Size:
    shape: torch.Size = node.meta["val"].shape
    return shape


def _equal(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)
