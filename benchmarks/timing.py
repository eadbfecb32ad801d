"""Timing that is fair to both sides, and the table that it is printed in."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

_PAUSE = 0.25
"""Seconds for one side's idle threads to stop spinning before the other side is timed."""


def median_times(calls: Sequence[Callable[[], object]], rounds: int, repeats: int) -> list[float]:
    """Milliseconds for each call. They take turns, so that a drift in the machine's speed reaches all."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            time.sleep(_PAUSE)
            call()
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
    return [statistics.median(times) * 1e3 for times in samples]


class Usage(NamedTuple):
    words: list[str]
    """What it printed."""
    seconds: float
    processor_seconds: float
    peak: int
    """Resident bytes."""


# A child's `ru_maxrss` starts from its parent's, so it reports its own high-water mark instead.
_PRINT_PEAK = """
with open("/proc/self/status") as status:
    print(status.read().split("VmHWM:")[1].split()[0])
"""


XPUC = """
import xpuc.cli
xpuc.cli.main(standalone_mode=False)
"""
"""The command, for `run_python`."""


def run_python(code: str, *arguments: str) -> Usage:
    """In a fresh process, with no cache."""
    command = [sys.executable, "-c", code + _PRINT_PEAK, *arguments]
    before, environment = os.times(), os.environ | {"XPUC_CACHE_DIR": "off"}
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    *words, peak_kib = printed.split()
    _, _, user, system, seconds = (end - start for start, end in zip(before, os.times(), strict=True))
    return Usage(words, seconds, user + system, int(peak_kib) * 1024)


def print_row(*cells: object, header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|" + "---|" * len(cells))
