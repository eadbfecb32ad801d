"""A compiled model at rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from xpuc.runtime.archive import reading_archive, write_archive
from xpuc.runtime.dtypes import DTYPES, Array, as_bytes
from xpuc.runtime.errors import XpucError
from xpuc.runtime.files import PathLike, as_path, find_companion, replace_pair, replacing
from xpuc.runtime.later_variants import describe_skipped
from xpuc.runtime.manifest import Manifest, Weight
from xpuc.runtime.safetensors import write_tensors
from xpuc.runtime.schema import ManifestError
from xpuc.runtime.validation import validate
from xpuc.runtime.weights import DIGEST_KEY, Checkpoint, as_stored, digest_of, match_weights, snapshot_state


@dataclass(frozen=True, eq=False, repr=False)
class Artifact:
    """What `xpuc.compile` returns: save it, or hand it to `xpuc.load_compiled`."""

    manifest: Manifest
    modules: Mapping[str, bytes]
    """SPIR-V modules and native binaries, by archive member."""
    weights: Mapping[str, Array]
    """By name, in the stored dtype. They may be views of the model's own memory, or of a mapped file."""
    weights_file: Path | None = None
    """Where the persistent weights are, when `weights` lacks them. It is not read until they are needed."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """By target, why a variant of the file is not in `manifest`."""

    def __post_init__(self) -> None:
        validate(self.manifest, self.modules)
        for weight in self.manifest.weights:
            array = self.weights.get(weight.name)
            if array is None:
                if not (weight.persistent and self.weights_file):
                    raise ManifestError(f"the weight {weight.name!r} is missing")
            elif array.dtype != DTYPES[weight.dtype] or array.shape != weight.shape:
                raise ManifestError(f"the weight {weight.name!r} is not {weight.dtype}{list(weight.shape)}")
        object.__setattr__(self, "weights", snapshot_state(self.manifest.weights, self.weights))

    def __repr__(self) -> str:
        return f"<xpuc.Artifact for {', '.join(variant.target for variant in self.manifest.variants)}>"

    @classmethod
    def load(cls, path: PathLike) -> "Artifact":
        """Read and check a saved artifact, without a device. The weights inside are checked and mapped."""
        path = as_path(path)
        with reading_archive(path) as (manifest, modules, weights, skipped):
            zeros = set(manifest.zeros)
            weights |= {weight.name: _zeros(weight) for weight in manifest.weights if weight.name in zeros}
            external = any(weight.name not in weights for weight in manifest.weights)
            weights_file = weights_beside(path).absolute() if external else None
            return cls(manifest, modules, weights, weights_file, skipped)

    def save(self, path: PathLike, *, external_weights: bool = False) -> None:
        """Write the artifact. If that fails, a file already at `path` stays as it was.

        With `external_weights`, the model's `state_dict()` goes to `<path>.safetensors` instead of inside.
        """
        path = as_path(path)
        if self.skipped:
            lines = ["saving would lose a part of the artifact", *describe_skipped(self.skipped)]
            raise XpucError("\n".join(lines), "copy the file instead, or install a newer xpuc")
        arrays = gather_weights(self)
        inside: dict[str, Array] = {}
        outside: dict[str, Array] = {}
        zeros = []
        for weight in self.manifest.weights:
            array = as_stored(arrays[weight.name], weight)
            if weight.mutable and not weight.persistent and not as_bytes(array).any():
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


def gather_weights(artifact: Artifact, checkpoint: Checkpoint | None = None) -> dict[str, Array]:
    """Every weight, the persistent ones from `checkpoint` if there is one."""
    digest = None
    if checkpoint is None:
        checkpoint, digest = artifact.weights_file, artifact.manifest.weights_digest
        if checkpoint is None:
            return dict(artifact.weights)
        checkpoint = find_companion(checkpoint, digest)
        if not checkpoint.exists():
            raise XpucError(
                f"the artifact was saved without its weights, and {checkpoint} does not exist",
                "put that file back, or pass the weights with weights= or --weights",
            )
    persistent = [weight for weight in artifact.manifest.weights if weight.persistent]
    return {**artifact.weights, **match_weights(persistent, checkpoint, digest)}
