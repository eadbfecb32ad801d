"""Matching an artifact's variants to devices, from what each states. No device is opened here."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from xpuc.format.archive import NEWER_XPUC, describe_skipped
from xpuc.format.manifest import READER_FEATURES, Manifest, Variant
from xpuc.runtime.devices import Candidate, default_devices, named_devices
from xpuc.runtime.drivers.protocol import DeviceInfo
from xpuc.runtime.fit import find_shortage, way_to_split, ways_to_fit
from xpuc.support.errors import XpucError, warn_once
from xpuc.targets.intel_gpus import FAMILIES, NEWER_DRIVER, family_of, family_of_chip, may_be_chip
from xpuc.targets.profiles import DEFAULT_TARGETS, TARGETS, Target, find_target


class _Refusal(NamedTuple):
    device: Candidate
    reasons: list[str]
    """A line for each variant, the nearest miss first."""


def select(
    manifest: Manifest,
    device: str | None,
    target: str | None,
    skipped: Mapping[str, str],
    *,
    is_whole: bool = True,
) -> tuple[Candidate, Variant]:
    """The first device that can run a variant, and the best variant for it.

    `device` and `target` are the user's choices, if any. `skipped` is the artifact's, for the messages.
    Unless the model `is_whole` on the device, memory is no concern.
    """
    variants = manifest.variants if target is None else (find_variant(manifest, target, skipped),)
    device = requested_device(device)
    absences: list[str] = []
    refused: list[_Refusal] = []
    for candidate in default_devices(absences) if device is None else named_devices(device):
        info = candidate.info
        obstacles = {}
        for variant in sorted(variants, key=lambda variant: _fitness(variant, info), reverse=True):
            misfit = _other_family(variant, info) if target is None else None
            obstacle = _find_obstacle(variant, manifest, info)
            if obstacle is None and is_whole:
                obstacle = find_shortage(variant, manifest, info)
            obstacle = obstacle or misfit
            if obstacle is None:
                _announce(candidate, refused, variants, manifest, is_default=device is None)
                tried = [*(each.device for each in refused), candidate]
                if outdated := [each for each in tried if _awaits_driver(each.info, variants, manifest)]:
                    announce_matrix_problem(outdated[0], variant.target)
                return candidate, _without_faulty_binaries(variant, manifest, info)
            obstacles[variant.target] = obstacle
        reasons = [f"  {candidate}: the variant {name} {why}" for name, why in obstacles.items()]
        refused.append(_Refusal(candidate, reasons))

    lines = [reason for each in refused for reason in each.reasons] + [f"  {each}" for each in absences]
    if not refused:
        raise XpucError(
            "\n".join(["no usable device", *lines]),
            "install a GPU driver, or xpuc with the extra `cpu` to run on the processor",
        )
    subject = "no device can" if device is None else f"the device {device!r} cannot"
    advice = _advice(refused[0].device, variants, manifest)
    if skipped and target is None:
        lines += describe_skipped(skipped)
        advice = f"install a newer xpuc, or {advice}"
    raise XpucError("\n".join([f"{subject} run this artifact", *lines]), advice)


def requested_device(device: object) -> str | None:
    """The name in the call, or else the one in the environment. `str` lets a torch.device through."""
    return (os.environ.get("XPUC_DEVICE") or None) if device is None else str(device)


def with_threads(candidate: Candidate, variant: Variant, threads: int | None) -> Candidate:
    """The device with at most as many threads as the call, or else the environment, allows."""
    asked = (os.environ.get("XPUC_THREADS") or None) if threads is None else threads
    if asked is None:
        return candidate
    if not str(asked).isdecimal() or not (limit := int(asked)):
        name = "XPUC_THREADS" if threads is None else "the number of threads"
        raise XpucError(f"{name} cannot be {asked!r}", "give a whole number above 0")
    if limit >= (candidate.info.threads or 0):
        return candidate
    if limit > 1 and variant.family != "cpu":
        raise XpucError(
            f"the variant {variant.target} is for GPUs, and runs on one thread of a processor or on all",
            "compile with --target cpu, or leave out the number of threads",
        )
    return replace(candidate, info=replace(candidate.info, threads=limit))


def find_variant(manifest: Manifest, target: str, skipped: Mapping[str, str]) -> Variant:
    variants = {variant.target: variant for variant in manifest.variants}
    # An artifact may hold a target that this version has no profile for.
    listed = isinstance(target, str) and (target in variants or target in skipped)
    name = target if listed else find_target(target).name
    if name in skipped:
        raise XpucError(f"the variant {name} {skipped[name]}", NEWER_XPUC)
    if name not in variants:
        raise XpucError(
            f"the artifact has no variant for the target {name!r}",
            f"choose from {', '.join(variants)}, or compile with --target {name}",
        )
    return variants[name]


# Which variants a device can run, and which it prefers.


def _fitness(variant: Variant, info: DeviceInfo) -> tuple[int, ...]:
    """Higher for a variant that suits the kind of device, then its family, then for one that asks more."""
    family = family_of(info.vendor_id, info.device_id)
    return (
        variant.flavour == info.flavour,
        (variant.family == "cpu") == (info.kind == "cpu"),
        _other_family(variant, info) is None,
        family is not None and family.name == variant.target,
        variant.matrix is not None,
        variant.target in TARGETS and TARGETS[variant.target].vendor_id == info.vendor_id,
        variant.subgroup_size is not None,
        len(set(variant.features) - READER_FEATURES),
    )


def _other_family(variant: Variant, info: DeviceInfo) -> str | None:
    """A variant for one family or vendor of GPUs runs on another device only when it is asked for by name.

    One that uses a matrix unit which the device has is worth taking unasked, and its probes guard it. That
    is not so if it relies on more than the unit's shape: on dpasw, or on how a driver lays out registers.
    """
    target, own = TARGETS.get(variant.target), family_of(info.vendor_id, info.device_id)
    family = next((each for each in FAMILIES if each.name == variant.target), None)
    remedy = f"(target={variant.target!r} runs it here all the same)"
    if family and family is not own:
        has_unit = variant.matrix is not None and tuple(variant.matrix) in info.matrix_shapes
        return None if has_unit and not family.has_dpasw else f"is for {family.title} {remedy}"
    relies_on_layouts = (
        target and target.flavour == "shader" and any(each.layouts for each in target.matrices)
    )
    if target and relies_on_layouts and variant.probes and target.vendor_id != info.vendor_id:
        return f"is for another vendor's GPUs {remedy}"
    return None


def _find_obstacle(variant: Variant, manifest: Manifest, info: DeviceInfo) -> str | None:
    """Why the device cannot run the variant. A driver that is handed such a module may end the process."""
    if variant.flavour != info.flavour:
        return f"is {variant.flavour.title()} SPIR-V, and the device takes {info.flavour.title()}"
    if variant.family == "cpu" and info.kind != "cpu":
        return "is for processors"
    if info.emulates and not _has_binaries_for(info, variant, manifest):
        return (
            f"has no native binaries for {info.emulates} that may be run, and the emulator runs nothing else"
        )
    if lacking := sorted(set(variant.features) - info.features - READER_FEATURES):
        return f"needs {', '.join(lacking)}, which the device lacks"
    if variant.subgroup_size is not None and variant.subgroup_size not in info.subgroup_sizes:
        return f"needs sub-groups of {variant.subgroup_size}"
    if variant.matrix is not None and tuple(variant.matrix) not in info.matrix_shapes:
        return f"needs a {'x'.join(map(str, variant.matrix))} matrix unit"

    group_size = max((kernel.group_size for kernel in variant.kernels), default=0)
    if group_size > info.max_group_size:
        return f"needs work-groups of {group_size}, and the device allows {info.max_group_size}"
    local_memory = max((kernel.local_memory for kernel in variant.kernels), default=0)
    if local_memory > info.local_memory:
        return f"needs {local_memory} bytes of local memory, and the device has {info.local_memory}"
    if variant.matrix is not None and info.matrix_problem:
        return f"needs a newer driver: {info.matrix_problem}"
    return None


def _has_binaries_for(info: DeviceInfo, variant: Variant, manifest: Manifest) -> bool:
    """Whether the device can run the whole variant without building anything."""
    natives = [kernel.native for kernel in _without_faulty_binaries(variant, manifest, info).kernels]
    return all(native and may_be_chip(native.chip, info.vendor_id, info.device_id) for native in natives)


def _without_faulty_binaries(variant: Variant, manifest: Manifest, info: DeviceInfo) -> Variant:
    """The variant as a driver may get it: with only its SPIR-V, if its binaries have a problem."""
    for chip in {kernel.native.chip for kernel in variant.kernels if kernel.native}:
        ocloc = manifest.tools.get("ocloc", "")
        if problem := native_problem(variant, chip, ocloc) or _age_problem(info, chip, ocloc):
            logging.getLogger("xpuc").debug(
                "xpuc: using SPIR-V instead of the native binaries of %s: %s", variant.target, problem
            )
            return replace(variant, kernels=tuple(replace(each, native=None) for each in variant.kernels))
    return variant


def _age_problem(info: DeviceInfo, chip: str, ocloc_version: str) -> str | None:
    """A driver from 2022 accepts a current ocloc's bindless kernels, and crashes on their first argument."""
    family = family_of_chip(chip)
    is_newer = info.matrix_problem and family and not family.xmx_problem("ocloc", ocloc_version)
    return f"ocloc {ocloc_version} is too new for this driver" if is_newer else None


def native_problem(variant: Variant, chip: str, ocloc_version: str) -> str | None:
    """Why what this version of ocloc builds of the variant for `chip` must be neither shipped nor run."""
    family = family_of_chip(chip)
    return family.xmx_problem("ocloc", ocloc_version) if family and variant.matrix else None


# What the user is told.


def _announce(
    chosen: Candidate,
    refused: Sequence[_Refusal],
    variants: Sequence[Variant],
    manifest: Manifest,
    is_default: bool,
) -> None:
    """Say so when the model runs on a slower kind of device than the user may expect."""
    kind = chosen.info.kind
    faster = [each for each in refused if each.device.info.kind not in (kind, "cpu") and kind != "discrete"]
    where = f"the {'CPU' if kind == 'cpu' else 'integrated GPU'}, device {chosen}"
    if faster:
        names = ", ".join(str(each.device) for each in faster)
        heading = f"xpuc: no variant of the artifact suits {names}, so running on {where}"
        lines = [heading, *(reason for each in faster for reason in each.reasons[:1])]
        advice = _memory_advice(faster[0].device, variants, manifest)
        warn_once("\n".join(lines) + f"\nhint: {advice}" * bool(advice))
    elif is_default and kind == "cpu":
        warn_once(f"xpuc: no GPU found, so running on {where}")


def announce_matrix_problem(device: Candidate, target: str) -> None:
    warn_once(
        f"xpuc: using the slower variant {target}, without the matrix unit of {device}: "
        f"{device.info.matrix_problem}; {NEWER_DRIVER}"
    )


def _awaits_driver(info: DeviceInfo, variants: Sequence[Variant], manifest: Manifest) -> bool:
    """Whether an old driver is all that keeps one of the variants from the device."""
    if info.matrix_problem is None:
        return False
    updated = replace(info, matrix_problem=None)
    return any(each.matrix and _find_obstacle(each, manifest, updated) is None for each in variants)


def _advice(best: Candidate, variants: Sequence[Variant], manifest: Manifest) -> str:
    """The hint for when no device can run any of the variants. `best` is the first that was tried."""
    if best.info.emulates:
        return f"compile with --target {best.info.emulates}, and a current ocloc on PATH"
    if _awaits_driver(best.info, variants, manifest):
        portable = portable_target(best.info)
        has_portable = any(variant.target == portable for variant in manifest.variants)
        remedy = "leave out the target" if has_portable else f"compile with --target {portable} too"
        return f"{NEWER_DRIVER}, or {remedy} to run without the matrix unit"
    if advice := _memory_advice(best, variants, manifest):
        return advice
    advice = f"choose another device, or compile with --target {best_target(best.info)} for {best.name}"
    if all(variant.family == "cpu" for variant in variants):
        return f"use the device cpu, which the extra `cpu` installs; or {advice}"
    return advice


def _memory_advice(device: Candidate, variants: Sequence[Variant], manifest: Manifest) -> str | None:
    """If memory is all that keeps one of the variants from the device."""
    info = device.info
    for variant in sorted(variants, key=lambda variant: _fitness(variant, info), reverse=True):
        if find_shortage(variant, manifest, info) and not _find_obstacle(variant, manifest, info):
            return way_to_split(variant, manifest, info) or ways_to_fit(
                variant, manifest, device.free_memory()
            )
    return None


# The other way round: the target to compile for, given a device.


def best_target(info: DeviceInfo) -> str:
    """The target to compile for, for this device."""
    shapes = frozenset() if info.matrix_problem else info.matrix_shapes
    family = family_of(info.vendor_id, info.device_id)
    if family and info.flavour == "kernel" and info.kind != "cpu" and family.matrix in (None, *shapes):
        return family.name
    fitting = (
        target.name
        for target in map(TARGETS.__getitem__, (*DEFAULT_TARGETS, *TARGETS))
        if target.flavour == info.flavour
        and target.vendor_id in (None, info.vendor_id)
        and target.matrix in shapes
        and target.subgroup_size in info.subgroup_sizes
        and (target.flavour == "shader" or _has_limits_of(target, info))
    )
    return next(fitting, portable_target(info))


def portable_target(info: DeviceInfo) -> str:
    """The target that every device of this kind runs."""
    return "vulkan" if info.flavour == "shader" else "cpu" if info.kind == "cpu" else "intel-gpu"


def _has_limits_of(target: Target, info: DeviceInfo) -> bool:
    return (
        (not target.fp64 or "float64" in info.features)
        and target.max_group_size <= info.max_group_size
        and target.local_memory <= info.local_memory
    )
