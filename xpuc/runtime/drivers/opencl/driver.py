"""Finds the OpenCL devices that take SPIR-V."""

import ctypes
import os
import sys
from ctypes import CDLL, c_void_p
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from xpuc.runtime.drivers.native import load_library
from xpuc.runtime.drivers.opencl import api as cl
from xpuc.runtime.drivers.opencl.device import OpenCLDevice
from xpuc.runtime.drivers.protocol import DeviceInfo, TimingDevice
from xpuc.support.errors import XpucError, warn_once
from xpuc.support.extras import install_hint
from xpuc.targets.intel_gpus import VENDOR_ID, xmx_driver_problem, xmx_shapes
from xpuc.targets.profiles import Feature


class _RawDevice(NamedTuple):
    """A `cl_device_id`, and the queries on it."""

    api: cl.Api
    platform: str
    handle: c_void_p

    def text(self, question: int) -> str:
        return self.api.query_text("clGetDeviceInfo", self.handle, question)

    def number(self, question: int) -> int:
        return int.from_bytes(self.api.query("clGetDeviceInfo", self.handle, question), sys.byteorder)

    def sizes(self, question: int) -> frozenset[int]:
        return frozenset(memoryview(self.api.query("clGetDeviceInfo", self.handle, question)).cast("P"))

    @property
    def kind(self) -> Literal["discrete", "integrated", "cpu"]:
        if self.number(cl.CL_DEVICE_TYPE) & cl.CL_DEVICE_TYPE_CPU:
            return "cpu"
        return "integrated" if self.number(cl.CL_DEVICE_HOST_UNIFIED_MEMORY) else "discrete"

    @property
    def is_intel_gpu(self) -> bool:
        return self.number(cl.CL_DEVICE_VENDOR_ID) == VENDOR_ID and self.kind != "cpu"


class OpenCLDriver:
    """The wheel's CPU device comes first, then the devices of the system's loader."""

    def __init__(self) -> None:
        self._devices: list[_RawDevice] = []

    def devices(self) -> list[DeviceInfo]:
        return [_describe(device, index) for index, device in enumerate(self._find())]

    def open(self, info: DeviceInfo) -> TimingDevice:
        if not any(info == replace(each, threads=info.threads) for each in self.devices()):
            raise XpucError(f"OpenCL has no device {info.index} named {info.name!r}", "see `xpuc devices`")
        device = self._find()[info.index]
        return OpenCLDevice(device.api, device.handle, info, _build_options(device))

    def _find(self) -> list[_RawDevice]:
        self._devices = self._devices or _find_all()
        return self._devices


def _find_all() -> list[_RawDevice]:
    found: list[_RawDevice] = []
    errors = []
    for load in (load_cpu_runtime, _load_system_loader):
        try:
            devices = _list_devices(cl.Api(load()))
        except XpucError as error:
            errors.append(error)
            continue
        # The loader lists the wheel's runtime too where someone has registered it.
        known = {(device.platform, device.kind) for device in found}
        found += [device for device in devices if (device.platform, device.kind) not in known]
    if not found:
        reasons = ["no OpenCL device takes SPIR-V", *(error.message for error in errors)]
        raise XpucError("; ".join(reasons), (errors[0].hint if errors else None) or INSTALL_HINT)
    return found


def _load_system_loader() -> CDLL:
    return load_library(linux="libOpenCL.so.1", windows="OpenCL.dll", hint=INSTALL_HINT)


def _list_devices(api: cl.Api) -> list[_RawDevice]:
    devices = []
    for platform in api.handles("clGetPlatformIDs"):
        name = api.query_text("clGetPlatformInfo", platform, cl.CL_PLATFORM_NAME)
        try:
            handles = api.handles("clGetDeviceIDs", platform, cl.CL_DEVICE_TYPE_CPU | cl.CL_DEVICE_TYPE_GPU)
        except XpucError:
            continue  # One vendor's broken driver must not hide the others.
        devices += [_RawDevice(api, name, handle) for handle in handles]
    return [device for device in devices if "SPIR-V" in device.text(cl.CL_DEVICE_IL_VERSION)]


def _describe(device: _RawDevice, index: int) -> DeviceInfo:
    extensions = device.text(cl.CL_DEVICE_EXTENSIONS).split()
    features: set[Feature] = {"int8", "int16", "int64"}
    if "cl_khr_fp16" in extensions:
        features.add("float16")
    if "cl_khr_fp64" in extensions:
        features.add("float64")
    vendor_id, device_id = device.number(cl.CL_DEVICE_VENDOR_ID), device.number(cl.CL_DEVICE_ID_INTEL)
    version = device.text(cl.CL_DRIVER_VERSION)
    subgroup_sizes = device.sizes(cl.CL_DEVICE_SUB_GROUP_SIZES_INTEL)
    has_xmx = device.is_intel_gpu and "cl_intel_subgroup_matrix_multiply_accumulate" in extensions
    is_intel_cpu_runtime = "cl_intel_exec_by_local_thread" in extensions
    return DeviceInfo(
        driver="opencl",
        index=index,
        name=device.text(cl.CL_DEVICE_NAME),
        kind=device.kind,
        vendor_id=vendor_id,
        device_id=device_id,
        driver_version=version,
        flavour="kernel",
        features=frozenset(features),
        subgroup_sizes=subgroup_sizes,
        matrix_shapes=xmx_shapes(subgroup_sizes) if has_xmx else frozenset(),
        matrix_problem=xmx_driver_problem(vendor_id, device_id, version),
        max_group_size=device.number(cl.CL_DEVICE_MAX_WORK_GROUP_SIZE),
        local_memory=device.number(cl.CL_DEVICE_LOCAL_MEM_SIZE),
        max_allocation=device.number(cl.CL_DEVICE_MAX_MEM_ALLOC_SIZE),
        memory=device.number(cl.CL_DEVICE_GLOBAL_MEM_SIZE),
        vector_lanes=device.number(cl.CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT),
        threads=device.number(cl.CL_DEVICE_MAX_COMPUTE_UNITS) if is_intel_cpu_runtime else None,
    )


def _build_options(device: _RawDevice) -> bytes:
    """By default OpenCL lets division be 2.5 ulp off and square roots 3.

    A device that does not advertise the option may fail the build on it. Intel's Iris Xe and UHD do not
    advertise it, and their compiler honours it all the same.
    """
    advertised = device.number(cl.CL_DEVICE_SINGLE_FP_CONFIG) & cl.CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT
    return b"-cl-fp32-correctly-rounded-divide-sqrt" if advertised or device.is_intel_gpu else b""


# Intel's CPU runtime, straight from the `intel-opencl-rt` wheel.
#
# The wheel's `.icd` file holds a dead path, so the system's loader does not find it.

INSTALL_HINT = install_hint("cpu")

_WHEEL = "intel_opencl_rt"
_LIBRARY = "intelocl64.dll" if sys.platform == "win32" else "libintelocl.so"
_FOLDER = "Library/bin" if sys.platform == "win32" else "lib"

_OPTIONS = "CL_CONFIG_LLVM_OPTIONS"
WORKAROUNDS = {
    # With AVX-512, this pass gets a constant of all ones wrong when it moves int64 work to vectors.
    "2026.2": ["-disable-x86-scalar-to-vector"],
}
"""The compiler options for each release that the extra `cpu` admits. An unknown option ends the process."""


def find_library() -> Path | None:
    """Where an environment has it, or else where the wheel's file list says, which is slow to read."""
    usual = Path(sys.prefix, _FOLDER, _LIBRARY)
    if usual.is_file():
        return usual.resolve()
    from importlib import metadata

    try:
        files = metadata.files(_WHEEL) or []
    except metadata.PackageNotFoundError:
        files = []
    candidates = [Path(str(file.locate())) for file in files if file.name == _LIBRARY]
    return next((path.resolve() for path in candidates if path.is_file()), None)


def load_cpu_runtime() -> ctypes.CDLL:
    path = find_library()
    if path is None:
        raise XpucError("Intel's CPU runtime for OpenCL is not installed", INSTALL_HINT)
    _apply_workarounds()
    try:
        if sys.platform == "win32":
            # The runtime loads TBB and its compiler later, from its own folder.
            os.add_dll_directory(str(path.parent))
        return ctypes.CDLL(str(path))
    except OSError as error:
        # A process has one libtbb.so.12, whichever was loaded first.
        if "undefined symbol: _ZN3tbb" in str(error):
            raise XpucError(
                "Intel's CPU runtime needs a newer TBB than the one that another package has loaded",
                "load a model on the device `cpu` before you import that package, which may be OpenVINO",
            ) from None
        raise XpucError(f"cannot load {path} ({error})", INSTALL_HINT) from None


def _apply_workarounds() -> None:
    release = _installed_release()
    if release not in WORKAROUNDS:
        warn_once(
            f"xpuc: Intel's CPU runtime is {release}, and xpuc knows the faults of {', '.join(WORKAROUNDS)} "
            f"only; check its results with `xpuc verify`, or {INSTALL_HINT}"
        )
        return
    options = os.environ.get(_OPTIONS, "").split()
    os.environ[_OPTIONS] = " ".join(options + [each for each in WORKAROUNDS[release] if each not in options])


def _installed_release() -> str:
    """From the name of the wheel's `.dist-info`. Importing `importlib.metadata` would slow every start."""
    folders = (folder for place in sys.path for folder in Path(place).glob(f"{_WHEEL}-*.dist-info"))
    releases = (".".join(folder.stem.partition("-")[2].split(".")[:2]) for folder in folders)
    return next(releases, "of an unknown version")
