"""Matching a checkpoint to the weights that a manifest lists."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from xpuc.runtime.dtypes import DTYPES, Array, as_bytes, is_bfloat16
from xpuc.runtime.errors import XpucError, warn_once
from xpuc.runtime.files import PathLike, as_path
from xpuc.runtime.manifest import Weight
from xpuc.runtime.quantization import dequantize, quantize
from xpuc.runtime.safetensors import Contents, find_mapping, read_tensors, release_pages
from xpuc.runtime.tensors import to_array
from xpuc.runtime.wording import count, list_some

Checkpoint: TypeAlias = PathLike | Mapping[str, Any]

DIGEST_KEY = "xpuc.weights_digest"
"""In the metadata of an artifact's external weights."""
CHECKPOINT_DIGEST_KEY = "xpuc.checkpoint_digest"
"""In that of a training step's checkpoint."""


def match_weights(
    wanted: Sequence[Weight], checkpoint: Checkpoint, digest: str | None = None
) -> dict[str, Array]:
    """A view of each wanted weight, in the checkpoint's own dtype: `as_stored` casts them one at a time.

    A quantized weight is quantized here, unless the checkpoint has its scales too. With a `digest`, a file
    that is marked with another or has changed is refused.
    """
    tensors, origin = _open(checkpoint, digest)
    forms = {w.name: form for w in wanted if (form := w.quantization) and form.scales not in tensors}
    scales = {form.scales for form in forms.values()}
    given = [
        replace(weight, dtype=weight.model_dtype, shape=form.shape)
        if (form := forms.get(weight.name))
        else weight
        for weight in wanted
        if weight.name not in scales
    ]
    arrays = _match(given, tensors, origin)
    for name, form in forms.items():
        arrays[name], arrays[form.scales] = quantize(arrays[name], form, name)
    return snapshot_state(wanted, arrays)


def as_state_dict(weights: Sequence[Weight], read: Callable[[Weight], Array]) -> dict[str, Array]:
    """The persistent weights as the model has them. `read` gives one as it is stored."""
    named = {weight.name: weight for weight in weights}
    scales = {weight.quantization.scales for weight in weights if weight.quantization}
    state: dict[str, Array] = {}
    for weight in weights:
        if weight.persistent and weight.name not in scales:
            value = read(weight)
            if form := weight.quantization:
                value = dequantize(value, read(named[form.scales]), form)
            value = value.astype(DTYPES[weight.model_dtype], copy=False)
            state.update(dict.fromkeys((weight.name, *weight.aliases), value))
    return state


def _match(wanted: Sequence[Weight], tensors: Mapping[str, Any], origin: str) -> dict[str, Array]:
    arrays, missing, unfit = {}, [], []
    for weight in wanted:
        names = [name for name in (weight.name, *weight.aliases) if name in tensors]
        if not names:
            missing.append(weight.name)
            continue
        array, *twins = (to_array(tensors[name], name) for name in names)
        arrays[weight.name] = array
        if array.shape != weight.shape:
            unfit.append(f"{names[0]} has shape {list(array.shape)} instead of {list(weight.shape)}")
        elif weight.quantization and weight.dtype == "int8" != array.dtype.name:
            unfit.append(f"{names[0]} comes with scales, but is {array.dtype.name} instead of int8")
        elif _kind(array.dtype) not in (_kind(DTYPES[weight.model_dtype]), _kind(DTYPES[weight.dtype])):
            unfit.append(f"{names[0]} is {array.dtype.name} instead of {weight.model_dtype}")
        elif not all(same_values(array, twin) for twin in twins):
            unfit.append(f"{' and '.join(names)} are tied in the model, but differ")

    if missing:
        known = {name for weight in wanted for name in (weight.name, *weight.aliases)}
        unused = [name for name in tensors if name not in known]
        unfit.append(f"{count(len(missing), 'weight')} missing: {list_some(missing)}")
        unfit += [f"{count(len(unused), 'name')} not in the model: {list_some(unused)}"] if unused else []
    if unfit:
        lines = unfit if len(unfit) <= 12 else [*unfit[:9], f"({len(unfit) - 11} more)", *unfit[-2:]]
        raise XpucError(
            "\n  ".join([f"{origin} do not fit the model", *lines]),
            "use the names and shapes of the compiled model's state_dict()",
        )
    return arrays


def as_stored(array: Array, weight: Weight) -> Array:
    try:
        with np.errstate(over="raise"):
            return array.astype(DTYPES[weight.dtype], copy=False)
    except FloatingPointError as error:
        wider = "the precision bf16 or fp32" if weight.dtype == "float16" else "a wider precision"
        raise XpucError(
            f"the weight {weight.name!r} has values too large for {weight.dtype}",
            f"compile with {wider}",
        ) from error


def digest_of(arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(as_bytes(array).data)
        release_pages(array)
    return digest.hexdigest()


def read_weights(path: Path, *, may_be_edited: bool) -> Contents:
    """A safetensors file. If xpuc wrote it, it is held to the digest that it carries.

    An edit that keeps the metadata looks like damage, so a file that the user chose only gets a warning.
    """
    tensors, metadata = contents = read_tensors(path)
    marks = {metadata[key] for key in (DIGEST_KEY, CHECKPOINT_DIGEST_KEY) if key in metadata}
    if marks and marks != {digest_of(tensors)}:
        change = "its tensors have changed since it was saved"
        hint = "copy it again; if they were changed on purpose, save them without xpuc's metadata"
        if not may_be_edited:
            raise XpucError(f"{path} is damaged: {change}", hint)
        warn_once(f"{path} is damaged or was edited: {change}\nhint: {hint}")
    return contents


def snapshot_state(weights: Sequence[Weight], arrays: Mapping[str, Array]) -> dict[str, Array]:
    """With the mutable weights copied: a view would follow the PyTorch model as its own calls update them."""
    mutable = {weight.name for weight in weights if weight.mutable}
    return {
        name: array.copy() if name in mutable and _may_change(array) else array
        for name, array in arrays.items()
    }


def _may_change(array: Array) -> bool:
    """A mapped file does not, and PyTorch refuses to write to a broadcast."""
    return find_mapping(array) is None and (array.size <= 1 or any(array.strides))


def _open(checkpoint: Checkpoint, digest: str | None) -> tuple[Mapping[str, Any], str]:
    if isinstance(checkpoint, Mapping):
        return checkpoint, "the given weights"
    if isinstance(checkpoint, str | os.PathLike):
        tensors, metadata = read_weights(as_path(checkpoint), may_be_edited=digest is None)
        if digest is not None and metadata.get(DIGEST_KEY, digest) != digest:
            raise XpucError(
                f"{checkpoint} holds other weights than those that the artifact was saved with",
                "put back the file that was saved with it, or compile again; "
                "to use these all the same, pass them with weights= or --weights",
            )
        return tensors, f"the weights in {checkpoint}"
    raise XpucError(
        f"weights cannot be of type {type(checkpoint).__name__}",
        "pass the path of a safetensors file, or a mapping such as model.state_dict()",
    )


def _kind(dtype: np.dtype[Any]) -> str:
    return "f" if is_bfloat16(dtype) else dtype.kind


def same_values(first: Array, second: Array) -> bool:
    if first.__array_interface__ == second.__array_interface__:
        return True
    is_alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return is_alike and np.array_equal(as_bytes(first), as_bytes(second))
