"""Files on Windows, which by default lets nobody delete, rename or replace one that is open."""

import ctypes
import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path

from xpuc.support import interrupts
from xpuc.support.errors import XpucError

assert sys.platform == "win32"

import msvcrt  # noqa: E402
from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID  # noqa: E402

_GENERIC_READ, _SHARE_READ_WRITE_DELETE, _OPEN_EXISTING = 1 << 31, 7, 3
_FORBIDDEN = re.compile(r'[<>:"|?*\0-\x1f]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d) *(\.|$)', re.IGNORECASE)
"""A name with a colon would not even fail: it is a hidden stream of another file."""

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
_kernel32.ReOpenFile.argtypes = HANDLE, DWORD, DWORD, DWORD
_kernel32.CreateFileW.restype = _kernel32.ReOpenFile.restype = ctypes.c_ssize_t


def open_shared(path: str, flags: int) -> int:
    """An opener for reading, which leaves others free to delete and rename the file."""
    if os.path.isdir(path):
        raise IsADirectoryError("Is a directory")  # Windows would say that access is denied.
    access = _GENERIC_READ, _SHARE_READ_WRITE_DELETE
    return _descriptor(_kernel32.CreateFileW(path, *access, None, _OPEN_EXISTING, 0, None))


def reopen(descriptor: int) -> int:
    """As `os.dup`, but with a position of its own, since Windows has no read that leaves that alone."""
    handle = msvcrt.get_osfhandle(descriptor)
    return _descriptor(_kernel32.ReOpenFile(handle, _GENERIC_READ, _SHARE_READ_WRITE_DELETE, 0))


def _descriptor(handle: int) -> int:
    if handle == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def replace(source: Path, destination: Path) -> None:
    """A file that is open or read-only cannot be replaced, but it can be moved out of the way."""
    try:
        return os.replace(source, destination)
    except PermissionError:
        if not destination.is_file():
            raise
    aside = destination.with_name(f"xpuc-{os.urandom(8).hex()}.old")
    with interrupts.held():
        destination.rename(aside)
        try:
            source.rename(destination)
        except OSError:
            aside.rename(destination)
            raise
        with suppress(OSError):
            aside.chmod(stat.S_IWRITE)
            aside.unlink()


def check_name(path: Path) -> None:
    if path.name != ".." and _FORBIDDEN.search(path.name):
        raise XpucError(
            f"cannot write {path}: Windows does not allow that name",
            'leave out < > : " | ? * and a last dot or space, and names of devices such as CON, AUX and NUL',
        )
