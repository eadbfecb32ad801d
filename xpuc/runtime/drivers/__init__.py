"""The drivers, behind the protocol in `protocol.py`. Each is imported when it is first asked for."""

from functools import cache
from pkgutil import resolve_name

from xpuc.runtime.drivers.protocol import Driver

DRIVERS = {
    "level_zero": f"{__name__}.level_zero.driver:LevelZeroDriver",
    "vulkan": f"{__name__}.vulkan.driver:VulkanDriver",
    "opencl": f"{__name__}.opencl.driver:OpenCLDriver",
    "emulator": "xpuc.tools.emulator:EmulatorDriver",
}
"""Each driver's class, by the name that its devices go by."""


@cache
def load_driver(name: str) -> Driver:
    driver: Driver = resolve_name(DRIVERS[name])()
    return driver
