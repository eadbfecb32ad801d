"""What the pipelines over an encoder-decoder share: each adds to what the model compiles to by itself."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from xpuc.compiler.frontend import Source
from xpuc.compiler.loading.examples import Loaded
from xpuc.compiler.options import CompileOptions
from xpuc.compiler.pipeline import compile_model
from xpuc.format.artifact import Artifact
from xpuc.format.manifest import MAIN
from xpuc.format.pipelines import EncoderDecoder
from xpuc.pipelines.decoding.settings import Settings
from xpuc.support.errors import XpucError, warn_once

Parts: TypeAlias = tuple[dict[str, Source], dict[str, bytes]]
"""A pipeline's entry points, and its members of the archive."""

_LEAST_PLACES = 5 * 512
"""Five beams of 512 tokens fit, even if they share none."""


def compile_with(
    loaded: Loaded,
    make_parts: Callable[[], Parts],
    purpose: str,
    options: CompileOptions,
    progress: Callable[[str], None],
) -> Artifact:
    """A model that cannot serve the `purpose` is still compiled as a module, if it has default inputs."""
    main = {MAIN: loaded.default} if loaded.default else {}
    try:
        sources, members = make_parts()
        artifact = compile_model(main | sources, options, progress)
    except XpucError as error:
        problem = f"{type(loaded.model).__name__} cannot be compiled to {purpose}: {error.message}"
        if not main:
            raise XpucError(problem, error.hint) from error
        artifact = compile_model(main, options, progress)
        warn_once(f"xpuc: {XpucError(f'{problem}; only load_compiled will run it', error.hint)}")
        return artifact
    return replace(artifact, modules={**artifact.modules, **members})


def describe_decoder(model: Any, settings: Settings, context_length: int) -> EncoderDecoder:
    config = model.generation_config
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    if not isinstance(start, int):
        raise XpucError(
            f"the token that its decoder starts from is {start!r}",
            "set decoder_start_token_id in generation_config.json",
        )
    longest = min(settings.max_new_tokens or settings.max_length or 0, context_length)
    return EncoderDecoder(
        context_length, max(_LEAST_PLACES, context_length, settings.num_beams * longest), start
    )
