"""How the elements of a quantized tensor follow from its codes, and from what its groups share."""

import math
from typing import Literal

import msgspec

from xpuc.format.quantization import GROUPS

FLOAT_CODES = {"float8_e4m3fn": (3, 7), "float8_e5m2": (2, 15)}
"""For each type, the bits of its mantissa and the bias of its exponent."""

PLANE_PADDING = 32
"""Planes are padded to a multiple of so many codes, which is a word of the narrowest."""

Part = Literal["scales", "block_scales", "zeros", "offsets", "block_offsets"]


class Coding(msgspec.Struct, frozen=True, omit_defaults=True):
    """An element is `(code + bias - zero) * (scale * block scale) + offset * block offset`.

    Codes are signed. Those of 8 bits are bytes, and two of 4 bits share a byte, the first in the low half.
    Other widths are cut into *planes* of 4, 2 and 1 bits, the highest bits first. In each word of a plane,
    code `n` lies in byte `n % 4`, above the codes before it. So a shift and a mask take four at a time.
    """

    bits: int
    axis: int
    group: int
    """So many elements along `axis` share a scale, a zero and an offset."""
    parts: tuple[Part, ...] = ("scales",)
    """The tensors that it has after its planes."""
    block: int = 0
    """So many elements share a block scale and a block offset."""
    bias: int = 0
    float_type: str = ""
    """If the codes are floats, a key of `FLOAT_CODES`."""
    has_long_scales: bool = False
    """Whether a scale may have more bits than a half type holds."""

    @property
    def has_planes(self) -> bool:
        return self.bits not in GROUPS

    @property
    def planes(self) -> list[tuple[int, int]]:
        """The width of each, and the lowest bit of a code that it holds."""
        return [(width, self.bits % width) for width in (8, 4, 2, 1) if self.bits & width]

    @property
    def word_bits(self) -> int:
        """Of a code as a kernel has it. Planes are joined in the high bits of a byte."""
        return 8 if self.has_planes else self.bits

    @property
    def run(self) -> int:
        """The elements that a kernel sums before it scales them."""
        return math.gcd(self.group, GROUPS[self.word_bits])

    @property
    def is_shifted(self) -> bool:
        """Whether a code of 0 may stand for another value."""
        return bool(self.bias) or "zeros" in self.parts or "offsets" in self.parts

    @property
    def is_plain(self) -> bool:
        """Whether it is integers as they lie in memory, times halves: all that some matrix schedules take."""
        is_odd = self.has_planes or self.is_shifted or self.has_long_scales or self.float_type
        return self.run >= GROUPS[4] and not is_odd

    def sharing(self, part: Part) -> int:
        return self.block if part.startswith("block_") else self.group
