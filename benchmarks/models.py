"""The benchmark models with their inputs: pretrained, or with seeded weights where no hub can be reached."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.other_models import OTHERS

CHECKPOINTS = {
    "resnet-50": "microsoft/resnet-50",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "whisper-tiny-encoder": "openai/whisper-tiny",
}
TOKENS = 128
_BERTS = {
    "minilm": {
        "hidden_size": 384,
        "num_hidden_layers": 6,
        "num_attention_heads": 12,
        "intermediate_size": 1536,
    },
    "bert-base": {},
}


@dataclass(frozen=True)
class Case:
    module: torch.nn.Module
    inputs: dict[str, torch.Tensor]

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self.inputs.items()}

    def export(self) -> torch.export.ExportedProgram:
        return torch.export.export(self.module, (), self.inputs)

    def eager(self) -> dict[str, np.ndarray]:
        with torch.inference_mode():
            return {name: tensor.numpy() for name, tensor in self.module(**self.inputs).items()}


def pretrained(name: str) -> Case:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    checkpoint = CHECKPOINTS[name]
    if name == "resnet-50":
        module = transformers.AutoModelForImageClassification.from_pretrained(checkpoint)
    elif name == "distilgpt2":
        module = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, use_cache=False)
    else:
        module = transformers.AutoModel.from_pretrained(checkpoint)
    return Case((module.encoder if name.startswith("whisper") else module).eval(), _inputs(name))


def seeded(name: str, batch: int = 1) -> Case:
    """One of `OTHERS`, or ResNet-50, MiniLM or BERT-base with the pretrained one's layers and names."""
    torch.manual_seed(0)
    if name in OTHERS:
        return Case(OTHERS[name].module(), OTHERS[name].inputs(batch))
    if name in _BERTS:
        return Case(
            transformers.BertModel(transformers.BertConfig(**_BERTS[name])).eval(), _inputs(name, batch)
        )
    module = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            # With the default gain of 1, each residual block doubles the variance, past fp16's range.
            torch.nn.init.uniform_(layer.weight, 0.5, 0.9)
            torch.nn.init.normal_(layer.bias, std=0.1)
    return Case(module.eval(), _inputs(name, batch))


def _inputs(name: str, batch: int = 1) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(1)
    if name == "resnet-50":
        return {"pixel_values": torch.randn(batch, 3, 224, 224, generator=generator)}
    if name.startswith("whisper"):
        return {"input_features": torch.randn(batch, 80, 3000, generator=generator) * 0.5}
    inputs = {"input_ids": torch.randint(1000, 30000, (batch, TOKENS), generator=generator)}
    if name in _BERTS:
        inputs["attention_mask"] = (torch.arange(TOKENS) < TOKENS - 8).long().repeat(batch, 1)
    return inputs


def relative_error(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> float:
    """The largest over the outputs of the norm of the difference, relative to the norm of what is wanted."""
    assert found.keys() == wanted.keys()
    pairs = [(np.asarray(found[name], np.float64), np.asarray(wanted[name], np.float64)) for name in wanted]
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
