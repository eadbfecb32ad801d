"""Finds the Vulkan devices that can run kernels."""

import functools

from xpuc.runtime.drivers.protocol import DeviceInfo, TimingDevice
from xpuc.runtime.drivers.vulkan.device import VulkanDevice
from xpuc.runtime.drivers.vulkan.discovery import INSTALL_HINT, Adapter, Instance
from xpuc.support.errors import XpucError

_ORDER = ("discrete", "integrated", "cpu")


class VulkanDriver:
    """Discrete GPUs come first and software devices last."""

    def devices(self) -> list[DeviceInfo]:
        return [adapter.describe(index) for index, adapter in enumerate(_find_adapters())]

    def open(self, info: DeviceInfo) -> TimingDevice:
        for index, adapter in enumerate(_find_adapters()):
            if adapter.describe(index) == info:
                return VulkanDevice(adapter, info)
        raise XpucError(f"Vulkan has no device {info.index} named {info.name!r}", "see `xpuc devices`")


@functools.cache
def shared_instance() -> Instance:
    """One for the process, since making another loads and starts every installed driver again."""
    return Instance()


def _find_adapters() -> list[Adapter]:
    instance = shared_instance()
    adapters, reasons = [], []
    for handle in instance.physical_devices:
        try:
            adapters.append(Adapter(instance, handle))
        except XpucError as error:
            reasons.append(error.message)
    if not adapters:
        raise XpucError("; ".join(["Vulkan has no usable device", *reasons]), INSTALL_HINT)
    return sorted(adapters, key=lambda adapter: _ORDER.index(adapter.kind))
