"""Calls into the Level Zero loader, with its result codes as errors."""

from ctypes import addressof, c_uint32, c_void_p
from typing import Any, TypeVar

from xpuc.runtime.drivers.level_zero import abi
from xpuc.runtime.drivers.level_zero.abi import Result
from xpuc.runtime.drivers.native import DEVICE_LOST_HINT, declare, load_library
from xpuc.support.errors import XpucError
from xpuc.support.wording import per_system
from xpuc.targets.intel_gpus import NEWER_DRIVER, RELEASES_URL

T = TypeVar("T", bound=abi.Chained)

INSTALL_DRIVER = per_system(
    linux="install Intel's GPU driver and its compiler: the packages libze-intel-gpu1 and intel-opencl-icd, "
    f"from your distribution if it has both or else from {RELEASES_URL}",
    windows="install Intel's graphics driver from intel.com",
)
UPDATE_DRIVER = "update the GPU driver, or choose another target or device"
FREE_DEVICE_MEMORY = "close other programs and models on this GPU, or use a smaller batch or precision='fp16'"
DEVICE_LOST = frozenset({Result.ERROR_DEVICE_LOST, Result.ERROR_DEVICE_REQUIRES_RESET})

_LOST = ("the GPU was lost", DEVICE_LOST_HINT)
_EXPLANATIONS: dict[int, tuple[str, str]] = {
    **dict.fromkeys(DEVICE_LOST, _LOST),
    Result.ERROR_OUT_OF_DEVICE_MEMORY: ("the GPU is out of memory", FREE_DEVICE_MEMORY),
    Result.ERROR_OUT_OF_HOST_MEMORY: (
        "the host is out of memory",
        "close other programs or use a smaller batch",
    ),
    Result.ERROR_MODULE_BUILD_FAILURE: ("the GPU's compiler refused it", UPDATE_DRIVER),
    Result.ERROR_INSUFFICIENT_PERMISSIONS: (
        "access to the GPU was denied",
        per_system(linux="add your user to the group `render`", windows=UPDATE_DRIVER),
    ),
    Result.ERROR_DEPENDENCY_UNAVAILABLE: ("a part of the GPU driver is missing", INSTALL_DRIVER),
}


def _describe_result(function: str, result: int) -> str:
    try:
        return f"{function} returned ZE_RESULT_{Result(result).name}"
    except ValueError:
        return f"{function} returned {result:#x}"


def failure(function: str, result: int) -> XpucError:
    outcome = _describe_result(function, result)
    if result in _EXPLANATIONS:
        cause, hint = _EXPLANATIONS[result]
        return XpucError(f"{cause} ({outcome})", hint)
    return XpucError(f"Level Zero failed: {outcome}", UPDATE_DRIVER)


class Loader:
    def __init__(self) -> None:
        hint = per_system(linux="install the loader (the package libze1), and ", windows="") + INSTALL_DRIVER
        try:
            library = load_library(linux="libze_loader.so.1", windows="ze_loader.dll", hint=hint)
        except XpucError as error:
            raise XpucError(f"there is no Level Zero loader: {error.message}", hint) from None
        try:
            self._functions = {
                name: declare(library, name, c_uint32, arguments) for name, arguments in abi.FUNCTIONS.items()
            }
        except XpucError as error:
            raise XpucError(
                f"the Level Zero loader is too old: {error.message}",
                per_system(linux="install version 1.8 or later (the package libze1)", windows=NEWER_DRIVER),
            ) from None

    def attempt(self, function: str, *arguments: Any) -> int:
        """Call a function, and leave its result code to the caller."""
        return int(self._functions[function](*arguments))

    def call(self, function: str, *arguments: Any) -> None:
        if result := self.attempt(function, *arguments):
            raise failure(function, result)

    def create(self, function: str, *arguments: Any) -> int:
        """Call a function whose last argument receives a handle or an address."""
        handle = c_void_p()
        self.call(function, *arguments, handle)
        return handle.value or 0

    def query(self, function: str, handle: int, kind: type[T], extension: abi.Chained | None = None) -> T:
        """A driver that knows the `extension` fills it too, and any other leaves it as it is."""
        properties = kind(pNext=addressof(extension) if extension else None)
        self.call(function, handle, properties)
        return properties

    def handles(self, function: str, *parent: int) -> list[int]:
        return self._enumerate(function, parent, c_void_p)

    def query_all(self, function: str, handle: int, kind: type[T]) -> list[T]:
        return self._enumerate(function, (handle,), kind)

    def wraps_handles(self, context: int) -> bool:
        """With several drivers, say a GPU's and an NPU's, the loader may hand out handles of its own."""
        return self.create("zelLoaderTranslateHandle", abi.ZEL_HANDLE_CONTEXT, context) != context

    def _enumerate(self, function: str, parent: tuple[int, ...], kind: Any) -> list[Any]:
        """Ask once for the count and once for the items."""
        count = c_uint32(0)
        self.call(function, *parent, count, None)
        if count.value == 0:
            return []
        items = (kind * count.value)(*(kind() for _ in range(count.value)))
        self.call(function, *parent, count, items)
        return list(items[: count.value])
