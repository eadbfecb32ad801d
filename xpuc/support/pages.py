"""Taking pages that are no longer needed out of the process's memory.

A checkpoint is mapped, and each page that is touched would count as resident for as long as the model lives.
"""

import ctypes
import mmap
import sys
from contextlib import suppress

import numpy as np

_LEAST_BYTES = 4 * 2**20

# From Linux's Documentation/admin-guide/mm/pagemap.rst: the flags in the 64 bits that each page has.
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


def release_free_memory() -> None:
    """glibc keeps what a compiler has freed, in pieces that no tensor fits."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def release_pages(address: int, nbytes: int) -> None:
    """It changes no byte: a later read maps the pages again. Memory that no file holds is left alone."""
    if sys.platform != "linux" or nbytes < _LEAST_BYTES:
        return
    first, end = -(-address // mmap.PAGESIZE), (address + nbytes) // mmap.PAGESIZE
    with suppress(OSError), open("/proc/self/pagemap", "rb") as pagemap:
        pagemap.seek(first * 8)
        flags = np.frombuffer(pagemap.read((end - first) * 8), np.uint64)
        # A page that has been written is the process's own, and would be lost.
        of_a_file = flags[flags & (_PRESENT | _SWAPPED) != 0] & _OF_A_FILE
        if len(flags) == end - first and len(of_a_file) and of_a_file.all():
            start, length = (
                ctypes.c_void_p(first * mmap.PAGESIZE),
                ctypes.c_size_t(len(flags) * mmap.PAGESIZE),
            )
            ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)
