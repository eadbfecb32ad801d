"""From a model and its tokenizer to an artifact that generates text."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch.export import Dim
from transformers import GenerationConfig, GenerationMixin

from xpuc.compiler.frontend import Source, calling
from xpuc.compiler.frontend.capture.export import quiet
from xpuc.compiler.frontend.eager.large_weights import LargeWeights
from xpuc.compiler.language.step import EXAMPLE_TOKENS, batch_inputs, longest_context, step_inputs, with_cache
from xpuc.compiler.options import CompileOptions
from xpuc.compiler.pipeline import compile_model
from xpuc.format.artifact import Artifact
from xpuc.format.manifest import DECODE, PREFILL
from xpuc.format.pipelines import COPY_CACHE, DECODE_BATCH, TOKENIZER, Language
from xpuc.format.schema import decode, encode
from xpuc.pipelines.decoding.settings import SETTINGS, Settings
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some

_MOST_ROWS = 32
_SHORTEST_CONTEXT = 8
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def is_causal_language_model(model: object) -> bool:
    """Whether it is a model of transformers that continues text, and takes nothing else."""
    config = getattr(model, "config", None)
    return (
        isinstance(model, GenerationMixin)
        and not getattr(config, "is_encoder_decoder", False)
        and getattr(model, "main_input_name", None) == "input_ids"
    )


def compile_language_model(
    model: Any,
    tokenizer: Any,
    options: CompileOptions,
    context_length: int | None = None,
    progress: Callable[[str], None] | None = None,
    cache_length: int | None = None,
) -> Artifact:
    """Without a tokenizer, the artifact has its entry points but cannot turn text into tokens."""
    if not is_causal_language_model(model):
        raise XpucError(
            f"{type(model).__name__} is not a causal language model of transformers",
            "load it with AutoModelForCausalLM, or give example inputs to compile it as any other module",
        )
    check_lengths(model.config.get_text_config(), context_length, cache_length)
    members = {} if tokenizer is None else _members(model, tokenizer)
    with quiet(), LargeWeights():  # type: ignore[no-untyped-call]
        step = with_cache(model, context_length, _DTYPES.get(options.precision or ""), cache_length)
    context_length, cache_length = step.lengths

    # The runtime decodes a single token and rounds the window up, so neither size is ever 1.
    tokens, window = (Dim(name, min=2, max=context_length) for name in ("tokens", "window"))
    count = min(EXAMPLE_TOKENS, context_length - 3)
    sources = {
        PREFILL: Source(
            step,
            step_inputs([0] * count, count + 1, count + 2),
            dynamic_shapes=({1: tokens}, {1: window}),
            invariant="tokens",
        ),
        DECODE: Source(step, step_inputs([0], 4, 5), dynamic_shapes=(None, {1: window})),
    }
    if step.batches:
        rows, moved = Dim("rows", min=1, max=_MOST_ROWS), Dim("places", min=2, max=cache_length)
        batch = batch_inputs([0] * 3, [range(2), range(3), range(4)], 5)
        sources |= {
            DECODE_BATCH: Source(
                calling(step, DECODE_BATCH),
                batch,
                dynamic_shapes=({0: rows}, {0: rows, 1: window}),
                invariant="rows",
                decodes=True,
            ),
            COPY_CACHE: Source(
                calling(step, COPY_CACHE),
                (torch.arange(3), torch.arange(1, 4)),
                dynamic_shapes=({0: moved},) * 2,
            ),
        }
    artifact = compile_model(sources, options, progress)
    if tokenizer is None:
        return artifact
    members |= describe_language(model, tokenizer, context_length).as_members()
    return replace(artifact, modules={**artifact.modules, **members})


def check_lengths(config: Any, context: int | None, cache: int | None) -> None:
    for what, asked in ("context", context), ("cache", cache):
        if asked is not None and (not isinstance(asked, int) or asked < _SHORTEST_CONTEXT):
            raise XpucError(
                f"the {what} length cannot be {asked!r}", f"give a whole number, {_SHORTEST_CONTEXT} or more"
            )
    if context and (longest := longest_context(config)) and context > longest:
        raise XpucError(
            f"the context length is {context}, and the model's positions end at {longest}",
            f"give {longest} or less",
        )
    if context and cache and cache < context:
        raise XpucError(
            f"a KV cache of {cache} tokens cannot hold a context of {context}", f"give {context} or more"
        )


def _members(model: Any, tokenizer: Any) -> dict[str, bytes]:
    """What the archive holds besides the compiled model."""
    settings = generation_settings(model.generation_config, tokenizer)
    return {TOKENIZER: save_tokenizer(tokenizer), SETTINGS: settings.to_bytes()}


def save_tokenizer(tokenizer: Any) -> bytes:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise XpucError(
            f"a {type(tokenizer).__name__} is not a tokenizer that the tokenizers library can run",
            "use one with a tokenizer.json, as AutoTokenizer.from_pretrained gives for most models",
        )
    return str(backend.to_str()).encode()


def describe_language(model: Any, tokenizer: Any, context_length: int) -> Language:
    ends = model.generation_config.eos_token_id
    template = getattr(tokenizer, "chat_template", None)
    templates = template if isinstance(template, dict) else {"default": template}
    special = getattr(tokenizer, "special_tokens_map", {})
    return Language(
        context_length,
        end_tokens=(ends,) if isinstance(ends, int) else tuple(ends or ()),
        special_tokens={name: text for name, text in special.items() if isinstance(text, str)},
        chat_template=templates.get("default") or "",
        tool_template=templates.get("tool_use") or "",
    )


# From a model's `generation_config` to the settings that the runtime follows, or to a refusal.

_FOLLOWED = {field.name for field in fields(Settings)}
_WITHOUT_EFFECT = {
    name
    for names in (
        # Sampling, which is the caller's choice.
        "do_sample temperature top_k top_p top_h min_p typical_p epsilon_cutoff eta_cutoff",
        "num_return_sequences",
        # Ways to reach the same tokens sooner.
        "use_cache cache_implementation cache_config max_cache_len prefill_chunk_size compile_config",
        "disable_compile continuous_batching_config use_mtp speculation_type is_assistant target_lookbehind",
        "low_memory num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold",
        "assistant_early_exit assistant_lookbehind prompt_lookup_num_tokens max_matching_ngram_size",
        # What else `generate` returns, and records. The end tokens are in the manifest.
        "output_attentions output_hidden_states output_scores output_logits return_dict_in_generate",
        "pad_token_id bos_token_id eos_token_id decoder_start_token_id",
        "transformers_version",
    )
    for name in names.split()
}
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
    if name in ("num_beam_groups", "diversity_penalty"):
        return bool(given.get("num_beam_groups", 1) > 1 and given.get("num_beams", 1) > 1)
    if name == "guidance_scale":
        return bool(value != 1)
    return name not in _FOLLOWED | _WITHOUT_EFFECT and bool(value is not False)


def _in_stored_form(name: str, value: Any) -> Any:
    if name in _ONE_OR_MANY and isinstance(value, int | str):
        return [value]
    if name == "early_stopping":
        return str(value).lower()
    if name.endswith("repetition_penalty") or name == "length_penalty":
        return float(value)
    if name == "exponential_decay_length_penalty":
        start, factor = value
        return start, float(factor)
    if name == "sequence_bias":
        pairs = value.items() if isinstance(value, Mapping) else value
        biases = {tuple(tokens): float(bias) for tokens, bias in pairs}
        return [{"tokens": tokens, "bias": bias} for tokens, bias in biases.items()]
    return value
