"""Runs `xpuc` commands, a line of standard input each, with what Windows lacks taken away.

A library loads only by its Windows name, for which the Linux one stands in.
"""

import ctypes
import importlib
import mmap
import os
import pkgutil
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

# These ask for the platform as they are imported, and must get the true answer.
for name in ("click", "ml_dtypes", "multiprocessing", "numpy.random", "subprocess", "tempfile", "uuid"):
    importlib.import_module(name)
for name in ("concurrent.futures.thread", "importlib.metadata", "platform", "zipfile"):
    importlib.import_module(name)
sys.modules["platform"].platform()

LIBRARIES = {
    "ze_loader.dll": "libze_loader.so.1",
    "vulkan-1.dll": "libvulkan.so.1",
    "OpenCL.dll": "libOpenCL.so.1",
    str(Path("Library/bin/intelocl64.dll").resolve()): sys.argv[1],
}
UNIX_MODULES = "fcntl grp pwd resource termios"
UNIX_NAMES = {
    os: "fork register_at_fork getuid geteuid getgid getpgid killpg chown fchmod fchown fdatasync "
    "pread pwrite posix_fadvise posix_fallocate sched_getaffinity statvfs sysconf uname "
    "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_TMPFILE",
    mmap: "MADV_DONTNEED MADV_SEQUENTIAL MADV_WILLNEED MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
    signal: "SIGALRM SIGBUS SIGHUP SIGKILL SIGPIPE alarm pthread_kill pthread_sigmask setitimer",
    time: "clock_gettime clock_gettime_ns",
}


def open_file(path, *arguments, open=os.open, **options):
    if os.path.isdir(path):
        raise PermissionError(13, "Permission denied", path)
    return open(path, *arguments, **options)


class Library(ctypes.CDLL):
    def __init__(self, name):
        print("library", Path(name).name)
        super().__init__(LIBRARIES[name])


sys.modules.update(dict.fromkeys([*UNIX_MODULES.split(), "torch", "torch_mlir"]))
for module, names in UNIX_NAMES.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.platform, sys.prefix = "win32", os.getcwd()
ctypes.windll = SimpleNamespace(kernel32=SimpleNamespace(SwitchToThread=ctypes.CDLL(None).sched_yield))
ctypes.CDLL, os.open = Library, open_file
os.add_dll_directory = lambda folder: print("folder", folder)

import xpuc.cli  # noqa: E402

for package in (xpuc.runtime, xpuc.cli):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
for line in sys.stdin:
    xpuc.cli.main(["--debug", *line.split()], standalone_mode=False)
