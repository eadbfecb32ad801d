"""How long a model takes to load and to call, and how much memory."""

import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from xpuc.tools.measure.subject import Request, Subject

_LEAST_CALLS = 5
_WARM_UP_SHARE = 0.1


def bench(request: Request, seconds: float, calls: int | None = None) -> dict[str, Any]:
    """The report that docs/guide/profiling.md describes. `calls` takes the place of `seconds`."""
    with closing(Subject(request, timed=False)) as subject:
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
        "load_ms": 1e3 * subject.load_seconds,
        "peak_host_bytes": peak_host_bytes(),
        "peak_device_bytes": subject.device.peak_bytes,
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
