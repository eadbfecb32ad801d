"""The known-answer test that a device's matrix unit must pass before a model relies on it.

Drivers build the built-in without complaint for GPUs that lack the unit, so only a result is evidence.
"""

import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from xpuc.runtime import interrupts
from xpuc.runtime.artifact import Artifact
from xpuc.runtime.devices import Candidate
from xpuc.runtime.drivers.protocol import Device
from xpuc.runtime.dtypes import DTYPES, Array
from xpuc.runtime.errors import XpucError
from xpuc.runtime.executor import Executor
from xpuc.runtime.manifest import MAIN, Probe, Program, Variant


@dataclass(frozen=True)
class Failure:
    reason: str
    blames_matrix_unit: bool = True
    """False if a plain kernel is wrong too, as on a simulated device: no other variant would do better."""


_verdicts: dict[object, Failure | None] = {}
_lock = threading.Lock()


def find_failure(artifact: Artifact, candidate: Candidate, variant: Variant) -> Failure | None:
    """How the device fails the variant's probes. Equal probes give a result once on a device in a process."""
    for probe in variant.probes:
        alone = _with_programs(variant, probe.init, {MAIN: probe.program})
        code = tuple((bytes(artifact.modules[k.module]), k.native is not None) for k in alone.kernels)
        key = (candidate.info, code)
        with _lock:
            if key not in _verdicts:
                with interrupts.held(), closing(candidate.open()) as device:
                    try:
                        _verdicts[key] = _run(
                            device, artifact, replace(alone, buffers=probe.buffers, trials=()), probe
                        )
                    except XpucError as error:
                        # Not remembered: the cause may pass, as a lack of memory does.
                        # A build log follows the first line, and differs from one try to the next.
                        cause = error.message.partition("\n")[0]
                        return Failure(f"the {probe.dtype} test does not run: {cause}")
        if _verdicts[key]:
            return _verdicts[key]
    return None


def without_probes(variant: Variant) -> Variant:
    """The variant with only the kernels that the model launches."""
    return _with_programs(variant, variant.init, variant.programs) if variant.probes else variant


def _with_programs(variant: Variant, init: Program, programs: dict[str, Program]) -> Variant:
    used = sorted({launch.kernel for program in (init, *programs.values()) for launch in program.launches})
    numbers = {old: new for new, old in enumerate(used)}

    def renumber(program: Program) -> Program:
        launches = tuple(replace(launch, kernel=numbers[launch.kernel]) for launch in program.launches)
        return replace(program, launches=launches)

    return replace(
        variant,
        kernels=tuple(variant.kernels[number] for number in used),
        init=renumber(init),
        programs={name: renumber(program) for name, program in programs.items()},
        probes=(),
    )


def _run(device: Device, artifact: Artifact, variant: Variant, probe: Probe) -> Failure | None:
    left, right = _operand((probe.rows, probe.depth), 7), _operand(probe.weight.shape, 11)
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
    product, widened = executor.run(plan, [left.astype(DTYPES[probe.dtype])])
    if not np.array_equal(widened, left):
        return Failure("even a plain copy is wrong, as on a simulated device", blames_matrix_unit=False)
    if wrong := np.count_nonzero(product != left @ right):
        return Failure(f"{wrong} of the {product.size} elements of a {probe.dtype} product are wrong")
    return None


def _operand(shape: Sequence[int], seed: int) -> Array:
    """Integers from -8 to 7 with no pattern that would hide a mix-up. Any order of adding them is exact."""
    places = np.arange(np.prod(shape), dtype=np.int64).reshape(shape) + seed
    return (places**3 * seed % 65521 % 16 - 8).astype(np.int32)
