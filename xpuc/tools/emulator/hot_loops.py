"""What the loops of an artifact's Intel machine code execute, counted on a few work-groups of each launch.

The text of a kernel does not say how often a nested loop or a branch runs, so the emulator runs it, on zeros.
The hot loop is then every instruction that runs more than once a thread, weighted by how often it does. A
kernel that repeats nothing, or none of its dpas, counts as a whole.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from xpuc.compiler.native.zebin import NativeKernel, read_kernels
from xpuc.format.artifact import Artifact
from xpuc.format.manifest import Kernel, Launch, Variant
from xpuc.format.sizes import evaluate
from xpuc.support.errors import XpucError
from xpuc.tools.emulator import executor
from xpuc.tools.emulator.decoder import GPUS, Code, Gpu
from xpuc.tools.emulator.driver import describe_fault
from xpuc.tools.emulator.executor import Memory
from xpuc.tools.emulator.loader import LoadedKernel

_SAMPLE = (0.236, 0.618, 0.854)
"""Where in a launch the work-groups lie. No simple fractions, which would all start a row of tiles."""


@dataclass(frozen=True)
class HotLoop:
    """The counts are for the whole launch. An instruction counts once for a hardware thread."""

    kernel: Kernel
    launch: Launch = field(repr=False)
    instructions: float
    """Everything issued, with waits and dg2's dummy dpas."""
    dpas: float
    dpas_rows: float
    """Summed over them. The matrix unit's time goes by rows."""
    global_bytes: float
    local_bytes: float
    scratch_bytes: float
    prefetched_bytes: float
    """These four are loads. Only 2D prefetches have their bytes counted."""
    registers: int
    spill_bytes: int
    """Of a thread, whether or not the loop uses them."""
    text: str = field(repr=False)
    """Each instruction, after the times that a thread runs it."""

    @property
    def loaded_bytes(self) -> float:
        return self.global_bytes + self.local_bytes + self.scratch_bytes

    @property
    def instructions_a_dpas(self) -> float:
        return self.instructions / self.dpas if self.dpas else math.inf

    @property
    def bytes_a_dpas(self) -> float:
        return self.loaded_bytes / self.dpas if self.dpas else math.inf


def hot_loops(
    artifact: Artifact, target: str, sizes: Mapping[str, int] | None = None, entry: str | None = None
) -> list[HotLoop]:
    """One for each launch of an entry point, in order. `sizes` gives its dynamic dimensions."""
    gpu = next((gpu for gpu in GPUS if gpu.family == target), None)
    variant = next((each for each in artifact.manifest.variants if each.target == target), None)
    if not (gpu and variant and all(kernel.native for kernel in variant.kernels)):
        raise XpucError(
            f"the artifact has no machine code for {target} that the emulator runs",
            "compile it for dg2 or bmg, with ocloc on PATH",
        )
    entry, sizes = entry or artifact.manifest.main, sizes or {}
    if missing := [
        each.name for each in artifact.manifest.signatures[entry].symbols if each.name not in sizes
    ]:
        raise XpucError(f"the loops depend on {', '.join(missing)}", "give each a value in `sizes`")
    if not (program := variant.programs[entry].at(sizes)).is_straight:
        raise XpucError(
            f"what {entry!r} launches depends on more than its sizes", "count a call with `xpuc profile`"
        )

    kernels_of = cache(lambda member: read_kernels(bytes(artifact.modules[member])))
    loops = []
    for launch in program.launches:
        native = variant.kernels[launch.kernel].native
        if native and all(evaluate(count, sizes) for count in launch.groups):
            loops.append(_count(variant, launch, kernels_of(native.member)[native.entry], gpu, sizes))
    return loops


def _count(
    variant: Variant, launch: Launch, native: NativeKernel, gpu: Gpu, sizes: Mapping[str, int]
) -> HotLoop:
    kernel = variant.kernels[launch.kernel]
    loaded = LoadedKernel(native, kernel.group_size, gpu)
    code = loaded.code
    buffers = [_zeros(evaluate(variant.buffers[index].nbytes, sizes)) for index in launch.buffers]
    scalars, groups = ([evaluate(size, sizes) for size in each] for each in (launch.scalars, launch.groups))
    sample = sorted({int(place * math.prod(groups)) for place in _SAMPLE})
    report = executor.run(loaded.launch(buffers, scalars, groups), sample)
    if report.fault:
        raise XpucError(describe_fault(report.fault, kernel.module, code, launch))

    threads = report.executions[0]
    is_hot = report.executions > threads
    if not is_hot[code.by_kind.get("dpas", slice(None))].any():
        is_hot = report.executions > 0
    scale = is_hot * (math.prod(groups) / len(sample))
    executions, nbytes = report.executions * scale, report.nbytes * scale
    dpas = code.by_kind.get("dpas", [])
    return HotLoop(
        kernel,
        launch,
        instructions=float(executions.sum()),
        dpas=float(executions[dpas].sum()),
        dpas_rows=float(sum(executions[number] * code.records[number].rows for number in dpas)),
        global_bytes=float(nbytes[_messages(code, "global", "load")].sum()),
        local_bytes=float(nbytes[_messages(code, "local", "load")].sum()),
        scratch_bytes=float(nbytes[_messages(code, "scratch", "load")].sum()),
        prefetched_bytes=float(nbytes[_messages(code, "global", "prefetch")].sum()),
        registers=native.setting("grf_count"),
        spill_bytes=native.spill_bytes,
        text="\n".join(
            f"{report.executions[number] / threads:8.1f}  {code.texts[number]}"
            for number in np.flatnonzero(is_hot)
        ),
    )


def _zeros(nbytes: int) -> Memory:
    return Memory(np.zeros(nbytes, np.uint8), np.zeros(nbytes, np.uint8), nbytes)


def _messages(code: Code, memory: str, action: str) -> list[int]:
    kinds = (kind for kind in code.by_kind if kind.startswith(memory) and kind.endswith(action))
    return [number for kind in kinds for number in code.by_kind[kind]]
