"""The CRC-32 of mapped weights, on several cores and behind other work, since every load waits for it."""

import mmap
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial

from xpuc.runtime.safetensors import release_range

PIECE_BYTES = 16 * 2**20
_MOST_THREADS = 8

# A CRC is a polynomial over two values, modulo this one. Its highest bit is the constant term.
_MODULUS = 0xEDB88320
_ONE = 1 << 31


@contextmanager
def computing_crc(mapping: mmap.mmap, start: int, size: int) -> Iterator[Callable[[], int]]:
    """Gives the function that waits for the CRC of that part of the mapping."""
    whole = range(start, start + size)
    pieces = [whole[first : first + PIECE_BYTES] for first in range(0, size, PIECE_BYTES)]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))

    def begin(piece: range) -> Callable[[], int]:
        work = partial(_crc_of, mapping, piece)
        try:
            return pool.submit(work).result if len(pieces) > 1 else work
        except RuntimeError:  # The process may start no thread, or is exiting.
            return work

    def finish() -> int:
        crc = 0
        for piece, result in zip(pieces, results, strict=True):
            crc = _multiply(crc, _power_of_x(8 * len(piece))) ^ result()
        return crc

    try:
        results = list(map(begin, pieces))
        yield finish
    finally:
        pool.shutdown(cancel_futures=True)


def _crc_of(mapping: mmap.mmap, piece: range) -> int:
    crc = zlib.crc32(memoryview(mapping)[piece.start : piece.stop])
    release_range(mapping, piece)
    return crc


@lru_cache(maxsize=64)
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
