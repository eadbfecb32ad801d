"""All that is settled before a model is loaded: the device, the variant and the weights.

A variant that uses a matrix unit must first pass a known-answer test on the device. Drivers build the
built-in without complaint for GPUs that lack the unit, so only a result is evidence.
"""

import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from xpuc.format.adapters import adapted_weights
from xpuc.format.artifact import Artifact, gather_weights
from xpuc.format.dtypes import DTYPES, Array
from xpuc.format.manifest import MAIN, Probe, Program, Variant
from xpuc.format.weights import Adapted, Checkpoint, seeded
from xpuc.runtime.devices import Candidate
from xpuc.runtime.drivers.protocol import Device
from xpuc.runtime.execution.executor import Executor
from xpuc.runtime.fit import check_free_memory
from xpuc.runtime.selection import portable_target, select, with_threads
from xpuc.support import interrupts
from xpuc.support.errors import XpucError, warn_once


@dataclass(frozen=True, eq=False)
class Placement:
    artifact: Artifact
    candidate: Candidate
    variant: Variant
    arrays: Mapping[str, Array]


class _Failure(NamedTuple):
    """How a device fails a probe."""

    reason: str
    blames_matrix_unit: bool = True
    """False if a plain kernel is wrong too, as on a simulated device: no other variant would do better."""


_verdicts: dict[object, _Failure | None] = {}
_lock = threading.Lock()


def place(
    artifact: Artifact,
    device: str | None,
    target: str | None,
    weights: Checkpoint | None,
    seed: int | None,
    threads: int | None = None,
) -> Placement:
    arrays = weights_for(artifact, weights, seed)
    candidate, variant = choose(artifact, device, target, threads)
    check_free_memory(variant, artifact.manifest, candidate)
    return Placement(artifact, candidate, variant, arrays)


def weights_for(artifact: Artifact, weights: Checkpoint | None, seed: int | None) -> Mapping[str, Array]:
    if isinstance(weights, Adapted):
        return seeded(adapted_weights(artifact, weights), seed)
    return seeded(gather_weights(artifact, weights), seed)


def choose(
    artifact: Artifact, device: str | None, target: str | None, threads: int | None, *, is_whole: bool = True
) -> tuple[Candidate, Variant]:
    """As `select` does, and then as the known-answer tests allow."""
    candidate, variant = select(artifact.manifest, device, target, artifact.skipped, is_whole=is_whole)
    candidate = with_threads(candidate, variant, threads)
    variant = _trusted_variant(artifact, candidate, variant, forced=target is not None)
    return candidate, with_programs(variant, variant.init, variant.programs) if variant.probes else variant


def _trusted_variant(artifact: Artifact, candidate: Candidate, variant: Variant, *, forced: bool) -> Variant:
    """`variant`, unless it needs a matrix unit that fails its known-answer test on this device."""
    failure = _find_failure(artifact, candidate, variant)
    if failure is None:
        return variant
    problem = f"{candidate} fails the matrix unit's test for the variant {variant.target}: {failure.reason}"
    portable = None if forced else _portable_variant(artifact, candidate)
    if portable is not None:
        warn_once(f"xpuc: {problem}; using the slower variant {portable.target} instead")
        return portable
    if candidate.info.emulates:
        raise XpucError(
            problem, "this is a fault in xpuc, its emulator or Intel's compiler; please report it"
        )
    if failure.blames_matrix_unit:
        other = portable_target(candidate.info)
        remedy = "leave out the target" if forced else f"compile with --target {other} too"
        raise XpucError(problem, f"update the GPU's driver, or {remedy} to run without the matrix unit")
    warn_once(f"xpuc: {problem}; DO NOT TRUST any result from this device")
    return variant


def _portable_variant(artifact: Artifact, candidate: Candidate) -> Variant | None:
    others = tuple(variant for variant in artifact.manifest.variants if not variant.probes)
    manifest = replace(artifact.manifest, variants=others)
    try:
        return select(manifest, candidate.name, None, {}, is_whole=False)[1]
    except XpucError:
        return None


def _find_failure(artifact: Artifact, candidate: Candidate, variant: Variant) -> _Failure | None:
    """How the device fails the variant's probes. Equal probes give a result once on a device in a process."""
    for probe in variant.probes:
        alone = with_programs(variant, probe.init, {MAIN: probe.program})
        code = tuple((bytes(artifact.modules[k.module]), k.native is not None) for k in alone.kernels)
        key = (candidate.info, code)
        with _lock:
            if key not in _verdicts:
                with interrupts.held(), closing(candidate.open()) as device:
                    try:
                        _verdicts[key] = _run_probe(
                            device, artifact, replace(alone, buffers=probe.buffers, trials=()), probe
                        )
                    except XpucError as error:
                        # Not remembered: the cause may pass, as a lack of memory does.
                        # A build log follows the first line, and differs from one try to the next.
                        cause = error.message.partition("\n")[0]
                        return _Failure(f"the {probe.dtype} test does not run: {cause}")
        if _verdicts[key]:
            return _verdicts[key]
    return None


def with_programs(variant: Variant, init: Program, programs: dict[str, Program]) -> Variant:
    """The variant with only these programs and the kernels that they launch, and without probes."""
    used = sorted({launch.kernel for program in (init, *programs.values()) for launch in program.launches})
    numbers = {old: new for new, old in enumerate(used)}

    def renumber(program: Program) -> Program:
        return program.map_launches(lambda launch: replace(launch, kernel=numbers[launch.kernel]))

    return replace(
        variant,
        kernels=tuple(variant.kernels[number] for number in used),
        init=renumber(init),
        programs={name: renumber(program) for name, program in programs.items()},
        probes=(),
    )


def _run_probe(device: Device, artifact: Artifact, variant: Variant, probe: Probe) -> _Failure | None:
    left, right = probe_operands(probe)
    weights = {probe.weight.name: right.astype(DTYPES[probe.dtype])}
    manifest = replace(
        artifact.manifest,
        signatures={MAIN: probe.signature},
        weights=(probe.weight,),
        variants=(variant,),
        main=MAIN,
    )
    model = replace(artifact, manifest=manifest, weights=weights, weights_file=None)
    executor = Executor(device, model, variant, weights)
    plan = executor.plan(MAIN, (left.shape,))
    (product, widened), _ = executor.run(plan, [left.astype(DTYPES[probe.dtype])])
    if not np.array_equal(widened, left):
        return _Failure("even a plain copy is wrong, as on a simulated device", blames_matrix_unit=False)
    if wrong := np.count_nonzero(product != left @ right):
        return _Failure(f"{wrong} of the {product.size} elements of a {probe.dtype} product are wrong")
    return None


def probe_operands(probe: Probe) -> tuple[Array, Array]:
    """Its input and its weight, as int32."""
    return _operand((probe.rows, probe.depth), 7), _operand(probe.weight.shape, 11)


def _operand(shape: Sequence[int], seed: int) -> Array:
    """Integers from -8 to 7 with no pattern that would hide a mix-up. Any order of adding them is exact."""
    places = np.arange(np.prod(shape), dtype=np.int64).reshape(shape) + seed
    return (places**3 * seed % 65521 % 16 - 8).astype(np.int32)
