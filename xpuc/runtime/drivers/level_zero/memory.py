"""Device buffers, and the host memory that data passes through on its way to and from them."""

import threading
from collections import Counter
from functools import partial

import numpy as np

from xpuc.format.dtypes import HostBytes
from xpuc.runtime.drivers.level_zero import abi
from xpuc.runtime.drivers.level_zero.abi import Result
from xpuc.runtime.drivers.level_zero.context import Child, CommandList, Context
from xpuc.runtime.drivers.level_zero.discovery import Gpu
from xpuc.runtime.drivers.level_zero.loader import FREE_DEVICE_MEMORY, Loader, failure
from xpuc.runtime.drivers.native import Resource, check_allocation, check_fits, view_memory
from xpuc.runtime.drivers.protocol import BUFFER_ALIGNMENT, DeviceInfo
from xpuc.support.errors import XpucError

CHUNK_BYTES = 8 * 2**20

_allocated: Counter[DeviceInfo] = Counter()
"""The bytes in open buffers on each GPU, over all the models of this process."""

# Re-entrant, because the garbage collector may close a model at any point.
_accounting = threading.RLock()


class Staging(Child):
    """Host memory that the device can reach. A recorded copy needs an address that never changes."""

    def __init__(self, context: Context, nbytes: int, owner: Resource | None = None) -> None:
        super().__init__(context, owner)
        with self.closing_on_error():
            self.address = self.loader.create(
                "zeMemAllocHost", context.handle, abi.ze_host_mem_alloc_desc_t(), nbytes, BUFFER_ALIGNMENT
            )
        self.destroy_later("zeMemFree", context.handle, self.address)
        self.bytes: HostBytes = np.frombuffer(view_memory(self.address, nbytes), np.uint8)


class Transfers:
    """Copies outside any recording.

    They pass through one chunk of staging memory, so that the driver never has to pin the caller's pages,
    which may be a read-only mapping of a file.
    """

    def __init__(self, context: Context) -> None:
        self._staging = Staging(context, CHUNK_BYTES)
        self._list = CommandList(context)

    def write(self, address: int, data: HostBytes) -> None:
        for start in range(0, data.size, CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            self._staging.bytes[: chunk.size] = chunk
            self._copy(self._staging.address, address + start, chunk.size)

    def read(self, address: int, into: HostBytes) -> None:
        for start in range(0, into.size, CHUNK_BYTES):
            chunk = into[start : start + CHUNK_BYTES]
            # A simulated device copies nothing, and what the last transfer left could pass for a fault.
            self._staging.bytes[: chunk.size] = 0
            self._copy(address + start, self._staging.address, chunk.size)
            chunk[:] = self._staging.bytes[: chunk.size]

    def _copy(self, source: int, destination: int, nbytes: int) -> None:
        self._list.reset()
        self._list.copy(source=source, destination=destination, nbytes=nbytes)
        self._list.seal()
        self._list.execute()


class LevelZeroBuffer(Child):
    def __init__(self, context: Context, transfers: Transfers, nbytes: int) -> None:
        check_allocation(nbytes, context.gpu.info)
        super().__init__(context)
        self.nbytes = nbytes
        self._transfers = transfers
        with self.closing_on_error():
            _reserve(context.gpu.info, nbytes)
            self.on_close(partial(_give_back, context.gpu.info, nbytes))
            # Level Zero has no empty allocation.
            self.address = self._allocate(max(nbytes, 1))

    def write(self, data: HostBytes) -> None:
        self._check_transfer(data)
        self._transfers.write(self.address, data)

    def read(self, into: HostBytes) -> None:
        self._check_transfer(into)
        self._transfers.read(self.address, into)

    def _check_transfer(self, host: HostBytes) -> None:
        self.check_open()
        self.context.drain()
        self.context.check_open()
        check_fits(host.nbytes, self.nbytes)

    def _allocate(self, nbytes: int) -> int:
        context, device = self.context.handle, self.context.gpu.handle
        description = abi.ze_device_mem_alloc_desc_t()
        address = self.loader.create(
            "zeMemAllocDevice", context, description, nbytes, BUFFER_ALIGNMENT, device
        )
        self.destroy_later("zeMemFree", context, address)
        # A submission makes its buffers resident anyway. Asking now shows a shortage while the model loads,
        # and any other refusal (a simulated device gives one) does no harm.
        result = self.loader.attempt("zeContextMakeMemoryResident", context, device, address, nbytes)
        if result in (Result.ERROR_OUT_OF_DEVICE_MEMORY, Result.ERROR_OUT_OF_HOST_MEMORY):
            raise failure("zeContextMakeMemoryResident", result)
        return address


def free_memory(loader: Loader, gpu: Gpu) -> int:
    """An older driver leaves its answer at 0, and then only this process's models count."""
    usable = abi.ze_device_usablemem_size_ext_properties_t()
    loader.query("zeDeviceGetProperties", gpu.handle, abi.ze_device_properties_t, usable)
    unreserved = gpu.info.memory - _allocated[gpu.info]
    return min(usable.currUsableMemSize or unreserved, unreserved)


def _reserve(info: DeviceInfo, nbytes: int) -> None:
    """Intel's driver grants more than the GPU has, and fails only when the memory is used."""
    with _accounting:
        needed = _allocated[info] + nbytes
        if needed > info.memory:
            raise XpucError(
                f"the GPU is out of memory: {needed:,} bytes are needed, and {info.name} has {info.memory:,}",
                FREE_DEVICE_MEMORY,
            )
        _allocated[info] += nbytes


def _give_back(info: DeviceInfo, nbytes: int) -> None:
    with _accounting:
        _allocated[info] -= nbytes
