"""Small GGUF files as llama.cpp's converter lays them out, each with the transformers model that it holds."""

import copy

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from tokenizers.pre_tokenizers import ByteLevel

TEMPLATE = "{% for each in messages %}<|im_start|>{{ each.content }}<|im_end|>{% endfor %}"
_RMS = {"attention.layer_norm_rms_epsilon": 2e-5}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_YARN_KEYS = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 16,
}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_FACTORS = {"short_factor": [1 + n / 8 for n in range(16)], "long_factor": [3.0] * 16}
_EXPERTS = {"expert_count": 4, "expert_used_count": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_WIDE_HEADS = {"attention.key_length": 32, "attention.value_length": 32}

FAMILIES = {
    # The file's architecture, transformers' own, the settings there, and the file's keys for them.
    "llama": ("llama", "llama", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}, _RMS),
    "llama with biases": ("llama", "llama", {"attention_bias": True, "head_dim": 32}, _RMS | _WIDE_HEADS),
    "mixtral": ("llama", "mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}, _RMS | _EXPERTS),
    "mistral": ("llama", "mistral", {"sliding_window": 4}, _RMS | {"attention.sliding_window": 4}),
    "mistral3": (
        "mistral3",
        "ministral3",
        {
            "head_dim": 32,
            "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
        _RMS
        | _WIDE_HEADS
        | _YARN_KEYS
        | {"attention.temperature_scale": 0.5, "rope.scaling.yarn_log_multiplier": 1.0},
    ),
    "qwen2moe": (
        "qwen2moe",
        "qwen2_moe",
        _QWEN_EXPERTS | {"shared_expert_intermediate_size": 512},
        _RMS | _EXPERTS | {"expert_feed_forward_length": 256, "expert_shared_feed_forward_length": 512},
    ),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": _YARN}, _RMS | _YARN_KEYS),
    "qwen3": ("qwen3", "qwen3", {"head_dim": 32}, _RMS | _WIDE_HEADS),
    "qwen3moe": (
        "qwen3moe",
        "qwen3_moe",
        _QWEN_EXPERTS | {"norm_topk_prob": True},
        _RMS | _EXPERTS | {"expert_feed_forward_length": 256},
    ),
    "gemma": ("gemma", "gemma", {"head_dim": 32}, _RMS | _WIDE_HEADS),
    "gemma2": (
        "gemma2",
        "gemma2",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4, "final_logit_softcapping": 3.0},
        _RMS | _WIDE_HEADS | {"attention.sliding_window": 4, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 4,
            "num_hidden_layers": 6,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
            },
        },
        _RMS | _WIDE_HEADS | {"attention.sliding_window": 4, "rope.scaling.factor": 8.0},
    ),
    "phi2": (
        "phi2",
        "phi",
        {"partial_rotary_factor": 0.375, "layer_norm_eps": 2e-5},
        {"attention.layer_norm_epsilon": 2e-5, "rope.dimension_count": 24},
    ),
    "phi3": (
        "phi3",
        "phi3",
        {
            "original_max_position_embeddings": 32,
            "rope_parameters": _FACTORS | {"rope_type": "longrope", "partial_rotary_factor": 0.5},
        },
        _RMS
        | {
            "rope.dimension_count": 32,
            "rope.scaling.original_context_length": 32,
            "rope.scaling.attn_factor": 1.2**0.5,
            "attention.sliding_window": 0,
        },
    ),
}


def byte_level_vocabulary():
    merges = ["Ġ t", "h e", "Ġt he", "1 2"]
    tokens = [*sorted(ByteLevel.alphabet()), *(each.replace(" ", "") for each in merges), "Ġcat"]
    added = ["<|begin_of_text|>", "<|end_of_text|>", "<|im_start|>", "<|im_end|>", "<think>"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": tokens + added,
        "tokenizer.ggml.token_type": [1] * len(tokens) + [3, 3, 3, 3, 4],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": len(tokens),
        "tokenizer.ggml.eos_token_id": len(tokens) + 1,
        "tokenizer.chat_template": TEMPLATE,
    }


def random_blocks(kind, shape, seed=0):
    """Any bits are valid, but for a half that is not finite. So bytes that may be a half's top stay small."""
    random, (elements, nbytes) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // elements, nbytes), np.uint8)
    halves = {Kind.Q2_K: [80, 82], Kind.Q3_K: [108], Kind.Q6_K: [208]}.get(kind)
    halves = halves or ([0, 2] if kind in (Kind.Q4_1, Kind.Q5_1, Kind.Q4_K, Kind.Q5_K) else [0])
    for size in 1, None:
        size = size or 0.06 / gguf.dequantize(blocks, kind).std()
        for at in halves:
            blocks[:, at : at + 2] = (random.uniform(-size, size, (len(blocks), 1))).astype("f2").view("u1")
    return blocks.reshape(*shape[:-1], -1)


def contents(family="llama", kinds=(Kind.Q4_0,), width=256):
    """The keys, the tensors with their types, and the model. Matrices take the `kinds` in turn."""
    architecture, model_type, settings, keys = FAMILIES[family]
    sizes = {
        "hidden_size": width,
        "intermediate_size": width,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    sizes |= {"num_hidden_layers": 1, "vocab_size": 272, "max_position_embeddings": 64, "pad_token_id": None}
    sizes |= {"rms_norm_eps": 2e-5, "rope_theta": 500.0, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes | settings))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    keys = keys | {
        "context_length": 64,
        "block_count": config.num_hidden_layers,
        "embedding_length": width,
        "feed_forward_length": width,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "rope.freq_base": 500.0,
    }
    metadata = {"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in keys.items()}
    return metadata | byte_level_vocabulary(), _tensors(model, architecture, kinds) | _rope(model), model


def _tensors(model, architecture, kinds):
    (number,) = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, 6), {}
    for seed, (name, parameter) in enumerate(model.named_parameters()):
        kind = kinds[seed % len(kinds)] if parameter.ndim > 1 and "mlp.gate." not in name else Kind.F32
        if kind in (Kind.F32, Kind.F16, Kind.BF16):
            noise = torch.randn_like(parameter) * (0.06 if parameter.ndim > 1 else 0.3)
            stored = gguf.quantize((parameter + noise).numpy(), kind)
        else:
            stored = random_blocks(kind, parameter.shape, seed)
        parameter.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
        stem, _, last = name.rpartition(".")
        if architecture in ("llama", "mistral3") and stem.endswith(("q_proj", "k_proj")):
            head = model.config.head_dim or model.config.hidden_size // 4
            stored = stored.reshape(-1, 2, head // 2, *stored.shape[1:]).swapaxes(1, 2).reshape(stored.shape)
        if architecture.startswith("gemma") and stem.endswith("norm"):
            stored = stored + 1
        if stem.endswith("experts"):
            roles = last.split("_")[:-1]
            for role, part in zip(roles, np.split(stored, len(roles), 1), strict=True):
                tensors[f"blk.0.ffn_{role}_exps.weight"] = np.ascontiguousarray(part), kind
        else:
            tensors[f"{names.get_name(stem)}.{last}"] = stored, kind
    return tensors


def _rope(model):
    rope, rotary = model.config.rope_parameters, model.model.rotary_emb
    if rope.get("rope_type") == "llama3":
        factors = {"rope_freqs": rotary.compute_default_rope_parameters(model.config)[0] / rotary.inv_freq}
    else:
        factors = {f"rope_factors_{each}": rope.get(f"{each}_factor") for each in ("short", "long")}
    return {f"{k}.weight": (np.asarray(v, "f4"), Kind.F32) for k, v in factors.items() if v is not None}


def write(path, metadata, tensors, **options):
    """`options` are those of `GGUFWriter`, which can split the file."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    for name, (stored, kind) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
