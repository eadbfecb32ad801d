"""The data file: first the code, which a library reads whole, then the weights, which it reads in turn."""

from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from xpuc.format.dtypes import Array, HostBytes, as_bytes
from xpuc.runtime.drivers.protocol import BUFFER_ALIGNMENT
from xpuc.support.progress import counting
from xpuc.tools.export import syntax

_MOST_CODE = 2**32 - 1
_PIECE_BYTES = 2**18
_FOLDING = 0x9E3779B97F4A7C15


def checksum_of(data: HostBytes) -> int:
    """As `runtime/support.c` computes it: Fletcher's of the fourth order, which is fast in plain C."""
    sums = np.zeros(4, np.uint64)
    for start in range(0, data.size, _PIECE_BYTES):
        piece = data[start : start + _PIECE_BYTES]
        running = np.pad(piece, (0, -piece.size % 4)).view("<u4").astype(np.uint64)
        for order in range(4):
            running[:1] += sums[order]
            sums[order] = np.cumsum(running, out=running)[-1]
    return sum(int(each) * _FOLDING**power for power, each in enumerate(sums[::-1])) % 2**64


class DataFile:
    def __init__(self) -> None:
        self._code = bytearray(b"xpuc data\n")
        self._offsets: dict[bytes, int] = {}
        # No list has the offset 0, which stands for none.
        self._lists = bytearray(2)
        self._list_offsets: dict[bytes, int] = {}
        self._weights: dict[object, tuple[int, Callable[[], Array]]] = {}

    def span(self, content: bytes) -> str:
        """The `Span` of some code."""
        return syntax.row(self._place(bytes(content), BUFFER_ALIGNMENT), len(content))

    def text(self, text: str) -> int:
        """The offset of a string in the code."""
        return self._place(text.encode() + b"\0", 1)

    def listed(self, content: bytes) -> int:
        """The offset of some steps or messages in the lists: the part of the code that a library keeps."""
        if content not in self._list_offsets:
            self._list_offsets[content] = len(self._lists)
            self._lists += content + bytes(len(content) % 2)
        return self._list_offsets[content]

    def weight(self, key: object, read: Callable[[], Array]) -> int:
        """Its place among the weights. It is not read until the file is written."""
        return self._weights.setdefault(key, (len(self._weights), read))[0]

    def write(self, file: BinaryIO, source: syntax.Source) -> dict[str, object]:
        """Gives the members of the `Model` that describe the file."""
        lists = self.span(bytes(self._lists))
        offset, rows = file.write(self._code), []
        with counting("writing weights", len(self._weights), "weight") as advance:
            for _, read in self._weights.values():
                data = as_bytes(read())
                rows.append(syntax.row(offset, data.size, f"{checksum_of(data):#x}u"))
                offset += file.write(data.data)
                advance(1)
        return {
            "data_bytes": offset,
            "code_bytes": len(self._code),
            "code_checksum": f"{checksum_of(np.frombuffer(self._code, np.uint8)):#x}u",
            "lists": lists,
            "weights": source.table("Weight", "weights", rows),
        }

    def _place(self, content: bytes, alignment: int) -> int:
        if content not in self._offsets:
            self._code += bytes(-len(self._code) % alignment)
            self._offsets[content] = len(self._code)
            self._code += content
        if len(self._code) > _MOST_CODE:
            raise syntax.past_limit("bytes of kernels", _MOST_CODE)
        return self._offsets[content]
