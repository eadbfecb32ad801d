"""Matching a checkpoint to the weights that a manifest lists."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from xpuc.format.dtypes import DTYPES, Array, as_bytes, is_bfloat16
from xpuc.format.experts import with_experts_stacked
from xpuc.format.manifest import Manifest, Weight
from xpuc.format.quantization import dequantize, quantize
from xpuc.format.repository import ADAPTER_CONFIG, file_within, read_json
from xpuc.format.safetensors import Header, open_tensors
from xpuc.format.saved_names import with_model_names
from xpuc.format.scaled_weights import with_scales_applied
from xpuc.format.tensors import to_array
from xpuc.format.weight_store import FileTensor, Tensor, WeightStore
from xpuc.support.errors import XpucError
from xpuc.support.files import PathLike, as_path
from xpuc.support.wording import count, list_some


@dataclass(frozen=True)
class Adapted:
    """Weights with a LoRA adapter added: those of `base`, or else the artifact's own."""

    adapter: PathLike
    base: "Checkpoint | None" = None


Checkpoint: TypeAlias = PathLike | Mapping[str, Any] | Adapted

DIGEST_KEY = "xpuc.weights_digest"
"""In the metadata of an artifact's external weights."""
CHECKPOINT_DIGEST_KEY = "xpuc.checkpoint_digest"
"""In that of a training step's checkpoint."""
_GIVEN = "the given weights"
_RENAMED = "; transformers keeps them with save_pretrained(FOLDER, save_original_format=False)"
_IN_A_FOLDER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index*json",
    "*.safetensors",
)
"""Where its weights are, from the first place to look."""
_STORED = re.compile(
    r"(?:(.+\.)?stored_(\w+)|(.+)\.coded)\.(?:codes|\w+_bits|\w*scales|zeros|\w*offsets|values)"
)
"""A part of a weight that a GGUF file, a quantized checkpoint or an ONNX file had in a form of its own."""


def with_adapter(weights: Checkpoint | None, adapter: PathLike | None) -> Checkpoint | None:
    """The `weights` and `adapter` of a load, as one value."""
    return weights if adapter is None else Adapted(adapter, weights)


def match_weights(wanted: Sequence[Weight], tensors: Mapping[str, Any]) -> dict[str, Array]:
    """A view of each wanted weight, in the dtype that it is given in: `as_stored` casts them one at a time.

    A quantized weight is quantized here, unless its scales are given too.
    """
    return {name: np.asarray(each) for name, each in _quantized(wanted, tensors, _GIVEN).items()}


def store_weights(
    wanted: Sequence[Weight], checkpoint: Checkpoint, manifest: Manifest | None = None
) -> WeightStore:
    """As `match_weights`, but they do not follow later changes to the checkpoint.

    With `manifest`, it may have the names that transformers saves them under.
    """
    origin = (
        f"the weights in {os.fspath(checkpoint)}" if isinstance(checkpoint, str | os.PathLike) else _GIVEN
    )
    tensors = open_checkpoint(checkpoint)
    named = with_model_names(tensors, manifest) if manifest else tensors
    return WeightStore.of(_quantized(wanted, named, origin))


def open_checkpoint(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The tensors of a mapping, a safetensors file, an index of such files, or a folder with either."""
    if isinstance(checkpoint, Mapping):
        return checkpoint
    if not isinstance(checkpoint, str | os.PathLike):
        raise XpucError(
            f"weights cannot be of type {type(checkpoint).__name__}",
            "pass the path of a safetensors file, or a mapping such as model.state_dict()",
        )
    path = as_path(checkpoint)
    if os.path.isdir(path):
        path = _weights_in(path)
    return _open_shards(path) if path.suffix.lower() == ".json" else open_weights(path).tensors


def _weights_in(folder: Path) -> Path:
    for pattern in _IN_A_FOLDER:
        names = sorted(
            each.name for each in folder.glob(pattern) if not each.name.startswith((".", "adapter_"))
        )
        if len(names) == 1:
            return file_within(folder, names[0])
        if names:
            raise XpucError(
                f"{folder} holds {list_some(names)}, and nothing says which are the model",
                "give one of the files, or put their model.safetensors.index.json beside them",
            )
    if (folder / ADAPTER_CONFIG).exists():
        raise XpucError(f"{folder} is an adapter, and no whole model", "give it with adapter= or --adapter")
    raise XpucError(f"{folder} holds no safetensors file", "save the model there with save_pretrained")


def _open_shards(index: Path) -> dict[str, FileTensor]:
    places = read_json(index).get("weight_map")
    if not (isinstance(places, dict) and all(isinstance(each, str) for each in places.values())):
        raise XpucError(
            f"{index} is no index of shards: it has no weight_map of names and files",
            "give model.safetensors.index.json, or its folder",
        )
    paths = {name: file_within(index.parent, name) for name in dict.fromkeys(places.values())}
    # However many ways the index has to spell a file's name, it is opened once.
    shards = {path: open_weights(path).tensors for path in dict.fromkeys(paths.values())}
    if lacking := [name for name, file in places.items() if name not in shards[paths[file]]]:
        raise XpucError(
            f"the shards lack tensors that {index} lists, or hold them in a type that xpuc lacks: "
            f"{list_some(lacking)}",
            "download or save the whole checkpoint again",
        )
    return {name: shards[paths[file]][name] for name, file in places.items()}


def unquantized(weight: Weight) -> Weight:
    """As the model has it."""
    form = weight.quantization
    return replace(weight, dtype=weight.model_dtype, shape=form.shape, quantization=None) if form else weight


def parts_by_weight(weights: Sequence[Weight]) -> dict[str, list[str]]:
    """For each that is kept in the form that its file had, the names of its codes, scales and the like."""
    found: dict[str, list[str]] = {}
    for weight in weights:
        if match := _STORED.fullmatch(weight.name):
            found.setdefault("".join(match.groups("")), []).append(weight.name)
    return found


def refuse_changes(weights: Sequence[Weight], names: Iterable[str]) -> None:
    """If any of these names is that of a weight which is kept in parts."""
    if kept := list(filter(parts_by_weight(weights).__contains__, names)):
        raise XpucError(
            f"the artifact holds {list_some(kept, 3)} as the file that it was compiled from had them, "
            "and they cannot be changed",
            "compile the other file, or compile the original model with --quantize",
        )


def store_file_weights(wanted: Sequence[Weight], header: Header, path: Path) -> WeightStore:
    return WeightStore.of(_quantized(wanted, header.tensors, f"the weights in {path}"))


def _quantized(wanted: Sequence[Weight], tensors: Mapping[str, Any], origin: str) -> dict[str, Tensor]:
    forms = {w.name: form for w in wanted if (form := w.quantization) and form.scales not in tensors}
    scales = {form.scales for form in forms.values()}
    given = [unquantized(each) if each.name in forms else each for each in wanted if each.name not in scales]
    own = {name for weight in wanted for name in (weight.name, *weight.aliases)}
    arrays = _match(given, with_scales_applied(with_experts_stacked(tensors, own), own), origin)
    for name, form in forms.items():
        arrays[name], arrays[form.scales] = quantize(np.asarray(arrays[name]), form, name)
    fixed = (weight for weight in wanted if weight.digest)
    if others := [each.name for each in fixed if _digest(arrays[each.name], each) != each.digest]:
        raise XpucError(
            f"{origin} do not fit the model\n  it was compiled for another value of {list_some(others)}, "
            "which its Python code reads",
            "compile the model with these weights",
        )
    return arrays


def fix_values(
    weights: Sequence[Weight], values: Mapping[str, Tensor], names: Collection[str]
) -> tuple[Weight, ...]:
    """No other value can then be loaded for the weights of these names."""
    if changed := [each.name for each in weights if each.name in names and each.mutable]:
        raise XpucError(
            f"the model reads {list_some(changed)} into Python, and changes it on a path that the example "
            "does not take",
            "compile it with an example that takes that path",
        )
    return tuple(
        replace(each, digest=_digest(values[each.name], each))
        if each.name in names and each.persistent
        else each
        for each in weights
    )


def _digest(value: Tensor, weight: Weight) -> str:
    return hashlib.sha256(as_bytes(as_stored(np.asarray(value), weight)).data).hexdigest()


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


def _match(wanted: Sequence[Weight], tensors: Mapping[str, Any], origin: str) -> dict[str, Tensor]:
    arrays, missing, unfit = {}, [], []
    for weight in wanted:
        names = [name for name in (weight.name, *weight.aliases) if name in tensors]
        if not names:
            missing.append(weight.name)
            continue
        array, *twins = (_as_tensor(tensors[name], name) for name in names)
        arrays[weight.name] = array
        if array.shape != weight.shape:
            unfit.append(f"{names[0]} has shape {list(array.shape)} instead of {list(weight.shape)}")
        elif weight.quantization and weight.dtype == "int8" != array.dtype.name:
            unfit.append(f"{names[0]} comes with scales, but is {array.dtype.name} instead of int8")
        elif _kind(array.dtype) not in (_kind(DTYPES[weight.model_dtype]), _kind(DTYPES[weight.dtype])):
            unfit.append(f"{names[0]} is {array.dtype.name} instead of {weight.model_dtype}")
        elif not all(same_values(np.asarray(array), np.asarray(twin)) for twin in twins):
            unfit.append(f"{' and '.join(names)} are tied in the model, but differ")

    if missing:
        refuse_changes(wanted, tensors)
        known = {name for weight in wanted for name in (weight.name, *weight.aliases)}
        unused = [name for name in tensors if name not in known]
        unfit.append(f"{count(len(missing), 'weight')} missing: {list_some(missing)}")
        unfit += [f"{count(len(unused), 'name')} not in the model: {list_some(unused)}"] if unused else []
    if unfit:
        lines = unfit if len(unfit) <= 12 else [*unfit[:9], f"({len(unfit) - 11} more)", *unfit[-2:]]
        raise XpucError(
            "\n  ".join([f"{origin} do not fit the model", *lines]),
            "use the names and shapes of the compiled model's state_dict()" + _RENAMED * bool(missing),
        )
    return arrays


def _as_tensor(value: object, name: str) -> Tensor:
    return value if isinstance(value, FileTensor) else to_array(value, name)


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


def digest_of(arrays: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = np.asarray(arrays[name])
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(as_bytes(array).data)
    return digest.hexdigest()


def open_weights(path: Path) -> Header:
    """A safetensors file. If xpuc wrote it, it is held to the digest that it carries."""
    tensors, metadata = header = open_tensors(path)
    marks = {metadata[key] for key in (DIGEST_KEY, CHECKPOINT_DIGEST_KEY) if key in metadata}
    if marks and marks != {digest_of(tensors)}:
        raise XpucError(
            f"{path} is damaged: its tensors have changed since it was saved",
            "copy it again; if they were changed on purpose, save them without xpuc's metadata",
        )
    return header


def _kind(dtype: np.dtype[Any]) -> str:
    return "f" if is_bfloat16(dtype) else dtype.kind


def same_values(first: Array, second: Array) -> bool:
    if first.__array_interface__ == second.__array_interface__:
        return True
    is_alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return is_alike and np.array_equal(as_bytes(first), as_bytes(second))


# The state of a program's random generator, which is a mutable weight like any other.

RANDOM_STATE = Weight("xpuc:random", "int64", (2,), "int64", persistent=False, mutable=True)
"""The seed, then how many calls have drawn from it."""


def initial_state(seed: int) -> Array:
    return np.array([seed, 0], np.uint64).view(np.int64)


def seeded(arrays: WeightStore, seed: int | None) -> WeightStore:
    """The weights, with the generator at the start of the stream of `seed`, or of a random seed."""
    state = initial_state(int.from_bytes(os.urandom(8), "little") if seed is None else checked_seed(seed))
    return arrays | {RANDOM_STATE.name: state} if RANDOM_STATE.name in arrays else arrays


def checked_seed(seed: int) -> int:
    """Every seed that a user gives passes through here."""
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 2**64:
        raise XpucError(f"{seed!r} cannot be a seed", "pass an integer from 0 to 2**64 - 1")
    return int(seed)
