"""Level Zero without a GPU: the test driver, which executes kernels, and Intel's driver, which does not.

The loader reads its variables once in a process, so a process has one of the two.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers.headers import compile_c
from tests.helpers.tools import require, require_program
from xpuc.runtime.drivers.opencl.driver import find_library, load_cpu_runtime

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "tests" / "runtime" / "drivers" / "level_zero" / "driver"

_HEADERS = {
    "level_zero/ze_ddi.h": "libze-dev",
    "CL/cl.h": "opencl-c-headers",
    "spirv/unified1/spirv.h": "spirv-headers",
}
_FLAGS = ["-shared", "-fPIC", "-O1", "-g", "-Wall", "-fvisibility=hidden", "-pthread"]
_STAND_IN = "ze_loader.dll"
"""Under Wine the test driver is the loader too: see `wine.py`."""
_VALIDATION = {"ZE_ENABLE_VALIDATION_LAYER": "1", "ZE_ENABLE_PARAMETER_VALIDATION": "1"}

# Debug keys of Intel's driver, which then records commands for a device that is not there.
_SIMULATION = {
    "NEOReadDebugKeys": "1",
    "SetCommandStreamReceiver": "1",
    "NEO_CACHE_PERSISTENT": "0",
    # Newer drivers crash without these two.
    "UseAubStream": "0",
    "UseExternalAllocatorForSshAndDsh": "0",
}
_DEVICE_KEYS = ("ProductFamilyOverride", "HardwareInfoOverride", "ForceDeviceId", "OverrideRevision")
_SIMULATED_DEVICES = {
    "tgl": ("tgllp", "1x6x16", "9a49"),
    "adl": ("adl-p", "1x6x16", "4626"),
    "dg1": ("dg1", "1x6x16", "4905"),
    "dg2": ("dg2", "8x4x16", "56a0", "8"),
    "mtl": ("mtl-h", "2x4x16", "7d55"),
    "arl": ("arl-s", "1x4x16", "7d67"),
    "arl-h": ("arl-h", "2x4x16", "7d51"),
    "lnl": ("lnl-m", "2x4x8", "64a0"),
    "bmg": ("bmg", "5x4x8", "e20b"),
    "ptl": ("ptl-h", "2x6x8", "b080"),
    "wcl": ("wcl", "1x2x8", "fd80"),
    "nvl": ("nvl-s", "1x2x8", "d740"),
    "nvl-p": ("nvl-p", "2x6x8", "d750"),
    "cri": ("cri", "4x8x8", "674c"),
    "pvc": ("pvc", "4x16x8", "0bd5"),
}


def activate() -> None:
    """Give this process the test driver's GPU, which becomes its default device, and its children's.

    Call it before anything uses Level Zero. If a tool is missing it does nothing: see `require_test_driver`.
    """
    if not _find_missing():
        os.environ.update(_variables())


def require_test_driver() -> None:
    """For a test that uses the test driver in this process."""
    missing = _find_missing()
    require(not missing, str(missing))
    activate()


def environment(gpus: str = "56a0") -> dict[str, str]:
    """The whole environment for a subprocess that has the test driver's GPUs: see `gpus.c` for the ids."""
    missing = _find_missing()
    require(not missing, str(missing))
    return plain_environment() | _variables() | {"XPUC_TEST_GPUS": gpus}


def plain_environment() -> dict[str, str]:
    """The whole environment for a subprocess that sees the machine as it is, without the test driver."""
    ours = {"ZE_ENABLE_ALT_DRIVERS", "XPUC_TEST_OPENCL_LIBRARY", *_VALIDATION}
    return {name: value for name, value in os.environ.items() if name not in ours}


def current_driver() -> Path:
    """Where `.ci/install-tools` has unpacked a current driver, beside the ocloc that it puts on PATH."""
    root = Path(require_program("ocloc")).resolve().parents[1] / "root"
    require(root.is_dir(), "Debian sid's Intel GPU driver")
    return root


def python_with_driver(root: Path | None) -> list[str]:
    """The command for a Python that finds the driver unpacked in `root`, or with None the system's."""
    if root is None:
        return [sys.executable]
    # That driver needs a newer C library, and the library needs its own dynamic linker.
    libraries = Path(root, "usr/lib/x86_64-linux-gnu").absolute()
    return [str(libraries / "ld-linux-x86-64.so.2"), "--library-path", str(libraries), sys.executable]


def opencl_variables(root: Path | None) -> dict[str, str]:
    """What makes OpenCL's loader take that same driver."""
    [library] = Path(root or "/", "usr/lib").glob("*/intel-opencl/libigdrcl.so")
    return {"OCL_ICD_VENDORS": str(library)}


def simulated_dg2_environment() -> dict[str, str]:
    """The whole environment for a subprocess in which Intel's own driver presents an Arc A770."""
    require(_can_load("libze_loader.so.1"), "libze1")
    require(_can_load("libze_intel_gpu.so.1"), "Intel's GPU driver (intel-opencl-icd)")
    return simulated_environment("dg2")


def simulated_environment(family: str) -> dict[str, str]:
    """The same for a GPU of any family that the driver knows.

    Kernels build and launches are accepted, but nothing executes. The driver may write `.aub` files, so
    start the process in a temporary folder.
    """
    device = dict(zip(_DEVICE_KEYS, _SIMULATED_DEVICES[family], strict=False))
    return plain_environment() | _SIMULATION | device | _VALIDATION


def controls() -> ctypes.CDLL:
    """The test driver of this process, for the `test_driver_*` functions of `checks.c`."""
    require_test_driver()
    return ctypes.CDLL(str(_build()))


def _variables():
    load_cpu_runtime()  # It sets the runtime's options, which the test driver must inherit.
    paths = {"ZE_ENABLE_ALT_DRIVERS": str(_build()), "XPUC_TEST_OPENCL_LIBRARY": str(find_library())}
    return paths | _VALIDATION


@functools.cache
def _find_missing():
    if sys.platform == "win32":
        is_there = _can_load(_STAND_IN) and hasattr(ctypes.CDLL(_STAND_IN), "test_driver_rejections")
        return None if is_there else "the test driver of `make check-windows`"
    if not shutil.which("cc"):
        return "cc"
    if not _can_load("libze_loader.so.1"):
        return "libze1"
    if find_library() is None:
        return "intel-opencl-rt"
    if _library_path().exists():
        return None
    return next((package for header, package in _HEADERS.items() if compile_c(f"#include <{header}>")), None)


def _can_load(library):
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


@functools.cache
def _library_path():
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return ROOT / "build" / "level_zero" / f"libze_test_{digest.hexdigest()[:16]}.so"


def _build():
    if sys.platform == "win32":
        return _STAND_IN
    library = _library_path()
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        draft = Path(folder, library.name)
        subprocess.run(["cc", *_FLAGS, *sorted(SOURCES.glob("*.c")), "-o", draft, "-ldl"], check=True)
        # Parallel workers may all get here. A link is atomic, and keeps the file that another has loaded.
        with contextlib.suppress(FileExistsError):
            os.link(draft, library)
    return library
