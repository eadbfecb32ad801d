"""Tiny seeded Stable Diffusion pipelines. `xpuc.compile` takes one as it is, or its folder."""

import string

import diffusers
import numpy as np
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

TOKENS = 24
"""A prompt's limit. Each character is a token, and so are the start and the end."""
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}

_CHARACTERS = "!,." + string.ascii_lowercase
_WORDS = [*_CHARACTERS, *(f"{each}</w>" for each in _CHARACTERS), "<|startoftext|>", "<|endoftext|>"]
VOCABULARY = {word: number for number, word in enumerate(_WORDS)}
_LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}


def tiny_pipeline(*, xl=False, safety_checker=False):
    """It draws 16 by 16 pixels by default, and a latent spans two."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        parts = {
            "tokenizer": _tokenizer("<|endoftext|>"),
            "text_encoder": transformers.CLIPTextModel(_text_config()).eval(),
            "unet": _unet(xl).eval(),
            "vae": _vae().eval(),
        }
        if xl:
            pipeline = diffusers.StableDiffusionXLPipeline(
                **parts,
                tokenizer_2=_tokenizer("!"),
                text_encoder_2=transformers.CLIPTextModelWithProjection(_text_config(2)).eval(),
                scheduler=diffusers.EulerDiscreteScheduler(
                    **BETAS, timestep_spacing="leading", steps_offset=1
                ),
                add_watermarker=False,
            )
        else:
            pipeline = diffusers.StableDiffusionPipeline(
                **parts,
                scheduler=diffusers.PNDMScheduler(**BETAS, skip_prk_steps=True, steps_offset=1),
                safety_checker=_safety_checker() if safety_checker else None,
                feature_extractor=transformers.CLIPImageProcessor(size=12, crop_size=12),
                requires_safety_checker=False,
            )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def drawn_by_diffusers(pipeline, prompt, latents, **options):
    """As bytes. The options are those of diffusers."""
    height, width = (side * pipeline.vae_scale_factor for side in latents.shape[-2:])
    noise = torch.from_numpy(latents).to(pipeline.unet.dtype)
    return np.asarray(pipeline(prompt, latents=noise, height=height, width=width, **options).images[0])


def _tokenizer(pad):
    return transformers.CLIPTokenizer(vocab=VOCABULARY, merges=[], pad_token=pad, model_max_length=TOKENS)


def _text_config(layers=1):
    ends = {"bos_token_id": len(_WORDS) - 2, "eos_token_id": len(_WORDS) - 1}
    sizes = {"vocab_size": len(_WORDS), "max_position_embeddings": TOKENS, "projection_dim": 8}
    return transformers.CLIPTextConfig(**_LAYERS | {"num_hidden_layers": layers}, **sizes, **ends)


def _unet(xl):
    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 6 * 4 + 8,
        "use_linear_projection": True,
    }
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=32 if xl else 16,
        **added if xl else {},
    )


def _vae():
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        layers_per_block=0,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=2,
    )


def _safety_checker():
    vision = _LAYERS | {"image_size": 12, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=_text_config(), vision_config=vision, projection_dim=8)
    return StableDiffusionSafetyChecker(config).eval()
