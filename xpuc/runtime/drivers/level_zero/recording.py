"""Commands recorded once into a command list, and replayed as one submission."""

from collections.abc import Iterator, Sequence
from ctypes import c_void_p
from itertools import repeat
from typing import TypeVar

from xpuc.format.dtypes import HostBytes
from xpuc.runtime.drivers.level_zero import abi
from xpuc.runtime.drivers.level_zero.context import Child, CommandList, Context
from xpuc.runtime.drivers.level_zero.kernel import LevelZeroKernel
from xpuc.runtime.drivers.level_zero.memory import LevelZeroBuffer, Staging
from xpuc.runtime.drivers.native import check_fits, check_transfers, copy_bytes, spans_of
from xpuc.runtime.drivers.protocol import Barrier, Command, Copy, DeviceBuffer, Dispatch, Download, Upload
from xpuc.support.errors import XpucError

T = TypeVar("T", bound=Child)


class LevelZeroRecording(Child):
    def __init__(self, context: Context, commands: Sequence[Command]) -> None:
        super().__init__(context)
        self._uploads: list[Staging] = []
        self._downloads: list[Staging] = []
        with self.closing_on_error():
            self._signals = self._create_events(commands)
            self._list = CommandList(context, self)
            for command in commands:
                self._append(command)
            self._list.seal()
        self._upload_sizes = [staging.bytes.nbytes for staging in self._uploads]
        self._download_sizes = [staging.bytes.nbytes for staging in self._downloads]

    def run(self, uploads: Sequence[HostBytes], downloads: Sequence[HostBytes]) -> None:
        self.check_open()
        check_transfers(uploads, self._upload_sizes)
        check_transfers(downloads, self._download_sizes)
        self.context.drain()
        for staging, data in zip(self._uploads, uploads, strict=True):
            copy_bytes(staging.bytes, data)
        self._list.execute()
        for staging, into in zip(self._downloads, downloads, strict=True):
            copy_bytes(into, staging.bytes)

    def _create_events(self, commands: Sequence[Command]) -> Iterator[int | None]:
        """What each dispatch in turn signals."""
        return repeat(None)

    def _append(self, command: Command) -> None:
        match command:
            case Dispatch():
                self._launch(command)
            case Upload(buffer, nbytes):
                address = self._address(buffer, nbytes)
                self._list.copy(source=self._stage(self._uploads, nbytes), destination=address, nbytes=nbytes)
            case Download(buffer, nbytes):
                address = self._address(buffer, nbytes)
                self._list.copy(
                    source=address, destination=self._stage(self._downloads, nbytes), nbytes=nbytes
                )
            case Copy(source, destination, nbytes):
                self._list.copy(
                    source=self._address(source, nbytes),
                    destination=self._address(destination, nbytes),
                    nbytes=nbytes,
                )
            case Barrier():
                self._list.barrier()

    def _launch(self, dispatch: Dispatch) -> None:
        kernel = self._use(LevelZeroKernel, dispatch.kernel)
        limits = self.context.gpu.max_groups
        if any(count > limit for count, limit in zip(dispatch.groups, limits, strict=True)):
            raise XpucError(
                f"the kernel {kernel.name} needs {dispatch.groups} work-groups and the limit is {limits}",
                "use smaller inputs",
            )
        addresses = [self._use(LevelZeroBuffer, buffer).address for buffer in dispatch.buffers]
        kernel.set_arguments(addresses, dispatch.scalars)
        self._list.launch(kernel.handle, dispatch.groups, next(self._signals))

    def _stage(self, stagings: list[Staging], nbytes: int) -> int:
        stagings.append(Staging(self.context, nbytes, self))
        # As in `Transfers.read`, a download that the device skips gives zeros.
        stagings[-1].bytes[:] = 0
        return stagings[-1].address

    def _address(self, buffer: DeviceBuffer, nbytes: int) -> int:
        own = self._use(LevelZeroBuffer, buffer)
        check_fits(nbytes, own.nbytes)
        return own.address

    def _use(self, kind: type[T], value: object) -> T:
        operand = self.use(kind, value)
        if operand.context is not self.context:
            raise XpucError(f"this {kind.__name__} belongs to another device")
        return operand


class LevelZeroTimedRecording(LevelZeroRecording):
    def run(self, uploads: Sequence[HostBytes], downloads: Sequence[HostBytes]) -> None:
        self.check_open()
        self.context.drain()
        for event in self._events:
            self.loader.call("zeEventHostReset", event)
        super().run(uploads, downloads)

    def spans(self) -> list[tuple[float, float]]:
        self.check_open()
        ticks = []
        for event in self._events:
            stamps = abi.ze_kernel_timestamp_result_t()
            self.loader.call("zeEventQueryKernelTimestamp", event, stamps)
            # The other clock stands still while another context runs.
            wall_clock = getattr(stamps, "global")
            ticks += [wall_clock.kernelStart, wall_clock.kernelEnd]
        # Under this structure's original tag the resolution is in whole nanoseconds. Under the later one it
        # is in ticks a second, which is exact.
        timer = abi.ze_device_properties_t()
        timer.stype = abi.ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2
        self.loader.call("zeDeviceGetProperties", self.context.gpu.handle, timer)
        return spans_of(ticks, timer.kernelTimestampValidBits, 1e9 / timer.timerResolution)

    def _create_events(self, commands: Sequence[Command]) -> Iterator[int | None]:
        count = sum(isinstance(command, Dispatch) for command in commands)
        flags = abi.ZE_EVENT_POOL_FLAG_HOST_VISIBLE | abi.ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP
        description = abi.ze_event_pool_desc_t(flags=flags, count=count)
        pool = self.create(
            "zeEventPool", self.context.handle, description, 1, c_void_p(self.context.gpu.handle)
        )
        self._events = [self.create("zeEvent", pool, abi.ze_event_desc_t(index=n)) for n in range(count)]
        return iter(self._events)
