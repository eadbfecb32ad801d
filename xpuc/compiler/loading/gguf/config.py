"""From a file's metadata to a configuration of transformers, with the defaults that llama.cpp has."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import transformers
from gguf.quants import dequantize
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

from xpuc.compiler.loading.gguf.reader import GgufFile, damaged
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some

Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
CountOrZero = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
PositiveOrZero = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Fields = dict[str, Any]

ROPE_FACTORS = "rope_freqs.weight"
"""A divisor for each rotary frequency. Llama 3's scaling is stored so."""
ROPE_TENSORS = (ROPE_FACTORS, "rope_factors_short.weight", "rope_factors_long.weight")

_SIZES = ("context_length", "block_count", "embedding_length", "attention.head_count")
_WITHOUT_EFFECT = ("vocab_size", "rope.scaling.finetuned", "tensor_data_layout", "feed_forward_length")
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
"""These scale their queries by the model's width a head, and no key says so."""


def read_config(file: GgufFile) -> Any:
    """A key of the architecture that nothing here reads may change the results, and is refused."""
    keys = _Keys(file)
    fields = _common(keys)
    fields |= _FAMILIES[keys.architecture](keys, fields)
    if unread := keys.unread():
        raise XpucError(
            f"{file.path} has settings that xpuc cannot follow: {list_some(unread)}",
            "compile the model's Hugging Face checkpoint instead",
        )
    return transformers.AutoConfig.for_model(**fields, use_cache=False)


class _Keys:
    """Those under the architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.get("general.architecture", str)
        self._read = set(_WITHOUT_EFFECT)
        if (kind := file.get("general.type", str, "model")) != "model":
            raise XpucError(f"{file.path} holds no model, but the type {kind!r}", "give the model's own file")
        if self.architecture not in _FAMILIES:
            raise XpucError(
                f"{file.path} has the architecture {self.architecture!r}, which xpuc does not read from GGUF",
                f"compile the model's Hugging Face checkpoint instead; xpuc reads {', '.join(_FAMILIES)}",
            )

    def __call__(self, key: str, kind: Any, *default: Any) -> Any:
        self._read.add(key)
        return self.file.get(f"{self.architecture}.{key}", kind, *default)

    def usual(self, key: str, value: object) -> None:
        """The key has no effect with this value."""
        if self.file.metadata.get(f"{self.architecture}.{key}") == value:
            self._read.add(key)

    def unread(self) -> list[str]:
        prefix = f"{self.architecture}."
        own = ((key, value) for key, value in self.file.metadata.items() if key.startswith(prefix))
        return [f"{key}={value!r:.40}" for key, value in own if key.removeprefix(prefix) not in self._read]

    def has(self, tensor: str) -> bool:
        return tensor in self.file.tensors


def _common(keys: _Keys) -> Fields:
    file = keys.file
    names: Any = GGUF_CONFIG_MAPPING["llama"]
    fields = {names[key]: keys(key, Count) for key in _SIZES}
    heads, table = fields["num_attention_heads"], file.tensors.get("token_embd.weight")
    if table is None or fields["num_hidden_layers"] > len(file.tensors):
        raise XpucError(f"{file.path} lacks the model's tensors", "give a file with the weights")
    head = keys("attention.key_length", Count, fields["hidden_size"] // heads)
    shared = keys("attention.head_count_kv", Count, heads)
    if not 0 < head <= 2**16 or head % 2 or heads % shared:
        raise damaged(file.path, f"it has {heads} heads of {head} elements, and {shared} for keys")
    usual = {"attention.value_length": head, "rope.dimension_count": head, "attention.causal": True}
    for key, value in (usual | {"expert_count": 0, "expert_used_count": 0}).items():
        keys.usual(key, value)
    return fields | {
        "vocab_size": table.shape[0],
        "head_dim": head,
        "num_key_value_heads": shared,
        "intermediate_size": keys("feed_forward_length", CountOrZero, 0),
        "tie_word_embeddings": not keys.has("output.weight"),
        "rope_parameters": _rope(keys, fields["max_position_embeddings"]),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _rope(keys: _Keys, context: int) -> Fields:
    kind = keys("rope.scaling.type", Literal["none", "linear", "yarn", "longrope"], "linear")
    factor = keys("rope.scaling.factor", PositiveOrZero, keys("rope.scale_linear", PositiveOrZero, 0)) or 1.0
    original = {
        "original_max_position_embeddings": keys("rope.scaling.original_context_length", Count, context)
    }
    rope = {"rope_type": "default", "rope_theta": keys("rope.freq_base", Positive, 10000.0)}
    if any(map(keys.has, ROPE_TENSORS[1:])):
        if [*map(keys.has, ROPE_TENSORS)] != [False, True, True] or (kind != "none" and factor != 1):
            raise XpucError(
                f"{keys.file.path} has only half of LongRoPE's factors, or another rotary scaling with them",
                "compile the model's Hugging Face checkpoint instead",
            )
        short, long = (rope_factors(keys.file, name).tolist() for name in ROPE_TENSORS[1:])
        return (
            rope
            | original
            | {
                "rope_type": "longrope",
                "short_factor": short,
                "long_factor": long,
                "factor": max(context / original["original_max_position_embeddings"], 1.0),
                "attention_factor": keys("rope.scaling.attn_factor", Positive, 1.0),
            }
        )
    keys.usual("rope.scaling.attn_factor", 1)
    if kind == "yarn":
        growth, damping = (
            0.1 * math.log(max(factor, 1)),
            keys("rope.scaling.yarn_log_multiplier", PositiveOrZero, 0),
        )
        return (
            rope
            | original
            | {
                "rope_type": "yarn",
                "factor": factor,
                "beta_fast": keys("rope.scaling.yarn_beta_fast", Positive, 32.0),
                "beta_slow": keys("rope.scaling.yarn_beta_slow", Positive, 1.0),
                "attention_factor": (1 + growth)
                / (1 + growth * damping)
                * keys("rope.scaling.attn_factor", Positive, 1.0),
            }
        )
    return rope if kind == "none" or factor == 1 else rope | {"rope_type": "linear", "factor": factor}


def rope_factors(file: GgufFile, name: str) -> Any:
    tensor = file.tensors[name]
    if len(tensor.shape) != 1 or tensor.shape[0] > 2**16:
        raise damaged(file.path, f"{name} is {list(tensor.shape)}")
    return dequantize(np.asarray(tensor.rows), tensor.kind)


def _rms_norm(keys: _Keys) -> Fields:
    return {"rms_norm_eps": keys("attention.layer_norm_rms_epsilon", PositiveOrZero)}


def _experts(keys: _Keys, count_name: str) -> Fields:
    count = keys("expert_count", Count)
    return {
        count_name: count,
        "num_experts_per_tok": keys("expert_used_count", Annotated[int, msgspec.Meta(ge=1, le=count)]),
    }


def _llama(keys: _Keys, _: Fields) -> Fields:
    """Mistral and Mixtral have this architecture too."""
    fields = _rms_norm(keys) | {"sliding_window": keys("attention.sliding_window", CountOrZero, 0) or None}
    if keys.has("blk.0.ffn_gate_inp.weight"):
        return fields | _experts(keys, "num_local_experts") | {"model_type": "mixtral"}
    biases = {"attention_bias": keys.has("blk.0.attn_q.bias"), "mlp_bias": keys.has("blk.0.ffn_up.bias")}
    return fields | biases | {"model_type": "mistral" if fields["sliding_window"] else "llama"}


def _mistral3(keys: _Keys, common: Fields) -> Fields:
    """Queries grow with their position, once that is past the original context."""
    original = keys("rope.scaling.original_context_length", Count, common["max_position_embeddings"])
    growth = {
        "llama_4_scaling_beta": keys("attention.temperature_scale", PositiveOrZero, 0.0),
        "original_max_position_embeddings": original,
    }
    rope = common["rope_parameters"] | growth
    return _rms_norm(keys) | {"model_type": "ministral3", "sliding_window": None, "rope_parameters": rope}


def _qwen(keys: _Keys, _: Fields) -> Fields:
    return _rms_norm(keys) | {"model_type": keys.architecture}


def _qwen_moe(keys: _Keys, common: Fields) -> Fields:
    fields = _rms_norm(keys) | _experts(keys, "num_experts")
    dense, is_third = common["intermediate_size"], keys.architecture == "qwen3moe"
    fields |= {
        "model_type": "qwen3_moe" if is_third else "qwen2_moe",
        "norm_topk_prob": is_third,
        "moe_intermediate_size": keys(
            "expert_feed_forward_length", Count, dense // fields["num_experts_per_tok"]
        ),
    }
    return fields | {
        "shared_expert_intermediate_size": keys("expert_shared_feed_forward_length", CountOrZero, dense)
    }


def _gemma(keys: _Keys, _: Fields) -> Fields:
    return _rms_norm(keys) | {"model_type": "gemma", "hidden_act": "gelu_pytorch_tanh"}


def _gemma2(keys: _Keys, common: Fields) -> Fields:
    return _local_and_global(keys, common, window=4096, period=2) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys("attn_logit_softcapping", Positive, 50.0),
        "final_logit_softcapping": keys("final_logit_softcapping", Positive, 30.0),
    }


def _gemma3(keys: _Keys, common: Fields) -> Fields:
    local = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", Positive, 10000.0)}
    return _local_and_global(keys, common, window=0, period=6) | {
        "model_type": "gemma3_text",
        "final_logit_softcapping": keys("final_logit_softcapping", PositiveOrZero, 0) or None,
        "rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": local},
    }


def _local_and_global(keys: _Keys, common: Fields, window: int, period: int) -> Fields:
    """The last layer of each period sees the whole text."""
    layers, window = common["num_hidden_layers"], keys("attention.sliding_window", CountOrZero, window)
    pattern = keys("attention.sliding_window_pattern", Count | list[bool], period)
    slides = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in range(layers)]
    is_27b = layers == _GEMMA_27B_LAYERS[keys.architecture]
    width = common["hidden_size"] // common["num_attention_heads"] if is_27b else common["head_dim"]
    return _rms_norm(keys) | {
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
        "query_pre_attn_scalar": width,
    }


def _partly_rotated(keys: _Keys, common: Fields) -> Fields:
    head = common["head_dim"]
    rotated = keys("rope.dimension_count", Annotated[int, msgspec.Meta(ge=2, le=head, multiple_of=2)], head)
    # transformers rounds the product down.
    return {
        "rope_parameters": common["rope_parameters"]
        | {"partial_rotary_factor": min((rotated + 0.5) / head, 1.0)}
    }


def _phi2(keys: _Keys, common: Fields) -> Fields:
    epsilon = keys("attention.layer_norm_epsilon", PositiveOrZero)
    return _partly_rotated(keys, common) | {"model_type": "phi", "layer_norm_eps": epsilon}


def _phi3(keys: _Keys, common: Fields) -> Fields:
    original = keys("rope.scaling.original_context_length", Count, common["max_position_embeddings"])
    return (
        _rms_norm(keys)
        | _partly_rotated(keys, common)
        | {
            "model_type": "phi3",
            "sliding_window": keys("attention.sliding_window", CountOrZero, 0) or None,
            "original_max_position_embeddings": original,
        }
    )


_FAMILIES: dict[str, Callable[[_Keys, Fields], Fields]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen2moe": _qwen_moe,
    "qwen3moe": _qwen_moe,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi2": _phi2,
    "phi3": _phi3,
}
