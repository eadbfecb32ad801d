"""Native binaries for Intel GPUs, built by ocloc in the background while other variants are generated."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from xpuc.compiler.native.ocloc import Ocloc, OclocError
from xpuc.compiler.native.zebin import read_kernels
from xpuc.format.manifest import Kernel, Native, Variant
from xpuc.format.spirv import rename_entry_point
from xpuc.runtime.selection import native_problem
from xpuc.support.errors import XpucError
from xpuc.support.progress import add_kernels, expect_kernels
from xpuc.support.wording import count
from xpuc.targets.profiles import Target

_BATCH_BYTES = 192 * 2**10
"""The SPIR-V in one binary. ocloc takes as long to start as to build some 30 KiB, and uses one core.

The batches do not depend on the number of cores, so neither does the artifact.
"""
_DPAS, _DPASW = b"_matrix_mad_", b"_split_matrix_mad_"
"""In the names that a module imports them by."""


@dataclass(frozen=True)
class _Batch:
    member: str
    chip: str
    kernels: Sequence[Kernel]
    binary: Future[bytes]


class NativeBuilder:
    """Give each variant to `start` as soon as it exists, and all to `finish` at the end.

    A variant may come again with other kernels, and then only those are built.
    """

    def __init__(self) -> None:
        self.binaries: dict[str, bytes] = {}
        """By archive member, for the variants that are finished."""
        program = shutil.which("ocloc")
        self._ocloc = Ocloc(program) if program else None
        self._pool = ThreadPoolExecutor(os.cpu_count())
        self._batches: dict[str, list[_Batch]] = {}
        self._started: dict[Kernel, bytes] = {}

    def __enter__(self) -> "NativeBuilder":
        return self

    def __exit__(self, *exception: object) -> None:
        """A compile that fails or is interrupted does not wait for its binaries."""
        if self._ocloc:
            self._ocloc.stop()
        self._pool.shutdown(cancel_futures=True)

    @property
    def tools(self) -> dict[str, str]:
        """For the manifest: ocloc's version, if it has built something."""
        return {"ocloc": self._ocloc.version()} if self._ocloc and self.binaries else {}

    def start(self, target: Target, variant: Variant, modules: Mapping[str, bytes]) -> None:
        if target.ocloc is None or not variant.kernels:
            return
        batches = self._batches.setdefault(variant.target, [])
        if self._ocloc is None:
            return
        changed = [each for each in variant.kernels if self._started.get(each) != modules[each.module]]
        self._started |= {each: modules[each.module] for each in changed}
        for number, kernels in enumerate(_split(changed, modules), len(batches)):
            renamed = [rename_entry_point(modules[each.module], each.entry, _entry(each)) for each in kernels]
            binary = self._pool.submit(_build, self._ocloc, variant, renamed, target.ocloc)
            batches.append(_Batch(f"{variant.target}/native_{number}.zebin", target.ocloc, kernels, binary))

    def finish(self, variants: Sequence[Variant], report: Callable[[str], None]) -> list[Variant]:
        """The variants with the binaries that could be built, and a note on those that could not."""
        if any(self._batches.values()):
            report("native binaries")
            expect_kernels(sum(len(batch.kernels) for each in self._batches.values() for batch in each))
        finished = [self._finish(variant) for variant in variants]
        used = {kernel.native.member for each in finished for kernel in each.kernels if kernel.native}
        self.binaries = {member: binary for member, binary in self.binaries.items() if member in used}
        return finished

    def _finish(self, variant: Variant) -> Variant:
        if variant.target not in self._batches:
            return variant
        natives: dict[Kernel, Native] = {}
        problems = [] if self._ocloc else ["ocloc is not on PATH"]
        for batch in self._batches[variant.target]:
            try:
                natives |= self._collect(batch)
            except OclocError as error:
                problems.append(str(error))
            except OSError as error:
                problems.append(f"ocloc could not be run ({error.strerror})")
            add_kernels(len(batch.kernels))
        kernels = tuple(replace(kernel, native=natives.get(kernel)) for kernel in variant.kernels)
        notes = [_note(kernels, problems[0])] if problems else []
        return replace(variant, kernels=kernels, notes=(*variant.notes, *notes))

    def _collect(self, batch: _Batch) -> dict[Kernel, Native]:
        binary = batch.binary.result()
        built = read_kernels(binary)
        natives = {}
        for kernel in batch.kernels:
            entry = _entry(kernel)
            if (facts := built.get(entry)) is None:
                raise OclocError(f"ocloc left out the kernel {entry}")
            natives[kernel] = Native(
                batch.member, entry, batch.chip, facts.simd_width, facts.local_memory, facts.spill_bytes
            )
        self.binaries[batch.member] = binary
        return natives


def _build(ocloc: Ocloc, variant: Variant, modules: Sequence[bytes], chip: str) -> bytes:
    if problem := native_problem(variant, chip, ocloc.version()):
        raise OclocError(problem)
    binary = ocloc.build(modules, chip)
    if _DPASW in modules[0] and any(kernel.is_unfused for kernel in read_kernels(binary).values()):
        raise XpucError(
            f"ocloc has unfused the threads of a kernel for {variant.target} that needs them fused",
            "this is a fault in xpuc; please report it, and meanwhile compile for the target intel-gpu",
        )
    return binary


def _entry(kernel: Kernel) -> str:
    """Its name among the kernels of a binary, which is also what a profiler shows."""
    return f"xpuc_{PurePosixPath(kernel.module).stem}"


def _split(kernels: Sequence[Kernel], modules: Mapping[str, bytes]) -> Iterator[list[Kernel]]:
    """Kernels share a binary only with those that use the matrix unit as they do.

    On Arc A one dpas under a divergent branch makes the compiler unfuse the threads of every kernel in its
    binary. The kernels without dpas have no need of that, and dpasw works only between fused threads.
    """
    kinds: dict[tuple[bool, bool], list[Kernel]] = {}
    for kernel in kernels:
        spirv = modules[kernel.module]
        kinds.setdefault((_DPAS in spirv, _DPASW in spirv), []).append(kernel)
    for alike in kinds.values():
        yield from _split_evenly(alike, modules)


def _split_evenly(kernels: Sequence[Kernel], modules: Mapping[str, bytes]) -> Iterator[list[Kernel]]:
    """Runs of about equal size, so that the cores finish together."""
    sizes = [len(modules[kernel.module]) for kernel in kernels]
    total = sum(sizes)
    batches: list[list[Kernel]] = [[] for _ in range(-(-total // _BATCH_BYTES))]
    before = 0
    for kernel, size in zip(kernels, sizes, strict=True):
        batches[before * len(batches) // total].append(kernel)
        before += size
    return filter(None, batches)


def _note(kernels: Sequence[Kernel], problem: str) -> str:
    lacking = sum(kernel.native is None for kernel in kernels)
    which = "its kernels" if lacking == len(kernels) else f"{lacking} of its {count(len(kernels), 'kernel')}"
    return f"{problem}, so the driver builds {which} at the first load"
