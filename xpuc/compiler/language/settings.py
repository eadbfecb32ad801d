"""From a model's `generation_config` to the settings that the runtime follows, or to a refusal."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from transformers import GenerationConfig

from xpuc.format.schema import decode, encode
from xpuc.pipelines.language.settings import Settings
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some

_FOLLOWED = {field.name for field in fields(Settings)}
_WITHOUT_EFFECT = {
    name
    for names in (
        # Sampling, which is the caller's choice, and the options of a beam search, which is refused.
        "do_sample temperature top_k top_p top_h min_p typical_p epsilon_cutoff eta_cutoff",
        "num_return_sequences early_stopping length_penalty num_beam_groups diversity_penalty low_memory",
        # Ways to reach the same tokens sooner.
        "use_cache cache_implementation cache_config max_cache_len prefill_chunk_size compile_config",
        "disable_compile continuous_batching_config use_mtp speculation_type is_assistant target_lookbehind",
        "num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold",
        "assistant_early_exit assistant_lookbehind prompt_lookup_num_tokens max_matching_ngram_size",
        # What else `generate` returns, and records. The end tokens are in the manifest.
        "output_attentions output_hidden_states output_scores output_logits return_dict_in_generate",
        "renormalize_logits pad_token_id bos_token_id eos_token_id decoder_start_token_id",
        "transformers_version",
    )
    for name in names.split()
}
_OFF_AT_ONE = ("num_beams", "guidance_scale")
_ONE_OR_MANY = ("stop_strings", "forced_bos_token_id", "forced_eos_token_id")
_HINT = (
    "remove that from the checkpoint, or load the model with transformers, set it to None there, "
    "and call xpuc.compile(model, tokenizer=tokenizer)"
)


def generation_settings(config: GenerationConfig, tokenizer: Any) -> Settings:
    """A setting that a later transformers adds is refused, since it may change the text."""
    known = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
    given = {name: value for name in known if (value := getattr(config, name, None)) is not None}
    refused = [f"{name}={value!r}" for name, value in given.items() if _is_unsupported(name, given)]
    if refused:
        raise XpucError(f"the model's generation_config has {list_some(refused)}, which xpuc lacks", _HINT)
    if getattr(tokenizer, "sanitize_control_tokens", False):
        raise XpucError("the model's tokenizer has sanitize_control_tokens=True, which xpuc lacks", _HINT)

    given["split_special_tokens"] = bool(getattr(tokenizer, "split_special_tokens", False))
    try:
        data = {name: _in_stored_form(name, value) for name, value in given.items() if name in _FOLLOWED}
        return decode(Settings, encode(data), "generation_config")
    except (TypeError, ValueError) as error:
        raise XpucError(f"the model's generation_config is not valid: {error}", _HINT) from error


def _is_unsupported(name: str, given: Mapping[str, Any]) -> bool:
    value = given[name]
    if name == "cache_implementation":
        return bool(value == "quantized")
    if name == "penalty_alpha":
        # A contrastive search among the one likeliest token is greedy.
        return bool(value and given.get("top_k") not in (0, 1))
    if name in _OFF_AT_ONE:
        return bool(value != 1)
    return name not in _FOLLOWED | _WITHOUT_EFFECT and bool(value is not False)


def _in_stored_form(name: str, value: Any) -> Any:
    if name in _ONE_OR_MANY and isinstance(value, int | str):
        return [value]
    if name.endswith("repetition_penalty"):
        return float(value)
    if name == "exponential_decay_length_penalty":
        start, factor = value
        return start, float(factor)
    if name == "sequence_bias":
        pairs = value.items() if isinstance(value, Mapping) else value
        biases = {tuple(tokens): float(bias) for tokens, bias in pairs}
        return [{"tokens": tokens, "bias": bias} for tokens, bias in biases.items()]
    return value
