"""Several models on one open device. They take turns, and each releases what it made there."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from xpuc.runtime.drivers.native import check_opened_here
from xpuc.runtime.drivers.protocol import (
    Command,
    Device,
    DeviceBuffer,
    DeviceInfo,
    DeviceKernel,
    KernelSource,
    Recording,
)
from xpuc.support import interrupts
from xpuc.support.errors import HostMemoryError, XpucError

_Made = TypeVar("_Made", bound=DeviceBuffer | DeviceKernel | Recording)
_Result = TypeVar("_Result")


class SharedDevice:
    """An open device, and the lock by which models take turns on it. It closes with its last lease."""

    def __init__(self, device: Device) -> None:
        self.device, self.is_open = device, True
        self.leases: set[Lease] = set()
        # Re-entrant, so that a signal handler or a finalizer that strikes during a turn does not hang.
        self._lock = threading.RLock()
        self._in_turn = False
        self._pid = os.getpid()
        self._abandoned: deque[Lease] = deque()

    def take_turn(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Call `work` with the device to itself.

        It is no context manager, because Ctrl-C can strike in one after it has taken the lock.
        """
        if self._in_turn:
            # The thread that has the lock may be in the parent of a fork.
            check_opened_here(self._pid)
        try:
            with self._lock:
                if self._in_turn:
                    raise XpucError(
                        "the model is used from a signal handler or a finalizer, during another use of it",
                        "set a flag there, and act on it once the call has returned",
                    )
                try:
                    self._in_turn = True
                    return work(*arguments)
                finally:
                    self._in_turn = False
        except MemoryError as error:
            raise HostMemoryError.of(error) from error
        finally:
            if self._abandoned:
                self._close_abandoned()

    def abandon(self, lease: "Lease") -> None:
        """Close it now, or when the present turn ends: the garbage collector can strike during one."""
        self._abandoned.append(lease)
        self._close_abandoned()

    def _close_abandoned(self) -> None:
        with interrupts.held():
            while self._abandoned and not self._in_turn and self._lock.acquire(blocking=False):
                self._in_turn = True
                try:
                    while self._abandoned:
                        self._abandoned.pop().close()
                finally:
                    self._in_turn = False
                    self._lock.release()


class Lease:
    """One model's view of a shared device, which owns what the model makes. Use it within `take_turn`."""

    def __init__(self, shared: SharedDevice) -> None:
        self.shared = shared
        self._made: weakref.WeakSet[DeviceBuffer | DeviceKernel | Recording] = weakref.WeakSet()
        if not shared.is_open:
            raise closed_error()
        shared.leases.add(self)

    @property
    def is_open(self) -> bool:
        return self in self.shared.leases

    @property
    def info(self) -> DeviceInfo:
        return self.shared.device.info

    def allocate(self, nbytes: int) -> DeviceBuffer:
        return self._own(self.shared.device.allocate(nbytes))

    def build(self, sources: Sequence[KernelSource]) -> list[DeviceKernel]:
        return [self._own(kernel) for kernel in self.shared.device.build(sources)]

    def record(self, commands: Sequence[Command]) -> Recording:
        return self._own(self.shared.device.record(commands))

    def close(self) -> None:
        if not self.is_open:
            return
        with interrupts.held():
            self.shared.leases.remove(self)
            if self.shared.leases:
                for each in list(self._made):
                    each.close()
            else:
                self.shared.is_open = False
                self.shared.device.close()

    def _own(self, made: _Made) -> _Made:
        self._made.add(made)
        return made


def closed_error() -> XpucError:
    return XpucError("the model is closed", "load it again with xpuc.load_compiled")
