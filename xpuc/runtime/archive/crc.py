"""The CRC-32 of mapped weights, on several cores and behind other work, since every load waits for it."""

import mmap
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial

from xpuc.runtime.safetensors import release_range
from xpuc.runtime.workers import running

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
    crcs: dict[range, int] = {}

    def compute(piece: range) -> None:
        crcs[piece] = zlib.crc32(memoryview(mapping)[piece.start : piece.stop])
        release_range(mapping, piece)

    def combine() -> int:
        finish()
        crc = 0
        for piece in pieces:
            crc = _multiply(crc, _power_of_x(8 * len(piece))) ^ crcs[piece]
        return crc

    with running((partial(compute, piece) for piece in pieces), _MOST_THREADS) as finish:
        yield combine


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
