"""An input's axis that may be empty, as in a batch without targets.

Export takes an input's sizes to be at least 2. So the model is handed such an input with a size that seems
to come from data, about which nothing is taken for granted.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.export.dynamic_shapes import _DimHint
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.export import Source, declared_dims
from xpuc.compiler.frontend.graphs import tensors_in
from xpuc.compiler.frontend.paths.operators import extent
from xpuc.compiler.frontend.sizes.ranges import Axis, Ranges


def axes_from_zero(source: Source) -> set[Axis]:
    """A named `Dim` has a minimum of 0 by default, and so does not count."""
    if isinstance(source.dynamic_shapes, Ranges):
        ranges = enumerate(source.dynamic_shapes.tensors)
        return {(place, axis) for place, axes in ranges for axis, each in axes.items() if each.lower == 0}
    if not any(map(_starts_at_zero, pytree.tree_leaves(source.dynamic_shapes))):
        return set()
    return {(place, axis) for _, place, axis, dim in declared_dims(source) if _starts_at_zero(dim)}


def _starts_at_zero(dim: object) -> bool:
    return isinstance(dim, _DimHint) and dim.min == 0


def with_unknown_extents(arguments: Any, axes: Collection[Axis]) -> Any:
    places = iter(range(len(tensors_in(arguments))))

    def hidden(x: Tensor) -> Tensor:
        place, given = next(places), x
        for axis in range(x.ndim):
            if (place, axis) in axes and isinstance(x.shape[axis], torch.SymInt):
                x = x.narrow(axis, 0, extent(given, axis))
        return x

    return pytree.tree_map_only(Tensor, hidden, arguments) if axes else arguments
