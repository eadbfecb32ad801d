"""Texts a second from strings to embeddings, against sentence-transformers: MiniLM in fp32, on the CPU.

Its back ends `onnx` and `openvino` need optimum, which does not install beside transformers 5. So here the
peers take the place of the transformer inside a SentenceTransformer, as optimum puts them there, and the
tokenizing, batching and pooling are that library's own.
"""

import random
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click
import numpy as np
import torch
import transformers

import xpuc
from benchmarks.models import CHECKPOINTS
from benchmarks.peers import peers_for_file
from benchmarks.timing import median_times, print_row

CHECKPOINT = CHECKPOINTS["minilm"]
ONNX_EXPORT = "Xenova/all-MiniLM-L6-v2"
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def workloads() -> dict[str, list[list[str]]]:
    """The texts of each call. They are prose from Python's language reference, which comes with Python."""
    blocks = {" ".join(block.split()) for page in topics.values() for block in page.split("\n\n")}
    paragraphs = sorted(each for each in blocks if re.fullmatch(r"[A-Z][^|=]{40,}\.", each))
    sentences = sorted({each for block in paragraphs for each in re.split(r"(?<=\.) (?=[A-Z])", block)})
    sample = random.Random(0).sample
    return {
        "400 sentences": [sample(sentences, 400)],
        "128 paragraphs": [sample(paragraphs, 128)],
        "64 sentences, one a call": [[each] for each in sample(sentences, 64)],
    }


def peers() -> dict[str, Callable[[list[str]], Any]]:
    from huggingface_hub import hf_hub_download
    from sentence_transformers import SentenceTransformer

    def forward(run: Callable[[Any], dict[str, Any]], **features: Any) -> dict[str, torch.Tensor]:
        results = run({name: features[name].numpy() for name in _INPUTS})
        return {name: torch.from_numpy(array) for name, array in results.items()}

    transformers.logging.disable_progress_bar()
    encoders = {"PyTorch": SentenceTransformer(CHECKPOINT, device="cpu").encode}
    file = Path(hf_hub_download(ONNX_EXPORT, "onnx/model.onnx"))
    for name, run in peers_for_file(file, ["last_hidden_state"]).items():
        model = SentenceTransformer(CHECKPOINT, device="cpu")
        model[0].model.forward = partial(forward, run)
        encoders[name] = model.encode
    return encoders


def _encode_each(encode: Callable[[list[str]], Any], calls: list[list[str]]) -> np.ndarray:
    return np.concatenate([encode(texts) for texts in calls])


@click.command("embedding", help=__doc__)
@click.option("--folder", type=click.Path(path_type=Path), default="build/benchmarks", show_default=True)
@click.option("--rounds", default=2, show_default=True)
def embedding_command(folder: Path, rounds: int) -> None:
    path = folder / "minilm-embedder.xpu"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        xpuc.compile(f"hf:{CHECKPOINT}", targets=["cpu"]).save(path)
    with xpuc.load_embedder(path, "cpu", threads=torch.get_num_threads()) as model:
        encoders = {"xpuc": model.encode, **peers()}
        print(f"Texts a second, on {torch.get_num_threads()} threads.\n")
        print_row("Work", *encoders, "Ratio to the fastest", header=True)
        for name, work in workloads().items():
            calls = [partial(_encode_each, encode, work) for encode in encoders.values()]
            found, *others = (call() for call in calls)
            error = max(np.abs(found - each).max() for each in others)
            assert error < 1e-5, f"the embeddings are off by {error:.1e}"
            ours, *theirs = (len(found) * 1e3 / ms for ms in median_times(calls, rounds, repeats=1))
            print_row(name, *(f"{rate:.0f}" for rate in (ours, *theirs)), f"{ours / max(theirs):.2f}")
