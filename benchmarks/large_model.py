"""A Llama in the shape of an 8B one, with seeded weights in int4: compiling, loading and decoding it."""

import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import xpuc
from benchmarks.timing import XPUC, median_times, print_row, run_python
from benchmarks.weightless import SPREAD, compile_zeros, save_programs, seed_weights
from xpuc.format.dtypes import DTYPES, count_bytes
from xpuc.format.manifest import DECODE, Manifest, Weight
from xpuc.format.safetensors import write_tensors
from xpuc.pipelines.decoding.decoder import Decoder

SHAPE: dict[str, Any] = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}
CONTEXTS = (128, 8192)
_ROOM, _STEPS = 256, 32
_FILES = 4
_PROGRAM, _CONFIG = "llama-8b.xpu", "llama-8b.json"

_LOAD = """
import sys, numpy, xpuc
from xpuc.pipelines.decoding.decoder import Decoder
with xpuc.load_compiled(sys.argv[1], "cpu") as model:
    decoder = Decoder(model, 64)
    assert all(numpy.ptp(decoder.logits_after(range(count))) > 0 for count in (4, 5))
"""


def run(layers: int = SHAPE["num_hidden_layers"], options: Sequence[str] = ()) -> None:
    """Compile it for the CPU from a folder of bf16 safetensors, and load it. Needs 26 GB of disk."""
    print_row("Step", "File, MB", "Time, s", "Processor time, s", "Peak, MB", "Peak over file", header=True)
    with tempfile.TemporaryDirectory() as name:
        folder, path = Path(name, "llama"), Path(name, "llama.xpu")
        write_folder(folder, SHAPE | {"num_hidden_layers": layers})
        flags = ("--quantize", "int4", "--target", "cpu", *options)
        steps = {"compile": (XPUC, "compile", folder, "-o", path, *flags), "load and run": (_LOAD, path)}
        for step, command in steps.items():
            usage, size = run_python(*map(str, command)), path.stat().st_size
            times = round(usage.seconds), round(usage.processor_seconds)
            print_row(step, round(size / 1e6), *times, round(usage.peak / 1e6), f"{usage.peak / size:.2f}")


def write_folder(folder: Path, shape: dict[str, Any]) -> None:
    """As `save_pretrained` would, without holding the model. Each matrix is a window on the same draws."""
    model = _on_meta(shape)
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.bfloat16
    model.config.save_pretrained(folder)
    shapes = {name: tuple(each.shape) for name, each in model.state_dict().items()}
    draws = (np.random.default_rng(0).standard_normal(2**22 + 1, np.float32) * SPREAD).astype(
        DTYPES["bfloat16"]
    )
    draws = np.resize(draws, max(map(math.prod, shapes.values())) + len(shapes))
    weights = {
        name: draws[start:][: math.prod(size)].reshape(size) if len(size) > 1 else np.ones(size, draws.dtype)
        for start, (name, size) in enumerate(shapes.items())
    }
    files = {name: f"model-{n * _FILES // len(weights)}.safetensors" for n, name in enumerate(weights)}
    for part in set(files.values()):
        with (folder / part).open("wb") as file:
            write_tensors(
                file, {n: each for n, each in weights.items() if files[n] == part}, {"format": "pt"}
            )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _on_meta(shape: dict[str, Any]) -> Any:
    """Only its buffers have values."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model


# On a GPU, whose machine needs neither the compiler nor the weights.


def prepare_gpu(
    folder: Path,
    shape: dict[str, Any] = SHAPE,
    context: int = max(CONTEXTS) + _ROOM,
    target: str = "vulkan-nvidia",
    quantize: str = "int4",
) -> None:
    options = {"precision": "fp16", "quantize": quantize, "context_length": context}
    save_programs(compile_zeros(_on_meta(shape), targets=[target], **options), folder / _PROGRAM)
    (folder / _CONFIG).write_text(json.dumps(shape))


def run_gpu(folder: Path, contexts: Sequence[int] = CONTEXTS, peer: str = "cuda") -> None:
    """The limit is the rate of a copy on the device, which counts the bytes read and those written."""
    artifact, shape = xpuc.Artifact.load(folder / _PROGRAM), json.loads((folder / _CONFIG).read_text())
    manifest = artifact.manifest
    tokens = np.random.default_rng(0).integers(shape["vocab_size"], size=max(contexts) + _STEPS).tolist()
    twin = _on_meta(shape)
    weights = seed_weights(manifest, twin, peer)
    with torch.inference_mode():
        ends = torch.tensor(contexts, device=peer)
        wanted = (
            twin(torch.tensor([tokens], device=peer), logits_to_keep=ends, use_cache=False).logits[0].cpu()
        )
    del twin
    bandwidth = _copy_bandwidth(peer)
    name = torch.cuda.get_device_name() if peer == "cuda" else peer
    print(f"{name}: a copy moves {bandwidth / 1e9:.0f} GB/s. The error is against PyTorch in fp32.\n")
    print_row("Context", "Error", "Tokens/s", "MB a token", "GB/s", "Share of the limit", header=True)
    with xpuc.load_compiled(artifact, "vulkan", weights=weights) as model:
        decoder = Decoder(model, manifest.signatures[DECODE].symbols[0].upper)
        for context, logits in zip(contexts, wanted.numpy(), strict=True):
            decoder.logits_after(tokens[:context])
            error = np.linalg.norm(decoder.logits_after(tokens[: context + 1]) - logits) / np.linalg.norm(
                logits
            )
            assert error < 1e-2, f"after {context} tokens it is off by {error:.1e}"
            rate, nbytes = (
                _tokens_a_second(decoder, tokens[: context + _STEPS]),
                _bytes_read(manifest, context),
            )
            speeds = f"{rate:.1f}", round(nbytes / 1e6), round(rate * nbytes / 1e9)
            print_row(context, f"{error:.1e}", *speeds, f"{rate * nbytes / bandwidth:.1%}")


def _copy_bandwidth(device: str) -> float:
    source = torch.ones(2**30 if device == "cuda" else 2**24, dtype=torch.uint8, device=device)
    target, copies = torch.empty_like(source), 20

    def copy() -> None:
        for _ in range(copies):
            target.copy_(source)
        target[0].item()

    return 2 * source.nbytes * copies / median_times([copy], 3, 5)[0] * 1e3


def _tokens_a_second(decoder: Decoder, tokens: list[int]) -> float:
    """From the host to the host: each of the last tokens goes in, and the likeliest next one is picked."""
    texts = [tokens[:end] for end in range(len(tokens) - _STEPS + 1, len(tokens) + 1)]
    (milliseconds,) = median_times([lambda: [decoder.logits_after(each).argmax() for each in texts]], 3, 2)
    return _STEPS / milliseconds * 1e3


def _bytes_read(manifest: Manifest, context: int) -> int:
    """What a token must read: the weights but for the embedding table, and the filled part of the cache."""

    def read(weight: Weight) -> int:
        nbytes = count_bytes(weight.dtype, weight.shape)
        return nbytes // weight.shape[2] * context if weight.mutable else nbytes

    return sum(read(weight) for weight in manifest.weights if "embed_tokens" not in weight.name)
