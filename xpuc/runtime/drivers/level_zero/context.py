"""A context on one GPU, with its queue: what buffers, kernels and command lists are made in."""

from ctypes import c_void_p
from functools import partial
from typing import Any

from xpuc.runtime.drivers.level_zero import abi
from xpuc.runtime.drivers.level_zero.discovery import Gpu
from xpuc.runtime.drivers.level_zero.loader import DEVICE_LOST, Loader, failure
from xpuc.runtime.drivers.native import Resource
from xpuc.runtime.drivers.protocol import PartlyRun
from xpuc.support import interrupts
from xpuc.support.errors import XpucError

_FOREVER = 2**64 - 1
# Python handles Ctrl-C only between native calls, so a wait must be short. But Intel's driver looks for a
# hung GPU only once one call has waited 500 ms (`Fence::hostSynchronize`), and until then says "not ready".
_WAIT_NANOSECONDS = 550_000_000
_NO_EVENTS = (None, 0, None)


class Holder(Resource):
    """A resource made of Level Zero objects, which it destroys in the reverse order of their making."""

    def __init__(self, loader: Loader, owner: Resource | None) -> None:
        super().__init__(owner)
        self.loader = loader

    def destroy_later(self, function: str, *arguments: Any) -> None:
        # The result is dropped: closing must go through on a lost device too.
        self.on_close(partial(self.loader.attempt, function, *arguments))

    def create(self, kind: str, *arguments: Any) -> int:
        """An object of a `kind` such as "zeFence", which lives as long as this resource."""
        handle = self.loader.create(f"{kind}Create", *arguments)
        self.destroy_later(f"{kind}Destroy", handle)
        return handle


class Context(Holder):
    def __init__(self, loader: Loader, gpu: Gpu) -> None:
        super().__init__(loader, None)
        self.gpu = gpu
        self._lost: tuple[str, int] | None = None
        self._busy = False
        queue = abi.ze_command_queue_desc_t(
            ordinal=gpu.queue_group, mode=abi.ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS
        )
        with self.closing_on_error():
            self.handle = self.create("zeContext", gpu.driver, abi.ze_context_desc_t())
            self._queue = self.create("zeCommandQueue", self.handle, gpu.handle, queue)
            self._fence = self.create("zeFence", self._queue, abi.ze_fence_desc_t())

    def check_open(self) -> None:
        if self.closed:
            raise XpucError("this device is closed")
        super().check_open()
        if self._lost:
            raise failure(*self._lost)

    def execute(self, command_list: int) -> None:
        """Submit a closed list and wait.

        Of the ways to wait, a fence is the one that the specification says leaves host memory coherent.
        """
        self.drain()
        self.check_open()
        self._check("zeFenceReset", self.loader.attempt("zeFenceReset", self._fence))
        self._busy = True
        submit = "zeCommandQueueExecuteCommandLists"
        self._check(submit, self.loader.attempt(submit, self._queue, 1, c_void_p(command_list), self._fence))
        wait = "zeFenceHostSynchronize"
        result = self._wait(wait, self._fence, _WAIT_NANOSECONDS)
        if result and result not in DEVICE_LOST:
            error = failure(wait, result)
            raise PartlyRun(error.message, error.hint)
        self._check(wait, result)
        self._busy = False

    def drain(self, *, interruptible: bool = True) -> None:
        """Wait for a submission that an exception cut short. Call it before touching what one may use.

        It never fails, so that a lost device can be closed; the next submission reports the loss.
        """
        if self._busy:
            wait = "zeCommandQueueSynchronize"
            result = self._wait(wait, self._queue, _WAIT_NANOSECONDS if interruptible else _FOREVER)
            if result in DEVICE_LOST:
                self._lost = self._lost or (wait, result)
            self._busy = False

    def _wait(self, function: str, handle: int, nanoseconds: int) -> int:
        while (result := self.loader.attempt(function, handle, nanoseconds)) == abi.Result.NOT_READY:
            interrupts.allow()
        return result

    def _check(self, function: str, result: int) -> None:
        if result:
            if result in DEVICE_LOST:
                self._lost, self._busy = (function, result), False
            raise failure(function, result)


class Child(Holder):
    """A resource that is made in a context, and closed with it or with a nearer `owner`."""

    def __init__(self, context: Context, owner: Resource | None = None) -> None:
        super().__init__(context.loader, owner or context)
        self.context = context

    def _release(self) -> None:
        self.context.drain(interruptible=False)
        super()._release()


class CommandList(Child):
    def __init__(self, context: Context, owner: Resource | None = None) -> None:
        super().__init__(context, owner)
        description = abi.ze_command_list_desc_t(commandQueueGroupOrdinal=context.gpu.queue_group)
        with self.closing_on_error():
            self._handle = self.create("zeCommandList", context.handle, context.gpu.handle, description)

    def copy(self, *, source: int, destination: int, nbytes: int) -> None:
        self.loader.call(
            "zeCommandListAppendMemoryCopy", self._handle, destination, source, nbytes, *_NO_EVENTS
        )

    def launch(self, kernel: int, groups: tuple[int, int, int], signal: int | None = None) -> None:
        """The list takes a copy of the arguments and the group size that the kernel has now."""
        count = abi.ze_group_count_t(*groups)
        self.loader.call("zeCommandListAppendLaunchKernel", self._handle, kernel, count, signal, 0, None)

    def barrier(self) -> None:
        self.loader.call("zeCommandListAppendBarrier", self._handle, *_NO_EVENTS)

    def seal(self) -> None:
        self.loader.call("zeCommandListClose", self._handle)

    def execute(self) -> None:
        self.context.execute(self._handle)

    def reset(self) -> None:
        self.loader.call("zeCommandListReset", self._handle)
