"""A mixture's experts, which a checkpoint has one by one and a model of transformers in one tensor."""

from collections.abc import Collection, Iterator, Mapping
from itertools import count, takewhile
from typing import Any

import numpy as np

from xpuc.format.dtypes import Array
from xpuc.format.scaled_weights import with_scales_applied
from xpuc.format.tensors import to_array
from xpuc.format.weight_store import FileTensor, WeightStore
from xpuc.support.errors import XpucError

_LAYERS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}
"""For each of the model's tensors, the layers of an expert whose rows it has, in each usual spelling."""
_SAVED_BLOCK, _BLOCK = ".block_sparse_moe.", ".mlp."


def with_experts_stacked(tensors: Mapping[str, Any], own: Collection[str]) -> Mapping[str, Any]:
    """The tensors, with those of the model's `own` names that they have expert by expert."""
    lacking = [name for name in own if name not in tensors and name.split(".")[-2:-1] == ["experts"]]
    if any(_BLOCK in name for name in lacking):
        tensors = {str(name).replace(_SAVED_BLOCK, _BLOCK): each for name, each in tensors.items()}
    found = {name: experts for name in lacking if (experts := _experts_of(name, tensors))}
    if not found:
        return tensors
    parts = (tensors[name] for experts in found.values() for expert in experts for name in expert)
    nbytes = sum(getattr(each, "nbytes", 0) for each in parts)
    return {**tensors, **WeightStore.collected(_stacked(found, tensors), nbytes).tensors}


def _experts_of(name: str, tensors: Mapping[str, Any]) -> list[list[str]]:
    """The names of each one's weights."""
    parent, _, last = name.rpartition(".")
    for layers in _LAYERS.get(last, ()):
        names = ([f"{parent}.{number}.{layer}.weight" for layer in layers] for number in count())
        if experts := list(takewhile(lambda expert: all(each in tensors for each in expert), names)):
            return experts
    return []


def _stacked(found: Mapping[str, list[list[str]]], tensors: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    for name, experts in found.items():
        names = [each for expert in experts for each in expert]
        scaled = with_scales_applied(tensors, set(names))
        parts = [np.asarray(x) if isinstance(x := scaled[n], FileTensor) else to_array(x, n) for n in names]
        if len({(each.dtype, each.shape) for each in parts}) > 1 or parts[0].ndim != 2:
            raise XpucError(
                f"the experts of {name} are not matrices of one shape and type", "save the checkpoint again"
            )
        yield name, np.stack(parts).reshape(len(experts), -1, parts[0].shape[1])
