"""Modules and kernels, made in the cheapest way that the driver accepts, and their arguments."""

import ctypes
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from ctypes import c_int32, c_size_t, c_void_p
from functools import partial

from xpuc.runtime.drivers.level_zero import abi
from xpuc.runtime.drivers.level_zero.context import Child, Context
from xpuc.runtime.drivers.level_zero.loader import UPDATE_DRIVER, failure
from xpuc.runtime.drivers.native import Resource, build_all
from xpuc.runtime.drivers.protocol import INTEL_BUILD_FLAGS, KernelSource
from xpuc.support.cache import CacheEntry
from xpuc.support.errors import XpucError
from xpuc.targets.intel_gpus import may_be_chip

_LOG = logging.getLogger("xpuc")
_NO_LOG = "To see the build log, run again with ZE_ENABLE_ALT_DRIVERS=libze_intel_gpu.so.1"


class Module(Child):
    def __init__(self, context: Context, code: bytes, *, native: bool) -> None:
        super().__init__(context)
        self.handle = c_void_p()
        description = abi.ze_module_desc_t(
            format=abi.ZE_MODULE_FORMAT_NATIVE if native else abi.ZE_MODULE_FORMAT_IL_SPIRV,
            inputSize=len(code),
            pInputModule=code,
            pBuildFlags=INTEL_BUILD_FLAGS.encode(),
        )
        with self.closing_on_error():
            if not native:
                self._check_version(code)
            self._create(description)

    def close_if_unused(self) -> None:
        if not self._dependents:
            self.close()

    def native_binary(self) -> bytes:
        """Empty when the driver does not give it out."""
        size = c_size_t(0)
        if self.loader.attempt("zeModuleGetNativeBinary", self.handle, size, None):
            return b""
        binary = ctypes.create_string_buffer(size.value)
        if self.loader.attempt("zeModuleGetNativeBinary", self.handle, size, binary):
            return b""
        return binary.raw

    def _check_version(self, spirv: bytes) -> None:
        """Intel's compiler ends the whole process on a version that it does not know."""
        minor, major = spirv[5:7]
        if (major, minor) > self.context.gpu.spirv_version:
            newest = ".".join(map(str, self.context.gpu.spirv_version))
            raise XpucError(
                f"it is SPIR-V {major}.{minor}, and the driver reads up to {newest}", UPDATE_DRIVER
            )

    def _create(self, description: abi.ze_module_desc_t) -> None:
        log = c_void_p()
        result = self.loader.attempt(
            "zeModuleCreate", self.context.handle, self.context.gpu.handle, description, self.handle, log
        )
        if result:
            error = failure("zeModuleCreate", result)
            # After a failure the loader (1.8 to 1.33) leaves the log's handle unwrapped, then crashes on it.
            messages = _NO_LOG if self.loader.wraps_handles(self.context.handle) else self._take_log(log)
            raise XpucError(f"{error.message}\n{messages}".strip(), error.hint)
        self.destroy_later("zeModuleDestroy", self.handle)
        # Some versions of Intel's driver report this as a success, and crash when the module is used.
        if "backend compiler failed build" in (messages := self._take_log(log)):
            raise XpucError(f"the GPU's compiler refused it\n{messages}", UPDATE_DRIVER)

    def _take_log(self, log: c_void_p) -> str:
        if not log:
            return ""
        size = c_size_t(0)
        self.loader.attempt("zeModuleBuildLogGetString", log, size, None)
        text = ctypes.create_string_buffer(size.value + 1)
        self.loader.attempt("zeModuleBuildLogGetString", log, size, text)
        self.loader.attempt("zeModuleBuildLogDestroy", log)
        return text.value.decode(errors="replace").strip()


def build_kernels(context: Context, sources: Sequence[KernelSource]) -> list["LevelZeroKernel"]:
    """Each is made from the artifact's binary, or else from the disk cache, or else from SPIR-V."""
    with ExitStack() as cleanup, closing(Resource()) as in_use:
        shipped: dict[bytes, Module] = {}
        for binary in _binaries_for_device(context, sources):
            with _passing_over("a native binary"):
                module = shipped[binary] = Module(context, binary, native=True)
                # Or the first kernel that fails would take the module from the others.
                in_use.depend_on(module)
                cleanup.callback(module.close_if_unused)
        return build_all(partial(_build_kernel, context, shipped), sources, context.gpu.info)


def _binaries_for_device(context: Context, sources: Sequence[KernelSource]) -> set[bytes]:
    info = context.gpu.info
    natives = [source.native for source in sources if source.native]
    chips = {native.chip for native in natives}
    others = {chip for chip in chips if not may_be_chip(chip, info.vendor_id, info.device_id)}
    for chip in sorted(others):
        _LOG.debug(
            "xpuc: using SPIR-V instead of the native binaries for %s: %s is another chip", chip, info.name
        )
    return {native.binary for native in natives if native.chip not in others}


@contextmanager
def _passing_over(what: str) -> Iterator[None]:
    try:
        yield
    except XpucError as error:
        _LOG.debug("xpuc: using SPIR-V instead of %s: %s", what, error.message)


def _build_kernel(
    context: Context, shipped: Mapping[bytes, Module], source: KernelSource
) -> "LevelZeroKernel":
    if source.native and source.native.binary in shipped:
        with _passing_over(f"the native code of {source.name}"):
            return LevelZeroKernel(shipped[source.native.binary], source.native.entry, source)
    entry = CacheEntry(*context.gpu.info.identity, INTEL_BUILD_FLAGS, source.spirv)
    if binary := entry.read():
        with suppress(XpucError):
            return LevelZeroKernel(Module(context, binary, native=True), source.entry, source)
    module = Module(context, source.spirv, native=False)
    kernel = LevelZeroKernel(module, source.entry, source)
    entry.write(module.native_binary())
    return kernel


class LevelZeroKernel(Child):
    """The last kernel of a module closes the module too."""

    def __init__(self, module: Module, entry: str, source: KernelSource) -> None:
        super().__init__(module.context, owner=module)
        self.name = source.name
        self.on_close(module.close_if_unused)
        with self.closing_on_error():
            self.handle = self._create_kernel(module, entry, source)

    def set_arguments(self, addresses: Sequence[int], scalars: Sequence[int]) -> None:
        values = [*map(c_void_p, addresses), *map(self._to_int32, scalars)]
        # Arguments are the kernel's state: one left out would keep its value from another launch.
        if len(values) != self._argument_count:
            raise XpucError(
                f"the kernel {self.name} takes {self._argument_count} arguments, not {len(values)}"
            )
        for index, value in enumerate(values):
            self.loader.call(
                "zeKernelSetArgumentValue", self.handle, index, ctypes.sizeof(value), ctypes.byref(value)
            )

    def _to_int32(self, scalar: int) -> c_int32:
        value = c_int32(scalar)
        if value.value != scalar:
            raise XpucError(f"the argument {scalar} of the kernel {self.name} does not fit in 32 bits")
        return value

    def _create_kernel(self, module: Module, entry: str, source: KernelSource) -> int:
        kernel = self.create("zeKernel", module.handle, abi.ze_kernel_desc_t(pKernelName=entry.encode()))
        properties = self.loader.query("zeKernelGetProperties", kernel, abi.ze_kernel_properties_t)
        # Only the module can choose a sub-group size, with the execution mode SubgroupSize.
        built = properties.maxSubgroupSize
        if source.subgroup_size not in (None, built):
            raise XpucError(f"it relies on sub-groups of {source.subgroup_size}, and was built with {built}")
        self.loader.call("zeKernelSetGroupSize", kernel, source.group_size, 1, 1)
        self._argument_count: int = properties.numKernelArgs
        return kernel
