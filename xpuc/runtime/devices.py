"""The machine's devices: their names, and the order in which they are tried."""

import os
import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from xpuc.runtime import drivers
from xpuc.runtime.drivers.native import check_driver, note_start
from xpuc.runtime.drivers.protocol import BudgetingDriver, DeviceInfo, TimingDevice
from xpuc.support import interrupts
from xpuc.support.errors import XpucError
from xpuc.targets.intel_gpus import VENDOR_ID

_NAME = re.compile(rf"({'|'.join(drivers.DRIVERS)}|xpu)(?::(\w+))?")

_STARTING = {driver: threading.RLock() for driver in drivers.DRIVERS}
"""A driver starts when its devices are first listed, and must do so once."""


@dataclass(frozen=True)
class Candidate:
    """A device that has been found, and not opened."""

    name: str
    """What `device=` takes to choose it."""
    info: DeviceInfo

    def __str__(self) -> str:
        return f"{self.name} ({self.info.name})"

    def open(self) -> TimingDevice:
        return drivers.load_driver(self.info.driver).open(self.info)

    def free_memory(self) -> int:
        driver = drivers.load_driver(self.info.driver)
        return driver.free_memory(self.info) if isinstance(driver, BudgetingDriver) else self.info.memory


def named_devices(name: str) -> list[Candidate]:
    """What `name` may mean, best first: a driver's name without an index means any of its devices."""
    spelling = name.strip().lower()
    if spelling == "cpu":
        cpu = find_cpu(_list_for(name, "opencl"))
        if cpu is None:
            raise XpucError("the device 'cpu' is not available", "install xpuc with the extra `cpu`")
        return [cpu]

    if "," in spelling:
        raise XpucError(
            f"{name!r} is a list of devices, which serves only to load and run a language model", "choose one"
        )
    match = _NAME.fullmatch(spelling)
    if match is None:
        raise XpucError(
            f"unknown device {name!r}",
            "choose from level_zero[:N], xpu[:N], vulkan[:N], opencl[:N], cpu, emulator:dg2 and "
            "emulator:bmg; `xpuc devices` lists them",
        )
    devices = _list_for(name, "level_zero" if match[1] == "xpu" else match[1])
    chosen = [device for device in devices if match[2] in (None, device.name.partition(":")[2])]
    if not chosen:
        hint = f"choose from {', '.join(map(str, devices))}; `xpuc doctor` says why a GPU is missing"
        if devices[0].info.driver == "level_zero" and (mask := os.environ.get("ZE_AFFINITY_MASK")):
            hint += f"; ZE_AFFINITY_MASK={mask} hides the other GPUs and renumbers these"
        raise XpucError(f"there is no device {name!r}", hint)
    return sorted(chosen, key=_preference)


def default_devices(problems: list[str]) -> Iterator[Candidate]:
    """Every device but the emulator, best first. Why a driver has none is added to `problems`.

    The other drivers are not even loaded if the caller is content with a Level Zero GPU.
    """
    level_zero = sorted(_list_or_explain("level_zero", problems), key=_preference)
    yield from (device for device in level_zero if device.info.kind != "cpu")
    others = _list_or_explain("opencl", problems) + _list_or_explain("vulkan", problems)
    yield from sorted((device for device in others if device.info.kind != "cpu"), key=_preference)
    cpu = find_cpu(others)
    if cpu is not None:
        yield cpu
    for device in level_zero + others:
        if device.info.kind == "cpu" and (cpu is None or device.info != cpu.info):
            yield device


def list_devices(driver: str) -> list[Candidate]:
    """A driver's devices in its own order. When there are none, an `XpucError` says why."""
    check_driver(driver)
    with _STARTING[driver], interrupts.held():
        infos = drivers.load_driver(driver).devices()
        note_start(driver)
    return [Candidate(f"{driver}:{info.emulates or info.index}", info) for info in infos]


def find_cpu(devices: Iterable[Candidate]) -> Candidate | None:
    """The device that `cpu` names: OpenCL's processor, Intel's runtime before another's."""
    found = [
        device.info for device in devices if device.info.driver == "opencl" and device.info.kind == "cpu"
    ]
    return Candidate("cpu", min(found, key=lambda info: info.vendor_id != VENDOR_ID)) if found else None


def _preference(device: Candidate) -> tuple[bool, bool, bool]:
    info = device.info
    return info.kind == "cpu", info.vendor_id != VENDOR_ID, info.kind != "discrete"


def _list_for(name: str, driver: str) -> list[Candidate]:
    try:
        return list_devices(driver)
    except XpucError as error:
        raise XpucError(f"the device {name!r} is not available: {error.message}", error.hint) from error


def _list_or_explain(driver: str, problems: list[str]) -> list[Candidate]:
    # A GPU that a fork has put out of reach is no reason to move to a slower device.
    check_driver(driver)
    try:
        return list_devices(driver)
    except XpucError as error:
        problems.append(f"{driver}: {error.message}" + (f" ({error.hint})" if error.hint else ""))
        return []
