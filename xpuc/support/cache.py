"""What drivers and ocloc have built, kept on disk. Whatever goes wrong here costs time and nothing else.

An entry is a file: a checksum of its key and content, then the content. It appears by a rename and never
changes, so processes need no locks.
"""

import hashlib
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_LIMIT = 2**30
# Each shelf keeps to its share of the limit, so a write lists a few hundred files and not all of them.
_SHELVES = 32
_CHECKSUM_BYTES = 32
# The folder is the user's choice, and may hold other files.
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(xpuc|[0-9a-f]{16}\.draft)")


def cache_folder() -> Path | None:
    """None when the cache is turned off, or the user has no home."""
    if chosen := os.environ.get("XPUC_CACHE_DIR"):
        return None if chosen == "off" else Path(os.path.expanduser(chosen))
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA", "")
    elif sys.platform == "darwin":
        base = os.path.expanduser("~/Library/Caches")
    else:
        base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    return Path(base, "xpuc") if os.path.isabs(base) else None


class CacheEntry:
    def __init__(self, *inputs: bytes | str | int) -> None:
        """The place for the result of a build. `inputs` are all that the result depends on."""
        key = hashlib.sha256()
        for each in inputs:
            data = each if isinstance(each, bytes) else ascii(each).encode()
            key.update(len(data).to_bytes(8, "little") + data)
        self._key = key.digest()
        folder = cache_folder()
        self._path = folder and folder / f"{self._key[0] % _SHELVES:02x}" / f"{self._key.hex()}.xpuc"

    def read(self) -> bytes | None:
        """None unless the content is exactly what was written: a driver may crash on a damaged binary."""
        if self._path is None:
            return None
        try:
            # Opening a pipe would hang, and a file past the limit is no entry.
            if not self._path.is_file() or self._path.stat().st_size > _LIMIT // _SHELVES:
                return None
            with self._path.open("rb") as file:
                checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != self._checksum(content):
            return None
        with suppress(OSError):
            os.utime(self._path)
        return content

    def write(self, content: bytes) -> None:
        """There is no sync, since the checksum catches what a crash leaves half written."""
        room = _LIMIT // _SHELVES - _CHECKSUM_BYTES - len(content)
        if self._path is None or not content or room < 0:
            return
        shelf = self._path.parent
        draft = self._path.with_suffix(f".{os.urandom(8).hex()}.draft")
        try:
            # Entries are code, so other users must not be able to plant them.
            shelf.parent.mkdir(0o700, parents=True, exist_ok=True)
            shelf.mkdir(0o700, exist_ok=True)
            _trim(shelf, room)
            draft.write_bytes(self._checksum(content) + content)
            draft.replace(self._path)
        except OSError:
            with suppress(OSError):
                draft.unlink()

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self._key + content).digest()


def _trim(shelf: Path, room: int) -> None:
    """Keep the most recently used files that fit. Another process may be removing the same ones."""
    files = []
    for path in shelf.iterdir():
        if _OUR_FILES.fullmatch(path.name):
            with suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                path.unlink()
