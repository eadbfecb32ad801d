"""Pretrained models in fp16, as machine code for Arc on the emulator: errors, and the emulator's speed."""

import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import xpuc
from benchmarks.models import Case, pretrained, relative_error
from benchmarks.timing import print_row
from xpuc.tools.measure.subject import Request, Subject

MODELS = ("resnet-50", "minilm", "distilgpt2")
FAMILIES = ("dg2", "bmg")


def run() -> None:
    print_row("Model", "Device", "Error", "Instructions", "dpas", "CPU s", "Million a second", header=True)
    for name in MODELS:
        case = pretrained(name)
        with TemporaryDirectory() as folder:
            path = Path(folder, "model.xpu")
            xpuc.compile(case.export(), targets=FAMILIES, precision="fp16").save(path)
            for family in FAMILIES:
                print_row(
                    name,
                    family,
                    *_measure(case, Request(path, f"emulator:{family}", inputs=[*case.arrays.items()])),
                )


def _measure(case: Case, request: Request) -> list[str]:
    with closing(Subject(request, timed=False)) as subject:
        assert subject.counter
        counted = subject.counter.counted = []
        start = time.process_time()
        results = subject.model(**case.arrays)
        seconds = time.process_time() - start
    instructions, dpas = (sum(counts[kind] for _, counts in counted) for kind in ("instructions", "dpas"))
    error = relative_error(results, case.eager())
    return [
        f"{error:.1e}",
        f"{instructions:,}",
        f"{dpas:,}",
        f"{seconds:.0f}",
        f"{instructions / seconds / 1e6:.1f}",
    ]
