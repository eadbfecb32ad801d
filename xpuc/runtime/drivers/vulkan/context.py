"""The Vulkan instance, its physical devices, and the logical device that is opened on one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import Structure, byref, c_char_p, c_float, c_uint32, c_void_p
from functools import partial
from typing import Any, Literal, TypeVar

from xpuc.runtime.drivers.native import Resource, declare, load_library
from xpuc.runtime.drivers.protocol import DeviceInfo
from xpuc.runtime.drivers.vulkan import api as vk
from xpuc.runtime.drivers.vulkan import lavapipe, structs
from xpuc.runtime.drivers.vulkan.structs import (
    VkApplicationInfo,
    VkDeviceCreateInfo,
    VkDeviceQueueCreateInfo,
    VkInstanceCreateInfo,
    ref,
)
from xpuc.support.errors import XpucError
from xpuc.support.wording import per_system
from xpuc.targets.matrices import MatrixShape
from xpuc.targets.profiles import Feature

INSTALL_HINT = per_system(
    linux="install the GPU's Vulkan driver (on Debian, for Intel and AMD: mesa-vulkan-drivers)",
    windows="install the graphics driver of the GPU's maker",
)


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


ALIGNMENT = 256
"""Of every buffer. Kernels need less; this is the widest memory transaction of a GPU."""

_SIZE_CONTROL = b"VK_EXT_subgroup_size_control"
_MATRICES = b"VK_KHR_cooperative_matrix"
_BUDGET = b"VK_EXT_memory_budget"

_KINDS: dict[int, Literal["discrete", "integrated", "cpu"]] = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "cpu",
}

S = TypeVar("S", bound=Structure)


class Adapter:
    """A physical device that can run kernels. For any other, the constructor says what it lacks."""

    def __init__(self, instance: Instance, handle: int) -> None:
        self.instance = instance
        self.handle = handle
        self.properties = self._ask("vkGetPhysicalDeviceProperties", structs.VkPhysicalDeviceProperties())
        self.name: str = self.properties.deviceName.decode(errors="replace")
        self.kind = _KINDS.get(self.properties.deviceType, "integrated")
        if self.properties.apiVersion < vk.VK_API_VERSION_1_2:
            raise XpucError(f"{self.name} lacks Vulkan 1.2")
        self._has_1_3 = self.properties.apiVersion >= vk.VK_API_VERSION_1_3
        self.memory = self._ask(
            "vkGetPhysicalDeviceMemoryProperties", structs.VkPhysicalDeviceMemoryProperties()
        )
        self.queue_family, self.timestamp_bits = self._choose_queue_family()
        self.extensions = self._choose_extensions()
        self._choose_features()
        if not self._features_1_2.bufferDeviceAddress:
            raise XpucError(f"{self.name} lacks buffer device addresses")
        self.float_controls = self._ask_properties(structs.VkPhysicalDeviceFloatControlsProperties())
        self._driver = self._ask_properties(structs.VkPhysicalDeviceDriverProperties())
        self.is_faulty_lavapipe = lavapipe.is_faulty(self._driver.driverID, self.properties.driverVersion)
        self._subgroups = structs.VkPhysicalDeviceSubgroupSizeControlProperties()
        if self._size_control.computeFullSubgroups:
            self._ask_properties(self._subgroups)

    @property
    def can_require_subgroup_size(self) -> bool:
        stages = self._subgroups.requiredSubgroupSizeStages
        return bool(self._size_control.subgroupSizeControl and stages & vk.VK_SHADER_STAGE_COMPUTE_BIT)

    def describe(self, index: int) -> DeviceInfo:
        limits, driver = self.properties.limits, self._driver
        memory = self.memory.memoryHeaps[self._main_heap()].size
        return DeviceInfo(
            driver="vulkan",
            index=index,
            name=self.name,
            kind=self.kind,
            vendor_id=self.properties.vendorID,
            device_id=self.properties.deviceID,
            driver_version=(driver.driverInfo or driver.driverName).decode(errors="replace"),
            flavour="shader",
            features=self._scalar_types(),
            subgroup_sizes=self._subgroup_sizes(),
            matrix_shapes=self._matrix_shapes(),
            max_group_size=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
            local_memory=limits.maxComputeSharedMemorySize,
            # A block is longer than its contents by what it may take to align them.
            max_allocation=(min(memory, self._max_buffer_size()) // ALIGNMENT - 1) * ALIGNMENT,
            memory=memory,
            max_iterations=lavapipe.MOST_ITERATIONS if self.is_faulty_lavapipe else None,
        )

    def free_memory(self) -> int:
        heap = self._main_heap()
        if _BUDGET not in self.extensions:
            return int(self.memory.memoryHeaps[heap].size)
        budget = structs.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
        request = structs.VkPhysicalDeviceMemoryProperties2(pNext=structs.ref(budget))
        self._ask("vkGetPhysicalDeviceMemoryProperties2", request)
        return int(max(budget.heapBudget[heap] - budget.heapUsage[heap], 0))

    def _main_heap(self) -> int:
        heaps = self.memory.memoryHeaps[: self.memory.memoryHeapCount]
        local = (i for i, heap in enumerate(heaps) if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
        return max(local, key=lambda index: heaps[index].size)

    def _ask(self, function: str, answer: S) -> S:
        self.instance.api.call(function, self.handle, byref(answer))
        return answer

    def _ask_properties(self, answer: S) -> S:
        request = structs.VkPhysicalDeviceProperties2(pNext=structs.ref(answer))
        self._ask("vkGetPhysicalDeviceProperties2", request)
        return answer

    def _choose_queue_family(self) -> tuple[int, int]:
        """With the width of its timestamps. One without graphics is best: it does not hold up the display."""
        function = "vkGetPhysicalDeviceQueueFamilyProperties"
        families = self.instance.enumerate(function, structs.VkQueueFamilyProperties, self.handle)
        choices = [
            (family.queueFlags & vk.VK_QUEUE_GRAPHICS_BIT, index, family.timestampValidBits)
            for index, family in enumerate(families)
            if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT
        ]
        if not choices:
            raise XpucError(f"{self.name} has no compute queue")
        return min(choices)[1:]

    def _choose_extensions(self) -> list[bytes]:
        function = "vkEnumerateDeviceExtensionProperties"
        offered = self.instance.enumerate(function, structs.VkExtensionProperties, self.handle, None)
        wanted = [_MATRICES, _BUDGET] if self._has_1_3 else [_MATRICES, _BUDGET, _SIZE_CONTROL]
        return [extension.extensionName for extension in offered if extension.extensionName in wanted]

    def _choose_features(self) -> None:
        """Turn on what the structures name and the device has. Others, such as robust access, cost speed."""
        self._features_1_0 = structs.VkPhysicalDeviceFeatures2()
        self._features_1_1 = structs.VkPhysicalDeviceVulkan11Features()
        self._features_1_2 = structs.VkPhysicalDeviceVulkan12Features()
        self._size_control = structs.VkPhysicalDeviceSubgroupSizeControlFeatures()
        self._matrices = structs.VkPhysicalDeviceCooperativeMatrixFeaturesKHR()
        links: list[structs.Chained] = [self._features_1_1, self._features_1_2]
        if self._has_1_3 or _SIZE_CONTROL in self.extensions:
            links.append(self._size_control)
        if _MATRICES in self.extensions:
            links.append(self._matrices)
        self.features = structs.chain(self._features_1_0, *links)
        self._ask("vkGetPhysicalDeviceFeatures2", self._features_1_0)
        for features in (self._features_1_0.features, *links):
            structs.clear_unused(features)

    def _scalar_types(self) -> frozenset[Feature]:
        core = self._features_1_0.features
        stores_16_bits = self._features_1_1.storageBuffer16BitAccess
        offered: dict[Feature, int] = {
            "float16": self._features_1_2.shaderFloat16 and stores_16_bits,
            "float64": core.shaderFloat64,
            "int8": self._features_1_2.shaderInt8 and self._features_1_2.storageBuffer8BitAccess,
            "int16": core.shaderInt16 and stores_16_bits,
            "int64": core.shaderInt64,
        }
        return frozenset(feature for feature, present in offered.items() if present)

    def _subgroup_sizes(self) -> frozenset[int]:
        least, most = self._subgroups.minSubgroupSize, self._subgroups.maxSubgroupSize
        if least != most and not self.can_require_subgroup_size:
            return frozenset()
        return frozenset(1 << power for power in range(most.bit_length()) if 1 << power >= least)

    def _matrix_shapes(self) -> frozenset[MatrixShape]:
        if not (self._matrices.cooperativeMatrix and self._features_1_2.vulkanMemoryModel):
            return frozenset()
        function = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        return frozenset(
            (form.MSize, form.NSize, form.KSize)
            for form in self.instance.enumerate(
                function, structs.VkCooperativeMatrixPropertiesKHR, self.handle
            )
            if form.AType == form.BType == vk.VK_COMPONENT_TYPE_FLOAT16_KHR
            and form.CType == form.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            and form.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and not form.saturatingAccumulation
        )

    def _max_buffer_size(self) -> int:
        size: int = self._ask_properties(
            structs.VkPhysicalDeviceMaintenance3Properties()
        ).maxMemoryAllocationSize
        if self._has_1_3:
            size = min(
                size, self._ask_properties(structs.VkPhysicalDeviceMaintenance4Properties()).maxBufferSize
            )
        return size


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
