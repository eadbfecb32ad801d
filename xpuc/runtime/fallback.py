"""What runs instead of a variant whose matrix unit fails its known-answer test."""

from dataclasses import replace

from xpuc.runtime.artifact import Artifact
from xpuc.runtime.devices import Candidate
from xpuc.runtime.errors import XpucError, warn_once
from xpuc.runtime.manifest import Variant
from xpuc.runtime.probes import find_failure
from xpuc.runtime.selection import portable_target, select


def trusted_variant(artifact: Artifact, candidate: Candidate, variant: Variant, *, forced: bool) -> Variant:
    """`variant`, unless it needs a matrix unit that fails its known-answer test on this device."""
    failure = find_failure(artifact, candidate, variant)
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
    try:
        return select(replace(artifact.manifest, variants=others), candidate.name, None, {})[1]
    except XpucError:
        return None
