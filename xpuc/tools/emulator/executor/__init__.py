"""The executor, which is the C code in this folder. It is compiled at first use, into the disk cache."""

import math
import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from cffi import FFI
from numpy.typing import NDArray

from xpuc.format.dtypes import HostBytes
from xpuc.support import interrupts
from xpuc.support.cache import CacheEntry
from xpuc.support.errors import XpucError

_FOLDER = Path(__file__).parent
_FLAGS = (
    *("-O3", "-mavx2", "-mfma", "-mf16c", "-shared", "-fPIC"),
    # Registers are read as any type, integers wrap, and a kernel decides how floats are rounded and fused.
    *("-fno-strict-aliasing", "-fwrapv", "-frounding-math", "-ffp-contract=off", "-fno-math-errno"),
)
_POLLING_SECONDS = 0.1

ffi: Any = FFI()
ffi.cdef((_FOLDER / "machine.h").read_text())

machine = ffi.dlopen(None)
"""The constants of machine.h, which need no library."""


@dataclass(frozen=True)
class Memory:
    data: HostBytes
    unknown: HostBytes
    """A bit is set for each bit of the data that nothing has written."""
    writable: int
    """How many bytes at its start a kernel may store to."""

    @classmethod
    def fresh(cls, nbytes: int) -> "Memory":
        """It reads as NaN in every float type."""
        return cls(np.full(nbytes, 0xFF, np.uint8), np.full(nbytes, 0xFF, np.uint8), nbytes)

    @classmethod
    def holding(cls, data: bytes) -> "Memory":
        return cls(np.frombuffer(data, np.uint8).copy(), np.zeros(len(data), np.uint8), writable=0)


@dataclass(frozen=True)
class Launch:
    """As in machine.h."""

    code: Any
    register_bytes: int
    simd_width: int
    group_size: int
    local_bytes: int
    scratch_bytes: int
    groups: Sequence[int]
    buffers: Sequence[Memory]
    inline_data: Memory
    payload: Memory


@dataclass(frozen=True)
class Report:
    executions: NDArray[np.uint64]
    nbytes: NDArray[np.uint64]
    """Both for each instruction."""
    fault: Any
    stray_load: Any
    """Each is the `Fault` of the first work-group that had one, or None."""


def run(launch: Launch, sample: Sequence[int] = ()) -> Report:
    """Runs every work-group, or those of `sample`, on all cores. An interrupt stops them where they are."""
    buffers = ffi.new("Memory[]", [_fields_of(buffer) for buffer in launch.buffers])
    memories = {"inline_data": _fields_of(launch.inline_data), "payload": _fields_of(launch.payload)}
    lengths = {"length": len(launch.code), "buffer_count": len(buffers)}
    record = ffi.new("Launch *", vars(launch) | memories | lengths | {"buffers": buffers})

    groups = math.prod(launch.groups)
    shares = min(groups, len(os.sched_getaffinity(0)))
    evenly = pairwise(groups * share // shares for share in range(shares + 1))
    bounds = [(group, group + 1) for group in sample] or list(evenly)
    counts = np.zeros((len(bounds), 2, len(launch.code)), np.uint64)
    reports = [ffi.new("Report *", [ffi.from_buffer("uint64_t[]", row) for row in each]) for each in counts]
    run_groups = load_executor().run_groups
    cancelled = ffi.new("_Bool *")
    with ThreadPoolExecutor(shares) as cores:
        try:
            running = [
                cores.submit(run_groups, record, *each, report, cancelled)
                for each, report in zip(bounds, reports, strict=True)
            ]
            while wait(running, _POLLING_SECONDS).not_done:
                interrupts.allow()
        finally:
            cancelled[0] = True

    def first(faults: list[Any]) -> Any:
        # A copy, since a field does not keep its struct alive.
        return next((ffi.new("Fault *", fault) for fault in faults if fault.kind), None)

    executions, nbytes = counts.sum(0)
    faults, stray_loads = [each.fault for each in reports], [each.stray_load for each in reports]
    return Report(executions, nbytes, first(faults), first(stray_loads))


def _fields_of(memory: Memory) -> tuple[Any, Any, int, int]:
    return (
        ffi.from_buffer("uint8_t[]", memory.data),
        ffi.from_buffer("uint8_t[]", memory.unknown),
        memory.data.size,
        memory.writable,
    )


@cache
def load_executor() -> Any:
    sources = sorted(_FOLDER.glob("*.[ch]"))
    entry = CacheEntry("emulator", *_FLAGS, *(source.read_bytes() for source in sources))
    with tempfile.TemporaryDirectory(prefix="xpuc-") as folder:
        library = Path(folder, "executor.so")
        if built := entry.read():
            library.write_bytes(built)
        else:
            _compile([source for source in sources if source.suffix == ".c"], library)
            entry.write(library.read_bytes())
        executor = ffi.dlopen(str(library))
    if not executor.can_run_here():
        raise XpucError("the emulator needs a processor with AVX2", "run it on another machine")
    return executor


def _compile(sources: list[Path], library: Path) -> None:
    hint = "install a C compiler for x86-64, such as Debian's and Ubuntu's packages gcc and libc6-dev"
    try:
        done = subprocess.run(["cc", *_FLAGS, *sources, "-lm", "-o", library], capture_output=True, text=True)
    except FileNotFoundError:
        raise XpucError("the emulator needs a C compiler, and there is no cc on PATH", hint) from None
    if done.returncode:
        raise XpucError(f"cc cannot build the emulator:\n{done.stderr.strip()}", hint)
