"""`xpuc doctor`: what this machine has, what it lacks, and how to mend that. It needs no compiler."""

import os
import platform
import shutil
import textwrap
from dataclasses import dataclass
from importlib import metadata

from xpuc.runtime.devices import Candidate, default_devices, list_devices, named_devices
from xpuc.runtime.drivers import DRIVERS
from xpuc.runtime.drivers.level_zero.discovery import Card, explain_unlisted, find_cards
from xpuc.runtime.selection import best_target, requested_device
from xpuc.support.errors import XpucError
from xpuc.support.wording import format_bytes
from xpuc.targets.intel_gpus import NEWER_DRIVER
from xpuc.version import __version__

_PACKAGES = ("numpy", "torch", "torch-mlir", "intel-opencl-rt")
_VARIABLES = ("XPUC_", "ZE_", "ZEL_", "ZES_", "NEO", "IGC_", "VK_", "OCL_ICD_")


@dataclass(frozen=True)
class Examination:
    sections: dict[str, list[str]]
    device: Candidate | None
    """The one that was asked for, or else the default, if it works."""
    problem: XpucError | None
    """What the user must mend. A driver that is absent along with its hardware is no problem."""

    def __str__(self) -> str:
        bodies = {title: textwrap.indent("\n".join(lines), "  ") for title, lines in self.sections.items()}
        return "\n".join(f"{title}\n{body}" for title, body in bodies.items() if body)


def examine(device: str | None = None) -> Examination:
    name, cards = requested_device(device), find_cards()
    found = {driver: _list(driver) for driver in DRIVERS}
    unused = _find_unused(cards, found["level_zero"])
    sections = {
        "software": _software(),
        "environment": [
            f"{key}={os.environ[key]}" for key in sorted(os.environ) if key.startswith(_VARIABLES)
        ],
        "Intel GPUs on the PCI bus": [str(card) for card in cards] or ["none"],
        **{driver: _describe_all(devices) for driver, devices in found.items()},
        "Intel GPUs that Level Zero leaves out": [str(problem) for problem in unused],
    }
    try:
        chosen = _choose(name)
    except XpucError as error:
        return Examination(sections, None, error)
    sections["default device" if name is None else "chosen device"] = [
        f"{chosen} opens; its best target is {best_target(chosen.info)}"
    ]
    idle = found["level_zero"] if cards and name is None else None
    return Examination(sections, chosen, idle if isinstance(idle, XpucError) else None)


def _software() -> list[str]:
    return [
        f"xpuc {__version__}, Python {platform.python_version()}, {platform.platform()}",
        ", ".join(f"{package} {_version(package)}" for package in _PACKAGES),
        f"ocloc: {shutil.which('ocloc') or 'absent, so artifacts compiled here carry no native binaries'}",
    ]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def _list(driver: str) -> list[Candidate] | XpucError:
    try:
        return list_devices(driver)
    except XpucError as error:
        return error


def _describe_all(devices: list[Candidate] | XpucError) -> list[str]:
    if isinstance(devices, XpucError):
        return [f"none: {devices}"]
    return [line for device in devices for line in _describe(device)]


def _describe(device: Candidate) -> list[str]:
    info = device.info
    subgroups = "/".join(map(str, sorted(info.subgroup_sizes))) or "no fixed size"
    matrices = [f"matrix unit {m}x{n}x{k}" for m, n, k in sorted(info.matrix_shapes)]
    lines = [
        f"{device}: {info.kind}, id {info.vendor_id:04x}:{info.device_id:04x}, driver {info.driver_version}",
        f"  {format_bytes(info.memory)} of memory, {format_bytes(info.max_allocation)} in one allocation, "
        f"{format_bytes(info.local_memory)} local; work-groups of {info.max_group_size}",
        "  " + ", ".join([f"sub-groups of {subgroups}", *sorted(info.features), *matrices]),
    ]
    if info.matrix_problem:
        lines += [f"  the matrix unit stays unused: {info.matrix_problem}", f"  hint: {NEWER_DRIVER}"]
    return lines


def _find_unused(cards: list[Card], devices: list[Candidate] | XpucError) -> list[XpucError]:
    """A driver that lists one GPU says nothing of another that it cannot use."""
    if isinstance(devices, XpucError):
        return []
    listed = {device.info.device_id for device in devices}
    return [explain_unlisted(card) for card in cards if card.device_id not in listed]


def _choose(name: str | None) -> Candidate:
    chosen = next(iter(default_devices([]) if name is None else named_devices(name)), None)
    if chosen is None:
        raise XpucError(
            "no usable device",
            "follow a hint above, or install xpuc with the extra `cpu` to use the processor",
        )
    chosen.open().close()
    return chosen
