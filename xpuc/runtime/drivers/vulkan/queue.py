"""Command buffers and their submission.

Every submission is waited for. Its fence makes its writes available and the next submission makes them
visible, so a command buffer needs no barrier at its start.
"""

import time
from ctypes import byref, c_void_p
from functools import partial

from xpuc.format.dtypes import HostBytes
from xpuc.runtime.drivers.native import Resource
from xpuc.runtime.drivers.vulkan import api as vk
from xpuc.runtime.drivers.vulkan import structs
from xpuc.runtime.drivers.vulkan.context import Context
from xpuc.runtime.drivers.vulkan.memory import Pool, Span, Staging, align
from xpuc.support import interrupts

COMPUTE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
TRANSFER = vk.VK_PIPELINE_STAGE_TRANSFER_BIT
HOST = vk.VK_PIPELINE_STAGE_HOST_BIT

_WRITES = {COMPUTE: vk.VK_ACCESS_SHADER_WRITE_BIT, TRANSFER: vk.VK_ACCESS_TRANSFER_WRITE_BIT}
_ACCESSES = {
    COMPUTE: vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT,
    TRANSFER: vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT,
    HOST: vk.VK_ACCESS_HOST_READ_BIT,
}

# Waking a sleeping thread is a noticeable part of a short call, so the host polls for this long first.
_POLL_SECONDS = 0.005
# Python handles Ctrl-C only between native calls.
_SLEEP_NANOSECONDS = 100_000_000


class Queue(Resource):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.context = context
        family = context.adapter.queue_family
        self._handle = c_void_p()
        context.call("vkGetDeviceQueue", family, 0, byref(self._handle))
        flags = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        request = structs.VkCommandPoolCreateInfo(flags=flags, queueFamilyIndex=family)
        self.pool = context.create(self, "vkCreateCommandPool", byref(request))
        self._fence = context.create(self, "vkCreateFence", byref(structs.VkFenceCreateInfo()))
        self._busy = False
        self._lost_in = ""
        # A software device needs the core that polling would take.
        self._poll_seconds = 0.0 if context.adapter.kind == "cpu" else _POLL_SECONDS
        api, device, fences = context.api, context.handle, byref(self._fence)
        self._submit = partial(api["vkQueueSubmit"], self._handle, 1)
        self._poll = partial(api["vkGetFenceStatus"], device, self._fence)
        self._sleep = partial(api["vkWaitForFences"], device, 1, fences, True, _SLEEP_NANOSECONDS)
        self._reset = partial(api["vkResetFences"], device, 1, fences)

    def execute(self, submission: c_void_p) -> None:
        if self._lost_in:
            vk.check(vk.Result.VK_ERROR_DEVICE_LOST, self._lost_in)
        self._busy = True
        if result := self._submit(submission, self._fence):
            self._check(result, "vkQueueSubmit")
        deadline = time.perf_counter() + self._poll_seconds
        result = self._poll()
        while result > 0 and time.perf_counter() < deadline:
            result = self._poll()
        while result > 0:
            interrupts.allow()
            result = self._sleep()
        if result:
            self._check(result, "vkWaitForFences")
        if result := self._reset():
            self._check(result, "vkResetFences")
        self._busy = False

    def _check(self, result: int, function: str) -> None:
        """A lost device may go on answering with success, while its memory holds anything."""
        if result == vk.Result.VK_ERROR_DEVICE_LOST:
            self._lost_in = function
        vk.check(result, function)

    def drain(self) -> None:
        """Wait for a submission that an exception cut short. Call it before touching what one may use.

        It never fails, so that a lost device can be closed; the next submission reports the loss.
        """
        if self._busy:
            if self.context.api["vkQueueWaitIdle"](self._handle) == vk.Result.VK_ERROR_DEVICE_LOST:
                self._lost_in = self._lost_in or "vkQueueWaitIdle"
            self._reset()
            self._busy = False


class CommandBuffer:
    def __init__(self, queue: Queue, owner: Resource) -> None:
        context = queue.context
        self._queue = queue
        self._api = context.api
        self._handle = c_void_p()
        request = structs.VkCommandBufferAllocateInfo(commandPool=queue.pool, commandBufferCount=1)
        context.call("vkAllocateCommandBuffers", byref(request), byref(self._handle))
        owner.on_close(partial(context.call, "vkFreeCommandBuffers", queue.pool, 1, byref(self._handle)))
        submission = structs.VkSubmitInfo(commandBufferCount=1, pCommandBuffers=structs.ref(self._handle))
        self._submission = structs.ref(submission)

    def begin(self) -> None:
        # Beginning resets too, but not from the state in which an exception leaves a command buffer.
        self.add("vkResetCommandBuffer", 0)
        self.add("vkBeginCommandBuffer", byref(structs.VkCommandBufferBeginInfo()))

    def end(self) -> None:
        self.add("vkEndCommandBuffer")

    def add(self, function: str, *arguments: object) -> None:
        self._api.call(function, self._handle, *arguments)

    def copy(self, source: Span, destination: Span, nbytes: int) -> None:
        region = structs.VkBufferCopy(source.offset, destination.offset, nbytes)
        self.add("vkCmdCopyBuffer", source.block.buffer, destination.block.buffer, 1, byref(region))

    def barrier(self, before: set[int], after: set[int]) -> None:
        """The stages `after` wait for the stages `before`, and see their writes."""
        barrier = structs.VkMemoryBarrier(
            srcAccessMask=sum(_WRITES[stage] for stage in before),
            dstAccessMask=sum(_ACCESSES[stage] for stage in after),
        )
        self.add("vkCmdPipelineBarrier", sum(before), sum(after), 0, 1, byref(barrier), 0, None, 0, None)

    def execute(self) -> None:
        self._queue.execute(self._submission)


# Reads and writes outside a recording, through one staging area.

_STAGING_BYTES = 8 * 2**20


class Transfers:
    """Writes gather in the staging area until it is full or the device is next used.

    So a model's thousand small weights take a few submissions, not a thousand.
    """

    def __init__(self, queue: Queue, host_memory: Pool) -> None:
        self._queue = queue
        self._commands = CommandBuffer(queue, owner=queue)
        self._staging = host_memory.allocate(_STAGING_BYTES)
        self._used = 0
        # For each destination's address, the staged bytes and the destination. A later write to the same
        # address would need a barrier, so it starts a new batch.
        self._pending: dict[int, tuple[Span, Span]] = {}

    def write(self, destination: Span, data: HostBytes) -> None:
        for start in range(0, data.nbytes, _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            target = destination.part(start, piece.nbytes)
            if self._used + piece.nbytes > _STAGING_BYTES or target.address in self._pending:
                self.finish()
            self._queue.drain()
            staged = self._staging.part(self._used, piece.nbytes)
            Staging(staged).write(piece)
            self._used += align(piece.nbytes)
            self._pending[target.address] = (staged, target)

    def read(self, source: Span, into: HostBytes) -> None:
        self.finish()
        for start in range(0, into.nbytes, _STAGING_BYTES):
            piece = into[start : start + _STAGING_BYTES]
            self._commands.begin()
            self._commands.copy(source.part(start, piece.nbytes), self._staging, piece.nbytes)
            self._commands.barrier({TRANSFER}, {HOST})
            self._commands.end()
            self._commands.execute()
            Staging(self._staging.part(0, piece.nbytes)).read(piece)

    def finish(self) -> None:
        """Leave the device idle, with every write done."""
        self._queue.drain()
        if self._pending:
            self._commands.begin()
            for staged, target in self._pending.values():
                self._commands.copy(staged, target, staged.nbytes)
            self._commands.end()
            self._commands.execute()
            self._pending.clear()
        self._used = 0

    def forget(self, span: Span) -> None:
        """Drop the writes to a span that is about to be freed."""
        self._queue.drain()
        for start in range(0, span.nbytes, _STAGING_BYTES):
            self._pending.pop(span.address + start, None)
        if not self._pending:
            self._used = 0
