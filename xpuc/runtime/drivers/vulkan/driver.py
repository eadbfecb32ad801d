"""The driver and its open devices: their buffers, kernels and recordings."""

import functools
import operator
import struct
from collections.abc import Iterator, Sequence
from ctypes import byref, c_uint64, c_void_p, sizeof
from functools import partial
from itertools import groupby

import numpy as np

from xpuc.format.dtypes import HostBytes
from xpuc.format.spirv import PUSH_CONSTANT_BYTES
from xpuc.runtime.drivers.native import (
    Resource,
    build_all,
    check_allocation,
    check_fits,
    check_transfers,
    spans_of,
)
from xpuc.runtime.drivers.protocol import (
    Barrier,
    Command,
    Copy,
    DeviceBuffer,
    DeviceInfo,
    DeviceKernel,
    Dispatch,
    Download,
    KernelSource,
    Loan,
    Recording,
    TimedRecording,
    TimingDevice,
    Upload,
)
from xpuc.runtime.drivers.vulkan import api as vk
from xpuc.runtime.drivers.vulkan import structs
from xpuc.runtime.drivers.vulkan.context import INSTALL_HINT, Adapter, Context, Instance
from xpuc.runtime.drivers.vulkan.memory import Pool, Span, Staging
from xpuc.runtime.drivers.vulkan.pipeline import create_pipeline
from xpuc.runtime.drivers.vulkan.queue import COMPUTE, HOST, TRANSFER, CommandBuffer, Queue, Transfers
from xpuc.support.errors import XpucError


class VulkanDevice(Resource):
    def __init__(self, adapter: Adapter, info: DeviceInfo) -> None:
        super().__init__(adapter.instance)
        self.info = info
        with self.closing_on_error():
            self.context = Context(adapter)
            self.on_close(self.context.close)
            self.queue = Queue(self.context)
            self.on_close(self.queue.drain)
            self.memory = Pool(self.context, on_host=False)
            self.host_memory = Pool(self.context, on_host=True)
            self.transfers = Transfers(self.queue, self.host_memory)
            self.layout = self._create_layout()

    def allocate(self, nbytes: int) -> DeviceBuffer:
        check_allocation(nbytes, self.info)
        return VulkanBuffer(self, nbytes)

    def build(self, sources: Sequence[KernelSource]) -> list[DeviceKernel]:
        self.check_open()
        return list(build_all(partial(VulkanKernel, self), sources, self.info))

    def record(self, commands: Sequence[Command]) -> Recording:
        return VulkanRecording(self, commands)

    def record_timed(self, commands: Sequence[Command]) -> TimedRecording:
        if not self.context.adapter.timestamp_bits:
            raise XpucError(f"{self.info.name} has no timestamps in Vulkan", "choose another device")
        return VulkanTimedRecording(self, commands)

    def _create_layout(self) -> c_void_p:
        constants = structs.VkPushConstantRange(vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_CONSTANT_BYTES)
        request = structs.VkPipelineLayoutCreateInfo(
            pushConstantRangeCount=1, pPushConstantRanges=structs.ref(constants)
        )
        return self.context.create(self.context, "vkCreatePipelineLayout", byref(request))


class VulkanBuffer(Resource):
    def __init__(self, device: VulkanDevice, nbytes: int) -> None:
        super().__init__(device)
        self._transfers = device.transfers
        with self.closing_on_error():
            self.span = device.memory.allocate(nbytes)
        self.on_close(partial(device.memory.free, self.span))
        self.on_close(partial(device.transfers.forget, self.span))

    def write(self, data: HostBytes) -> None:
        self.check_open()
        check_fits(data.nbytes, self.span.nbytes)
        self._transfers.write(self.span, data)

    def read(self, into: HostBytes) -> None:
        self.check_open()
        check_fits(into.nbytes, self.span.nbytes)
        self._transfers.read(self.span, into)


class VulkanKernel(Resource):
    def __init__(self, device: VulkanDevice, source: KernelSource) -> None:
        super().__init__(device)
        with self.closing_on_error():
            self.pipeline = create_pipeline(device.context, device.info, device.layout, source, owner=self)
        self.on_close(device.queue.drain)


class VulkanRecording(Resource):
    """One command buffer, with staging memory of its own for each upload and download."""

    def __init__(self, device: VulkanDevice, commands: Sequence[Command]) -> None:
        super().__init__(device)
        self._device = device
        self._uploads: list[Staging] = []
        self._downloads: list[Staging] = []
        self._bound: VulkanKernel | None = None
        self._most_groups = tuple(device.context.adapter.properties.limits.maxComputeWorkGroupCount)
        with self.closing_on_error():
            self._commands = CommandBuffer(device.queue, owner=self)
            self._record(commands)
        self._upload_sizes = [staged.span.nbytes for staged in self._uploads]
        self._download_sizes = [staged.span.nbytes for staged in self._downloads]
        self.on_close(device.queue.drain)

    def run(self, uploads: Sequence[HostBytes], downloads: Sequence[HostBytes]) -> None:
        self.check_open()
        check_transfers(uploads, self._upload_sizes)
        check_transfers(downloads, self._download_sizes)
        self._device.transfers.finish()
        for staged, data in zip(self._uploads, uploads, strict=True):
            staged.write(data)
        self._commands.execute()
        for staged, into in zip(self._downloads, downloads, strict=True):
            staged.read(into)

    def _record(self, commands: Sequence[Command]) -> None:
        """A barrier names only the stages on its two sides: barriers chain, which orders the rest."""
        self._begin(commands)
        before: set[int] = set()
        for step in _split_at_barriers(commands):
            stages = {COMPUTE if isinstance(command, Dispatch) else TRANSFER for command in step}
            if before:
                self._commands.barrier(before, stages)
            for command in step:
                self._add(command)
            before = stages
        if self._downloads:
            self._commands.barrier({TRANSFER}, {HOST})
        self._commands.end()

    def _begin(self, commands: Sequence[Command]) -> None:
        self._commands.begin()

    def _add(self, command: Command) -> None:
        if isinstance(command, Dispatch):
            self._add_dispatch(command)
        elif isinstance(command, Upload):
            destination = self._use(command.buffer, command.nbytes)
            self._commands.copy(self._stage(command.nbytes, self._uploads), destination, command.nbytes)
        elif isinstance(command, Download):
            source = self._use(command.buffer, command.nbytes)
            self._commands.copy(source, self._stage(command.nbytes, self._downloads), command.nbytes)
        elif isinstance(command, Copy):
            source = self._use(command.source, command.nbytes)
            self._commands.copy(source, self._use(command.destination, command.nbytes), command.nbytes)

    def _add_dispatch(self, dispatch: Dispatch) -> None:
        self._check_grid(dispatch.groups)
        kernel = self.use(VulkanKernel, dispatch.kernel)
        if kernel is not self._bound:
            self._commands.add("vkCmdBindPipeline", vk.VK_PIPELINE_BIND_POINT_COMPUTE, kernel.pipeline)
            self._bound = kernel
        if block := self._pack_arguments(dispatch):
            stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
            self._commands.add("vkCmdPushConstants", self._device.layout, stage, 0, len(block), block)
        self._commands.add("vkCmdDispatch", *dispatch.groups)

    def _pack_arguments(self, dispatch: Dispatch) -> bytes:
        addresses = [self.use(VulkanBuffer, buffer).span.address for buffer in dispatch.buffers]
        block = struct.pack(f"={len(addresses)}Q{len(dispatch.scalars)}i", *addresses, *dispatch.scalars)
        if len(block) <= PUSH_CONSTANT_BYTES:
            return block
        table = VulkanBuffer(self._device, len(block))
        self.on_close(table.close)
        table.write(np.frombuffer(block, np.uint8))
        return struct.pack("=Q", table.span.address)

    def _check_grid(self, groups: tuple[int, int, int]) -> None:
        if any(map(operator.gt, groups, limits := self._most_groups)):
            raise XpucError(
                f"a kernel needs {groups} work-groups, and {self._device.info.name} allows {limits}",
                "use a smaller batch or another device",
            )

    def _stage(self, nbytes: int, stagings: list[Staging]) -> Span:
        span = self._device.host_memory.allocate(nbytes)
        self.on_close(partial(self._device.host_memory.free, span))
        stagings.append(Staging(span))
        return span

    def _use(self, value: DeviceBuffer | Loan, nbytes: int = 0) -> Span:
        buffer = self.use(VulkanBuffer, value)
        check_fits(nbytes, buffer.span.nbytes)
        return buffer.span


class VulkanTimedRecording(VulkanRecording):
    """Starts are stamped at the bottom of the pipe too: its top does not wait for a barrier among kernels."""

    def spans(self) -> list[tuple[float, float]]:
        self.check_open()
        context, ticks = self._device.context, (c_uint64 * self._stamps)()
        place = (sizeof(ticks), ticks, sizeof(c_uint64))
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        context.call("vkGetQueryPoolResults", self._pool, 0, len(ticks), *place, flags)
        adapter = context.adapter
        return spans_of(list(ticks), adapter.timestamp_bits, adapter.properties.limits.timestampPeriod)

    def _begin(self, commands: Sequence[Command]) -> None:
        count = 2 * sum(isinstance(command, Dispatch) for command in commands)
        request = structs.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        self._pool = self._device.context.create(self, "vkCreateQueryPool", byref(request))
        self._stamps = 0
        super()._begin(commands)
        self._commands.add("vkCmdResetQueryPool", self._pool, 0, count)

    def _add_dispatch(self, dispatch: Dispatch) -> None:
        self._stamp()
        super()._add_dispatch(dispatch)
        self._stamp()

    def _stamp(self) -> None:
        stage = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        self._commands.add("vkCmdWriteTimestamp", stage, self._pool, self._stamps)
        self._stamps += 1


def _split_at_barriers(commands: Sequence[Command]) -> Iterator[list[Command]]:
    for is_barrier, step in groupby(commands, lambda command: isinstance(command, Barrier)):
        if not is_barrier:
            yield list(step)


_ORDER = ("discrete", "integrated", "cpu")


class VulkanDriver:
    """Discrete GPUs come first and software devices last."""

    def devices(self) -> list[DeviceInfo]:
        return [adapter.describe(index) for index, adapter in enumerate(_find_adapters())]

    def open(self, info: DeviceInfo) -> TimingDevice:
        return VulkanDevice(_adapter_of(info), info)

    def free_memory(self, info: DeviceInfo) -> int:
        return _adapter_of(info).free_memory()


def _adapter_of(info: DeviceInfo) -> Adapter:
    for index, adapter in enumerate(_find_adapters()):
        if adapter.describe(index) == info:
            return adapter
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
