"""Building a module, or taking its binary from the cache."""

import ctypes
import os
from contextlib import suppress
from ctypes import byref, c_char_p, c_size_t, c_void_p, sizeof
from functools import partial

from xpuc.format.spirv import Op, instructions
from xpuc.runtime.drivers.native import Resource
from xpuc.runtime.drivers.opencl import api as cl
from xpuc.runtime.drivers.protocol import DeviceInfo
from xpuc.support.cache import CacheEntry
from xpuc.support.errors import XpucError


class ProgramBuilder:
    def __init__(
        self, api: cl.Api, context: c_void_p, device: c_void_p, info: DeviceInfo, options: bytes
    ) -> None:
        self._api = api
        self._context = context
        self._device = device
        self._info, self._options = info, options
        self._identity = (*info.identity, *_processor_settings(api, device))

    def build(self, spirv: bytes, owner: Resource) -> c_void_p:
        """A built program, which is released with `owner`."""
        options = self._options + _safe_options(spirv, self._info)
        entry = CacheEntry(*self._identity, options, spirv)
        if binary := entry.read():
            code = (byref(c_size_t(len(binary))), byref(c_char_p(binary)))
            with suppress(XpucError):
                return self._create(
                    owner, options, "clCreateProgramWithBinary", 1, byref(self._device), *code, None
                )
        program = self._create(owner, options, "clCreateProgramWithIL", spirv, len(spirv))
        with suppress(XpucError):
            entry.write(self._binary_of(program))
        return program

    def _create(self, owner: Resource, options: bytes, function: str, *arguments: object) -> c_void_p:
        program = self._api.create(function, self._context, *arguments)
        owner.on_close(partial(self._api.functions[cl.RELEASES[function]], program))
        try:
            self._api.call("clBuildProgram", program, 0, None, options, None, None)
        except XpucError as error:
            log = self._api.query_text(
                "clGetProgramBuildInfo", program, self._device, cl.CL_PROGRAM_BUILD_LOG
            )
            raise XpucError(f"{error.message}\n{log}".strip(), error.hint) from None
        return program

    def _binary_of(self, program: c_void_p) -> bytes:
        size = c_size_t()
        self._api.call(
            "clGetProgramInfo", program, cl.CL_PROGRAM_BINARY_SIZES, sizeof(size), byref(size), None
        )
        binary = ctypes.create_string_buffer(size.value)
        place = c_void_p(ctypes.addressof(binary))
        self._api.call("clGetProgramInfo", program, cl.CL_PROGRAM_BINARIES, sizeof(place), byref(place), None)
        return binary.raw


def _processor_settings(api: cl.Api, device: c_void_p) -> list[bytes | str]:
    """Virtual machines give one name to processors with different vectors, and variables steer the build."""
    width = api.query("clGetDeviceInfo", device, cl.CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT)
    variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("CL_CONFIG_")]
    return [width, *sorted(variables)]


def _safe_options(spirv: bytes, info: DeviceInfo) -> bytes:
    """What to add to a module's build options. The kernels of the target `cpu` have no barriers.

    Intel's CPU runtime takes the negation of a float to be the same in all work-items, and so keeps only one
    of its values across a barrier. Kernels hold no negation, but its optimizer makes them out of `x * -1`.
    """
    is_exposed = info.kind == "cpu" and any(each.opcode == Op.ControlBarrier for each in instructions(spirv))
    return b" -cl-opt-disable" if is_exposed else b""
