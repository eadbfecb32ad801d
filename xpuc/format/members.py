"""Reading the members of a zip file that is not trusted."""

import struct
import zipfile
from collections import Counter
from collections.abc import Iterable
from typing import IO

MANIFEST, CHECKSUMS, WEIGHTS = "manifest.json", "checksums.json", "weights.safetensors"

LOCAL_HEADER = struct.Struct("<26xHH")
"""From PKWARE's APPNOTE.TXT. A local header (4.3.7) ends in the lengths of the name and the extra fields."""
_ENCRYPTED = 0x41

_MOST_EXPANSION = 256
_SPARE_BYTES = 32 * 2**20
"""Members may together unpack to `_MOST_EXPANSION` times their stored size, and this much more."""


class Members:
    """Whatever is odd about them raises `ValueError`."""

    def __init__(self, archive: zipfile.ZipFile, file: IO[bytes]) -> None:
        self._archive, self._file = archive, file
        self._read: list[zipfile.ZipInfo] = []
        self.names = set(archive.namelist())
        for name, times in Counter(archive.namelist()).items():
            if times > 1:
                raise ValueError(f"it has {times} members called {name}")
        listed = sorted(archive.infolist(), key=lambda info: info.header_offset)
        ends = [*(info.header_offset for info in listed[1:]), archive.start_dir]
        # This makes the stored sizes real, so that the limit on expansion can rest on them.
        for info, end in zip(listed, ends, strict=True):
            if not 0 <= info.header_offset <= end - LOCAL_HEADER.size - info.compress_size:
                raise ValueError(f"its member {info.filename} overlaps what lies beside it")

    def find(self, name: str) -> zipfile.ZipInfo:
        try:
            info = self._archive.getinfo(name)
        except KeyError:
            raise ValueError(f"it has no member {name}") from None
        if info.flag_bits & _ENCRYPTED:
            raise ValueError(f"{name} is encrypted")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed by method {info.compress_type}, and not by deflate")
        return info

    def read(self, names: Iterable[str]) -> dict[str, bytes]:
        """Their contents, once each has passed its CRC."""
        wanted = list(map(self.find, names))
        self._read += wanted
        check_expansion(self._read)
        return {info.filename: self._unpack(info) for info in wanted}

    def locate(self, name: str) -> range:
        """The bytes of the file that hold a member that is not compressed. Its CRC is left to the caller."""
        info = self.find(name)
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed, so it cannot be read in place")
        if info.file_size != info.compress_size:
            raise ValueError(f"{name} is listed with two sizes")
        self._archive.open(info).close()  # This checks the local header.
        self._file.seek(info.header_offset)
        lengths = LOCAL_HEADER.unpack(self._file.read(LOCAL_HEADER.size))
        start = self._file.tell() + sum(lengths)
        return range(start, start + info.file_size)

    def _unpack(self, info: zipfile.ZipInfo) -> bytes:
        with self._archive.open(info) as member:
            # Without a count, zipfile inflates all that there is before it looks at the listed size.
            content = member.read(info.file_size + 1)
        if len(content) != info.file_size:
            raise ValueError(f"{info.filename} is shorter than it is listed")
        return content


def check_expansion(members: Iterable[zipfile.ZipInfo]) -> None:
    sizes = [(info.file_size, info.compress_size) for info in members]
    unpacked, stored = map(sum, zip(*sizes, strict=True))
    if unpacked > (limit := _MOST_EXPANSION * stored + _SPARE_BYTES):
        raise ValueError(f"{stored:,} bytes of it unpack to {unpacked:,}, and the limit is {limit:,}")


def changed_error(member: str) -> ValueError:
    return ValueError(f"{member} has changed since it was saved")
