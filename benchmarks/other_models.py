"""Models and shapes that no target names, to show whether the speed of those that do is general."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
import transformers as hf
from torch import nn


class UNet(nn.Module):
    """Two convolutions a level, pooled on the way down, transposed and concatenated on the way up."""

    def __init__(self, widths: tuple[int, ...] = (24, 48, 96, 192)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_level, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * each, each, 2, 2) for each in widths[-2::-1])
        self.up = nn.ModuleList(_level(2 * each, each) for each in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        x, skipped = pixel_values, []
        for level in self.down:
            x = level(nn.functional.max_pool2d(x, 2) if skipped else x)
            skipped.append(x)
        for grow, level, skip in zip(self.grow, self.up, skipped[-2::-1], strict=True):
            x = level(torch.cat([skip, grow(x)], 1))
        return {"logits": self.head(x)}


def _level(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(
        *(
            layer
            for each in (inputs, width)
            for layer in (nn.Conv2d(each, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        )
    )


@dataclass(frozen=True)
class Other:
    build: Callable[[], nn.Module]
    side: int = 0
    """Of its image."""
    tokens: int = 0
    batch: int = 1

    def inputs(self, batch: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(1)
        if self.side:
            return {"pixel_values": torch.randn(batch, 3, self.side, self.side, generator=generator)}
        return {
            "input_ids": torch.randint(1000, 30000, (batch, self.tokens), generator=generator),
            "attention_mask": (torch.arange(self.tokens) < self.tokens - 5).long().repeat(batch, 1),
        }

    def module(self) -> nn.Module:
        """With statistics that suit its weights, or activations would vanish or overflow in a few layers."""
        module = self.build()
        norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
        for norm in norms:
            nn.init.uniform_(norm.weight, 0.5, 0.9)
            nn.init.normal_(norm.bias, std=0.1)
            norm.momentum = 1.0
        if norms:
            with torch.no_grad():
                module.train()(**self.inputs(2))
        return module.eval()


def _classifier(kind: str, **settings: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        config = hf.AutoConfig.for_model(kind, num_labels=1000, **settings)
        module: nn.Module = hf.AutoModelForImageClassification.from_config(config)
        return module

    return build


def _efficientnet() -> nn.Module:
    module: Any = _classifier("efficientnet", **_B0)()
    # Its own is a window far larger than the image, which gives the same mean but which OpenVINO refuses.
    module.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    return cast(nn.Module, module)


def _distilbert() -> nn.Module:
    return hf.DistilBertModel(hf.DistilBertConfig())


def _t5_encoder() -> nn.Module:
    return hf.T5EncoderModel(hf.T5Config(attn_implementation="eager", use_cache=False))


_BASIC = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
_Y_400MF = {"depths": [1, 3, 6, 6], "hidden_sizes": [48, 104, 208, 440], "groups_width": 8}
_SMALL = {"hidden_size": 384, "num_attention_heads": 6}

OTHERS = {
    "mobilenet-v2": Other(_classifier("mobilenet_v2"), side=224),
    "efficientnet-b0": Other(_efficientnet, side=224),
    "regnet-y-400mf": Other(_classifier("regnet", **_Y_400MF), side=224),
    "resnet-18": Other(_classifier("resnet", **_BASIC), side=224, batch=8),
    "convnext-tiny": Other(_classifier("convnext", layer_scale_init_value=0.5), side=224),
    "u-net": Other(UNet, side=160),
    "dinov2-small": Other(_classifier("dinov2", **_SMALL), side=224),
    "distilbert-37": Other(_distilbert, tokens=37),
    "distilbert-384": Other(_distilbert, tokens=384),
    "t5-small-encoder": Other(_t5_encoder, tokens=100, batch=2),
}
