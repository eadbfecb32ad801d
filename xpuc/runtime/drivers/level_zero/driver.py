"""The driver and its open devices."""

from collections.abc import Sequence

from xpuc.runtime.drivers.level_zero.context import Context
from xpuc.runtime.drivers.level_zero.discovery import Gpu, usable_gpus
from xpuc.runtime.drivers.level_zero.kernel import build_kernels
from xpuc.runtime.drivers.level_zero.loader import Loader
from xpuc.runtime.drivers.level_zero.memory import LevelZeroBuffer, Transfers, free_memory
from xpuc.runtime.drivers.level_zero.recording import LevelZeroRecording, LevelZeroTimedRecording
from xpuc.runtime.drivers.protocol import (
    Command,
    DeviceBuffer,
    DeviceInfo,
    DeviceKernel,
    KernelSource,
    Recording,
    TimedRecording,
    TimingDevice,
)
from xpuc.support.errors import XpucError


class LevelZeroDriver:
    def devices(self) -> list[DeviceInfo]:
        return [gpu.info for gpu in usable_gpus(Loader())]

    def open(self, info: DeviceInfo) -> TimingDevice:
        loader = Loader()
        return LevelZeroDevice(loader, _find(loader, info))

    def free_memory(self, info: DeviceInfo) -> int:
        loader = Loader()
        return free_memory(loader, _find(loader, info))


def _find(loader: Loader, info: DeviceInfo) -> Gpu:
    for gpu in usable_gpus(loader):
        if (gpu.info.driver, gpu.info.index) == (info.driver, info.index):
            return gpu
    raise XpucError(f"Level Zero has no device {info.driver}:{info.index}", "`xpuc devices` lists them")


class LevelZeroDevice:
    def __init__(self, loader: Loader, gpu: Gpu) -> None:
        self._context = Context(loader, gpu)
        with self._context.closing_on_error():
            self._transfers = Transfers(self._context)

    @property
    def info(self) -> DeviceInfo:
        return self._context.gpu.info

    def allocate(self, nbytes: int) -> DeviceBuffer:
        return LevelZeroBuffer(self._context, self._transfers, nbytes)

    def build(self, sources: Sequence[KernelSource]) -> list[DeviceKernel]:
        self._context.check_open()
        return list(build_kernels(self._context, sources))

    def record(self, commands: Sequence[Command]) -> Recording:
        return LevelZeroRecording(self._context, commands)

    def record_timed(self, commands: Sequence[Command]) -> TimedRecording:
        return LevelZeroTimedRecording(self._context, commands)

    def close(self) -> None:
        self._context.close()
