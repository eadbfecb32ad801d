"""Files that stay open, so that weights can be read when they are needed and take no memory meanwhile.

They are not mapped. A mapping follows whatever is written into its file, and raises SIGBUS past a new end.
"""

import os
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xpuc.support.errors import XpucError
from xpuc.support.workers import running

if sys.platform == "win32":
    from xpuc.support.windows import reopen
else:
    from os import dup as reopen

PIECE_BYTES = 8 * 2**20
_MOST_THREADS = 8
CLOCK_TICK_NS = 2 * 10**9
"""The coarsest of any file system, FAT's. Two writes within one tick leave the same times on a file."""

# A CRC is a polynomial over two values, modulo this one. Its highest bit is the constant term.
_MODULUS = 0xEDB88320
_ONE = 1 << 31


class Stamp(NamedTuple):
    """What a write to a file changes."""

    nbytes: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, file: int | Path) -> "Stamp":
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class OpenFile:
    """Threads and forked processes may read it at once. It is closed when it is collected."""

    def __init__(self, file: IO[bytes], name: object) -> None:
        self._name, self._descriptor = name, reopen(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._seeking = threading.Lock()

    def read(self, span: range) -> NDArray[np.uint8]:
        content, done = np.empty(len(span), np.uint8), 0
        while done < len(span):
            try:
                count = self._read_into(content[done:].data, span.start + done)
            except OSError as error:
                raise XpucError(f"cannot read {self._name}: {error.strerror or error}") from error
            if not count:
                raise self._overwritten()
            done += count
        return content

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if sys.platform != "win32":
            return os.preadv(self._descriptor, [buffer], offset)
        with self._seeking, open(self._descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)

    def _overwritten(self) -> XpucError:
        return XpucError(
            f"{self._name} was overwritten while it was in use, so its weights can no longer be read",
            "load it again; to replace a file that is in use, rename the new one onto it, as `mv` does",
        )


class WatchedFile(OpenFile):
    """A file that others may write to. After `scanning`, a read gives the bytes of then, or an error."""

    def __init__(self, file: IO[bytes], name: object) -> None:
        super().__init__(file, name)
        self._stamp = Stamp.of(self._descriptor)
        is_recent = time.time_ns() - self._stamp.changed_ns < CLOCK_TICK_NS
        # Python has no time of change on Windows, and a copy there keeps the time of modification.
        self._may_change_unseen = is_recent or sys.platform == "win32"
        self._crcs: dict[range, int] = {}
        self.nbytes = self._stamp.nbytes

    def read(self, span: range) -> NDArray[np.uint8]:
        content = super().read(span)
        # A new stamp proves nothing: renaming another file onto this one gives it one too.
        if self._may_change_unseen or Stamp.of(self._descriptor) != self._stamp:
            for piece in _pieces(span):
                self._compare(piece, content[piece.start - span.start :][: len(piece)])
        return content

    @contextmanager
    def scanning(self, whole: range, spans: Iterable[range]) -> Iterator[Callable[[], int]]:
        """Take the CRC-32s of the `spans` of `whole` that will be read, on other threads.

        It gives the function that waits for them, and returns the CRC-32 of `whole`.
        """
        cuts = {end for span in (whole, *spans) if span for end in (span.start, span.stop)}
        pieces = [piece for ends in pairwise(sorted(cuts)) for piece in _pieces(range(*ends))]

        def scan(piece: range) -> None:
            self._compare(piece, OpenFile.read(self, piece))

        def wait() -> int:
            finish()
            if Stamp.of(self._descriptor).modified_ns != self._stamp.modified_ns:
                raise self._overwritten()
            return _joined_crc((self._crcs[piece], len(piece)) for piece in pieces)

        # Long pieces first: a thread waits for the GIL after each, for as long as the caller is busy.
        jobs = (partial(scan, piece) for piece in sorted(pieces, key=len, reverse=True))
        with running(jobs, min(1 + len(whole) // PIECE_BYTES, _MOST_THREADS)) as finish:
            yield wait

    def _compare(self, piece: range, content: NDArray[np.uint8]) -> None:
        crc = zlib.crc32(content.data)
        if self._crcs.setdefault(piece, crc) != crc:
            raise self._overwritten()


def _pieces(span: range) -> list[range]:
    return [span[first : first + PIECE_BYTES] for first in range(0, len(span), PIECE_BYTES)]


def _joined_crc(pieces: Iterable[tuple[int, int]]) -> int:
    """The CRC-32 of consecutive pieces, from the CRC-32 and the length of each."""
    whole = 0
    for crc, nbytes in pieces:
        whole = _multiply(whole, _power_of_x(8 * nbytes)) ^ crc
    return whole


@lru_cache(maxsize=1024)
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return _ONE >> exponent
    half = exponent // 2
    return _multiply(_power_of_x(half), _power_of_x(exponent - half))


def _multiply(left: int, right: int) -> int:
    product = 0
    for degree in range(32):
        if left & _ONE >> degree:
            product ^= right
        right = right >> 1 ^ _MODULUS * (right & 1)
    return product
