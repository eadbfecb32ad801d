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


def compile_job(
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
    if cache_length is not None:
        return None
    if is_text_to_text(loaded):
        return compile_text_to_text(loaded, options, context_length, progress)
    if context_length is not None:
        return None
    if is_speech_recognizer(loaded):
        return compile_speech_recognizer(loaded, options, progress)
    if is_embedder(loaded):
        return compile_embedder(loaded, options, progress)
    if is_image_generator(loaded):
        return compile_image_generator(loaded, options, progress)
    return None
