"""What the ctypes drivers share: finding a library, typing its functions, and tracking what is open."""

import ctypes
import os
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, ClassVar, TypeVar

import numpy as np

from xpuc.format.dtypes import HostBytes
from xpuc.format.spirv import EXECUTION_MODELS, Op, boundaries, has_header, literal
from xpuc.runtime.drivers.protocol import DeviceInfo, KernelSource
from xpuc.support.errors import XpucError
from xpuc.support.progress import add_kernels, building_kernels
from xpuc.support.wording import per_system
from xpuc.support.workers import run_together
from xpuc.targets.profiles import Flavour

_PIECE_BYTES = 3 * 2**20
_MOST_PIECES = 4
_ENTRY_POINT = int(Op.EntryPoint)
"""Every instruction is compared with it, and an enum's member is slow to look up."""

DEVICE_LOST_HINT = (
    "a likely cause is the operating system's watchdog, which resets a GPU that is busy for too long "
    f"({per_system(linux='`dmesg`', windows='the Event Viewer')} then shows a GPU hang or reset); "
    "load the model again, in a new process if need be, and try smaller inputs"
)

_Resource = TypeVar("_Resource", bound="Resource")


def load_library(*, linux: str, windows: str, hint: str) -> ctypes.CDLL:
    """A system library, by the name that it has on this platform."""
    name = per_system(linux=linux, windows=windows)
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise XpucError(f"cannot load {name} ({error})", hint) from None


def declare(library: ctypes.CDLL, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    """The exported function `name` with its C types, as an object that no other caller shares."""
    try:
        function = library[name]
    except AttributeError:
        raise XpucError(f"{library._name} has no function {name}", "install a newer version of it") from None
    function.restype = result
    function.argtypes = arguments
    return function


def fields(*words: str, **types: Any) -> list[tuple[str, Any]]:
    """A structure's `_fields_`: first the uint32s that `words` names, between spaces, then the others."""
    return [*((name, ctypes.c_uint32) for name in " ".join(words).split()), *types.items()]


class Tagged(ctypes.Structure):
    """A structure of Vulkan or Level Zero that starts with its type's tag, which a new instance holds."""

    TAG: ClassVar[int]

    def __init_subclass__(cls, tag: int = 0) -> None:
        cls.TAG = tag

    def __init__(self, **members: object) -> None:
        super().__init__(self.TAG, **members)


def address_of(data: HostBytes) -> int:
    try:
        # Several times faster than NumPy's ways, but only for memory that can be written.
        return ctypes.addressof(ctypes.c_char.from_buffer(data))  # type: ignore[arg-type, unused-ignore]
    except (TypeError, ValueError):
        return int(data.__array_interface__["data"][0])


def view_memory(address: int, nbytes: int) -> memoryview:
    """Mapped memory as bytes. It must not be touched once the memory is freed."""
    return memoryview((ctypes.c_uint8 * nbytes).from_address(address)).cast("B")


def copy_bytes(destination: HostBytes, source: HostBytes) -> None:
    """One core stages a large array more slowly than the bus carries it, so several share the work."""
    pieces = min(source.nbytes // _PIECE_BYTES, _MOST_PIECES)
    if pieces < 2:
        destination[:] = source
        return
    pairs = zip(np.array_split(destination, pieces), np.array_split(source, pieces), strict=True)
    run_together(partial(np.copyto, *pair) for pair in pairs)


def check_fits(nbytes: int, capacity: int) -> None:
    """A driver need not check a copy's bounds, and one that overruns corrupts memory."""
    if nbytes > capacity:
        raise XpucError(f"cannot copy {nbytes} bytes to or from a device buffer of {capacity}")


def check_transfers(arrays: Sequence[HostBytes], sizes: list[int]) -> None:
    given = [array.nbytes for array in arrays]
    if given != sizes:
        raise XpucError(f"the recording transfers arrays of {sizes} bytes, but got {given}")


def check_allocation(nbytes: int, info: DeviceInfo) -> None:
    if not 0 <= nbytes <= info.max_allocation:
        raise XpucError(
            f"cannot allocate {nbytes:,} bytes on {info.name}, whose limit is {info.max_allocation:,}",
            "use a smaller batch or another device",
        )


def spans_of(ticks: Sequence[int], bits: int, period: float) -> list[tuple[float, float]]:
    """From the starts and ends, in turn, on a counter of `bits` that may wrap between any two of them."""
    half = 2 ** (bits - 1)
    # A start may be stamped a little before the end that precedes it.
    steps = [(later - earlier + half) % 2**bits - half for earlier, later in pairwise(ticks)]
    times = [period * each for each in accumulate(steps, initial=0)]
    return list(zip(times[::2], times[1::2], strict=True))


class Resource:
    """Something native that is released once: when it is closed, or when its owner is.

    Whatever depends on it is closed first, newest first.
    """

    def __init__(self, owner: "Resource | None" = None) -> None:
        self.closed = False
        self._pid = os.getpid()
        self._needs: set[Resource] = set()
        self._dependents: dict[Resource, None] = {}
        self._cleanups: list[Callable[[], object]] = []
        if owner is not None:
            self.depend_on(owner)

    def close(self) -> None:
        # After a fork the native objects are the parent's, and a child leaves them alone.
        if self.closed or self._pid != os.getpid():
            return
        self.closed = True
        for resource in reversed(list(self._dependents)):
            resource.close()
        for resource in self._needs:
            del resource._dependents[self]
        self._needs.clear()
        self._release()

    def depend_on(self, resource: "Resource") -> None:
        """Close this before `resource`: a recording is of no use without its buffers."""
        resource.check_open()
        resource._dependents[self] = None
        self._needs.add(resource)

    def use(self, kind: type[_Resource], value: object) -> _Resource:
        """As `expect`, and then `depend_on`. A recording names the same few buffers many times."""
        if isinstance(value, kind) and value in self._needs:
            return value
        self.depend_on(resource := expect(kind, value))
        return resource

    def on_close(self, cleanup: Callable[[], object]) -> None:
        """Have `cleanup` called on release, before those that were added earlier."""
        self._cleanups.append(cleanup)

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """For a constructor that makes several native objects and may fail halfway."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def check_open(self) -> None:
        """A driver that is handed a released handle crashes the process."""
        if self.closed:
            raise XpucError(f"this {type(self).__name__} is closed")
        check_opened_here(self._pid)

    def _release(self) -> None:
        """Free the native objects."""
        while self._cleanups:
            self._cleanups.pop()()


def expect(kind: type[_Resource], value: object) -> _Resource:
    """A command's buffer or kernel as the driver's own, open object."""
    if not isinstance(value, kind):
        raise XpucError(f"expected a {kind.__name__}, got a {type(value).__name__} of another driver")
    value.check_open()
    return value


def build_all(
    build: Callable[[KernelSource], _Resource], sources: Sequence[KernelSource], info: DeviceInfo
) -> list[_Resource]:
    """Build on all cores, which works because ctypes drops the GIL. After a failure nothing stays open."""
    for source in sources:
        with _naming(source):
            _check_source(source, info)
    built: dict[int, _Resource] = {}

    def build_one(place: int) -> None:
        with _naming(sources[place]):
            built[place] = build(sources[place])
        add_kernels()

    try:
        with building_kernels(len(sources)):
            run_together(partial(build_one, place) for place in range(len(sources)))
    except BaseException:
        for each in built.values():
            each.close()
        raise
    return [built[place] for place in range(len(sources))]


@contextmanager
def _naming(source: KernelSource) -> Iterator[None]:
    try:
        yield
    except XpucError as error:
        raise XpucError(f"cannot build kernel {source.name}: {error.message}", error.hint) from None


def _check_source(source: KernelSource, info: DeviceInfo) -> None:
    """This is no validator: it catches a damaged module, and one that is meant for another device."""
    if problem := _find_damage(source, info.flavour):
        raise XpucError(problem, "compile the model again")
    if problem := _find_mismatch(source, info):
        raise XpucError(problem, "choose another target or device")


def _find_damage(source: KernelSource, flavour: Flavour) -> str | None:
    spirv = source.spirv
    if not has_header(spirv):
        return "its module is not SPIR-V"
    words = array("I", spirv).tolist()
    try:
        starts = boundaries(words)[:-1]
    except ValueError:
        return "its SPIR-V module is damaged"
    if not starts or words[starts[-1]] & 0xFFFF != Op.FunctionEnd:
        return "its SPIR-V module is cut short"
    name = literal(source.entry)
    has_entry = any(
        words[start + 3 : start + 3 + len(name)] == name and words[start + 1] == EXECUTION_MODELS[flavour]
        for start in starts
        if words[start] & 0xFFFF == _ENTRY_POINT
    )
    return None if has_entry else f"its module has no entry point {source.entry} in the {flavour} flavour"


def _find_mismatch(source: KernelSource, info: DeviceInfo) -> str | None:
    if source.group_size > info.max_group_size:
        return f"it needs work-groups of {source.group_size}, and {info.name} allows {info.max_group_size}"
    if source.subgroup_size is not None and source.subgroup_size not in info.subgroup_sizes:
        return f"it needs sub-groups of {source.subgroup_size}, which {info.name} does not have"
    return None


# Drivers do not survive a fork: their threads are gone, and their handles are still the parent's.

_HINT = (
    "start workers with multiprocessing.get_context('spawn'), or fork before the first load_compiled, "
    "and load the model in each worker"
)

_started_in: dict[str, int] = {}
"""For each driver that has found a device, the process in which it did."""


def note_start(driver: str) -> None:
    _started_in.setdefault(driver, os.getpid())


def check_driver(driver: str) -> None:
    if _started_in.get(driver, os.getpid()) != os.getpid():
        raise XpucError(
            f"the {driver} driver was started before this process was forked, and cannot be used here",
            _HINT,
        )


def check_opened_here(pid: int) -> None:
    if pid != os.getpid():
        raise XpucError(
            "the device was opened before this process was forked, and cannot be used after a fork", _HINT
        )
