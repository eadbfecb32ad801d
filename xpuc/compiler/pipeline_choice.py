"""Which pipeline a model that is given no inputs is compiled for."""

from collections.abc import Callable

from xpuc.compiler.diffusion import compile_image_generator, is_image_generator
from xpuc.compiler.embedding import compile_embedder, is_embedder
from xpuc.compiler.language import compile_language_model, is_causal_language_model
from xpuc.compiler.loading.examples import Loaded
from xpuc.compiler.options import CompileOptions
from xpuc.compiler.seq2seq import (
    compile_speech_recognizer,
    compile_text_to_text,
    is_speech_recognizer,
    is_text_to_text,
)
from xpuc.format.artifact import Artifact
from xpuc.support.errors import XpucError


def compile_for_pipeline(
    loaded: Loaded,
    options: CompileOptions,
    context_length: int | None,
    cache_length: int | None,
    progress: Callable[[str], None],
) -> Artifact | None:
    """None for a model that no pipeline takes."""
    if is_causal_language_model(loaded.model):
        return compile_language_model(
            loaded.model, loaded.tokenizer, options, context_length, progress, cache_length
        )
    if is_text_to_text(loaded):
        _refuse_lengths(
            "a text-to-text model", "its KV caches follow from the context length", cache=cache_length
        )
        return compile_text_to_text(loaded, options, context_length, progress)
    lengths = {"context": context_length, "cache": cache_length}
    if is_speech_recognizer(loaded):
        _refuse_lengths("a speech model", "it takes audio of any length, a window at a time", **lengths)
        return compile_speech_recognizer(loaded, options, progress)
    if is_embedder(loaded):
        _refuse_lengths("an embedding model", "its folder says where texts are cut", **lengths)
        return compile_embedder(loaded, options, progress)
    if is_image_generator(loaded):
        _refuse_lengths("an image generator", "its text encoder fixes the length of a prompt", **lengths)
        return compile_image_generator(loaded, options, progress)
    return None


def _refuse_lengths(kind: str, reason: str, **lengths: int | None) -> None:
    for name, length in lengths.items():
        if length is not None:
            raise XpucError(
                f"{kind} has no {name} length to set: {reason}",
                f"leave out --{name}-length (in Python, {name}_length)",
            )
