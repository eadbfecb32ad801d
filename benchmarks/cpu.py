"""The CPU device against the fastest of eager PyTorch, ONNX Runtime and OpenVINO: fp32, batch 1."""

import os
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import torch

import xpuc
from benchmarks.models import Case, pretrained, relative_error, seeded
from benchmarks.other_models import OTHERS
from benchmarks.peers import peers_of
from benchmarks.timing import median_times, print_row

_SIDES = ("Eager", "ONNX Runtime", "OpenVINO", "xpuc")


def run(names: Sequence[str]) -> None:
    _print_table("batch 1", ((name, pretrained(name)) for name in names))


def run_others(names: Sequence[str]) -> None:
    """The same peers on other models and shapes, with seeded weights."""
    batches = {name: OTHERS[name].batch for name in names}
    cases = ((name + f", batch {n}" * (n > 1), seeded(name, n)) for name, n in batches.items())
    _print_table("seeded weights", cases)


def _print_table(title: str, cases: Iterable[tuple[str, Case]]) -> None:
    # The CPU device takes every processor that the process may use.
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    print(f"CPU, fp32, {title}, {torch.get_num_threads()} threads\n")
    print_row("Model", "Error", *(f"{side}, ms" for side in _SIDES), "Speed-up", header=True)
    ratios = [compare(name, case) for name, case in cases]
    print_row("geometric mean", "", *[""] * len(_SIDES), f"{statistics.geometric_mean(ratios):.2f}")


def compare(name: str, case: Case) -> float:
    """Prints a row, and gives the fastest peer's time over xpuc's."""
    wanted = case.eager()
    artifact = xpuc.compile(case.export(), targets=["cpu"])
    with xpuc.load_compiled(artifact, device="cpu") as model, tempfile.TemporaryDirectory() as folder:
        peers = peers_of(case, case.export(), list(wanted), Path(folder))
        calls = {"Eager": case.eager, **peers, "xpuc": partial(model, **case.arrays)}
        errors = {side: relative_error(call(), wanted) for side, call in calls.items()}
        assert all(error < 1e-4 for error in errors.values()), f"{name} is off: {errors}"
        times = median_times([calls[side] for side in _SIDES], rounds=12, repeats=5)
    ratio = min(times[:-1]) / times[-1]
    print_row(name, f"{errors['xpuc']:.1e}", *(f"{each:.1f}" for each in times), f"{ratio:.2f}")
    return ratio
