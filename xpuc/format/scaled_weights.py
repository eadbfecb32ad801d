"""Weights that a checkpoint stores divided by a scale, as is usual for float8."""

from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.tensors import is_torch, to_array
from xpuc.format.weight_store import FileTensor
from xpuc.support.errors import XpucError

_USUAL_BLOCK = 128
_OTHER_PARTS = ("zero_point", "g_idx", "scale_2", "global_scale")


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


def with_scales_applied(tensors: Mapping[str, Any], own: Collection[str]) -> Mapping[str, Any]:
    """The tensors with each scaled or float8 weight in float32, and None for the scales that were used.

    `own` are the model's names, of which none is such a scale.
    """
    changes: dict[str, Any] = {}
    for name in filter(tensors.__contains__, own):
        if (scale := scale_of(name, tensors)) and scale not in own and tensors[scale] is not None:
            _refuse_any(name, [f"{name}_{key}" for key in _OTHER_PARTS if f"{name}_{key}" in tensors])
            values = _widened(tensors[name], name)
            try:
                scales, group = scales_by_row(_widened(tensors[scale], scale), values.shape)
            except ValueError as error:
                raise XpucError(
                    f"{scale!r} does not fit {name!r}: {error}", "save the checkpoint again"
                ) from None
            changes |= {name: values * scales.repeat(group, -1)[..., : values.shape[-1]], scale: None}
        elif is_float8(tensors[name]):
            # Without a scale it is only a narrow float. But one may be there under a name that is not known.
            layer = name.rpartition(".")[0]
            beside = (
                each for each in map(str, tensors) if each.rpartition(".")[0] == layer and each not in own
            )
            _refuse_any(name, [each for each in beside if "scale" in each.removeprefix(layer)])
            changes[name] = _widened(tensors[name], name)
    return {**tensors, **changes} if changes else tensors


def _refuse_any(name: str, others: Sequence[str]) -> None:
    if others:
        raise XpucError(
            f"the weight {name!r} comes with {others[0]!r}, which xpuc cannot apply here",
            f"compile the checkpoint's folder; or, if that is the weight's one factor, name it {name}_scale",
        )


def is_float8(tensor: object) -> bool:
    return "float8" in str(getattr(tensor, "dtype", ""))


def _widened(tensor: Any, name: str) -> Array:
    if not isinstance(tensor, FileTensor):
        tensor = to_array(tensor.float() if is_torch(tensor) else tensor, name)
    return np.asarray(tensor).astype(np.float32)
