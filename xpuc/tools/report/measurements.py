"""A profile, read back from the JSON of `xpuc profile` and checked against the artifact."""

import json
from functools import cached_property
from pathlib import Path
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct, convert, field

from xpuc.format.manifest import Manifest, Variant
from xpuc.format.sizes import evaluate
from xpuc.format.symbols import admits, find_sources
from xpuc.runtime.execution.submissions import has_groups
from xpuc.support.errors import XpucError
from xpuc.support.files import reading

_MOST_BYTES = 2**27
_HINT = "`xpuc profile ARTIFACT --json > profile.json` writes one"

_Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Amount: TypeAlias = Annotated[float, Meta(ge=0, lt=2**63)]


class LaunchTime(Struct, frozen=True):
    """Times are in microseconds."""

    index: int
    kernel: str
    schedule: str
    operators: tuple[str, ...]
    flops: _Count
    nbytes: _Count = field(name="bytes")
    start: _Amount = field(name="start_us")
    time: _Amount = field(name="time_us")


class _Ceilings(Struct, frozen=True):
    gflops: _Amount
    gbps: _Amount


class Profile(Struct, frozen=True, dict=True):
    device: str
    device_name: str
    target: str
    entry: str
    sizes: dict[str, _Count]
    calls: int
    ceilings: _Ceilings
    launches: list[LaunchTime]
    call_time: _Amount = field(name="call_us")

    @cached_property
    def timings(self) -> dict[int, list[LaunchTime]]:
        """By the launch's index, one for each time that it ran."""
        runs: dict[int, list[LaunchTime]] = {}
        for launch in self.launches:
            runs.setdefault(launch.index, []).append(launch)
        return runs

    @cached_property
    def kernel_time(self) -> float:
        return sum(launch.time for launch in self.launches)


def read_profile(path: Path, manifest: Manifest) -> Profile:
    with reading(path) as file:
        text = file.read(_MOST_BYTES)
    try:
        # msgspec's own parser refuses lone surrogates, which a model's names may hold.
        profile = convert(json.loads(text), Profile)
    except (ValueError, RecursionError) as error:
        raise XpucError(f"{path} is not a profile, or is the emulator's and has no times", _HINT) from error
    if difference := _find_difference(profile, manifest):
        raise XpucError(f"{path} is the profile of another artifact: {difference}", _HINT)
    return profile


def _find_difference(profile: Profile, manifest: Manifest) -> str | None:
    """Weights do not count, so a profile also fits the same program with other ones."""
    variant = next((each for each in manifest.variants if each.target == profile.target), None)
    if variant is None:
        return f"this one has no variant {profile.target!r}"
    if profile.entry not in manifest.signatures:
        return f"this one has no entry point {profile.entry!r}"
    signature = manifest.signatures[profile.entry]
    if profile.sizes.keys() != find_sources(signature).keys():
        return "this one has other dynamic dimensions"
    for symbol in signature.symbols:
        if not admits(symbol, size := profile.sizes.get(symbol.name, symbol.lower)):
            return f"it has {symbol.name} = {size}, and this one takes {symbol}"
    if not variant.programs[profile.entry].is_straight:
        return _find_stranger(variant, profile)
    expected = _launches(variant, profile)
    launched = [
        (each.index, each.kernel, each.schedule, each.operators, each.flops, each.nbytes)
        for each in profile.launches
    ]
    if len(launched) != len(expected):
        return f"the number of launches is {len(launched)}, and here it is {len(expected)}"
    return next((f"launch {b[0]} differs" for a, b in zip(launched, expected, strict=True) if a != b), None)


def _find_stranger(variant: Variant, profile: Profile) -> str | None:
    """Where the data decide which launches run, and on what sizes, only their kernels can be compared."""
    known = {
        (index, variant.kernels[each.kernel].module, variant.kernels[each.kernel].schedule, each.operators)
        for index, each in enumerate(variant.programs[profile.entry].launches)
    }
    launched = ((each.index, each.kernel, each.schedule, each.operators) for each in profile.launches)
    return next((f"launch {each[0]} differs" for each in launched if each not in known), None)


def _launches(variant: Variant, profile: Profile) -> list[tuple[object, ...]]:
    """What a profile of this variant says of each launch, apart from its time."""
    rows: list[tuple[object, ...]] = []
    for index, launch in enumerate(variant.programs[profile.entry].launches):
        if has_groups(launch, profile.sizes):
            kernel = variant.kernels[launch.kernel]
            costs = (evaluate(size, profile.sizes) for size in (launch.flops, launch.nbytes))
            rows.append((index, kernel.module, kernel.schedule, launch.operators, *costs))
    return rows
