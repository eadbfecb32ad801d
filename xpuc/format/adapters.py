"""A LoRA adapter as peft saves it, and adding it to the weights that it was trained on."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpuc.format.artifact import Artifact, gather_weights
from xpuc.format.dtypes import Array, count_bytes
from xpuc.format.experts import with_experts_stacked
from xpuc.format.manifest import Weight
from xpuc.format.repository import ADAPTER_CONFIG, Repository, file_within
from xpuc.format.saved_names import with_model_names
from xpuc.format.scaled_weights import with_scales_applied
from xpuc.format.weight_store import Tensor, WeightStore
from xpuc.format.weights import (
    Adapted,
    as_stored,
    match_weights,
    open_checkpoint,
    open_weights,
    refuse_changes,
    same_values,
    store_weights,
    unquantized,
)
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some

WEIGHTS = "adapter_model.safetensors"
MERGE_HINT = "merge it into its base with peft's merge_and_unload(), and compile the result"

_KNOWN = {
    name
    for names in (
        "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern fan_in_fan_out init_lora_weights",
        # The saved tensors show these.
        "target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias lora_bias",
        "use_dora ensure_weight_tying",
        # For training alone, and records.
        "lora_dropout inference_mode eva_config megatron_core qalora_group_size runtime_config",
        "base_model_name_or_path revision task_type auto_mapping peft_version unsloth_fixed",
    )
    for name in names.split()
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""Other ways to initialize an adapter also change its base."""
_KEY = re.compile(
    r"(?P<module>.+)\.(?P<role>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)"
    r"(\.weight)?"
)
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\.")
"""With `bias="all"`, peft saves a replaced layer's bias under these names too."""
_MOST_REPEATS, _MOST_CHOICES = 4, 8
"""In a pattern of layers' names. With more, matching one name could take hours."""


@dataclass(frozen=True)
class LowRank:
    """What an adapter adds to one layer's weight: `scale * up @ down`, whose rows are the outputs."""

    down: Tensor
    up: Tensor
    scale: float
    is_embedding: bool
    magnitudes: Tensor | None
    """Under DoRA, the length of each row after that."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.up.shape[0], *self.down.shape[1:]


@dataclass
class Adapter:
    """Its changes, by the name of the weight in the base."""

    name: str
    config: dict[str, Any]
    low_ranks: dict[str, LowRank] = field(default_factory=dict)
    offsets: dict[str, Array] = field(default_factory=dict)
    """Added to biases."""
    replaced: dict[str, Tensor] = field(default_factory=dict)
    """For this use of the weight alone, if it is tied."""
    bases: dict[str, Tensor] = field(default_factory=dict)
    """Copies of adapted weights as training found them, which replace them in all their uses."""

    @property
    def names(self) -> list[str]:
        return list({**self.low_ranks, **self.offsets, **self.replaced, **self.bases})

    def prefix_in(self, names: Sequence[str]) -> str:
        """What a model has before the adapter's names: nothing, unless its base is a part of the model."""
        first, known = self.names[0], set(names)
        prefixes = [name.removesuffix(first) for name in names if f".{name}".endswith(f".{first}")]
        fitting = [each for each in prefixes if all(each + name in known for name in self.names)]
        if "" in fitting or len(fitting) == 1:
            return min(fitting)
        prefix = min(prefixes, key=len) if prefixes and not fitting else ""
        raise self.misfit(f"it lacks {list_some(n for n in self.names if prefix + n not in known)}")

    def applied(self, name: str, base: Array, is_transposed: bool) -> Array:
        """The weight `name` with its changes. A layer that `is_transposed` has a row for each input."""
        value = np.asarray(self.replaced.get(name, base))
        if value.shape != base.shape:
            raise self.misfit(f"{name} has shape {list(base.shape)}, and the adapter's {list(value.shape)}")
        if name in self.offsets:
            if self.offsets[name].shape != value.shape:
                raise self.misfit(f"{name} has shape {list(value.shape)}")
            value = _wide(value) + self.offsets[name]
        if (change := self.low_ranks.get(name)) is None:
            return value
        is_transposed |= change.is_embedding
        rows = value.T if is_transposed else value
        if rows.shape != change.shape:
            raise self.misfit(f"{name} has shape {list(rows.shape)}, and its change {list(change.shape)}")
        rank = change.down.shape[0]
        product = (_wide(change.up).reshape(-1, rank) * change.scale) @ _wide(change.down).reshape(rank, -1)
        merged: Array = product + _wide(rows).reshape(product.shape)
        if change.magnitudes is not None:
            merged *= _wide(change.magnitudes).reshape(-1, 1) / np.linalg.norm(merged, axis=1, keepdims=True)
        if not np.isfinite(merged).all():
            raise XpucError(f"the adapter {self.name} gives {name} an infinity or a NaN", "train it again")
        return merged.reshape(rows.shape).T if is_transposed else merged.reshape(rows.shape)

    def misfit(self, problem: str) -> XpucError:
        base = self.config.get("base_model_name_or_path")
        return XpucError(
            f"the adapter {self.name} does not fit the model: {problem}",
            f"use the model that it was trained on{f', {base}' if base else ''}",
        )


def _wide(tensor: Tensor) -> Array:
    array = np.asarray(tensor)
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def read_adapter(repository: Repository, tensors: Mapping[str, Tensor] | None = None) -> Adapter:
    """`tensors` take the place of its safetensors file. A setting that a later peft adds is refused."""
    config = repository.read_json(ADAPTER_CONFIG)
    lacking = [f"{name}={value!r}" for name, value in config.items() if name not in _KNOWN and value]
    if config.get("peft_type") != "LORA":
        lacking = [f"peft_type={config.get('peft_type')!r}"]
    elif config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        lacking.append(f"init_lora_weights={config['init_lora_weights']!r}")
    if lacking:
        raise XpucError(f"the adapter {repository} has {list_some(lacking)}, which xpuc lacks", MERGE_HINT)
    if tensors is None:
        if (path := repository.find(WEIGHTS)) is None:
            raise XpucError(
                f"the adapter {repository} has no {WEIGHTS}", "save it again with peft, or compile it itself"
            )
        tensors = open_weights(file_within(path.parent, path.name)).tensors
    adapter = Adapter(str(repository), config)
    layers: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        name = key.removeprefix("base_model.model.")
        if match := _KEY.fullmatch(name):
            layers.setdefault(match["module"], {})[match["role"]] = tensor
        elif ".base_layer." in name:
            adapter.bases[name.replace(".base_layer.", ".")] = tensor
        elif not _SPARE_COPY.search(name):
            adapter.replaced[name] = tensor
    try:
        for module, parts in layers.items():
            _add_layer(adapter, module, parts)
        if not adapter.names:
            raise ValueError("it has no weights")
    except (ValueError, TypeError, AttributeError, OverflowError, re.error) as error:
        raise XpucError(
            f"the adapter {repository} is not valid: {error}", "save it again with peft"
        ) from error
    return adapter


def _add_layer(adapter: Adapter, module: str, parts: Mapping[str, Tensor]) -> None:
    config, is_embedding = adapter.config, "lora_embedding_A" in parts
    roles = [f"lora_embedding_{each}" if is_embedding else f"lora_{each}.weight" for each in "AB"]
    roles += ["lora_magnitude_vector"] * bool(config.get("use_dora"))
    roles += ["lora_B.bias"] * bool(config.get("lora_bias"))
    if set(parts) != set(roles):
        raise ValueError(f"{module} has {list_some(parts)} instead of {list_some(roles)}")
    down, up, magnitudes = parts[roles[0]], parts[roles[1]], parts.get("lora_magnitude_vector")
    rank = _by_pattern(config.get("rank_pattern"), module, config.get("r", 8))
    alpha = _by_pattern(config.get("alpha_pattern"), module, config.get("lora_alpha", 8))
    if not (rank > 0 and down.shape[:1] == up.shape[1:2] == (rank,) == (math.prod(up.shape[1:]),)):
        raise ValueError(
            f"{module} has factors of {list(down.shape)} and {list(up.shape)}, and the rank {rank}"
        )
    if magnitudes is not None and math.prod(magnitudes.shape) != up.shape[0]:
        raise ValueError(f"{module} has {math.prod(magnitudes.shape)} magnitudes for {up.shape[0]} outputs")
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    adapter.low_ranks[f"{module}.weight"] = LowRank(down, up, scale, is_embedding, magnitudes)
    if "lora_B.bias" in parts:
        adapter.offsets[f"{module}.bias"] = _wide(parts["lora_B.bias"]) * scale


def _by_pattern(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """As in peft, the first counts that matches the name's last parts."""
    for pattern, value in (patterns or {}).items():
        repeats, choices = (len(re.findall(each, pattern)) for each in ("[*+{]", "[(?]"))
        if repeats > _MOST_REPEATS or choices > _MOST_CHOICES or re.search(r"\)[*+{]", pattern):
            raise ValueError(f"the pattern {pattern!r} is too intricate")
        if re.match(rf"(.*\.)?({pattern})$", module):
            return value
    return default


# When an artifact is loaded. Its manifest gives the weights' names and shapes, but not their layers.


def adapted_weights(artifact: Artifact, asked: Adapted) -> WeightStore:
    """As `gather_weights`. The changed weights are made one at a time."""
    adapter = read_adapter(Repository.at(asked.adapter))
    if (merged := artifact.manifest.adapter) and asked.base is None:
        raise XpucError(
            f"the artifact has the adapter {merged} merged in already; {adapter.name} would add to that",
            "leave the adapter out; or to use it instead, also give its base with weights= or --weights",
        )
    persistent = [weight for weight in artifact.manifest.weights if weight.persistent]
    by_name = {name: weight for weight in persistent for name in (weight.name, *weight.aliases)}
    refuse_changes(persistent, adapter.names)
    prefix = adapter.prefix_in(list(by_name))
    changed = {by_name[prefix + name].name: by_name[prefix + name] for name in adapter.names}
    scales = {name: by_name[w.quantization.scales] for name, w in changed.items() if w.quantization}
    base: Mapping[str, Any]
    if asked.base is None:
        base = kept = gather_weights(artifact)
    else:
        base = with_model_names(open_checkpoint(asked.base), artifact.manifest)
        base = with_scales_applied(with_experts_stacked(base, by_name), by_name)
        made = {*changed, *(each.name for each in scales.values())}
        others = [weight for weight in persistent if weight.name not in made]
        kept = WeightStore.of(artifact.weights) | store_weights(others, base)
    if coded := [name for name, each in scales.items() if each.name in base]:
        raise XpucError(
            f"the adapter {adapter.name} changes {list_some(coded, 3)}, which the artifact holds quantized; "
            "rounding them again would lose most of the change",
            "also give the base model's folder, with weights= or --weights, or compile the adapter itself",
        )

    def arrays() -> Iterator[tuple[str, Array]]:
        for name, weight in changed.items():
            # Or another weight of the model could pass for this one's scale.
            alone = {key: base[key] for key in (name, *weight.aliases) if key in base}
            (value,) = match_weights([unquantized(weight)], alone).values()
            forms = [weight, scales[name]] if name in scales else [weight]
            stored = match_weights(forms, {name: _for_all_uses(adapter, prefix, weight, value, by_name)})
            yield from ((each.name, as_stored(stored[each.name], each)) for each in forms)

    nbytes = sum(count_bytes(weight.dtype, weight.shape) for weight in changed.values())
    return kept | WeightStore.collected(arrays(), nbytes)


def _for_all_uses(
    adapter: Adapter, prefix: str, weight: Weight, value: Array, weights: Mapping[str, Weight]
) -> Array:
    names = [name.removeprefix(prefix) for name in (weight.name, *weight.aliases)]
    for name in filter(adapter.bases.__contains__, names):
        value = np.asarray(adapter.bases[name])
    first, *others = (adapter.applied(n, value, _is_transposed(adapter, prefix, n, weights)) for n in names)
    # Equal changes may have been summed in another order.
    if not all(
        same_values(first, each) or np.allclose(_wide(first), _wide(each), 1e-6, 1e-7) for each in others
    ):
        raise XpucError(
            f"the adapter {adapter.name} sets {' and '.join(names)} apart, which are tied in the artifact",
            "compile the adapter itself",
        )
    return first


def _is_transposed(adapter: Adapter, prefix: str, name: str, weights: Mapping[str, Weight]) -> bool:
    """Only a square weight leaves that to `fan_in_fan_out`, which peft sets for the last layer it adapts.

    So it is held to the nearest layers whose shapes do tell.
    """
    change = adapter.low_ranks.get(name)
    if change is None or change.is_embedding or len(change.shape) != 2:
        return False
    if change.shape[0] != change.shape[1]:
        return unquantized(weights[prefix + name]).shape != change.shape
    flag, parents = bool(adapter.config.get("fan_in_fan_out")), (prefix + name).split(".")[:-1]
    telling = dict(_orientations(adapter, prefix, weights))
    for depth in reversed(range(len(parents))):
        parent = "".join(f"{each}." for each in parents[:depth])
        if near := {value for other, value in telling.items() if other.startswith(parent)}:
            if flag not in near:
                raise XpucError(
                    f"the adapter {adapter.name} has fan_in_fan_out={flag}, unlike the layers around {name}",
                    f"correct that in {ADAPTER_CONFIG}, or compile the adapter itself",
                )
            break
    return flag


def _orientations(adapter: Adapter, prefix: str, weights: Mapping[str, Weight]) -> Iterator[tuple[str, bool]]:
    """Whether a matrix is transposed, for each whose bias or change shows which side is the outputs."""
    for name, weight in weights.items():
        shape = unquantized(weight).shape
        if name.endswith(".weight") and len(shape) == 2 and shape[0] != shape[1]:
            bias, change = weights.get(f"{name[:-6]}bias"), adapter.low_ranks.get(name.removeprefix(prefix))
            if shown := bias or (change if change and not change.is_embedding else None):
                yield name, shown.shape[:1] != shape[:1]
