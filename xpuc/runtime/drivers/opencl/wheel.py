"""Intel's CPU runtime, straight from the `intel-opencl-rt` wheel.

The wheel's `.icd` file holds a dead path, so the system's loader does not find it.
"""

import ctypes
import os
import sys
from pathlib import Path

from xpuc.support.errors import XpucError, warn_once
from xpuc.support.extras import install_hint

INSTALL_HINT = install_hint("cpu")

_WHEEL = "intel_opencl_rt"
_LIBRARY = "intelocl64.dll" if sys.platform == "win32" else "libintelocl.so"
_FOLDER = "Library/bin" if sys.platform == "win32" else "lib"

_OPTIONS = "CL_CONFIG_LLVM_OPTIONS"
_WORKAROUNDS = {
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
    if release not in _WORKAROUNDS:
        warn_once(
            f"xpuc: Intel's CPU runtime is {release}, and xpuc knows the faults of {', '.join(_WORKAROUNDS)} "
            f"only; check its results with `xpuc verify`, or {INSTALL_HINT}"
        )
        return
    options = os.environ.get(_OPTIONS, "").split()
    os.environ[_OPTIONS] = " ".join(options + [each for each in _WORKAROUNDS[release] if each not in options])


def _installed_release() -> str:
    """From the name of the wheel's `.dist-info`. Importing `importlib.metadata` would slow every start."""
    folders = (folder for place in sys.path for folder in Path(place).glob(f"{_WHEEL}-*.dist-info"))
    releases = (".".join(folder.stem.partition("-")[2].split(".")[:2]) for folder in folders)
    return next(releases, "of an unknown version")
