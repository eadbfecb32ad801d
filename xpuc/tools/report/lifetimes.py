"""When each of an entry point's temporaries is alive, and in which buffer."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, TypeAlias

from xpuc.format.dtypes import count_bytes
from xpuc.format.manifest import Program, Signature, Variant
from xpuc.format.sizes import Size, evaluate

Role: TypeAlias = Literal["input", "temporary", "output", "state"]

UPLOAD = -1
"""The step before the first launch. The step after the last is the download."""


@dataclass
class Lifetime:
    buffer: int
    nbytes: int
    first: int
    last: int
    """The first and the last step in which it is alive. A step is a launch's index."""
    role: Role = "temporary"
    name: str = ""


@dataclass(frozen=True)
class MemoryPlan:
    capacities: dict[int, int]
    """The bytes of each arena buffer, the largest first."""
    lifetimes: list[Lifetime]
    launches: int
    is_exact: bool
    """If False, the artifact does not say what its launches write, and a buffer's tensors count as one."""

    def live_bytes(self) -> list[int]:
        """The bytes alive during each step, from the upload to the download."""
        changes = [0] * (self.launches + 3)
        for each in self.lifetimes:
            changes[each.first - UPLOAD] += each.nbytes
            changes[each.last - UPLOAD + 1] -= each.nbytes
        return list(accumulate(changes[:-1]))


def trace_plan(
    variant: Variant, program: Program, signature: Signature, symbols: Mapping[str, int]
) -> MemoryPlan:
    def measure(size: Size) -> int:
        return max(evaluate(size, symbols), 0)

    arenas = [index for index in sorted(program.named_buffers()) if variant.buffers[index].kind == "arena"]
    capacities = {index: measure(variant.buffers[index].nbytes) for index in arenas}
    is_exact = all(launch.writes for launch in program.launches)
    lifetimes: list[Lifetime] = []
    latest: dict[int, Lifetime] = {}

    def begin(buffer: int, nbytes: int, step: int) -> Lifetime:
        capacity = capacities[buffer]
        latest[buffer] = Lifetime(buffer, min(nbytes, capacity) if is_exact else capacity, step, step)
        lifetimes.append(latest[buffer])
        return latest[buffer]

    def use(buffer: int, step: int) -> Lifetime:
        lifetime = latest.get(buffer) or begin(buffer, capacities[buffer], step)
        lifetime.last = step
        return lifetime

    for buffer, spec in zip(program.inputs, signature.inputs, strict=True):
        lifetime = begin(buffer, count_bytes(spec.dtype, [measure(n) for n in spec.shape]), UPLOAD)
        lifetime.role, lifetime.name = "input", spec.name

    for step, launch in enumerate(program.launches):
        writes = launch.writes if is_exact else ()
        reads = Counter(launch.buffers) - Counter(buffer for buffer, _ in writes)
        for buffer in reads.keys() & capacities.keys():
            use(buffer, step)
        for buffer, nbytes in writes:
            # A result in a buffer that the launch also reads, as a scatter's is, continues that tensor.
            if buffer in capacities and buffer not in reads:
                begin(buffer, measure(nbytes), step)

    kept: list[tuple[int, Role, str]] = [
        (update.source, "state", variant.buffers[update.state].name) for update in program.updates
    ]
    kept += [(at, "output", spec.name) for at, spec in zip(program.outputs, signature.outputs, strict=True)]
    for buffer, role, name in kept:
        if buffer in capacities:
            lifetime = use(buffer, len(program.launches))
            lifetime.role, lifetime.name = role, name

    ordered = dict(sorted(capacities.items(), key=lambda item: -item[1]))
    return MemoryPlan(ordered, lifetimes, len(program.launches), is_exact)
