"""From a model and its tokenizer to an artifact that generates text."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim
from transformers import GenerationMixin

from xpuc.compiler.frontend import Source
from xpuc.compiler.frontend.capture.export import quiet
from xpuc.compiler.language.settings import generation_settings
from xpuc.compiler.language.step import EXAMPLE_TOKENS, longest_context, step_inputs, with_cache
from xpuc.compiler.options import CompileOptions
from xpuc.compiler.pipeline import compile_model
from xpuc.format.artifact import Artifact
from xpuc.format.manifest import DECODE, PREFILL, TOKENIZER, Language
from xpuc.pipelines.language.settings import SETTINGS
from xpuc.support.errors import XpucError

DEFAULT_CONTEXT = 2048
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
) -> Artifact:
    """Without a tokenizer, the artifact has both entry points but cannot turn text into tokens."""
    if not is_causal_language_model(model):
        raise XpucError(
            f"{type(model).__name__} is not a causal language model of transformers",
            "load it with AutoModelForCausalLM, or give example inputs to compile it as any other module",
        )
    context_length = _checked_context(model.config.get_text_config(), context_length)
    members = {} if tokenizer is None else _members(model, tokenizer)
    with quiet():
        step = with_cache(model, context_length, _DTYPES.get(options.precision or ""))

    # The runtime decodes a single token and rounds the window up, so neither size is ever 1.
    tokens, window = (Dim(name, min=2, max=context_length) for name in ("tokens", "window"))
    count = min(EXAMPLE_TOKENS, context_length - 3)
    sources = {
        PREFILL: Source(
            step, step_inputs([0] * count, count + 1, count + 2), dynamic_shapes=({1: tokens}, {1: window})
        ),
        DECODE: Source(step, step_inputs([0], 4, 5), dynamic_shapes=(None, {1: window})),
    }
    artifact = compile_model(sources, options, progress)
    if tokenizer is None:
        return artifact
    manifest = replace(artifact.manifest, language=_describe(model, tokenizer, context_length))
    return replace(artifact, manifest=manifest, modules={**artifact.modules, **members})


def _checked_context(config: Any, asked: int | None) -> int:
    longest = longest_context(config)
    if asked is None:
        return min(longest or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    if not isinstance(asked, int) or asked < _SHORTEST_CONTEXT:
        raise XpucError(
            f"the context length cannot be {asked!r}", f"give a whole number, {_SHORTEST_CONTEXT} or more"
        )
    if longest and asked > longest:
        raise XpucError(
            f"the context length is {asked}, and the model's positions end at {longest}",
            f"give {longest} or less",
        )
    return asked


def _members(model: Any, tokenizer: Any) -> dict[str, bytes]:
    """What the archive holds besides the compiled model."""
    settings = generation_settings(model.generation_config, tokenizer)
    return {TOKENIZER: _save_tokenizer(tokenizer), SETTINGS: settings.to_bytes()}


def _save_tokenizer(tokenizer: Any) -> bytes:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise XpucError(
            f"a {type(tokenizer).__name__} is not a tokenizer that the tokenizers library can run",
            "use one with a tokenizer.json, as AutoTokenizer.from_pretrained gives for most models",
        )
    return str(backend.to_str()).encode()


def _describe(model: Any, tokenizer: Any, context_length: int) -> Language:
    ends = model.generation_config.eos_token_id
    template = getattr(tokenizer, "chat_template", None)
    special = getattr(tokenizer, "special_tokens_map", {})
    return Language(
        context_length,
        end_tokens=(ends,) if isinstance(ends, int) else tuple(ends or ()),
        special_tokens={name: text for name, text in special.items() if isinstance(text, str)},
        chat_template=(template.get("default") if isinstance(template, dict) else template) or "",
        settings=SETTINGS,
    )
