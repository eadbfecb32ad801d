"""Finding the GPUs, or the reason that there are none."""

import ctypes
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from xpuc.runtime.drivers.level_zero import abi
from xpuc.runtime.drivers.level_zero.abi import Result
from xpuc.runtime.drivers.level_zero.loader import INSTALL_DRIVER, Loader, failure
from xpuc.runtime.drivers.protocol import DeviceInfo
from xpuc.support.errors import XpucError
from xpuc.targets.intel_gpus import (
    LARGEST_BUFFER,
    NEWER_DRIVER,
    VENDOR_ID,
    family_of,
    product_name,
    xmx_driver_problem,
    xmx_shapes,
)
from xpuc.targets.profiles import Feature

_SPIRV_VERSION = (1, 2)


@dataclass(frozen=True)
class Gpu:
    """A device's handles, and the limits that `DeviceInfo` has no place for."""

    info: DeviceInfo
    driver: int
    handle: int
    queue_group: int
    """The ordinal of a group of engines that run kernels. Others only copy."""
    spirv_version: tuple[int, int]
    max_groups: tuple[int, int, int]


def find_gpus(loader: Loader) -> list[Gpu]:
    # Every loader and driver has zeInit. Its successor zeInitDrivers needs version 1.10 of both.
    result = loader.attempt("zeInit", abi.ZE_INIT_FLAG_GPU_ONLY)
    if result == Result.ERROR_UNINITIALIZED:
        raise explain_absence()
    if result != Result.SUCCESS:
        raise failure("zeInit", result)
    gpus: list[Gpu] = []
    for driver in loader.handles("zeDriverGet"):
        for device in loader.handles("zeDeviceGet", driver):
            if gpu := _describe(loader, driver, device, index=len(gpus)):
                gpus.append(gpu)
    if not gpus:
        raise explain_absence()
    return gpus


def usable_gpus(loader: Loader) -> list[Gpu]:
    """Without those whose driver is too old, unless that is all there is to say."""
    gpus = find_gpus(loader)
    if usable := [gpu for gpu in gpus if gpu.spirv_version >= _SPIRV_VERSION]:
        return usable
    info, (major, minor) = gpus[0].info, gpus[0].spirv_version
    reads = f"reads SPIR-V up to {major}.{minor}" if major else "reads no SPIR-V"
    raise XpucError(
        f"the driver {info.driver_version} of {info.name} is too old: it {reads}, and xpuc needs 1.2",
        NEWER_DRIVER,
    )


def _describe(loader: Loader, driver: int, device: int, index: int) -> Gpu | None:
    """None for a device that cannot run kernels, such as an NPU."""
    general = loader.query("zeDeviceGetProperties", device, abi.ze_device_properties_t)
    if general.type != abi.ZE_DEVICE_TYPE_GPU:
        return None
    dot_products = abi.ze_intel_device_module_dp_exp_properties_t()
    modules = loader.query(
        "zeDeviceGetModuleProperties", device, abi.ze_device_module_properties_t, dot_products
    )
    queue_group = _compute_queue_group(loader, device)
    if queue_group is None:
        return None
    compute = loader.query("zeDeviceGetComputeProperties", device, abi.ze_device_compute_properties_t)
    memories = loader.query_all("zeDeviceGetMemoryProperties", device, abi.ze_device_memory_properties_t)
    version = _driver_version(loader, driver)
    subgroup_sizes = frozenset(compute.subGroupSizes[: compute.numSubGroupSizes])
    if dot_products.flags:
        # The query came late in 2023, after the work-arounds. So an answer also vouches for a driver that
        # was built without a version number.
        has_xmx, problem = bool(dot_products.flags & abi.ZE_INTEL_DEVICE_MODULE_EXP_FLAG_DPAS), None
    else:
        family = family_of(general.vendorId, general.deviceId)
        has_xmx = bool(family and family.matrix)
        problem = xmx_driver_problem(general.vendorId, general.deviceId, version)
    info = DeviceInfo(
        driver="level_zero",
        index=index,
        name=product_name(general.vendorId, general.deviceId, general.name.decode(errors="replace")),
        kind="integrated" if general.flags & abi.ZE_DEVICE_PROPERTY_FLAG_INTEGRATED else "discrete",
        vendor_id=general.vendorId,
        device_id=general.deviceId,
        driver_version=version,
        flavour="kernel",
        features=_features(modules.flags),
        subgroup_sizes=subgroup_sizes,
        matrix_shapes=xmx_shapes(subgroup_sizes) if has_xmx else frozenset(),
        matrix_problem=problem,
        max_group_size=min(compute.maxTotalGroupSize, compute.maxGroupSizeX),
        local_memory=compute.maxSharedLocalMemory,
        max_allocation=min(general.maxMemAllocSize, LARGEST_BUFFER),
        # Buffers come from the memory with ordinal 0.
        memory=max(memories[0].totalSize if memories else 0, general.maxMemAllocSize),
    )
    spirv_version = divmod(modules.spirvVersionSupported, 1 << 16)
    max_groups = (compute.maxGroupCountX, compute.maxGroupCountY, compute.maxGroupCountZ)
    return Gpu(info, driver, device, queue_group, spirv_version, max_groups)


def _compute_queue_group(loader: Loader, device: int) -> int | None:
    groups = loader.query_all(
        "zeDeviceGetCommandQueueGroupProperties", device, abi.ze_command_queue_group_properties_t
    )
    for ordinal, group in enumerate(groups):
        if group.flags & abi.ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE and group.numQueues:
            return ordinal
    return None


def _features(module_flags: int) -> frozenset[Feature]:
    # Level Zero's SPIR-V environment requires these three of every device.
    features: set[Feature] = {"int8", "int16", "int64"}
    if module_flags & abi.ZE_DEVICE_MODULE_FLAG_FP16:
        features.add("float16")
    if module_flags & abi.ZE_DEVICE_MODULE_FLAG_FP64:
        features.add("float64")
    return frozenset(features)


def _driver_version(loader: Loader, driver: int) -> str:
    """The specification leaves the encoding open. This is Intel's."""
    version = loader.query("zeDriverGetProperties", driver, abi.ze_driver_properties_t).driverVersion
    return f"{version >> 24}.{version >> 16 & 0xFF}.{version & 0xFFFF}"


# Why Level Zero has no GPU. The loader answers alike whatever the cause, so ask the operating system.

PCI_DEVICES = Path("/sys/bus/pci/devices")
DEVICE_FILES = Path("/dev")

_INTEL_DRIVER = "libze_intel_gpu.so.1"
_DISPLAY_CLASS = 0x03


@dataclass(frozen=True)
class Card:
    """An Intel GPU on the PCI bus, whatever any driver makes of it."""

    address: str
    device_id: int
    render_node: Path | None
    """None if no kernel driver has taken the GPU."""

    def __str__(self) -> str:
        name = product_name(VENDOR_ID, self.device_id, "Intel GPU")
        return f"{name} [{self.device_id:#06x}] at {self.address}"


def find_cards() -> list[Card]:
    """The list is empty where there is no Linux sysfs."""
    cards = []
    for folder in sorted(PCI_DEVICES.glob("*")):
        try:
            vendor, kind, device = (
                int((folder / name).read_text(), 16) for name in ("vendor", "class", "device")
            )
        except (OSError, ValueError):
            continue
        if vendor == VENDOR_ID and kind >> 16 == _DISPLAY_CLASS:
            node = next(folder.glob("drm/renderD*"), None)
            cards.append(Card(folder.name, device, node and DEVICE_FILES / "dri" / node.name))
    return cards


def explain_absence() -> XpucError:
    if problem := _find_missing_driver():
        return problem
    cards = find_cards()
    if cards:
        # A GPU that cannot be reached is the surer cause, and the driver's age is what remains.
        return next(filter(None, map(_find_unreachable, cards)), None) or explain_unlisted(cards[0])
    if problem := _find_mask():
        return problem
    # WSL reaches the GPU through this file and shows none on its PCI bus.
    if sys.platform == "win32" or (DEVICE_FILES / "dxg").exists():
        return XpucError("Level Zero found no GPU", f"if this machine has an Intel GPU, {INSTALL_DRIVER}")
    return XpucError(
        "the Level Zero driver is installed but found no GPU: there is no Intel GPU on the PCI bus",
        "if there should be one, enable it in the firmware's settings, or pass it through to this virtual "
        "machine; else choose from `xpuc devices`, to which the extra `cpu` adds the processor",
    )


def explain_unlisted(card: Card) -> XpucError:
    """Why an installed driver leaves out this GPU."""
    return (
        _find_unreachable(card)
        or _find_mask()
        or XpucError(
            f"the Level Zero driver does not list {card}, so it is probably too old for this GPU",
            f"{NEWER_DRIVER}; a GPU from before 2020 needs its legacy packages instead",
        )
    )


def _find_missing_driver() -> XpucError | None:
    if chosen := os.environ.get("ZE_ENABLE_ALT_DRIVERS"):
        if all(map(_load_error, chosen.split(","))):
            return XpucError(
                f"no Level Zero driver can be loaded from ZE_ENABLE_ALT_DRIVERS={chosen}",
                "correct that variable, or unset it to use the installed driver",
            )
    elif sys.platform != "win32" and (error := _load_error(_INTEL_DRIVER)):
        return XpucError(f"the Level Zero loader has no driver ({error})", INSTALL_DRIVER)
    return None


def _find_mask() -> XpucError | None:
    if mask := os.environ.get("ZE_AFFINITY_MASK"):
        return XpucError(f"a GPU may be hidden by ZE_AFFINITY_MASK={mask}", "correct or unset it")
    return None


def _find_unreachable(card: Card) -> XpucError | None:
    node = card.render_node
    if node is None:
        return XpucError(
            f"no kernel driver has taken {card}",
            "install a Linux kernel and firmware that are newer than the GPU; "
            "`dmesg | grep -E 'i915|xe '` says what is missing",
        )
    if not node.exists():
        return XpucError(f"{card} has no {node} here", "start the container with --device /dev/dri")
    if not os.access(node, os.R_OK | os.W_OK):
        group = _group_of(node)
        return XpucError(
            f"no permission to open {node}, the render node of {card}",
            f"join its group with `sudo usermod -aG {group} $USER` and log in again; "
            f"give a container --group-add {node.stat().st_gid}",
        )
    return None


def _group_of(node: Path) -> str:
    try:
        return node.group()
    except KeyError:
        return str(node.stat().st_gid)


def _load_error(library: str) -> str | None:
    try:
        ctypes.CDLL(library)
    except OSError as error:
        return str(error)
    return None
