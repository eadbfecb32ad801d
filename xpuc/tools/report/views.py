"""Each program of an artifact, at the sizes that the page shows, with the lifetimes of its temporaries."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import PurePosixPath
from typing import Literal, TypeAlias

from xpuc.format.dtypes import count_bytes
from xpuc.format.manifest import Manifest, Program, Signature, Symbol, Variant
from xpuc.format.sizes import Size, UndefinedSizeError, evaluate
from xpuc.format.symbols import admits
from xpuc.support.errors import XpucError
from xpuc.tools.report.measurements import Profile

_UNBOUNDED = 64
"""The size of a dimension that has no upper bound."""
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

    split = program.split_at(symbols)
    for cut, spec in zip(split.inputs, signature.inputs, strict=True):
        for buffer, shape in zip(cut.buffers, cut.shapes(spec.shape), strict=True):
            lifetime = begin(buffer, count_bytes(spec.dtype, [measure(n) for n in shape]), UPLOAD)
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
    for cut, spec in zip(split.outputs, signature.outputs, strict=True):
        kept += [(buffer, "output", spec.name) for buffer in cut.buffers]
    for buffer, role, name in kept:
        if buffer in capacities:
            lifetime = use(buffer, len(program.launches))
            lifetime.role, lifetime.name = role, name

    ordered = dict(sorted(capacities.items(), key=lambda item: -item[1]))
    return MemoryPlan(ordered, lifetimes, len(program.launches), is_exact)


@dataclass(frozen=True)
class View:
    id: str
    """Its HTML id, which is made of numbers, never of the model's names."""
    name: str
    variant: Variant
    program: Program
    symbols: dict[str, int]
    signature: Signature | None = None
    """The init program has none."""
    profile: Profile | None = None

    @cached_property
    def plan(self) -> MemoryPlan:
        """Of an entry point that is straight. Else only a call tells what is alive, and how large."""
        assert self.signature is not None
        return trace_plan(self.variant, self.program, self.signature, self.symbols)

    @cached_property
    def kernels(self) -> dict[int, list[int]]:
        """By kernel, the indices of its launches."""
        found: dict[int, list[int]] = {}
        for step, launch in enumerate(self.program.launches):
            found.setdefault(launch.kernel, []).append(step)
        return found

    def measure(self, size: Size) -> int:
        return max(evaluate(size, self.symbols), 0)

    def total(self, sizes: Iterable[Size]) -> int | None:
        """None if the instructions set one of their symbols, or may skip a launch whose size is undefined."""
        try:
            return sum(map(self.measure, sizes))
        except (KeyError, UndefinedSizeError):
            if self.program.is_straight:
                raise
            return None

    def temporaries(self) -> int | None:
        buffers = (self.variant.buffers[index] for index in self.program.named_buffers())
        return self.total(buffer.nbytes for buffer in buffers if buffer.kind == "arena")

    def kernel_name(self, kernel: int) -> str:
        return PurePosixPath(self.variant.kernels[kernel].module).stem

    def kernel_id(self, kernel: int) -> str:
        return f"{self.id}-k{kernel}"

    def launch_id(self, step: int) -> str:
        return f"{self.id}-l{step}"


def entry_views(
    manifest: Manifest, number: int, sizes: Mapping[str, int], profile: Profile | None
) -> list[View]:
    """A view of each entry point of variant `number`. All variants get the same sizes, to be comparable."""
    variant, views = manifest.variants[number], []
    for place, (name, signature) in enumerate(main_first(manifest)):
        measured = profile.sizes if profile and profile.entry == name else {}
        symbols = {each.name: _choose(each, sizes, measured) for each in signature.symbols}
        own = profile if profile and (profile.target, profile.entry) == (variant.target, name) else None
        views.append(
            View(f"v{number}-e{place}", name, variant, variant.programs[name], symbols, signature, own)
        )
    return views


def main_first(manifest: Manifest) -> list[tuple[str, Signature]]:
    return sorted(manifest.signatures.items(), key=lambda item: item[0] != manifest.main)


def check_sizes(manifest: Manifest, sizes: Mapping[str, int]) -> None:
    symbols = [symbol for signature in manifest.signatures.values() for symbol in signature.symbols]
    for name, size in sizes.items():
        namesakes = [symbol for symbol in symbols if symbol.name == name]
        if not namesakes:
            names = ", ".join(dict.fromkeys(repr(symbol.name) for symbol in symbols))
            hint = f"choose from {names}" if names else "all its shapes are fixed"
            raise XpucError(f"the model has no dynamic dimension {name!r}", hint)
        if size >= 2**63 or not any(admits(symbol, size) for symbol in namesakes):
            raise XpucError(f"{name} cannot be {size}", f"the model was compiled for {namesakes[0]}")


def _choose(symbol: Symbol, *preferred: Mapping[str, int]) -> int:
    for sizes in preferred:
        if symbol.name in sizes and admits(symbol, sizes[symbol.name]):
            return sizes[symbol.name]
    return max(symbol.lower, _UNBOUNDED) if symbol.upper is None else symbol.upper
