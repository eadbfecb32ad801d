"""Each program of an artifact, with the sizes at which the page shows it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from xpuc.format.manifest import Manifest, Program, Signature, Symbol, Variant
from xpuc.format.sizes import Size, evaluate
from xpuc.format.symbols import admits
from xpuc.support.errors import XpucError
from xpuc.tools.report.lifetimes import MemoryPlan, trace_plan
from xpuc.tools.report.measurements import Profile

_UNBOUNDED = 64
"""The size of a dimension that has no upper bound."""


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
