"""The container, as ggml's gguf.md specifies it.

`gguf.GGUFReader` makes arrays for each token, which takes seconds, and it believes any count in a file.
"""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from xpuc.compiler.loading.kinds import SPLIT_GGUF
from xpuc.format.dtypes import DTYPES
from xpuc.format.repository import file_within
from xpuc.format.weight_store import FileTensor
from xpuc.support.errors import XpucError
from xpuc.support.files import reading_download
from xpuc.support.open_files import WatchedFile

_VERSIONS = (2, 3)
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
"""For each `GGUFValueType` that is a number, its code in `struct`."""
_MOST_HEADER_BYTES = 2**27
_MOST_VALUES = 2**22
"""The largest vocabularies have a quarter of a million tokens, each with a score, a type and two merges."""
_MOST_ENTRIES = 2**16
"""Of keys, and of tensors."""
_MOST_AXES = 4
_REQUIRED: Any = object()


@dataclass(frozen=True)
class StoredTensor:
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    """In PyTorch's order."""
    rows: FileTensor
    """Its bytes, with the last axis counted in them."""


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if key not in self.metadata:
            if default is _REQUIRED:
                raise damaged(self.path, f"it lacks {key}")
            return default
        try:
            return msgspec.convert(self.metadata[key], kind)
        except msgspec.ValidationError as error:
            raise damaged(self.path, f"its {key} is not valid: {error}") from None


def damaged(path: Path, reason: str) -> XpucError:
    return XpucError(f"{path} is cut short or damaged: {reason}", "download, copy or convert it again")


def open_gguf(path: Path) -> GgufFile:
    """Any part of a split file stands for all of them."""
    given = _open_part(path)
    count = given.get("split.count", int, 1)
    if count <= 1:
        return given
    if not (named := SPLIT_GGUF.fullmatch(path.name)):
        raise XpucError(
            f"{path} is one of {count} parts, and its name does not lead to the others",
            f"keep them in one folder, named as in model-00001-of-{count:05}.gguf",
        )
    parts = []
    for number in range(count):
        name = f"{named[1]}-{number + 1:05}-of-{count:05}.gguf"
        parts.append(given if name == path.name else _open_part(file_within(path.parent, name)))
        if (parts[-1].get("split.no", int), parts[-1].get("split.count", int)) != (number, count):
            raise damaged(parts[-1].path, f"it is not part {number + 1} of {count}")
    tensors = {name: each for part in parts for name, each in part.tensors.items()}
    if not len(tensors) == sum(len(part.tensors) for part in parts) == given.get("split.tensors.count", int):
        raise damaged(path, "its parts are not those of one model")
    return GgufFile(path, parts[0].metadata, tensors)


def _open_part(path: Path) -> GgufFile:
    with reading_download(path) as stream:
        file, header = WatchedFile(stream, path), _Header(stream)
        try:
            metadata, entries = header.read(path)
            alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
            if type(alignment) is not int or alignment < 1:
                raise ValueError("its alignment is not valid")
            data = range(stream.tell() + -stream.tell() % alignment, file.nbytes)
            tensors = {name: _locate(name, *entry, file, data) for name, entry in entries.items()}
            spans = sorted((each.rows.span for each in tensors.values()), key=lambda span: span.start)
            if any(second.start < first.stop for first, second in pairwise(spans)):
                raise ValueError("its tensors overlap")
        except ValueError as error:
            raise damaged(path, str(error)) from None
    return GgufFile(path, metadata, tensors)


def _locate(
    name: str, shape: tuple[int, ...], number: int, offset: int, file: WatchedFile, data: range
) -> StoredTensor:
    if number not in GGML_QUANT_SIZES:
        raise XpucError(
            f"the tensor {name!r} has the type {number}, which the gguf package does not know",
            "take the model in another quantization, such as Q4_K_M",
        )
    kind = GGMLQuantizationType(number)
    elements, nbytes = GGML_QUANT_SIZES[kind]
    if not shape or 0 in shape or shape[-1] % elements:
        raise ValueError(f"{name!r} cannot be {kind.name}{list(shape)}")
    in_bytes = (*shape[:-1], shape[-1] // elements * nbytes)
    if offset + math.prod(in_bytes) > len(data):
        raise ValueError(f"it ends before {name!r} does")
    span = data[offset : offset + math.prod(in_bytes)]
    return StoredTensor(kind, shape, FileTensor(file, span, DTYPES["uint8"], in_bytes))


class _Header:
    """Raises `ValueError`. What a count asks for is allocated only once it is known to be within limits."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._bytes_left, self._values_left = stream, _MOST_HEADER_BYTES, _MOST_VALUES

    def read(self, path: Path) -> tuple[dict[str, Any], dict[str, tuple[tuple[int, ...], int, int]]]:
        """The metadata, and each tensor's shape, type and offset."""
        magic, version, tensor_count, key_count = self._numbers("4sIQQ")
        if magic != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if version not in _VERSIONS:
            kind = f"of version {version}" if version % 2**16 else "for a big-endian machine"
            raise XpucError(f"{path} is a GGUF file {kind}", "take a little-endian one of version 2 or 3")
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise ValueError(f"it declares {tensor_count:,} tensors and {key_count:,} keys")
        metadata = {self._text(): self._value(*self._numbers("I")) for _ in range(key_count)}
        entries = {self._text(): self._entry() for _ in range(tensor_count)}
        if (len(metadata), len(entries)) != (key_count, tensor_count):
            raise ValueError("a name occurs twice")
        return metadata, entries

    def _entry(self) -> tuple[tuple[int, ...], int, int]:
        (rank,) = self._numbers("I")
        if rank > _MOST_AXES:
            raise ValueError(f"a tensor has {rank:,} axes")
        *extents, number, offset = self._numbers(f"{rank}QIQ")
        return tuple(reversed(extents)), number, offset

    def _value(self, kind: int) -> Any:
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        return self._values(*self._numbers("IQ"))

    def _values(self, kind: int, count: int) -> list[Any]:
        self._values_left -= count
        if self._values_left < 0:
            raise ValueError(f"its header declares more than {_MOST_VALUES:,} values")
        if kind == GGUFValueType.STRING:
            return [self._text() for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"its header has a value of the type {kind}")
        return list(self._numbers(f"{count}{_SCALARS[kind]}"))

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _take(self, count: int) -> bytes:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise ValueError(f"its header declares more than {_MOST_HEADER_BYTES >> 20} MiB")
        if len(content := self._stream.read(count)) < count:
            raise ValueError("it ends within its header")
        return content
