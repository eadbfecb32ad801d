"""Tiny language models with seeded weights, and the check that all of them must pass."""

import tokenizers
import torch
import transformers

from tests.helpers.eager import assert_same, load
from xpuc.pipelines.decoding.decoder import Decoder
from xpuc.pipelines.decoding.stepper import Query

CONTEXT = 80
"""More than one step of the attention window, and no multiple of it."""

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n{{ m.role }}: {{ m.content }}\n{% endfor %}\n"
    "{% if add_generation_prompt %}me:{% endif %}"
)

_SHARED = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
    "vocab_size": 258,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.3,
    "pad_token_id": None,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_SLIDING = {**_GROUPED, "sliding_window": 5}
_ROUTED = {**_GROUPED, "num_experts_per_tok": 2, "moe_intermediate_size": 20}

MIXTURES = {
    "deepseek_v3": {
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 20,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "gpt_oss": {**_SLIDING, "num_local_experts": 6, "num_experts_per_tok": 3},
    "granitemoe": {"num_key_value_heads": 2, "num_local_experts": 5},
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "olmoe": {"num_key_value_heads": 2, "num_experts": 12, "num_experts_per_tok": 9},
    "qwen2_moe": {**_ROUTED, "num_experts": 6, "shared_expert_intermediate_size": 24},
    "qwen3_moe": {**_ROUTED, "num_experts": 6, "moe_intermediate_size": 21, "num_experts_per_tok": 1},
}

FAMILIES = MIXTURES | {
    "bloom": {},
    "falcon": {},
    "gemma": _GROUPED,
    "gemma2": _SLIDING,
    "gemma3_text": _SLIDING,
    "gpt2": {},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 4},
    "llama": _GROUPED,
    "mistral": _SLIDING,
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "phi": {},
    "phi3": {
        "max_position_embeddings": 4 * CONTEXT,
        "original_max_position_embeddings": CONTEXT,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [4.0] * 4},
    },
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
}


def build(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SHARED | FAMILIES.get(family, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def byte_tokenizer():
    """A token for each byte."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@torch.no_grad()
def assert_same_logits(model, artifact, target, tolerance=1e-4):
    """One token and many, across a step of the window, to a full cache, and back over old entries."""
    tokens = torch.randint(256, (1, CONTEXT), generator=torch.Generator().manual_seed(1))
    wanted = model(tokens).logits[0]
    with load(artifact, target) as run:
        decoder = Decoder(run, CONTEXT)
        for length in (1, 7, 8, 64, 65, CONTEXT - 1, CONTEXT, 3):
            found = decoder.logits_after(tokens[0, :length].tolist())
            assert_same(found, wanted[length - 1], f"after {length} tokens", tolerance)
        assert decoder.batches
        assert_batch_matches(model, decoder, tolerance)


def assert_batch_matches(model, decoder, tolerance):
    """Texts of unlike lengths, of which two begin alike, for a few steps."""
    texts = torch.randint(256, (3, CONTEXT), generator=torch.Generator().manual_seed(2))
    texts[1, :9] = texts[0, :9]
    wanted = model(texts).logits
    for step in range(3):
        lengths = [CONTEXT - 2 + step, 12 + step, 1 + step]
        pairs = zip(texts, lengths, strict=True)
        answers = decoder.answer([Query(text[:n].tolist(), prompt_length=n - step) for text, n in pairs])
        for row, (found, length) in enumerate(zip(answers, lengths, strict=True)):
            assert_same(found, wanted[row, length - 1], f"row {row} after {length} tokens", tolerance)
