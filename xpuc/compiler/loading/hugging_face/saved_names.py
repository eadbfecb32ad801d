"""What an artifact records of a model of transformers, so that it can take the model's checkpoints."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from xpuc.format.manifest import Manifest


def with_saved_names(manifest: Manifest, model: Any) -> Manifest:
    """Only a tensor that is saved as it is gets one. If another keeps its name, the names tell nothing."""
    if not isinstance(model, transformers.PreTrainedModel):
        return manifest
    tensors = {name: each for name, each in model.state_dict().items() if isinstance(each, torch.Tensor)}
    state = {name: torch.empty_like(each, device="meta") for name, each in tensors.items()}
    names = {id(each): name for name, each in state.items()}
    try:
        saved = revert_weight_conversion(model, dict(state))
    except Exception:  # Some conversions have no reverse, or none without values, and each fails its own way.
        return manifest
    if any(name in state and id(each) not in names for name, each in saved.items()):
        return manifest
    pairs = ((names[id(each)], name) for name, each in saved.items() if id(each) in names)
    renamed = tuple(sorted((own, other) for own, other in pairs if own != other))
    return replace(manifest, saved_names=renamed, base_prefix=model.base_model_prefix)
