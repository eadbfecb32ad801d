"""The hot loops of xpuc's machine code for Arc A and Arc B, beside those that OpenVINO generates."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.arc import openvino_graphs
from benchmarks.arc.jobs import Job
from benchmarks.arc.loops import Loop, peer_loop, xpuc_loop
from benchmarks.timing import print_row
from xpuc.compiler.native.zebin import read_kernels
from xpuc.tools.emulator.decoder import GPUS, Gpu

_DRIVER_KEYS = {
    "DumpZEBin": "1",
    # With these on, the host waits for ever for what a real Arc B would write.
    "EnableTimestampWaitForQueues": "0",
    "EnableTimestampWaitForEvents": "0",
    "EnableBlitterForEnqueueOperations": "0",
}
_TIMEOUT_SECONDS = 120
_LEGEND = """
Each cell is dg2 / bmg. Instructions and loaded bytes are per dpas, and in decoding per 1,024 weights.
A bound is an estimate from these counts: the largest share of the matrix unit's peak that they allow,
or in decoding of the memory's bandwidth.
OpenVINO's figures for attention are rough, since they count each instruction of its nested loops once.
Nothing here ran on a GPU. `python -m benchmarks arc-time` measures one."""


def run(jobs: Sequence[Job]) -> None:
    if not (ocloc := shutil.which("ocloc")) or not shutil.which("iga64"):
        print("The counts for Arc need ocloc and iga64 on PATH: see docs/guide/emulator.md.")
        return
    driver = Path(ocloc).resolve().parents[1] / "root"
    has_peer = False
    if not openvino_graphs.import_openvino():
        print(f"{openvino_graphs.MISSING} Its columns are left out.\n")
    elif not (has_peer := any(driver.glob("usr/lib/*/intel-opencl"))):
        print("OpenVINO's columns are left out: they need the driver that .ci/fetch-intel-driver unpacks.\n")

    columns = ["Instructions", "Bytes", "Spilled bytes", "Bound"]
    peer_columns = [f"OpenVINO's {name.lower()}" for name in columns] * has_peer
    print_row("Job", *columns, *peer_columns, header=True)
    for job in jobs:
        artifact = job.compile([gpu.family for gpu in GPUS])
        cells = _cells(job, [xpuc_loop(job, artifact, gpu.family) for gpu in GPUS])
        print_row(job.name, *cells, *(_cells(job, _peer_loops(job, driver)) if has_peer else ()))
    print(_LEGEND)


def _cells(job: Job, loops: Sequence[Loop | None]) -> list[str]:
    figures = [_figures(job, loop, gpu.family) for loop, gpu in zip(loops, GPUS, strict=True)]
    return [" / ".join(pair) for pair in zip(*figures, strict=True)]


def _figures(job: Job, loop: Loop | None, family: str) -> list[str]:
    if loop is None:
        return ["no dpas", "-", "-", "-"]
    rest = [f"{loop.spill_bytes:,}", f"{loop.bound(job, family):.0%}"]
    if not (units := loop.weights / 1024 if job.is_decoding else loop.dpas):
        return ["no dpas", "-", *rest]
    return [
        f"{loop.instructions / units:.1f}",
        f"{(loop.cached_bytes + loop.local_bytes) / units:,.0f}",
        *rest,
    ]


def _peer_loops(job: Job, driver: Path) -> list[Loop | None]:
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.xml")
        openvino_graphs.import_openvino().save_model(openvino_graphs.graph(job), path, compress_to_fp16=False)
        return [_peer_loop(job, path, gpu, driver) for gpu in GPUS]


def _peer_loop(job: Job, model: Path, gpu: Gpu, driver: Path) -> Loop | None:
    """Of all the kernels that OpenVINO hands to the driver, the loop with the most dpas."""
    from tests.helpers import level_zero  # It needs pytest, which timing a card should not.

    arguments = [model, json.dumps(openvino_graphs.settings(job)), json.dumps(job.shapes)]
    command = [
        *level_zero.python_with_driver(driver),
        Path(__file__).with_name("dump_kernels.py"),
        *arguments,
    ]
    variables = (
        level_zero.simulated_environment(gpu.family) | level_zero.opencl_variables(driver) | _DRIVER_KEYS
    )
    with TemporaryDirectory() as folder:
        subprocess.run(command, env=variables, cwd=folder, check=True, timeout=_TIMEOUT_SECONDS)
        binaries = dict.fromkeys(path.read_bytes() for path in sorted(Path(folder).glob("*.elf")))
    kernels = [kernel for binary in binaries for kernel in read_kernels(binary).values()]
    loops = [peer_loop(job, kernel, gpu) for kernel in kernels if kernel.setting("has_dpas")]
    return max(filter(None, loops), key=lambda loop: loop.dpas, default=None)
