"""From a pipeline of diffusers to an artifact that draws."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from xpuc.compiler.diffusion.entries import Check, Decode, Encode, Step, for_any_size, twin
from xpuc.compiler.diffusion.schedulers import describe_schedulers
from xpuc.compiler.frontend import Source
from xpuc.compiler.frontend.capture.export import quiet
from xpuc.compiler.frontend.sizes.ranges import Range, Ranges
from xpuc.compiler.loading.examples import Loaded
from xpuc.compiler.options import CompileOptions
from xpuc.compiler.pipeline import compile_model
from xpuc.format.artifact import Artifact
from xpuc.format.pipelines import Diffusion, SafetyCheck
from xpuc.pipelines.diffusion.names import CHECK, DECODE, ENCODE, NATIVE_STEP, STEP, tokenizer_member
from xpuc.pipelines.diffusion.schedulers import SLOTS, TERMS
from xpuc.support.errors import XpucError, warn_once

PIPELINES = ("StableDiffusionPipeline", "StableDiffusionXLPipeline")
_GUIDANCE, _XL_GUIDANCE = 7.5, 5.0
"""The defaults of diffusers."""
_LARGEST_SIDE = 1024
"""In pixels, unless twice the model's own size is more."""
_BICUBIC = 3


def is_image_generator(loaded: Loaded) -> bool:
    diffusers = sys.modules.get("diffusers")
    return diffusers is not None and isinstance(loaded.model, diffusers.DiffusionPipeline)


def other_pipeline_error(name: object) -> XpucError:
    return XpucError(
        f"{name} is not a pipeline that xpuc draws with",
        f"use a {' or a '.join(PIPELINES)}, or compile its networks one by one with example inputs",
    )


def compile_image_generator(
    loaded: Loaded, options: CompileOptions, progress: Callable[[str], None]
) -> Artifact:
    """The pipeline is left as it is."""
    pipeline: Any = loaded.model
    if type(pipeline).__name__ not in PIPELINES:
        raise other_pipeline_error(type(pipeline).__name__)
    is_xl = type(pipeline).__name__ == PIPELINES[1]
    suffixes = ("", "_2") if is_xl else ("",)
    for problem, hint in _problems(pipeline, suffixes):
        raise XpucError(f"the pipeline {problem}", hint)
    tokenizers = [getattr(pipeline, f"tokenizer{each}") for each in suffixes]
    with quiet():
        settings = Diffusion(
            *describe_schedulers(pipeline.scheduler),
            pad_tokens=tuple(each.pad_token_id for each in tokenizers),
            scale=pipeline.vae_scale_factor,
            guidance=_XL_GUIDANCE if is_xl else _GUIDANCE,
            zero_negative=is_xl and bool(pipeline.config.force_zeros_for_empty_prompt),
        )
    if reason := settings.refused.get(settings.scheduler):
        warn_once(f"xpuc: {reason}; each image must name one of {', '.join(settings.schedulers)}")
    members = settings.as_members()
    for place, each in enumerate(tokenizers):
        members[tokenizer_member(place)] = each.backend_tokenizer.to_str().encode()

    # XL's VAE overflows fp16. That of Stable Diffusion 1 and 2 has the same flag, which its pipeline ignores.
    is_upcast = is_xl and pipeline.vae.config.force_upcast
    vae = twin(pipeline.vae, torch.float32 if is_upcast and pipeline.vae.dtype == torch.float16 else None)
    encode = Encode(
        {f"text_encoder{each}": twin(getattr(pipeline, f"text_encoder{each}")) for each in suffixes}
    )
    tokens = _example_tokens(tokenizers), torch.tensor([True, True])
    with torch.no_grad():
        conditions = encode(*tokens)
    sources = step_sources(pipeline.unet, settings.scale, conditions)
    sources[ENCODE] = Source(encode, tokens)
    slots = torch.randn(SLOTS, vae.config.latent_channels, 7, 9, generator=torch.Generator().manual_seed(0))
    ranges = Ranges((dict(enumerate(_sides(pipeline.unet, settings.scale, 2), 2)),))
    sources[DECODE] = Source(Decode(vae, is_xl), (slots,), dynamic_shapes=ranges)
    if getattr(pipeline, "safety_checker", None) is not None:
        sources[CHECK] = _check_source(pipeline.safety_checker, pipeline.feature_extractor)
        members |= SafetyCheck(pipeline.feature_extractor.size["shortest_edge"]).as_members()
    artifact = compile_model(sources, replace(options, wide_entries=[DECODE] if is_upcast else []), progress)
    return replace(artifact, modules={**artifact.modules, **members})


def step_sources(unet: Any, scale: int, conditions: dict[str, torch.Tensor]) -> dict[str, Source]:
    """`conditions` are examples of what `Encode` gives."""
    generator, coarsest = torch.Generator().manual_seed(0), 2**unet.num_upsamplers

    def example(height: int, width: int) -> dict[str, torch.Tensor]:
        shape = unet.config.in_channels, height, width
        return {
            "slots": torch.randn(SLOTS, *shape, generator=generator),
            "noise": torch.randn(shape, generator=generator),
            "timestep": torch.tensor([500.0]),
            "input_scale": torch.ones(1),
            "weights": torch.eye(SLOTS, TERMS),
            "clip_weights": torch.zeros(TERMS - 1),
            **conditions,
        }

    # Export takes every size to be at least 2, and so that of the coarsest level.
    height, width = _sides(unet, scale, coarsest + 1)
    small = example(2 * coarsest + 1, 3 * coarsest + 2)
    ranges = Ranges(({2: height, 3: width}, {1: height, 2: width}, *[{}] * (len(small) - 2)))
    return {
        NATIVE_STEP: Source(Step(twin(unet), scale), (), example(*_native_size(unet))),
        STEP: Source(Step(for_any_size(unet), scale), (), small, ranges),
    }


def _native_size(unet: Any) -> tuple[int, ...]:
    size = unet.config.sample_size
    return (size, size) if isinstance(size, int) else tuple(size)


def _sides(unet: Any, scale: int, smallest: int) -> list[Range]:
    """The ranges of the latents' height and width."""
    largest = max(2 * max(_native_size(unet)), _LARGEST_SIDE // scale)
    return [Range(name, smallest, largest) for name in ("height", "width")]


def _example_tokens(tokenizers: list[Any]) -> torch.Tensor:
    """Of real prompts, so that the UNet is measured on the values that it will meet."""
    rows = []
    for each in tokenizers:
        # Padding or truncating would leave the user's tokenizer set to do so.
        length, ids = each.model_max_length, each(["", "a photo"]).input_ids
        rows.append([(row + [each.pad_token_id] * length)[:length] for row in ids])
    return torch.tensor(rows)


def _check_source(checker: Any, processor: Any) -> Source:
    height, width = Range("rows", 2), Range("columns", 2)
    image = torch.randint(256, (48, 40, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    filters = torch.eye(processor.crop_size["height"], 48), torch.eye(processor.crop_size["width"], 40)
    ranges = Ranges(({0: height, 1: width}, {1: height}, {1: width}))
    return Source(Check(twin(checker), processor), (image, *filters), dynamic_shapes=ranges)


def _problems(pipeline: Any, suffixes: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """What diffusers would do with this pipeline and xpuc would not, each with the way out."""
    texts = [f"{kind}{each}" for each in suffixes for kind in ("text_encoder", "tokenizer")]
    for name in (*texts, "unet", "vae", "scheduler"):
        if getattr(pipeline, name) is None:
            yield f"has no {name}", "use a whole model that draws from text, and not a refiner"
    unet, vae = pipeline.unet.config, pipeline.vae
    if not unet.in_channels == unet.out_channels == vae.config.latent_channels:
        yield f"has a UNet of {unet.in_channels} input channels", "use a model that draws from text alone"
    if not unet.sample_size:
        yield "does not say what size it draws", "set sample_size in the UNet's config"
    for name in ("time_cond_proj_dim", "encoder_hid_dim_type", "class_embed_type", "num_class_embeds"):
        if unet.get(name) is not None:
            yield f"has a UNet with {name}={unet[name]!r}, which xpuc lacks", "use a model without it"
    if getattr(vae, "use_tiling", False):
        yield "decodes in tiles, which xpuc does not", "call pipeline.vae.disable_tiling() first"
    if getattr(pipeline, "watermark", None) is not None:
        yield "adds an invisible watermark, which xpuc cannot", "to go without, set pipeline.watermark = None"
    for each in suffixes:
        tokenizer, encoder = (getattr(pipeline, name + each) for name in ("tokenizer", "text_encoder"))
        if getattr(encoder.config, "use_attention_mask", False):
            yield "has a text encoder with use_attention_mask, which xpuc lacks", "use a model without it"
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.padding_side != "right":
            yield f"has a {type(tokenizer).__name__} that xpuc cannot run", "use the model's CLIPTokenizer"
        length, positions = tokenizer.model_max_length, encoder.config.max_position_embeddings
        if length > positions or length != pipeline.tokenizer.model_max_length:
            yield (
                f"has a tokenizer for {length} tokens, which its text encoders do not take",
                f"set model_max_length to {positions} in tokenizer_config.json",
            )
        added = tokenizer.added_tokens_encoder
        if several := [token for token in added if f"{token}_1" in added]:
            yield f"has the textual inversion {several[0]!r}, of several vectors", "unload it"
    if getattr(pipeline, "safety_checker", None) is not None and not _crops_middle(
        pipeline.feature_extractor
    ):
        yield (
            "has a feature_extractor that does not resize bicubically and crop the middle",
            "use that of Stable Diffusion 1.5 for the safety checker",
        )


def _crops_middle(processor: Any) -> bool:
    if not (
        processor and processor.do_resize and processor.do_center_crop and processor.resample == _BICUBIC
    ):
        return False
    edge, crop = processor.size.get("shortest_edge") or 0, processor.crop_size
    return bool(edge >= max(crop["height"], crop["width"]) and not processor.size.get("longest_edge"))
