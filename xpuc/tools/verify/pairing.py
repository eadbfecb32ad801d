"""Loading the PyTorch model that an artifact is compared with, and checking that their weights agree."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xpuc.compiler.frontend import calling
from xpuc.compiler.frontend.capture.export import Model
from xpuc.compiler.loading.examples import float_dtype
from xpuc.compiler.loading.load import load_model
from xpuc.format.dtypes import Array
from xpuc.format.manifest import DECODE, EVALUATE, MAIN, PREFILL, Manifest, Weight
from xpuc.format.weights import as_stored, match_weights, same_values
from xpuc.support.errors import XpucError
from xpuc.tools.verify.eager import Eager

_HALVES = ("float16", "bfloat16")


def load_reference(
    manifest: Manifest, path: Path, factory: str | None, trust: bool, mode: str | None
) -> Model:
    """A checkpoint in half precision is widened if the artifact's was."""
    scales = _owners_of_scales(manifest)
    dtypes = {each.model_dtype for each in manifest.weights if each.persistent and each.name not in scales}
    is_wide = "float32" in dtypes and dtypes.isdisjoint(_HALVES)
    model = load_model(path, factory, trust, float32=is_wide, mode=mode).model
    if is_wide and isinstance(model, nn.Module) and float_dtype(model) in (torch.float16, torch.bfloat16):
        model.float()
    return model


def text_context(manifest: Manifest, model: Any) -> int | None:
    """How many tokens the KV cache holds, if the entry points are those that xpuc makes to generate text."""
    if manifest.signatures.keys() != {PREFILL, DECODE} or not hasattr(model, "generation_config"):
        return None
    return manifest.signatures[DECODE].symbols[0].upper


def choose_entry(manifest: Manifest, asked: str | None) -> str:
    if not manifest.training:
        return manifest.main if asked is None else asked
    if asked not in (None, EVALUATE):
        raise XpucError(
            f"{asked!r} cannot be verified: a model file holds neither the loss nor the optimizer",
            f"leave out --entry to verify {EVALUATE!r}, the forward pass in eval mode",
        )
    return EVALUATE


def reference_for(entry: str, manifest: Manifest, model: Model) -> Model:
    """What computes the entry point: `forward`, or else the method or submodule of its name."""
    if context := text_context(manifest, model):
        from xpuc.compiler.language.step import with_cache

        cache = next(weight for weight in manifest.weights if weight.mutable)
        return with_cache(model, context, getattr(torch, cache.dtype))
    if manifest.language:
        raise XpucError(
            "the artifact generates text, and the model is not a causal language model",
            "give the Hugging Face folder or the hf:NAME that it was compiled from",
        )
    if entry == MAIN or manifest.training:
        return model
    if not (isinstance(model, nn.Module) and callable(getattr(model, entry, None))):
        raise XpucError(
            f"the model has no method or submodule for the entry point {entry!r}",
            "with --model, give a module that has one of that name",
        )
    return calling(model, entry)


def differing_weights(manifest: Manifest, arrays: Mapping[str, Array], eager: Eager) -> list[str]:
    """The weights that are not what compiling the model would store. Other names or shapes are refused."""
    persistent = [weight for weight in manifest.weights if weight.persistent]
    given = {name: each for name, each in eager.module.state_dict().items() if isinstance(each, torch.Tensor)}
    try:
        expected = match_weights(persistent, given)
    except XpucError as error:
        raise XpucError(
            "the model's weights do not fit the artifact\n" + error.message.split("\n", 1)[-1],
            "give the model that the artifact was compiled from",
        ) from error
    differing = [
        each for each in persistent if not _is_stored_alike(arrays[each.name], expected[each.name], each)
    ]
    owners = _owners_of_scales(manifest)
    known = {name for each in manifest.weights for name in (each.name, *each.aliases)}
    extra = [f"{name} (only in the model)" for name in given if name not in known]
    return [*dict.fromkeys(owners.get(each.name, each.name) for each in differing), *extra]


def _is_stored_alike(ours: Array, theirs: Array, weight: Weight) -> bool:
    try:
        return same_values(as_stored(ours, weight), as_stored(theirs, weight))
    except XpucError:  # The model's is too large for the stored dtype.
        return False


def _owners_of_scales(manifest: Manifest) -> dict[str, str]:
    return {each.quantization.scales: each.name for each in manifest.weights if each.quantization}
