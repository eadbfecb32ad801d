"""A profile, read back from the JSON of `xpuc profile` and checked against the artifact."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xpuc.format.manifest import Manifest, Variant
from xpuc.format.sizes import evaluate
from xpuc.format.symbols import admits, find_sources
from xpuc.runtime.execution.submissions import has_groups
from xpuc.support.errors import XpucError
from xpuc.support.files import reading

_MOST_BYTES = 2**27
_HINT = "`xpuc profile ARTIFACT --json > profile.json` writes one"


@dataclass(frozen=True)
class LaunchTime:
    """Of one launch, in microseconds."""

    start: float
    time: float
    flops: float
    nbytes: float


@dataclass(frozen=True)
class Profile:
    device: str
    target: str
    entry: str
    sizes: dict[str, int]
    calls: int
    call_time: float
    gflops: float
    gbps: float
    """The device's two ceilings."""
    timings: dict[int, LaunchTime]
    """By the launch's index. A launch that was empty has none."""

    @property
    def kernel_time(self) -> float:
        return sum(timing.time for timing in self.timings.values())


def read_profile(path: Path, manifest: Manifest) -> Profile:
    with reading(path) as file:
        text = file.read(_MOST_BYTES)
    try:
        report = json.loads(text)
        profile = _decode(report)
        launched = [
            (row["index"], row["kernel"], row["schedule"], row["operators"], row["flops"], row["bytes"])
            for row in report["launches"]
        ]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise XpucError(f"{path} is not a profile", _HINT) from error
    if difference := _find_difference(profile, launched, manifest):
        raise XpucError(f"{path} is the profile of another artifact: {difference}", _HINT)
    return profile


def _decode(report: Any) -> Profile:
    return Profile(
        f"{_typed(report['device'], str)} ({_typed(report['device_name'], str)})",
        _typed(report["target"], str),
        _typed(report["entry"], str),
        {name: _number(_typed(size, int)) for name, size in _typed(report["sizes"], dict).items()},
        _typed(report["calls"], int),
        _number(report["call_us"]),
        _number(report["ceilings"]["gflops"]),
        _number(report["ceilings"]["gbps"]),
        {
            _typed(row["index"], int): LaunchTime(
                *(_number(row[key]) for key in ("start_us", "time_us", "flops", "bytes"))
            )
            for row in _typed(report["launches"], list)
        },
    )


def _typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(value)
    return value


def _number(value: Any) -> Any:
    if not 0 <= _typed(value, int, float) < 2**63:
        raise ValueError(value)
    return value


def _find_difference(profile: Profile, launched: list[tuple[Any, ...]], manifest: Manifest) -> str | None:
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
    expected = _launches(variant, profile)
    if len(launched) != len(expected):
        return f"the number of launches is {len(launched)}, and here it is {len(expected)}"
    return next((f"launch {b[0]} differs" for a, b in zip(launched, expected, strict=True) if a != b), None)


def _launches(variant: Variant, profile: Profile) -> list[tuple[Any, ...]]:
    """What a profile of this variant says of each launch, apart from its time."""
    rows = []
    for index, launch in enumerate(variant.programs[profile.entry].launches):
        if has_groups(launch, profile.sizes):
            kernel = variant.kernels[launch.kernel]
            costs = (evaluate(size, profile.sizes) for size in (launch.flops, launch.nbytes))
            rows.append((index, kernel.module, kernel.schedule, list(launch.operators), *costs))
    return rows
