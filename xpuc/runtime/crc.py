"""The CRC-32 of a whole from those of its pieces, which several cores can then take at once."""

from collections.abc import Iterable
from functools import lru_cache

# A CRC is a polynomial over two values, modulo this one. Its highest bit is the constant term.
_MODULUS = 0xEDB88320
_ONE = 1 << 31


def joined_crc(pieces: Iterable[tuple[int, int]]) -> int:
    """`pieces` has the CRC and the length of each, in order."""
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
