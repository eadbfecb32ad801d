"""The part of OpenCL's C interface that the driver uses, under the names of the headers."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from xpuc.runtime.drivers.native import DEVICE_LOST_HINT, declare
from xpuc.support.errors import XpucError

CL_TRUE = 1
CL_FALSE = 0
CL_PLATFORM_NAME = 0x0902
CL_DEVICE_TYPE_CPU = 1 << 1
CL_DEVICE_TYPE_GPU = 1 << 2
CL_DEVICE_TYPE = 0x1000
CL_DEVICE_VENDOR_ID = 0x1001
CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002
CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004
CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010
CL_DEVICE_SINGLE_FP_CONFIG = 0x101B
CL_DEVICE_GLOBAL_MEM_SIZE = 0x101F
CL_DEVICE_LOCAL_MEM_SIZE = 0x1023
CL_DEVICE_NAME = 0x102B
CL_DRIVER_VERSION = 0x102D
CL_DEVICE_EXTENSIONS = 0x1030
CL_DEVICE_HOST_UNIFIED_MEMORY = 0x1035
CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT = 0x103A
CL_DEVICE_IL_VERSION = 0x105B
CL_DEVICE_SUB_GROUP_SIZES_INTEL = 0x4108
CL_DEVICE_ID_INTEL = 0x4251
CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7
CL_QUEUE_PROFILING_ENABLE = 1 << 1
CL_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL = 1 << 31
CL_QUEUE_PROPERTIES = 0x1093
CL_MEM_READ_WRITE = 1 << 0
CL_MAP_READ = 1 << 0
CL_PROGRAM_BINARY_SIZES = 0x1165
CL_PROGRAM_BINARIES = 0x1166
CL_PROGRAM_BUILD_LOG = 0x1183
CL_PROFILING_COMMAND_START = 0x1282
CL_PROFILING_COMMAND_END = 0x1283


class Status(IntEnum):
    CL_SUCCESS = 0
    CL_DEVICE_NOT_FOUND = -1
    CL_DEVICE_NOT_AVAILABLE = -2
    CL_COMPILER_NOT_AVAILABLE = -3
    CL_MEM_OBJECT_ALLOCATION_FAILURE = -4
    CL_OUT_OF_RESOURCES = -5
    CL_OUT_OF_HOST_MEMORY = -6
    CL_MEM_COPY_OVERLAP = -8
    CL_BUILD_PROGRAM_FAILURE = -11
    CL_INVALID_VALUE = -30
    CL_INVALID_MEM_OBJECT = -38
    CL_INVALID_BINARY = -42
    CL_INVALID_BUILD_OPTIONS = -43
    CL_INVALID_PROGRAM = -44
    CL_INVALID_PROGRAM_EXECUTABLE = -45
    CL_INVALID_KERNEL_NAME = -46
    CL_INVALID_ARG_INDEX = -49
    CL_INVALID_ARG_VALUE = -50
    CL_INVALID_ARG_SIZE = -51
    CL_INVALID_KERNEL_ARGS = -52
    CL_INVALID_WORK_GROUP_SIZE = -54
    CL_INVALID_WORK_ITEM_SIZE = -55
    CL_INVALID_OPERATION = -59
    CL_INVALID_BUFFER_SIZE = -61
    CL_INVALID_GLOBAL_WORK_SIZE = -63
    CL_PLATFORM_NOT_FOUND_KHR = -1001


_FREE_MEMORY = "free some memory or use a smaller batch"
_HINTS: dict[int, str] = {
    Status.CL_MEM_OBJECT_ALLOCATION_FAILURE: _FREE_MEMORY,
    Status.CL_OUT_OF_HOST_MEMORY: _FREE_MEMORY,
    # OpenCL has no code for a lost device, and GPU drivers give this one.
    Status.CL_OUT_OF_RESOURCES: f"{_FREE_MEMORY}; if the device was reset, load the model again",
    Status.CL_DEVICE_NOT_AVAILABLE: DEVICE_LOST_HINT,
}

_P = c_void_p
_STATUS_OUT = POINTER(c_int32)
_ANSWER = (c_uint32, c_size_t, _P, _P)
_EVENTS = (c_uint32, _P, _P)

FUNCTIONS: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "clGetPlatformIDs": (c_int32, (c_uint32, _P, _P)),
    "clGetPlatformInfo": (c_int32, (_P, *_ANSWER)),
    "clGetDeviceIDs": (c_int32, (_P, c_uint64, c_uint32, _P, _P)),
    "clGetDeviceInfo": (c_int32, (_P, *_ANSWER)),
    "clCreateContext": (_P, (_P, c_uint32, _P, _P, _P, _STATUS_OUT)),
    "clReleaseContext": (c_int32, (_P,)),
    "clCreateCommandQueueWithProperties": (_P, (_P, _P, _P, _STATUS_OUT)),
    "clReleaseCommandQueue": (c_int32, (_P,)),
    "clCreateBuffer": (_P, (_P, c_uint64, c_size_t, _P, _STATUS_OUT)),
    "clReleaseMemObject": (c_int32, (_P,)),
    "clCreateProgramWithIL": (_P, (_P, c_char_p, c_size_t, _STATUS_OUT)),
    "clCreateProgramWithBinary": (_P, (_P, c_uint32, _P, _P, _P, _P, _STATUS_OUT)),
    "clBuildProgram": (c_int32, (_P, c_uint32, _P, c_char_p, _P, _P)),
    "clGetProgramInfo": (c_int32, (_P, *_ANSWER)),
    "clGetProgramBuildInfo": (c_int32, (_P, _P, *_ANSWER)),
    "clReleaseProgram": (c_int32, (_P,)),
    "clCreateKernel": (_P, (_P, c_char_p, _STATUS_OUT)),
    "clSetKernelArg": (c_int32, (_P, c_uint32, c_size_t, _P)),
    "clReleaseKernel": (c_int32, (_P,)),
    "clEnqueueWriteBuffer": (c_int32, (_P, _P, c_uint32, c_size_t, c_size_t, _P, *_EVENTS)),
    "clEnqueueReadBuffer": (c_int32, (_P, _P, c_uint32, c_size_t, c_size_t, _P, *_EVENTS)),
    "clEnqueueCopyBuffer": (c_int32, (_P, _P, _P, c_size_t, c_size_t, c_size_t, *_EVENTS)),
    "clEnqueueMapBuffer": (_P, (_P, _P, c_uint32, c_uint64, c_size_t, c_size_t, *_EVENTS, _STATUS_OUT)),
    "clEnqueueUnmapMemObject": (c_int32, (_P, _P, _P, *_EVENTS)),
    "clEnqueueNDRangeKernel": (c_int32, (_P, _P, c_uint32, _P, _P, _P, *_EVENTS)),
    "clGetEventProfilingInfo": (c_int32, (_P, *_ANSWER)),
    "clReleaseEvent": (c_int32, (_P,)),
    "clFinish": (c_int32, (_P,)),
}

RELEASES = {
    "clCreateContext": "clReleaseContext",
    "clCreateCommandQueueWithProperties": "clReleaseCommandQueue",
    "clCreateBuffer": "clReleaseMemObject",
    "clCreateProgramWithIL": "clReleaseProgram",
    "clCreateProgramWithBinary": "clReleaseProgram",
    "clCreateKernel": "clReleaseKernel",
}


def check(status: int, function: str) -> None:
    if status != Status.CL_SUCCESS:
        raise failure(status, function)


def failure(status: int, function: str) -> XpucError:
    name = next((known.name for known in Status if known == status), f"error {status}")
    return XpucError(f"OpenCL's {function} failed with {name}", _HINTS.get(status))


class Api:
    """The functions of one library: Intel's CPU runtime or the system's loader."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.functions = {name: declare(library, name, *types) for name, types in FUNCTIONS.items()}

    def call(self, name: str, *arguments: object) -> None:
        check(self.functions[name](*arguments), name)

    def create(self, name: str, *arguments: object) -> c_void_p:
        """Call a function that returns a handle and gives its status through its last argument."""
        status = c_int32()
        handle = self.functions[name](*arguments, byref(status))
        check(status.value, name)
        return c_void_p(handle)

    def handles(self, name: str, *arguments: object) -> list[c_void_p]:
        count = c_uint32()
        status = self.functions[name](*arguments, 0, None, byref(count))
        if status not in (Status.CL_DEVICE_NOT_FOUND, Status.CL_PLATFORM_NOT_FOUND_KHR):
            check(status, name)
        if status != Status.CL_SUCCESS or not count.value:
            return []
        handles = (c_void_p * count.value)()
        self.call(name, *arguments, count, handles, None)
        return [c_void_p(handle) for handle in handles]

    def query(self, name: str, *arguments: object) -> bytes:
        """The answer of a `clGet...Info` function, empty when the object does not know the question."""
        size = c_size_t()
        if self.functions[name](*arguments, 0, None, byref(size)) != Status.CL_SUCCESS or not size.value:
            return b""
        answer = ctypes.create_string_buffer(size.value)
        self.call(name, *arguments, size, answer, None)
        return answer.raw

    def query_text(self, name: str, *arguments: object) -> str:
        return self.query(name, *arguments).partition(b"\0")[0].decode(errors="replace").strip()
