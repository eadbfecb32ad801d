"""Intel's CPU runtime, straight from the `intel-opencl-rt` wheel.

The wheel's `.icd` file holds a dead path, so the system's loader does not find it.
"""

import ctypes
import mmap
import os
import sys
from pathlib import Path

from xpuc.support.errors import XpucError
from xpuc.support.extras import install_hint

INSTALL_HINT = install_hint("cpu")

_LIBRARY = "intelocl64.dll" if sys.platform == "win32" else "libintelocl.so"
_FOLDER = "Library/bin" if sys.platform == "win32" else "lib"
_OPTIONS = "CL_CONFIG_LLVM_OPTIONS"
_FAULTY_PASS_OFF = "-disable-x86-scalar-to-vector"


def find_library() -> Path | None:
    """Where an environment has it, or else where the wheel's file list says, which is slow to read."""
    usual = Path(sys.prefix, _FOLDER, _LIBRARY)
    if usual.is_file():
        return usual.resolve()
    from importlib import metadata

    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        files = []
    candidates = [Path(str(file.locate())) for file in files if file.name == _LIBRARY]
    return next((path.resolve() for path in candidates if path.is_file()), None)


def load_cpu_runtime() -> ctypes.CDLL:
    path = find_library()
    if path is None:
        raise XpucError("Intel's CPU runtime for OpenCL is not installed", INSTALL_HINT)
    try:
        _turn_off_faulty_pass(path)
        if sys.platform == "win32":
            # The runtime loads TBB and its compiler later, from its own folder.
            os.add_dll_directory(str(path.parent))
        return ctypes.CDLL(str(path))
    except (OSError, ValueError) as error:
        # A process has one libtbb.so.12, whichever was loaded first.
        if "undefined symbol: _ZN3tbb" in str(error):
            raise XpucError(
                "Intel's CPU runtime needs a newer TBB than the one that another package has loaded",
                "load a model on the device `cpu` before you import that package, which may be OpenVINO",
            ) from None
        raise XpucError(f"cannot load {path} ({error})", INSTALL_HINT) from None


def _turn_off_faulty_pass(library: Path) -> None:
    """With AVX-512, release 2026.2 gets a constant of all ones wrong when it moves int64 work to vectors.

    An option that a release does not know ends the process, so the library must have its name.
    """
    options = os.environ.get(_OPTIONS, "").split()
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if _FAULTY_PASS_OFF not in options and content.find(_FAULTY_PASS_OFF[1:].encode() + b"\0") >= 0:
            os.environ[_OPTIONS] = " ".join([*options, _FAULTY_PASS_OFF])
