"""The jobs of `arc` timed on a real device, beside OpenVINO on the same one if it is installed."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.arc import openvino_graphs
from benchmarks.arc.jobs import Job
from benchmarks.timing import print_row
from xpuc.runtime.devices import Candidate, default_devices, named_devices
from xpuc.runtime.drivers.protocol import DeviceInfo
from xpuc.runtime.selection import best_target
from xpuc.support.errors import XpucError
from xpuc.tools.measure.subject import Request, Subject

_ROUNDS, _CALLS = 3, 5
_WARM_UP_SECONDS = 0.1
_TOLERANCE = 2e-2
"""Of the relative error. Activations in int8 alone cost about 1e-2."""

Timer = Callable[[], float]
"""Makes a call, and gives the seconds that its kernels took on the device."""


def run(jobs: Sequence[Job], device: str | None) -> None:
    problems: list[str] = []
    if not (candidate := next(iter(named_devices(device) if device else default_devices(problems)), None)):
        raise XpucError(f"there is no device to time: {'; '.join(problems)}", "`xpuc doctor` says why")
    print(f"{candidate}, with the target {best_target(candidate.info)}")
    core = peer = None
    if not (openvino := openvino_graphs.import_openvino()):
        print(openvino_graphs.MISSING)
    elif peer := same_device(core := openvino.Core(), candidate.info):
        print(f"OpenVINO {openvino.__version__} on its device {peer}")
    else:
        print("OpenVINO does not find this device.")

    print()
    peer_columns = ["OpenVINO's error", "OpenVINO, ms", "OpenVINO's rate", "Speed-up"] if peer else []
    print_row("Job", "Error", "xpuc, ms", "Rate", *peer_columns, header=True)
    for job in jobs:
        print_row(job.name, *_measure(job, candidate, core, peer))
    print("\nTimes are those of all of a call's kernels, without transfers. GB/s counts the weights' codes.")


def same_device(core: Any, info: DeviceInfo) -> str | None:
    """OpenVINO's name for it. Its plain `GPU` is the integrated one where there are two."""
    if info.kind == "cpu":
        return "CPU"
    gpus = (name for name in core.available_devices if name.startswith("GPU"))
    return next(
        (name for name in gpus if int(core.get_property(name, "GPU_DEVICE_ID"), 16) == info.device_id), None
    )


def _measure(job: Job, candidate: Candidate, core: Any, peer: str | None) -> list[str]:
    inputs, wanted = job.inputs(), job.expected()
    with TemporaryDirectory() as folder:
        path = Path(folder, "job.xpu")
        job.compile([best_target(candidate.info)]).save(path)
        request = Request(path, candidate.name, inputs=[(None, each) for each in inputs])
        with closing(Subject(request, timed=True)) as subject:
            sides = [_xpuc(subject), *([_openvino(job, inputs, core, peer)] if peer else ())]
            errors = [np.linalg.norm(found - wanted) / np.linalg.norm(wanted) for found, _ in sides]
            assert errors[0] < _TOLERANCE, f"{job.name} is off by {errors[0]:.1e}"
            seconds = _median_seconds([timer for _, timer in sides])
    cells = [f"{errors[0]:.1e}", *_speed(job, seconds[0])]
    if peer and errors[1] < _TOLERANCE:
        cells += [f"{errors[1]:.1e}", *_speed(job, seconds[1]), f"{seconds[1] / seconds[0]:.2f}"]
    elif peer:
        cells += [f"{errors[1]:.1e}", "wrong", "-", "-"]
    return cells


def _xpuc(subject: Subject) -> tuple[np.ndarray, Timer]:
    def timer() -> float:
        subject.device.forget_spans()
        subject.time_call()
        return sum(span.end - span.start for span in subject.device.spans()) / 1e9

    return subject.model(*subject.arrays), timer


def _openvino(job: Job, inputs: list[np.ndarray], core: Any, device: str) -> tuple[np.ndarray, Timer]:
    settings = openvino_graphs.settings(job) | {"PERF_COUNT": "YES"}
    request = core.compile_model(openvino_graphs.graph(job), device, settings).create_infer_request()

    def timer() -> float:
        request.infer(inputs, share_outputs=True)
        kernels = (node for node in request.profiling_info if node.node_type not in ("Parameter", "Result"))
        return sum(node.real_time.total_seconds() for node in kernels)

    return request.infer(inputs)[0], timer


def _median_seconds(timers: Sequence[Timer]) -> list[float]:
    """The sides take turns. Each warms up first, since an idle device runs at a low clock."""
    samples: list[list[float]] = [[] for _ in timers]
    for _ in range(_ROUNDS):
        for timer, own in zip(timers, samples, strict=True):
            end = time.perf_counter() + _WARM_UP_SECONDS
            while time.perf_counter() < end:
                timer()
            own += [timer() for _ in range(_CALLS)]
    return [statistics.median(each) for each in samples]


def _speed(job: Job, seconds: float) -> list[str]:
    if job.is_decoding:
        rate = f"{math.prod(job.weight_shape) * job.bits / 8 / seconds / 1e9:.3g} GB/s"
    else:
        rate = f"{job.flops / seconds / 1e12:.3g} TFLOP/s"
    return [f"{seconds * 1e3:.3f}", rate]
