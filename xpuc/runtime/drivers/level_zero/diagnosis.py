"""Why Level Zero has no GPU. The loader answers alike whatever the cause, so ask the operating system."""

import ctypes
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from xpuc.runtime.drivers.level_zero.loader import INSTALL_DRIVER
from xpuc.support.errors import XpucError
from xpuc.targets.intel_gpus import NEWER_DRIVER, VENDOR_ID, product_name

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
