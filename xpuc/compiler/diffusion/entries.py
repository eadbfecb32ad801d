"""The modules that become an image generator's entry points. Weights are named as `unet.conv_in.weight` is.

Whatever the networks' dtype, tensors pass between them in float32. A batch is the negative prompt and then
the prompt.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_SPECIAL_CARE = 0.01
"""What the safety checker takes off its thresholds once it has seen a concept that calls for special care."""


def twin(module: nn.Module, dtype: torch.dtype | None = None) -> Any:
    """A copy in eval mode whose layers may be replaced. It shares the weights, unless they change dtype."""
    weights = {id(each): nn.Parameter(each.detach().to("cpu", dtype), False) for each in module.parameters()}
    return copy.deepcopy(module, weights).eval()


class Encode(nn.Module):
    def __init__(self, encoders: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for name, encoder in encoders.items():
            self.add_module(name, encoder)

    def forward(self, tokens: Tensor, counts: Tensor) -> dict[str, Tensor]:
        """`tokens` has a batch for each encoder. A prompt that `counts` leaves out gives zeros."""
        encoders = list(self.children())
        if len(encoders) == 1:
            return {"context": encoders[0](tokens[0])[0].float() * counts[:, None, None]}
        outputs = [each(tokens[place], output_hidden_states=True) for place, each in enumerate(encoders)]
        context = torch.cat([each.hidden_states[-2].float() for each in outputs], -1)
        pooled = next(each[0] for each in outputs if each[0].ndim == 2)
        return {"context": context * counts[:, None, None], "pooled": pooled.float() * counts[:, None]}


class Step(nn.Module):
    """The UNet on both prompts, and the sums that xpuc/pipelines/diffusion/schedulers.py weighs."""

    def __init__(self, unet: Any, scale: int) -> None:
        super().__init__()
        self.unet, self.scale = unet, scale

    def forward(
        self,
        slots: Tensor,
        noise: Tensor,
        timestep: Tensor,
        input_scale: Tensor,
        weights: Tensor,
        clip_weights: Tensor,
        context: Tensor,
        pooled: Tensor | None = None,
    ) -> Tensor:
        dtype, added = self.unet.dtype, None
        if pooled is not None:
            height, width = (slots.new_full((2,), side * self.scale) for side in slots.shape[2:])
            origin = slots.new_zeros(2)
            sizes = torch.stack([height, width, origin, origin, height, width], 1)
            added = {"text_embeds": pooled.to(dtype), "time_ids": sizes}
        latents = (slots[:1] * input_scale).to(dtype).expand(2, -1, -1, -1)
        predictions = self.unet(latents, timestep, context.to(dtype), added_cond_kwargs=added).sample
        terms = [*slots, *predictions.float(), noise]
        terms.append(_weighted_sum(clip_weights, terms).clamp(-1, 1))
        return _weighted_sum(weights, terms)


def _weighted_sum(weights: Tensor, terms: list[Tensor]) -> Tensor:
    """Not a matmul, whose operands `precision` would narrow."""
    first, *rest = (weights[..., place, None, None, None] * term for place, term in enumerate(terms))
    return sum(rest, first)


def for_any_size(unet: Any) -> Any:
    """A twin that always upsamples to the size of the skip connection, and so has one graph for all sizes.

    diffusers does that only if halving a side leaves a remainder at some level. Otherwise it is the same.
    """
    unet = twin(unet)
    unet.num_upsamplers = 30
    for block in unet.up_blocks:
        for place, each in enumerate(block.upsamplers or ()):
            if type(each).__name__ == "Upsample2D":
                block.upsamplers[place] = _Upsample(each.conv)
    return unet


class _Upsample(nn.Module):
    """Without diffusers' comparison of the two sides' factors, which would tie the height to the width."""

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, output_size: tuple[int, int]) -> Any:
        return self.conv(functional.interpolate(x, output_size, mode="nearest"))


class Decode(nn.Module):
    def __init__(self, vae: Any, is_xl: bool) -> None:
        super().__init__()
        vae.encoder = vae.quant_conv = None
        self.vae = vae
        mean, spread = (vae.config.get(name) for name in ("latents_mean", "latents_std"))
        if not (is_xl and mean and spread):
            mean, spread = [0.0], [1.0]
        self.mean, self.spread = (torch.tensor(each).view(-1, 1, 1) for each in (mean, spread))

    def forward(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The image as bytes, and whether its values were finite."""
        latents = slots[:1] * self.spread / self.vae.config.scaling_factor + self.mean
        image = self.vae.decode(latents.to(self.vae.dtype)).sample[0].float().permute(1, 2, 0)
        return _as_byte_values((image / 2 + 0.5) * 255).to(torch.uint8), image.isfinite().all()


class Check(nn.Module):
    """Whether the safety checker flags an image. Its own `forward` decides that in Python."""

    def __init__(self, checker: Any, processor: Any) -> None:
        super().__init__()
        self.safety_checker = checker
        self.factor = processor.rescale_factor if processor.do_rescale else 1
        moments = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        self.mean, self.spread = (torch.tensor(each).view(-1, 1, 1) for each in moments)

    def forward(self, image: Tensor, row_filter: Tensor, column_filter: Tensor) -> Tensor:
        checker = self.safety_checker
        narrowed = _as_byte_values(image.permute(2, 0, 1).float() @ column_filter.T)
        pixels = (_as_byte_values(row_filter @ narrowed) * self.factor - self.mean) / self.spread
        embedding = checker.visual_projection(checker.vision_model(pixels[None].to(checker.dtype))[1])

        def is_near(concepts: Tensor, thresholds: Tensor) -> Tensor:
            scores = functional.cosine_similarity(embedding.float(), concepts.float()) - thresholds
            return ((scores * 1000).round() > 0).any()

        needs_care = is_near(checker.special_care_embeds, checker.special_care_embeds_weights)
        return is_near(checker.concept_embeds, checker.concept_embeds_weights - _SPECIAL_CARE * needs_care)


def _as_byte_values(x: Tensor) -> Tensor:
    return x.clamp(0, 255).round()
