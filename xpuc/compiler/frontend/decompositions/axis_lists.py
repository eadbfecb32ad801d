"""PyTorch lets `stride=[2]` stand for every axis. torch-mlir reads past the end of such a list."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

_OF_CONVOLUTION = ("stride", "padding", "dilation", "output_padding")


def for_each_axis(values: Sequence[int], rank: int) -> list[int]:
    return [values[axis % len(values)] for axis in range(rank)]


def spell_out_axes(node: fx.Node) -> None:
    if not isinstance(node.target, torch._ops.OpOverload):
        return
    parameters = node.target._schema.arguments
    for place, parameter in enumerate(parameters[: len(node.args)]):
        given: Any = node.args[place]
        if isinstance(given, list | tuple) and len(given) == 1 and (rank := _rank(node, parameter)) > 1:
            node.update_arg(place, for_each_axis(given, rank))


def _rank(node: fx.Node, parameter: Any) -> int:
    """How many axes the parameter has an entry for. A schema's `int[2]` also marks lists of any length."""
    if node.target is torch.ops.aten.convolution.default and parameter.name in _OF_CONVOLUTION:
        return int(node.meta["val"].ndim - 2)
    return (parameter.N or 0) if "pool" in str(node.target) else 0
