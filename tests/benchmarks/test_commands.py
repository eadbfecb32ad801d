"""A GPU's machine runs the benchmarks without the compiler."""

import subprocess
import sys
from pathlib import Path


def test_the_commands_load_without_the_compiler():
    absent = dict.fromkeys(["xpuc.compiler", "torch_mlir", "gguf", "diffusers", "onnx", "openvino"])
    code = f"import runpy, sys; sys.modules.update({absent}); runpy.run_module('benchmarks')"
    command = [sys.executable, "-c", code, "gpu", "--help"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "--inductor" in done.stdout, done.stderr
