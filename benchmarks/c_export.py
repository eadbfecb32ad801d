"""The C export on the CPU: its size, a call's cost, and ResNet-50's first result against ONNX Runtime's."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

import xpuc
from benchmarks.models import pretrained, relative_error
from benchmarks.startup import Logits
from benchmarks.timing import print_row
from xpuc.tools.export import export_c

_ROUNDS, _CALLS = 7, 1_000_000

# The clock starts once Python and NumPy are there, since a program in C would need neither.
_PEER = """
import sys, time, numpy
x = numpy.frombuffer(sys.stdin.buffer.read(), "f4").reshape(1, 3, 224, 224)
start = time.time()
import onnxruntime
loaded = time.time()
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
[y] = session.run(None, {"x": x})
print(time.time() - start, time.time() - loaded, *y[0])
"""


def run(folder: Path) -> None:
    _prepare(folder)
    small, resnet = (_build(folder / f"{name}.xpu") for name in ("linear", "resnet50"))
    _, seconds, *_ = _output([small, small.parent, _CALLS, 1, 4], np.ones(4, "f4"))
    print_row("Library for ResNet-50, kB", "A whole call of Linear(4, 4), µs", header=True)
    print_row((resnet.parent / "build" / "libmodel.so").stat().st_size // 1000, f"{seconds * 1e6:.2f}")

    x, rounds = np.random.default_rng(0).standard_normal((1, 3, 224, 224), "f4"), []
    # The first round fills the caches, of kernels and of files.
    for _ in range(1 + _ROUNDS):
        start = time.time()
        first, _, *ours = _output([resnet, resnet.parent, 0, *x.shape], x)
        whole, loaded, *theirs = _output([sys.executable, "-c", _PEER, folder / "resnet50.onnx"], x)
        error = relative_error({"y": np.array(ours)}, {"y": np.array(theirs)})
        assert error < 1e-4, f"the result is off by {error:.1e}"
        rounds.append((whole, loaded, first - start))
    print(
        "\nSeconds to the first result of ResNet-50, with warm caches. xpuc's are from the process's start.\n"
    )
    print_row("ONNX Runtime, from its import", "ONNX Runtime, once imported", "xpuc", header=True)
    print_row(*(f"{statistics.median(each):.3f}" for each in zip(*rounds[1:], strict=True)))


def _prepare(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / "linear.xpu").exists():
        xpuc.compile(torch.nn.Linear(4, 4), (torch.ones(1, 4),), targets=["cpu"]).save(path)
    if not (path := folder / "resnet50.xpu").exists():
        case = pretrained("resnet-50")
        module, inputs = Logits(case.module).eval(), (case.inputs["pixel_values"],)
        torch.onnx.export(module, inputs, path.with_suffix(".onnx"), input_names=["x"], dynamo=False)
        xpuc.compile(module, inputs).save(path)


def _build(artifact: Path) -> Path:
    """The program of `c_export.c`, in the export's folder."""
    folder = artifact.with_suffix("").absolute()
    build, program, source = folder / "build", folder / "timed", Path(__file__).with_suffix(".c")
    export_c(artifact, folder, name="model")
    for command in (
        ["cmake", "-S", folder, "-B", build],
        ["cmake", "--build", build, "--parallel", "2"],
        ["cc", "-O2", "-iquote", folder, source, build / "libmodel.so", f"-Wl,-rpath,{build}", "-o", program],
    ):
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return program


def _output(command: Sequence[object], x: np.ndarray) -> list[float]:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    printed = subprocess.check_output(list(map(str, command)), input=x.tobytes(), env=environment)
    return list(map(float, printed.split()))
