"""`python -m benchmarks.zoo` prints its table in verification.md, and fails if any model does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import click

from benchmarks.timing import print_row
from benchmarks.zoo.models import ZOO

TOLERANCE = 1e-4
_ROOT = Path(__file__).resolve().parents[2]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(ZOO)))
@click.option("--target", "targets", multiple=True, default=("intel-gpu", "vulkan", "cpu"), show_default=True)
@click.option("--vision-python", type=click.Path(exists=True), help="One that has timm and diffusers.")
def main(names: tuple[str, ...], targets: tuple[str, ...], vision_python: str | None) -> None:
    """Compile each model in a process of its own, run every variant, and compare with eager PyTorch."""
    figures = ("Error", "Launches", "Compile, CPU s", "Weights, MB", "Peak, MB")
    print_row("Model", "Weights from", "Input", "torch", *figures, header=True)
    failures = []
    for name in names or ZOO:
        python = sys.executable if ZOO[name].is_installed else vision_python
        if python is None:
            failures.append(f"{name} needs {', '.join(ZOO[name].needs)}: give --vision-python")
        elif problem := _visit(name, os.path.abspath(python), targets):
            failures.append(f"{name}: {problem}")
    if failures:
        sys.exit("\n".join(failures))


def _visit(name: str, python: str, targets: tuple[str, ...]) -> str | None:
    """Prints the model's row, and says what is wrong with it, if anything is."""
    command = [python, "-m", "benchmarks.zoo.measure", name, *targets]
    done = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
    if done.returncode:
        return f"exit status {done.returncode}\n{done.stderr[-2000:]}"
    found = json.loads(done.stdout.splitlines()[-1])
    figures = (f"{found['error']:.1e}", found["launches"], f"{found['seconds']:.0f}")
    megabytes = (round(found[key] / 1e6) for key in ("weight_bytes", "peak_bytes"))
    print_row(name, ZOO[name].source, ZOO[name].shape, found["torch"], *figures, *megabytes)
    return None if found["error"] < TOLERANCE else f"the error is not below {TOLERANCE}"


main()
