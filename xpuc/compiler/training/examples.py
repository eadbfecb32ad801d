"""The example batch: a name for each argument, and the sizes that may vary."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from xpuc.format.manifest import HYPERPARAMETERS, LEARNING_RATE
from xpuc.support.errors import XpucError

TARGET = "target"
_LARGEST_BATCH = 2**16
"""With no bound, every reduction over the batch would be split."""


@dataclass(frozen=True)
class Examples:
    """By name: the model's inputs, then the target."""

    values: dict[str, Any]
    dynamic_shapes: dict[str, Any]
    keywords: dict[str, str]
    """The model's own name for each input that it takes by name."""

    @staticmethod
    def of(model: nn.Module, inputs: Any, target: Any, dynamic_shapes: Any) -> "Examples":
        if isinstance(inputs, Tensor | np.ndarray):
            inputs = (inputs,)
        if not isinstance(inputs, tuple | list | Mapping):
            raise XpucError(
                f"the example inputs cannot be of type {type(inputs).__name__}",
                "pass a tuple, or a dict of keyword arguments",
            )
        declared = (
            inputs
            if isinstance(inputs, Mapping)
            else dict(zip(_names(model, len(inputs)), inputs, strict=True))
        )
        taken = (TARGET, LEARNING_RATE, HYPERPARAMETERS, "param_groups")
        names = {name: f"{name}_" if name in taken else name for name in declared}
        given = {names[name]: value for name, value in declared.items()} | {TARGET: target}
        values = pytree.tree_map_only((Tensor, np.ndarray), _own_copy, given)
        shapes = _batch_varies(values) if dynamic_shapes is None else _completed(dynamic_shapes, values)
        keywords = {ours: name for name, ours in names.items()} if isinstance(inputs, Mapping) else {}
        return Examples(values, shapes, keywords)

    @property
    def inputs(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name != TARGET}

    def is_batched(self, example: Tensor) -> bool:
        return _is_batched(example, self.values)

    def arguments(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The model's args and kwargs."""
        if self.keywords:
            return (), {name: values[ours] for ours, name in self.keywords.items()}
        return tuple(values[name] for name in self.inputs), {}

    def call(self, model: nn.Module, values: Mapping[str, Any]) -> Any:
        args, kwargs = self.arguments(values)
        return model(*args, **kwargs)


def _names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return names[:count] + [f"arg{place}" for place in range(len(names), count)]


def _own_copy(example: Any) -> Tensor:
    """An autoencoder's input is its target too, and export would read both from one argument."""
    tensor = example if isinstance(example, Tensor) else torch.from_numpy(example.copy())
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)


def _is_batched(value: Any, values: dict[str, Any]) -> bool:
    """The batch is the first axis of the first tensor, and of each other one where that is as long."""
    leading = (each.shape[0] for each in pytree.tree_leaves(values) if isinstance(each, Tensor) and each.ndim)
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape[0] == next(leading) > 1


def _batch_varies(values: dict[str, Any]) -> dict[str, Any]:
    def dims(value: Any) -> Any:
        return {0: Dim.AUTO(max=max(len(value), _LARGEST_BATCH))} if _is_batched(value, values) else None

    shapes: dict[str, Any] = pytree.tree_map(dims, values)
    return shapes


def _completed(dynamic_shapes: Any, values: dict[str, Any]) -> dict[str, Any]:
    """An input that is left out is static. A target that is left out follows the inputs."""
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) <= len(values):
        dynamic_shapes = dict(zip(values, dynamic_shapes, strict=False))
    if not isinstance(dynamic_shapes, Mapping) or not dynamic_shapes.keys() <= values.keys():
        raise XpucError(
            f"dynamic_shapes does not fit the arguments of a step, which are {', '.join(values)}",
            "give a tuple in that order, or a dict with those names",
        )

    # An axis with the place and the length of an input's is that dimension. The loss settles the others.
    known = {
        (axis, values[name].shape[axis]): dim
        for name, dims in dynamic_shapes.items()
        if isinstance(values[name], Tensor) and isinstance(dims, Mapping | tuple | list)
        for axis, dim in (dims.items() if isinstance(dims, Mapping) else enumerate(dims))
        if isinstance(dim, Dim) and axis in range(values[name].ndim)
    }

    def every_axis(value: Any) -> Any:
        return (
            [known.get(each, Dim.AUTO) for each in enumerate(value.shape)]
            if isinstance(value, Tensor)
            else None
        )

    follower = {TARGET: pytree.tree_map(every_axis, values[TARGET])} if dynamic_shapes else {}
    return {**pytree.tree_map(lambda _: None, values), **follower, **dynamic_shapes}
