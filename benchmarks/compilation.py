"""What `xpuc compile` costs, against PyTorch's export and decomposition alone."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.timing import XPUC, print_row, run_python

_TARGETS = {
    "portable": ["--target", "intel-gpu", "--target", "vulkan", "--target", "cpu"],
    "default": [],
}

_EXPORT = """
import sys, time, torch
from benchmarks.models import pretrained
case = pretrained(sys.argv[1])
start = time.perf_counter()
program = case.export()
program.run_decompositions()
print(time.perf_counter() - start)
torch.export.save(program, sys.argv[2])
"""

_COMPILE = """
import time, xpuc.cli, xpuc.compiler.pipeline
start = time.perf_counter()
xpuc.cli.main(standalone_mode=False)
print(time.perf_counter() - start)
"""

_FROM_THE_HUB = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny")


def run(names: Sequence[str]) -> None:
    print("Compiling with no cache. Each side has a fresh process, and is timed once it has imported.\n")
    times = ("Export, s", "xpuc, s", "Ratio", "Whole process, s")
    print_row("Model", "Targets", *times, "Peak, MB", header=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "model.pt2"))
            theirs = float(run_python(_EXPORT, name, path).words[-1])
            for label, targets in _TARGETS.items():
                usage = run_python(_COMPILE, "compile", path, *targets)
                ours = float(usage.words[-1])
                times = (theirs, ours, ours / theirs, usage.seconds)
                print_row(name, label, *(f"{each:.1f}" for each in times), round(usage.peak / 1e6))


def run_hub() -> None:
    """The whole process of `xpuc compile hf:NAME --target cpu`."""
    print_row("Model", "Time, s", "Processor time, s", "Peak, MB", header=True)
    for name in _FROM_THE_HUB:
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "model.xpu"))
            usage = run_python(XPUC, "compile", f"hf:{name}", "--target", "cpu", "-o", path)
            print_row(name, f"{usage.seconds:.1f}", f"{usage.processor_seconds:.1f}", round(usage.peak / 1e6))
