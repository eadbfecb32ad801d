"""How compile time, run time and memory grow with ten times the batch or the depth, on the CPU device."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
from torch import nn

import xpuc
from benchmarks.timing import median_times, print_row
from xpuc.tools.measure.subject import Request
from xpuc.tools.measure.timing import bench, peak_host_bytes

MODELS = ("transformer", "convolutions")
_BATCH, _DEPTH, _FACTOR = 2, 3, 10
_SIZES = ((_BATCH, _DEPTH), (_BATCH * _FACTOR, _DEPTH), (_BATCH, _DEPTH * _FACTOR))
_COLUMNS = ("Compile, s", "Compiler's peak, MB", "Device memory, MB", "Call, ms")


def run() -> None:
    print(f"From batch {_BATCH} and depth {_DEPTH}. The work grows {_FACTOR} times.\n")
    print_row("Model", "Size", *_COLUMNS, header=True)
    for name in MODELS:
        usual, *larger = _figures(name)
        print_row(name, "usual", *(f"{each:.1f}" for each in usual))
        for label, figures in zip(("batch", "depth"), larger, strict=True):
            pairs = zip(figures, usual, strict=True)
            print_row(name, f"{_FACTOR} x {label}", *(f"{new:.1f} ({new / old:.1f} x)" for new, old in pairs))


def _figures(name: str) -> list[list[float]]:
    """A row for each size. Each is compiled in a fresh process, and their calls then take turns."""
    rows, calls = [], []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as models:
        for batch, depth in _SIZES:
            path = Path(folder, f"{batch}-{depth}.xpu")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows.append(process.submit(measure, name, batch, depth, path).result())
            model = models.enter_context(xpuc.load_compiled(path, "cpu"))
            calls.append(partial(model, _build(name, batch, depth)[1].numpy()))
        times = median_times(calls, rounds=30, repeats=2)
    return [[*row, time] for row, time in zip(rows, times, strict=True)]


def measure(name: str, batch: int, depth: int, path: Path) -> list[float]:
    """Compiles to `path`, and gives every figure but a call's time."""
    os.environ["XPUC_CACHE_DIR"] = "off"
    # The first compilation imports the compiler, which would flatter the ratios.
    xpuc.compile(nn.ReLU(), (torch.ones(1),), targets=["cpu"])
    module, x = _build(name, batch, depth)
    start = perf_counter()
    xpuc.compile(module, (x,), targets=["cpu"]).save(path)
    seconds, peak = perf_counter() - start, peak_host_bytes()
    with xpuc.load_compiled(path, "cpu") as model, torch.inference_mode():
        torch.testing.assert_close(model(x), module(x), rtol=1e-3, atol=1e-4)
    report = bench(Request(path, "cpu", inputs=[(None, x.numpy())]), seconds=0.1)
    return [seconds, peak / 1e6, report["peak_device_bytes"] / 1e6]


def _build(name: str, batch: int, depth: int) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    if name == "transformer":
        layers = [nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True) for _ in range(depth)]
        return nn.Sequential(*layers).eval(), torch.randn(batch, 128, 384)
    layers = [
        nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.ReLU()) for _ in range(depth)
    ]
    return nn.Sequential(*layers).eval(), torch.randn(batch, 64, 56, 56)
