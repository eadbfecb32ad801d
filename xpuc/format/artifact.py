"""A compiled model that is on no device: checked when it is made, saved and loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from xpuc.format.archive import describe_skipped, reading_archive, write_archive
from xpuc.format.dtypes import DTYPES, Array, as_bytes
from xpuc.format.manifest import Manifest, Weight
from xpuc.format.safetensors import write_tensors
from xpuc.format.schema import ManifestError
from xpuc.format.validation import validate
from xpuc.format.weight_store import Tensor, WeightStore
from xpuc.format.weights import (
    DIGEST_KEY,
    Checkpoint,
    as_stored,
    digest_of,
    open_weights,
    store_file_weights,
    store_weights,
)
from xpuc.support.errors import XpucError
from xpuc.support.files import PathLike, as_path, find_companion, remove_waiting, replace_pair, replacing
from xpuc.support.open_files import Stamp


@dataclass(frozen=True, eq=False, repr=False)
class Artifact:
    """What `xpuc.compile` returns: save it, or hand it to `xpuc.load_compiled`."""

    manifest: Manifest
    modules: Mapping[str, bytes]
    """By archive member: SPIR-V modules, native binaries, debug information and what pipelines need."""
    weights: Mapping[str, Array]
    """By name, in the stored dtype. They become a `WeightStore`, so later changes do not reach them."""
    weights_file: Path | None = None
    """Where the persistent weights are, when `weights` lacks them. It is not read until they are needed."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """By target, why a variant of the file is not in `manifest`."""
    _weights_stamp: Stamp | None = None
    """The size and times of `weights_file` when the artifact was loaded."""

    def __post_init__(self) -> None:
        validate(self.manifest, self.modules)
        store = WeightStore.of(self.weights)
        object.__setattr__(self, "weights", store)
        for weight in self.manifest.weights:
            array = store.tensors.get(weight.name)
            if array is None:
                if not (weight.persistent and self.weights_file):
                    raise ManifestError(f"the weight {weight.name!r} is missing")
            elif array.dtype != DTYPES[weight.dtype] or array.shape != weight.shape:
                raise ManifestError(f"the weight {weight.name!r} is not {weight.dtype}{list(weight.shape)}")

    def __repr__(self) -> str:
        return f"<xpuc.Artifact for {', '.join(variant.target for variant in self.manifest.variants)}>"

    @classmethod
    def load(cls, path: PathLike) -> "Artifact":
        """Read and check a saved artifact, without a device."""
        path = as_path(path)
        with reading_archive(path) as (manifest, modules, weights, skipped):
            zeros = set(manifest.zeros)
            left_out = {weight.name: _zeros(weight) for weight in manifest.weights if weight.name in zeros}
            store = WeightStore.of({**weights, **left_out})
            if all(weight.name in store for weight in manifest.weights):
                return cls(manifest, modules, store, None, skipped)
            beside = weights_beside(path).absolute()
            return cls(manifest, modules, store, beside, skipped, _stamp(beside))

    def save(self, path: PathLike, *, external_weights: bool = False) -> None:
        """Write the artifact. If that fails, a file already at `path` stays as it was.

        With `external_weights`, the model's `state_dict()` goes to `<path>.safetensors` instead of inside.
        """
        path = as_path(path)
        if self.skipped:
            lines = ["saving would lose a part of the artifact", *describe_skipped(self.skipped)]
            raise XpucError("\n".join(lines), "copy the file instead, or install a newer xpuc")
        arrays = gather_weights(self)
        inside: dict[str, Tensor] = {}
        outside: dict[str, Tensor] = {}
        zeros = []
        for weight in self.manifest.weights:
            array = arrays.tensors[weight.name]
            if array.dtype != DTYPES[weight.dtype]:
                array = as_stored(np.asarray(array), weight)
            if weight.mutable and not weight.persistent and not as_bytes(np.asarray(array)).any():
                zeros.append(weight.name)
            else:
                (outside if external_weights and weight.persistent else inside)[weight.name] = array
        digest = digest_of(outside) if outside else ""
        manifest = replace(self.manifest, weights_digest=digest, zeros=tuple(zeros))
        write = partial(write_archive, manifest=manifest, modules=self.modules, weights=inside)
        if outside:
            write_weights = partial(write_tensors, tensors=outside, metadata={DIGEST_KEY: digest})
            replace_pair(path, write, weights_beside(path), write_weights, digest)
        else:
            with replacing(path) as file:
                write(file)
        remove_waiting(weights_beside(path))


def _zeros(weight: Weight) -> Array:
    """A view of one element, so that nothing of its size is allocated until a device has room for it."""
    if weight.persistent or not weight.mutable:
        raise ManifestError(f"the weight {weight.name!r} is left out, and is not state")
    try:
        return np.broadcast_to(np.zeros((), DTYPES[weight.dtype]), weight.shape)
    except (KeyError, ValueError):
        raise ManifestError(f"the weight {weight.name!r} has no valid dtype and shape") from None


def weights_beside(path: Path) -> Path:
    # The whole name is kept: `model.safetensors` is often the user's own checkpoint.
    return Path(f"{path}.safetensors")


def gather_weights(artifact: Artifact, checkpoint: Checkpoint | None = None) -> WeightStore:
    """Every weight, the persistent ones from `checkpoint` if there is one."""
    inside = WeightStore.of(artifact.weights)
    persistent = [weight for weight in artifact.manifest.weights if weight.persistent]
    if checkpoint is not None:
        return inside | store_weights(persistent, checkpoint, artifact.manifest)
    if artifact.weights_file is None:
        return inside
    digest = artifact.manifest.weights_digest
    path = find_companion(artifact.weights_file, digest)
    if not path.exists():
        raise XpucError(
            f"the artifact was saved without its weights, and {path} does not exist",
            "put that file back, or pass the weights with weights= or --weights",
        )
    header = open_weights(path)
    # Another tool's file has no mark. It is the user's choice if it was there when the artifact was loaded.
    mark = header.metadata.get(DIGEST_KEY)
    if mark != digest and (mark is not None or _stamp(path) != artifact._weights_stamp):
        raise XpucError(
            f"{path} holds other weights than those that the artifact was saved with",
            "put back the file that was saved with it, or compile again; "
            "to use these all the same, pass them with weights= or --weights",
        )
    return inside | store_file_weights(persistent, header, path)


def _stamp(path: Path) -> Stamp | None:
    try:
        return Stamp.of(path)
    except OSError:
        return None
