"""From a model such as T5, BART or Marian to an artifact that generates text."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import GenerationMixin

from xpuc.compiler.fp16_range import random_tokens
from xpuc.compiler.language.build import check_lengths, describe_language, generation_settings, save_tokenizer
from xpuc.compiler.language.step import EXAMPLE_TOKENS, longest_context
from xpuc.compiler.loading.examples import Loaded
from xpuc.compiler.options import CompileOptions
from xpuc.compiler.seq2seq.build import Parts, compile_with, describe_decoder
from xpuc.compiler.seq2seq.pieces import save_pieces, sentencepiece_of
from xpuc.compiler.seq2seq.steps import entry_points
from xpuc.format.artifact import Artifact
from xpuc.format.pipelines import TOKENIZER
from xpuc.pipelines.decoding.settings import SETTINGS

_DEFAULT_CONTEXT = 2048
"""For a model with relative positions, which never end."""
_LONGEST_DEFAULT = 4096


def is_text_to_text(loaded: Loaded) -> bool:
    model: Any = loaded.model
    return (
        isinstance(loaded.model, GenerationMixin)
        and model.config.is_encoder_decoder
        and model.main_input_name == "input_ids"
        and loaded.tokenizer is not None
    )


def compile_text_to_text(
    loaded: Loaded, options: CompileOptions, context_length: int | None, progress: Callable[[str], None]
) -> Artifact:
    """`context_length` bounds the source, and apart from it the result."""
    model: Any = loaded.model
    halves = [getattr(model.config, name, model.config) for name in ("encoder", "decoder")]
    for config in halves:
        check_lengths(config, context_length, None)
    longest = min(filter(None, map(longest_context, halves)), default=_DEFAULT_CONTEXT)
    parts = partial(
        _parts, model, loaded.tokenizer, context_length or min(longest, _LONGEST_DEFAULT), options
    )
    return compile_with(loaded, parts, "generate text", options, progress)


def _parts(model: Any, tokenizer: Any, context_length: int, options: CompileOptions) -> Parts:
    settings = generation_settings(model.generation_config, tokenizer)
    settings = replace(settings, clean_up_tokenization_spaces=_cleans_up(tokenizer))
    decoding = describe_decoder(model, settings, context_length)
    members = (
        save_pieces(tokenizer) if sentencepiece_of(tokenizer) else {TOKENIZER: save_tokenizer(tokenizer)}
    )
    members |= {SETTINGS: settings.to_bytes(), **decoding.as_members()}
    members |= describe_language(model, tokenizer, context_length).as_members()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        vocabulary = len(model.get_input_embeddings().weight)
        example = random_tokens(vocabulary, (1, min(EXAMPLE_TOKENS, context_length - 2)))
    return entry_points(model, example, decoding, context_length, options.precision), members


def _cleans_up(tokenizer: Any) -> bool:
    """Whether decoding removes the space before a full stop, which not every tokenizer does when told to."""
    if not getattr(tokenizer, "clean_up_tokenization_spaces", False):
        return False
    tokens = tokenizer("a . a", add_special_tokens=False).input_ids
    return bool(tokenizer.decode(tokens) != tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
