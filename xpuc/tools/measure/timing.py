"""Timing a model: its load and its calls for `xpuc bench`, and each kernel for `xpuc profile`."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from xpuc.format.manifest import Launch
from xpuc.format.sizes import evaluate
from xpuc.runtime.drivers.protocol import CountingDevice
from xpuc.support.progress import stage
from xpuc.tools.measure.ceilings import Ceilings, measure_ceilings
from xpuc.tools.measure.generation import Workload, time_generation
from xpuc.tools.measure.subject import Request, Span, Subject

_WARM_UP_SECONDS = 0.1

Row = dict[str, Any]


def profile(request: Request, calls: int) -> dict[str, Any]:
    """The report that docs/guide/profiling.md describes."""
    with closing(Subject(request, timed=True)) as subject:
        if subject.counter:
            stage("count instructions")
            return {**subject.describe(), "kernels": _counts_by_kernel(subject, subject.counter)}
        stage("time the calls", is_timed=True)
        subject.warm_up(_WARM_UP_SECONDS)
        runs = []
        for _ in range(calls):
            runs.append((subject.time_call(), subject.device.spans()))
    stage("measure the ceilings", is_timed=True)
    with closing(subject.candidate.open()) as device:
        ceilings = measure_ceilings(device)

    # One real call, so that the launches add up to it and lie on one timeline.
    seconds, spans = sorted(runs, key=lambda run: run[0])[len(runs) // 2]
    launches = [_launch_row(subject, *each, ceilings) for each in _by_launch(subject, spans)]
    return {
        **subject.describe(),
        "calls": calls,
        "call_us": 1e6 * seconds,
        "kernels_us": sum(row["time_us"] for row in launches),
        "ceilings": {"gflops": ceilings.gflops, "gbps": ceilings.gbps},
        "kernels": _by_kernel(launches, ceilings),
        "launches": launches,
    }


def as_trace(report: dict[str, Any]) -> dict[str, Any]:
    """In Chrome's trace event format, which Perfetto opens."""
    track = {"pid": 1, "tid": 1}
    names = {"process_name": report["device_name"], "thread_name": report["entry"]}
    events = [{"ph": "M", "name": kind, "args": {"name": name}, **track} for kind, name in names.items()]
    for row in report["launches"]:
        name = ", ".join(row["operators"]) or row["kernel"]
        events.append(
            {"ph": "X", "name": name, "ts": row["start_us"], "dur": row["time_us"], "args": row, **track}
        )
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _by_launch(subject: Subject, spans: Sequence[Span]) -> Iterator[tuple[int, Launch, list[Span]]]:
    """In the order in which they ran. An empty launch has no dispatch, and a long one has several slices."""
    launches = subject.variant.programs[subject.entry].launches
    numbers = {id(launch): index for index, launch in enumerate(launches)}
    starts = [place for place, span in enumerate(spans) if span.dispatch.is_first_slice]
    for start, end in pairwise([*starts, len(spans)]):
        index = numbers[id(spans[start].dispatch.launch)]
        yield index, launches[index], list(spans[start:end])


def _launch_row(subject: Subject, index: int, launch: Launch, slices: list[Span], ceilings: Ceilings) -> Row:
    kernel, symbols = subject.variant.kernels[launch.kernel], slices[0].dispatch.symbols
    row = {
        "index": index,
        "kernel": kernel.module,
        "schedule": kernel.schedule,
        "operators": list(launch.operators),
        "matrix_unit": kernel.subgroup_size is not None,
        "start_us": slices[0].start / 1e3,
        "time_us": sum(each.end - each.start for each in slices) / 1e3,
        "flops": evaluate(launch.flops, symbols),
        "bytes": evaluate(launch.nbytes, symbols),
    }
    return row | _rates(row, ceilings)


def _by_kernel(launches: Sequence[Row], ceilings: Ceilings) -> list[Row]:
    """A row for each kernel, the slowest first."""
    groups: dict[str, list[Row]] = {}
    for row in launches:
        groups.setdefault(row["kernel"], []).append(row)
    totals = []
    for rows in groups.values():
        total = {key: rows[0][key] for key in ("kernel", "schedule", "matrix_unit")}
        total["operators"] = list(dict.fromkeys(name for row in rows for name in row["operators"]))
        total["launches"] = len(rows)
        total |= {key: sum(row[key] for row in rows) for key in ("time_us", "flops", "bytes")}
        totals.append(total | _rates(total, ceilings))
    return sorted(totals, key=lambda row: -row["time_us"])


def _counts_by_kernel(subject: Subject, counter: CountingDevice) -> list[Row]:
    """A row for each kernel, the one with the most instructions first."""
    launches: dict[int, list[Launch]] = defaultdict(list)
    totals: dict[int, Counter[str]] = defaultdict(Counter)
    for dispatch, counts in subject.count_call(counter):
        assert dispatch.launch
        launches[dispatch.launch.kernel] += [dispatch.launch] * dispatch.is_first_slice
        totals[dispatch.launch.kernel].update(counts)
    rows: list[Row] = [
        {
            "kernel": subject.variant.kernels[number].module,
            "schedule": subject.variant.kernels[number].schedule,
            "operators": list(dict.fromkeys(name for each in own for name in each.operators)),
            "launches": len(own),
            "instructions": totals[number].pop("instructions"),
            "dpas": totals[number].pop("dpas"),
            "bytes": dict(sorted(totals[number].items())),
        }
        for number, own in launches.items()
    ]
    return sorted(rows, key=lambda row: -row["instructions"])


def _rates(row: Row, ceilings: Ceilings) -> Row:
    """None where the launch was too short for the device's clock, or the ceiling is not the matrix unit's."""
    if row["time_us"] <= 0:
        return dict.fromkeys(("gflops", "gbps", "compute_share", "bandwidth_share"))
    gflops, gbps = (row[key] / row["time_us"] / 1e3 for key in ("flops", "bytes"))
    return {
        "gflops": gflops,
        "gbps": gbps,
        "compute_share": None if row["matrix_unit"] else gflops / ceilings.gflops,
        "bandwidth_share": gbps / ceilings.gbps,
    }


_LEAST_CALLS = 5
_WARM_UP_SHARE = 0.1


def bench(
    request: Request, seconds: float, calls: int | None = None, workload: Workload | None = None
) -> dict[str, Any]:
    """The report that docs/guide/profiling.md describes. `calls` takes the place of `seconds`."""
    with closing(Subject(request, timed=False)) as subject:
        is_plain = not (request.entry or request.inputs or request.sizes or subject.counter)
        generation = (
            time_generation(subject, workload or Workload(), request.seed) if is_plain or workload else None
        )
        subject.warm_up(seconds * _WARM_UP_SHARE)
        times = [subject.time_call() for _ in range(calls or _LEAST_CALLS)]
        spent = sum(times)
        while calls is None and spent < seconds:
            times.append(subject.time_call())
            spent += times[-1]
    percentiles = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    latency = {name: 1e3 * float(np.percentile(times, rank)) for name, rank in percentiles.items()}
    return {
        **subject.describe(),
        "calls": len(times),
        "latency_ms": {**latency, "mean": 1e3 * spent / len(times)},
        "calls_per_second": len(times) / spent,
        **({"generation": generation} if generation else {}),
        "load_ms": 1e3 * subject.load_seconds,
        "peak_host_bytes": peak_host_bytes(),
        "peak_device_bytes": sum(each.peak_bytes for each in subject.devices),
    }


def peak_host_bytes() -> int | None:
    """This process's largest resident set, where the system tells."""
    # Linux's `ru_maxrss` starts from the parent's.
    with suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0])
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
