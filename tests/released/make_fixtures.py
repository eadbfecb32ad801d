"""Writes a release's fixtures, with eager PyTorch's results beside them.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/make_fixtures.py tests/released/NAME

A folder that is committed is never written again: it stands for the files that users have. One that is
named after a format has the files of a checkout between two releases, and no `surface.json`.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from surface import public_surface
from torch import nn

import xpuc
from xpuc.cli import main

PORTABLE = ["cpu", "intel-gpu", "vulkan"]


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(10, 4), nn.LayerNorm(4)

    def forward(self, ids):
        rows = self.norm(self.table(ids))
        return rows, rows.sum(1)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(3))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.mean += (x - self.mean) / (self.calls + 1)
        return self.mean * 2, self.calls + 0


class Control(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        start = (torch.tensor(0), x)
        _, grown = torch.while_loop(lambda i, y: y.abs().sum() < 40, lambda i, y: (i + 1, 2 * y), start)
        return self.layer(grown[x[:, 0] > 0.5])


@torch.no_grad()
def record(path, model, calls):
    """As `N.input.M` and `N.output.M`, for each call N."""
    arrays = {}
    for number, inputs in enumerate(calls):
        result = model(*inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        for role, tensors in (("input", inputs), ("output", outputs)):
            arrays |= {f"{number}.{role}.{place}": each.numpy() for place, each in enumerate(tensors)}
    np.savez_compressed(path.with_suffix(".npz"), **arrays)


def inference(path, model, calls, external_weights=False, **options):
    artifact = xpuc.compile(copy.deepcopy(model), calls[0], targets=PORTABLE, **options)
    artifact.save(path, external_weights=external_weights)
    if options.get("quantize"):
        with xpuc.load_compiled(artifact, device="cpu") as run:
            model.load_state_dict({name: torch.as_tensor(each) for name, each in run.state_dict().items()})
    record(path, model, calls)


def training(path):
    """Four steps, with a checkpoint after the second."""
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
    optimizer, loss_fn = torch.optim.AdamW(model.parameters(), lr=0.1), nn.MSELoss()
    batches = [(torch.randn(5, 3), torch.randn(5, 1)) for _ in range(4)]
    x, y = batches[0]
    xpuc.compile_training(model, loss_fn, optimizer, (x,), y, targets=PORTABLE).save(path)
    with xpuc.load_compiled(path, device="cpu") as step:
        for batch in batches[:2]:
            step(*batch)
        step.save_checkpoint(path.with_suffix(".checkpoint"))

    @torch.enable_grad()
    def eager_step(x, y):
        optimizer.zero_grad()
        (loss := loss_fn(model(x), y)).backward()
        optimizer.step()
        return loss.detach()

    record(path, eager_step, batches)
    state = {name: each.numpy() for name, each in model.state_dict().items()}
    np.savez_compressed(path.with_suffix(".state.npz"), **state)


def language(path):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate("abcdefg.")}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}g"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=template)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 16, "vocab_size": 8}
    ends = {"bos_token_id": 7, "eos_token_id": 7}
    config = transformers.GPT2Config(**sizes, **ends, initializer_range=1.0, tie_word_embeddings=False)
    tokens = torch.zeros(0)
    while len(tokens.unique()) < 4:  # Most random models repeat one token, which would prove little.
        model = transformers.GPT2LMHeadModel(config).eval()
        tokens = model.generate(torch.tensor([[1, 0, 3, 6]]), max_new_tokens=8, do_sample=False)[0, 4:]
    xpuc.compile(model, tokenizer=tokenizer, targets=["intel-gpu"]).save(path)
    messages = [{"role": "user", "content": "bad"}]
    path.with_suffix(".json").write_text(json.dumps({"messages": messages, "tokens": tokens.tolist()}) + "\n")


def tuning(path):
    with tempfile.TemporaryDirectory() as folder:
        tunable = Path(folder, "model.xpu")
        xpuc.compile(nn.Linear(300, 200), (torch.randn(70, 300),), targets=["cpu"], tunable=True).save(
            tunable
        )
        main(["tune", str(tunable), "--device=cpu", "-o", str(path)], standalone_mode=False)


def make_fixtures(folder):
    folder.mkdir()
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2)
    layers[1].running_var.uniform_(0.5, 2)
    inference(folder / "inference.xpu", nn.Sequential(*layers).eval(), [(torch.randn(1, 2, 4, 4),)])
    sizes = {0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("tokens")}
    ids = [(torch.randint(10, shape),) for shape in ((2, 3), (1, 1), (8, 21))]
    inference(folder / "dynamic.xpu", Lookup(), ids, dynamic_shapes=(sizes,))
    inference(folder / "stateful.xpu", Running(), [(torch.randn(3),) for _ in range(3)])
    inference(folder / "external.xpu", nn.PReLU(3), [(torch.randn(2, 3),)], external_weights=True)
    inference(folder / "quantized.xpu", nn.Linear(64, 16), [(torch.randn(1, 64),)], quantize="int4")
    inference(folder / "float64.xpu", nn.PReLU(3).double(), [(torch.randn(2, 3).double(),)])
    rows = [(torch.full((4, 3), value) + torch.eye(4, 3),) for value in (0.25, -2.0, 1.0, -1.5)]
    inference(folder / "control.xpu", Control(), rows)
    # Opened but not run, for its native binaries, its probe of the matrix unit and its trials.
    options = {"targets": ["dg2"], "precision": "fp16", "tunable": True}
    xpuc.compile(nn.Linear(32, 32), (torch.randn(32, 32),), **options).save(folder / "matrix.xpu")
    training(folder / "training.xpu")
    language(folder / "language.xpu")
    tuning(folder / "tuning.json")
    (folder / "surface.json").write_text(json.dumps(public_surface(), indent=1) + "\n")


if __name__ == "__main__":
    make_fixtures(Path(sys.argv[1]))
