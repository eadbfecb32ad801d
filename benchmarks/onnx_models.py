"""ONNX files on the CPU against ONNX Runtime: a sentence encoder, a voice and a detector."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from huggingface_hub import hf_hub_download

import xpuc
from benchmarks.timing import median_times, print_row

_MINILM, _VOICES = "Xenova/all-MiniLM-L6-v2", "rhasspy/piper-voices"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# Without batch statistics that fit the seeded weights, the signal would die out.
_EXPORT_YOLO = """
import torch
from ultralytics import YOLO
torch.manual_seed(0)
yolo = YOLO("yolo11n.yaml")
for layer in yolo.model.modules():
    if isinstance(layer, torch.nn.BatchNorm2d):
        layer.momentum = 1.0
with torch.no_grad():
    yolo.model.train()(torch.rand(2, 3, 320, 320))
yolo.export(format="onnx")
"""

Arrays = dict[str, np.ndarray]


def _tokens(batch: int, length: int) -> Arrays:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _phonemes(length: int) -> Arrays:
    """Piper puts a 0 between two phonemes. The scales turn both kinds of noise off."""
    ids = np.random.default_rng(0).integers(14, 60, (1, length)) * (np.arange(length) % 2 == 0)
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}


def _image() -> Arrays:
    return {"images": np.random.default_rng(0).random((1, 3, 640, 640), np.float32)}


def _yolo(folder: Path, python: str) -> Path:
    if not (path := folder / "yolo11n.onnx").exists():
        offline = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}
        subprocess.run([python, "-c", _EXPORT_YOLO], cwd=folder, env=offline, check=True, stdout=sys.stderr)
    return path


def compare(name: str, source: Path, artifact: Path, calls: dict[str, Callable[[], Arrays]]) -> None:
    """Prints a row for each call."""
    # It reports its use over the network, unless that is turned off before it is imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    if not artifact.exists():
        xpuc.compile(source, targets=["cpu"]).save(artifact)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    with xpuc.load_compiled(artifact, device="cpu", threads=threads) as model:
        for label, make in calls.items():
            arrays = make()
            sides: list[Any] = [partial(session.run, None, arrays), partial(model, **arrays)]
            (wanted,), (found,) = sides[0](), sides[1]().values()
            assert found.shape == wanted.shape, f"{name} gives {found.shape} for {wanted.shape}"
            error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
            theirs, ours = median_times(sides, rounds=5, repeats=3)
            print_row(name, label, f"{error:.1e}", f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}")


@click.command("onnx", help=__doc__)
@click.option("--folder", type=Path, default="build/onnx", show_default=True, help="Keeps the artifacts.")
@click.option(
    "--vision-python", default="build/zoo/bin/python", show_default=True, help="Has ultralytics and onnx."
)
def main(folder: Path, vision_python: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    texts = {f"{batch} x {n} tokens": partial(_tokens, batch, n) for batch, n in ((1, 128), (16, 32))}
    models = {
        "all-MiniLM-L6-v2": (hf_hub_download(_MINILM, "onnx/model.onnx"), texts),
        "Piper ljspeech-medium": (hf_hub_download(_VOICES, _VOICE), {"121 ids": partial(_phonemes, 121)}),
        "YOLO11n": (_yolo(folder, os.path.abspath(vision_python)), {"640 x 640": _image}),
        "all-MiniLM-L6-v2, int8": (hf_hub_download(_MINILM, "onnx/model_quantized.onnx"), texts),
    }
    print(f"ONNX files on the CPU, {len(os.sched_getaffinity(0))} threads\n")
    print_row("Model", "Input", "Error", "ONNX Runtime, ms", "xpuc, ms", "Speed-up", header=True)
    for name, (source, calls) in models.items():
        compare(name, Path(source), folder / f"{Path(source).stem}.xpu", calls)
