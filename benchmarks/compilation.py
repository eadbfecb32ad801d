"""What `xpuc compile` costs, against PyTorch's export and decomposition alone."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.timing import print_row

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

# A child's `ru_maxrss` starts from its parent's, so it reports its own high-water mark instead.
_COMPILE = """
import pathlib, time, xpuc.cli, xpuc.compiler.pipeline
start = time.perf_counter()
xpuc.cli.main(standalone_mode=False)
status = pathlib.Path("/proc/self/status").read_text()
print(time.perf_counter() - start, status.split("VmHWM:")[1].split()[0])
"""


def run(names: Sequence[str]) -> None:
    print("Compiling with no cache. Each side has a fresh process, and is timed once it has imported.\n")
    times = ("Export, s", "xpuc, s", "Ratio", "Whole process, s")
    print_row("Model", "Targets", *times, "Peak, MB", header=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "model.pt2"))
            theirs = float(_python(_EXPORT, name, path)[-1])
            for label, targets in _TARGETS.items():
                start = time.perf_counter()
                ours, peak_kib = map(float, _python(_COMPILE, "compile", path, *targets)[-2:])
                times = (theirs, ours, ours / theirs, time.perf_counter() - start)
                print_row(name, label, *(f"{each:.1f}" for each in times), round(peak_kib * 1024 / 1e6))


def _python(code: str, *arguments: str) -> list[str]:
    """The words that it prints."""
    command, environment = [sys.executable, "-c", code, *arguments], os.environ | {"XPUC_CACHE_DIR": "off"}
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout.split()
