"""A checkpoint is a safetensors file: the model's `state_dict()`, and all other state under `xpuc:` names."""

from collections.abc import Mapping
from pathlib import Path

from xpuc.format.dtypes import Array
from xpuc.format.manifest import Manifest, Weight
from xpuc.format.safetensors import read_tensors, write_tensors
from xpuc.format.weights import CHECKPOINT_DIGEST_KEY, digest_of, match_weights
from xpuc.support.errors import XpucError
from xpuc.support.files import replacing
from xpuc.support.wording import list_some

_VERSION = "1"
_VERSION_KEY, _OPTIMIZER_KEY = "xpuc.checkpoint_version", "xpuc.optimizer"
_WEIGHTS_ONLY = "to start from its weights alone, pass it to load_compiled as weights="


def saved_weights(manifest: Manifest) -> list[Weight]:
    return [weight for weight in manifest.weights if weight.persistent or weight.mutable]


def write_checkpoint(path: Path, optimizer: str, arrays: Mapping[str, Array]) -> None:
    metadata = {_VERSION_KEY: _VERSION, _OPTIMIZER_KEY: optimizer, CHECKPOINT_DIGEST_KEY: digest_of(arrays)}
    with replacing(path) as file:
        write_tensors(file, arrays, metadata)


def read_checkpoint(path: Path, optimizer: str, wanted: list[Weight]) -> dict[str, Array]:
    arrays, metadata = read_tensors(path)
    if _VERSION_KEY not in metadata:
        raise XpucError(f"{path} was not written by save_checkpoint", _WEIGHTS_ONLY)
    if metadata[_VERSION_KEY] != _VERSION:
        raise XpucError(
            f"{path} is a checkpoint of format {metadata[_VERSION_KEY]}, and this xpuc reads {_VERSION}",
            "install the version of xpuc that wrote it",
        )
    if metadata.get(CHECKPOINT_DIGEST_KEY) != digest_of(arrays):
        raise XpucError(f"{path} is damaged: its tensors have changed since it was saved", "copy it again")
    if metadata.get(_OPTIMIZER_KEY) != optimizer:
        raise XpucError(
            f"{path} is from training with {metadata.get(_OPTIMIZER_KEY)}, and this step has {optimizer}",
            _WEIGHTS_ONLY,
        )
    try:
        found = match_weights(wanted, arrays)
        if surplus := [name for name in arrays if name not in found]:
            raise XpucError(f"\n  this step has no {list_some(surplus)}")
    except XpucError as error:
        details = error.message.partition("\n")[2]
        raise XpucError(
            f"{path} is a checkpoint of another model, or of a step with other options\n{details}",
            f"load the artifact that saved it; or, {_WEIGHTS_ONLY}",
        ) from None
    return found
