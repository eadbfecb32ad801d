"""From the start of a process to its first ResNet-50 result, against `torch.export.load` and one call."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import xpuc
from benchmarks.models import pretrained, relative_error
from benchmarks.timing import print_row

_ROUNDS = 5

# The time is taken when the result is there, so that a slow exit counts against neither.
_SCRIPT = """
import time, numpy
x = numpy.load("x.npy")
{}
print(time.time())
numpy.save("y.npy", y)
"""
_SIDES = {
    "torch": """
import torch
with torch.inference_mode():
    y = torch.export.load("model.pt2").module()(torch.from_numpy(x)).numpy()""",
    "xpuc": """
import xpuc
y = xpuc.load_compiled("model.xpu", device="cpu")(x)""",
}


class Logits(torch.nn.Module):
    """A plain tensor for a result, so that PyTorch's side need not import `transformers`."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.module(x).logits


def run() -> None:
    case = pretrained("resnet-50")
    print("From process start to the first result on the CPU, with warm caches and the default targets.\n")
    print_row("Model", "torch.export.load, s", "xpuc, s", "Sooner", header=True)
    compare("resnet-50", Logits(case.module).eval(), case.inputs["pixel_values"])


def compare(name: str, module: torch.nn.Module, x: torch.Tensor) -> None:
    program, wanted = torch.export.export(module, (x,)), module(x).detach().numpy()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        np.save(folder / "x.npy", x.numpy())
        torch.export.save(program, folder / "model.pt2")
        xpuc.compile(program).save(folder / "model.xpu")
        # The first round fills the caches: of kernels, of bytecode and of files.
        rounds = [
            [_first_result(code, folder, wanted) for code in _SIDES.values()] for _ in range(1 + _ROUNDS)
        ]
    theirs, ours = map(statistics.median, zip(*rounds[1:], strict=True))
    print_row(name, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.1f}")


def _first_result(code: str, folder: Path, wanted: np.ndarray) -> float:
    # An installed package has its bytecode, and a checkout must be allowed to write it.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment["XPUC_CACHE_DIR"] = str(folder / "cache")
    start = time.time()
    printed = subprocess.check_output(
        [sys.executable, "-c", _SCRIPT.format(code)], cwd=folder, env=environment
    )
    error = relative_error({"y": np.load(folder / "y.npy")}, {"y": wanted})
    assert error < 1e-4, f"the result is off by {error:.1e}"
    return float(printed) - start
