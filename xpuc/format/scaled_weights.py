"""Weights that a checkpoint stores divided by a scale, as is usual for float8."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.tensors import is_torch, to_array
from xpuc.format.weight_store import FileTensor
from xpuc.support.errors import XpucError

_USUAL_BLOCK = 128


def scale_of(name: str, names: Container[str]) -> str | None:
    """The name of a weight's scale, as any of the usual writers has it. Each of them is a factor."""
    spellings = [f"{name}_scale", f"{name}_scale_inv"]
    if name.rpartition(".")[2] == "weight":
        spellings.append(f"{name.removesuffix('weight')}scale_weight")
    return next(filter(names.__contains__, spellings), None)


def scales_by_row(
    scales: Array, shape: Sequence[int], block: Sequence[int] | None = None
) -> tuple[Array, int]:
    """A row of scales for each of the weight's, and how many elements share one. Raises `ValueError`.

    There may be one for the tensor, for each row, or for each `block` of rows and columns.
    """
    if scales.size == 1 or scales.shape == tuple(shape[:-1]):
        scales = scales.reshape([1] * len(shape) if scales.size == 1 else [*shape[:-1], 1])
    if scales.ndim != len(shape) or not scales.size:
        raise ValueError(f"it is {list(shape)}, and its scales are {list(scales.shape)}")
    stated = [*[None] * len(shape), *(block or ())][-len(shape) :]
    *rows, group = map(_sharing, shape, scales.shape, stated)
    for axis, repeats in enumerate(rows):
        scales = scales.take(np.arange(shape[axis]) // repeats, axis)
    return scales, group


def _sharing(extent: int, count: int, stated: int | None) -> int:
    for length in (1, extent, stated) if stated else (1, extent, _USUAL_BLOCK, extent // count):
        if length > 0 and -(-extent // length) == count:
            return length
    raise ValueError(f"{count} scales do not fit an axis of {extent}")


def with_scales_applied(tensors: Mapping[str, Any], own: Container[str]) -> dict[str, Any]:
    """The tensors with each scaled or float8 weight in float32. The names in `own` are the model's."""
    applied = dict(tensors)
    for name, tensor in tensors.items():
        scale = scale_of(name, tensors) if name in own else None
        if scale and scale not in own:
            if others := [each for each in (f"{name}_zero_point", f"{name}_g_idx") if each in tensors]:
                raise XpucError(
                    f"the weight {name!r} comes with {others[0]}", "compile the checkpoint's folder"
                )
            values = _widened(tensor, name)
            try:
                scales, group = scales_by_row(_widened(applied.pop(scale), scale), values.shape)
            except ValueError as error:
                raise XpucError(
                    f"{scale!r} does not fit {name!r}: {error}", "save the checkpoint again"
                ) from None
            applied[name] = values * scales.repeat(group, -1)[..., : values.shape[-1]]
        elif name in own and _is_float8(tensor):
            # Without a scale it is only a narrow float. But one may be there under a name that is not known.
            prefix = name.rpartition(".")[0]
            beside = (each for each in tensors if each.rpartition(".")[0] == prefix and each not in own)
            if other := next((each for each in beside if "scale" in each.removeprefix(prefix)), None):
                raise XpucError(
                    f"the float8 weight {name!r} comes with {other!r}, whose meaning xpuc does not know",
                    f"if the weight is to be multiplied by it, name it {name}_scale",
                )
            applied[name] = _widened(tensor, name)
    return applied


def _is_float8(tensor: object) -> bool:
    return "float8" in str(getattr(tensor, "dtype", ""))


def _widened(tensor: Any, name: str) -> Array:
    if not isinstance(tensor, FileTensor):
        tensor = to_array(tensor.float() if is_torch(tensor) else tensor, name)
    return np.asarray(tensor).astype(np.float32)
