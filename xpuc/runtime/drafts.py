"""A file that is being written, and takes the place of another only once it is whole.

On Linux it has no name until then, so it vanishes with a process that is killed. A draft that does have a
name is locked by its writer, which tells it from one that a dead process left.
"""

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_DESCRIPTORS = Path("/proc/self/fd")
_ANY_NAME = f"xpuc-{'[0-9a-f]' * 16}.tmp"


class Draft:
    def __init__(self, destination: Path) -> None:
        self.destination = destination
        self._path = destination.with_name(f"xpuc-{os.urandom(8).hex()}.tmp")
        unnamed = _open_unnamed(destination.parent)
        self._has_name = unnamed is None
        self.file = _open_named(self._path) if unnamed is None else unnamed

    def finish(self) -> None:
        """Bring it to the disk, with the permissions of the file that it replaces."""
        self.file.flush()
        os.fsync(self.file.fileno())
        # NumPy writes an array through C's own buffer, and does not say when the last of it is refused.
        if os.fstat(self.file.fileno()).st_size < self.file.tell():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with suppress(OSError):
            mode = stat.S_IMODE(self.destination.stat().st_mode)
            os.chmod(self._path if self._has_name else self.file.fileno(), mode)

    def publish(self, path: Path) -> None:
        """Give it this name in its folder."""
        if not self._has_name:
            # A link cannot replace a file, so a draft that must do that has a name for a moment.
            with suppress(FileExistsError):
                return self._link(path)
            self._link(self._path)
        if sys.platform == "win32":
            self.file.close()  # Windows renames no open file.
        self._path.replace(path)

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()
        with suppress(OSError):
            self._path.unlink()

    def _link(self, path: Path) -> None:
        # Python follows the link in /proc only if it is given a folder's descriptor, which goes unused here.
        descriptor = self.file.fileno()
        os.link(_DESCRIPTORS / str(descriptor), path, src_dir_fd=descriptor)


def remove_abandoned(folder: Path) -> None:
    """Delete the drafts that killed processes left. Those of earlier releases start with a dot."""
    with suppress(OSError):
        for path in folder.glob(f"*{_ANY_NAME}"):
            if path.name.startswith(("xpuc-", ".xpuc-")) and path.is_file():
                with suppress(OSError), _unless_in_use(path):
                    path.unlink()


@contextmanager
def _unless_in_use(path: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield  # Windows deletes no open file.
        return
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """None where the system or the file system has no such files, as on NFS."""
    if sys.platform != "linux" or not _DESCRIPTORS.is_dir():
        return None
    try:
        return _locked(os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb"))
    except OSError:
        return None


def _open_named(path: Path) -> BinaryIO:
    # Until it is locked, another process may take it for abandoned.
    while True:
        file = _locked(path.open("xb"))
        if path.exists():
            return file
        file.close()


def _locked(file: BinaryIO) -> BinaryIO:
    if sys.platform != "win32":
        with suppress(OSError):  # Where there are no locks, nobody removes it either.
            fcntl.flock(file, fcntl.LOCK_EX)
    return file
