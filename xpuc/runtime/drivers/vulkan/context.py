"""A logical device: the handle and the functions that every other object is made with."""

from ctypes import byref, c_char_p, c_float, c_void_p
from functools import partial

from xpuc.runtime.drivers.native import Resource
from xpuc.runtime.drivers.vulkan import api as vk
from xpuc.runtime.drivers.vulkan.discovery import Adapter
from xpuc.runtime.drivers.vulkan.structs import VkDeviceCreateInfo, VkDeviceQueueCreateInfo, ref


class Context(Resource):
    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.adapter = adapter
        self.handle = c_void_p()
        queue = VkDeviceQueueCreateInfo(
            queueFamilyIndex=adapter.queue_family, queueCount=1, pQueuePriorities=ref(c_float(1))
        )
        request = VkDeviceCreateInfo(
            pNext=adapter.features,
            queueCreateInfoCount=1,
            pQueueCreateInfos=ref(queue),
            enabledExtensionCount=len(adapter.extensions),
            ppEnabledExtensionNames=ref((c_char_p * len(adapter.extensions))(*adapter.extensions)),
        )
        instance_api = adapter.instance.api
        instance_api.call("vkCreateDevice", adapter.handle, byref(request), None, byref(self.handle))
        self.api = vk.Api(partial(instance_api["vkGetDeviceProcAddr"], self.handle))
        self.on_close(partial(self.api["vkDestroyDevice"], self.handle, None))

    def call(self, function: str, *arguments: object) -> None:
        """Call a function whose first argument is the device."""
        self.api.call(function, self.handle, *arguments)

    def create(self, owner: Resource, function: str, *arguments: object) -> c_void_p:
        """A new Vulkan object, which is released with `owner`."""
        handle = c_void_p()
        self.call(function, *arguments, None, byref(handle))
        owner.on_close(partial(self.api[vk.RELEASES[function]], self.handle, handle, None))
        return handle
