"""Compiles the models that are named, in that order, into the current folder: NAME...

A test runs copies of this file, so that the models' source has another path each time.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import xpuc


class Mixed(nn.Module):
    """What brings names and source lines into a manifest: symbols, checks, faults, state and float64."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(9, 8), nn.LayerNorm(8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, ids, more):
        rows = torch.cat([self.norm(self.table(ids)), more], 1)
        self.total += rows.sum((0, 1))
        return {
            "rows": nn.functional.normalize(rows[:, 1:].double()),
            "total": self.total * torch.tensor(2.0),
        }


def mixed():
    inputs = torch.ones(2, 3, dtype=torch.int64), torch.randn(2, 5, 8)
    sizes = {0: Dim.AUTO, 1: Dim.AUTO}
    return xpuc.compile(Mixed(), inputs, dynamic_shapes=(sizes, sizes), targets=["cpu"])


def native():
    return xpuc.compile(nn.ReLU(), (torch.randn(4),))


def convolutions():
    layers = (
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(144, 32),
    )
    return xpuc.compile(
        nn.Sequential(*layers).eval(), (torch.randn(32, 3, 8, 8),), precision="fp16", tunable=True
    )


def quantized():
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval()
    return xpuc.compile(layer, inputs=["batch:1..8,?,64"], quantize="int4", targets=["cpu", "vulkan"])


def training(**options):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(
        [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[1:].parameters()}]
    )
    batch = (torch.randn(4, 1, 4, 4),), torch.ones(4, dtype=torch.int64)
    return xpuc.compile_training(
        model, nn.CrossEntropyLoss(), optimizer, *batch, targets=["vulkan"], **options
    )


def parallel_training():
    return training(data_parallel=True, precision="fp16", max_grad_norm=1.0)


def language():
    import tokenizers
    import transformers

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate("abcdef")}, []))
    letters.add_special_tokens(["<s>", "</s>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, bos_token="<s>", eos_token="</s>"
    )
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=8, max_position_embeddings=32, eos_token_id=[7, 2])
    return xpuc.compile(transformers.LlamaForCausalLM(config).eval(), tokenizer=tokenizer, targets=["cpu"])


def files():
    """An exported program and a traced one each record the path of their source."""
    model, inputs = Mixed(), (torch.ones(2, 3, dtype=torch.int64), torch.randn(2, 5, 8))
    torch.export.save(torch.export.export(model, inputs), exported := Path("model.pt2").absolute())
    torch.jit.trace(model.table, inputs[:1]).save(traced := Path("model.pt").absolute())
    xpuc.compile(traced, targets=["cpu"]).save("traced.xpu", external_weights=True)
    return xpuc.compile(exported, targets=["cpu"])


if __name__ == "__main__":
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        globals()[name]().save(f"{name}.xpu")
