"""The Vulkan instance."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_uint32, c_void_p
from functools import partial
from typing import Any

from xpuc.runtime.drivers.native import Resource, declare, load_library
from xpuc.runtime.drivers.vulkan import api as vk
from xpuc.runtime.drivers.vulkan.structs import VkApplicationInfo, VkInstanceCreateInfo, ref
from xpuc.support.errors import XpucError

INSTALL_HINT = "install the GPU's Vulkan driver (on Debian, for Intel and AMD: mesa-vulkan-drivers)"


class Instance(Resource):
    def __init__(self) -> None:
        super().__init__()
        loader = load_library(linux="libvulkan.so.1", windows="vulkan-1.dll", hint=INSTALL_HINT)
        look_up = declare(loader, "vkGetInstanceProcAddr", c_void_p, (c_void_p, c_char_p))
        application = VkApplicationInfo(pApplicationName=b"xpuc", apiVersion=vk.VK_API_VERSION_1_3)
        request = VkInstanceCreateInfo(pApplicationInfo=ref(application))
        handle = c_void_p()
        try:
            with self.closing_on_error(), _without_display_probing():
                vk.Api(partial(look_up, None)).call("vkCreateInstance", byref(request), None, byref(handle))
                self.api = vk.Api(partial(look_up, handle))
                self.on_close(partial(self.api["vkDestroyInstance"], handle, None))
                self.physical_devices: list[int] = self.enumerate(
                    "vkEnumeratePhysicalDevices", c_void_p, handle
                )
        except XpucError as error:
            raise XpucError(f"no Vulkan driver works: {error.message}", INSTALL_HINT) from None

    def enumerate(self, function: str, element: Any, *arguments: object) -> list[Any]:
        count = c_uint32()
        self.api.call(function, *arguments, byref(count), None)
        if not count.value:
            return []
        # An array's own constructor would leave each element's `sType` at zero.
        elements = (element * count.value)(*(element() for _ in range(count.value)))
        self.api.call(function, *arguments, byref(count), elements)
        return list(elements[: count.value])


@contextmanager
def _without_display_probing() -> Iterator[None]:
    """Mesa's layer that sorts devices connects to the display, and prints an error where there is none.

    A variable is its only switch. It stays on for a user who has asked it for a device.
    """
    if {"NODEVICE_SELECT", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"} & os.environ.keys():
        yield
        return
    os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        del os.environ["NODEVICE_SELECT"]
