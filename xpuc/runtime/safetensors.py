"""The safetensors format: written one tensor at a time, and read by mapping.

A file is the header's length as a little-endian uint64, the header in JSON, and the tensors with no gaps.
"""

import json
import mmap
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from xpuc.runtime.documents import check_length, parse_document
from xpuc.runtime.dtypes import DTYPES, Array, as_bytes
from xpuc.runtime.errors import XpucError
from xpuc.runtime.files import reading

ALIGNMENT = 64
"""The tensors start at a multiple of this."""

_KINDS = {"bfloat": "BF", "float": "F", "uint": "U", "int": "I", "complex": "C", "bool": "BOOL"}
_CODES = {name: re.sub("[a-z]+", lambda kind: _KINDS[kind[0]], name) for name in DTYPES}
"""The format has no code of its own for complex128, so other readers do not know `C128`."""
_NAMES = {code: name for name, code in _CODES.items()}


class Contents(NamedTuple):
    tensors: dict[str, Array]
    metadata: dict[str, str]


def write_tensors(
    file: IO[bytes], tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None
) -> None:
    for piece in serialize(tensors, metadata):
        file.write(piece)


def serialize(
    tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None
) -> Iterator[bytes | memoryview]:
    # Widest first: with no gaps allowed, that is what aligns each tensor for its type.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield as_bytes(tensors[name]).data


def read_tensors(path: Path) -> Contents:
    with reading(path) as file:
        try:
            return map_tensors(file)
        except ValueError as error:
            raise XpucError(
                f"{path} is not a whole safetensors file: {error}",
                "if it is from torch.save, write it with safetensors.torch.save_model; else copy it again",
            ) from error


def map_tensors(file: IO[bytes]) -> Contents:
    """Read-only views of the tensors in `file`, which may then be closed. Raises `ValueError`."""
    if not file.seek(0, os.SEEK_END):
        raise ValueError("it has no header")
    mapping = map_file(file)
    return view_tensors(mapping, 0, len(mapping))


def map_file(file: IO[bytes]) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def view_tensors(mapping: mmap.mmap, start: int, size: int) -> Contents:
    content = np.frombuffer(mapping, np.uint8)[start:][:size]
    header_bytes = int.from_bytes(content[:8].tobytes(), "little")
    if 8 + header_bytes > len(content) or content[8:9].tobytes() != b"{":
        raise ValueError("it has no header")
    check_length(header_bytes, "its header")
    header = parse_document(content[8:][:header_bytes].tobytes(), "its header")
    data, notes = content[8 + header_bytes :], header.pop("__metadata__", None)
    try:
        # A checkpoint may hold types that no model of ours can use, beside those that one does.
        known = {name: entry for name, entry in header.items() if entry["dtype"] in _NAMES}
        tensors = {name: _view(name, entry, data) for name, entry in known.items()}
    except (KeyError, TypeError) as error:
        raise ValueError("its header is malformed") from error
    spans = sorted((*entry["data_offsets"], name) for name, entry in known.items() if tensors[name].size)
    for (_, end, first), (begin, _, second) in pairwise(spans):
        if begin < end:
            raise ValueError(f"{first!r} and {second!r} overlap")
    pairs = notes.items() if isinstance(notes, dict) else ()
    return Contents(tensors, {key: value for key, value in pairs if isinstance(value, str)})


def find_mapping(array: Array) -> mmap.mmap | None:
    """The read-only mapping that `array` is a view of, if any."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview) and owner.readonly and isinstance(owner.obj, mmap.mmap):
        return owner.obj
    return None


def release_pages(array: Array) -> None:
    """If `array` is mapped from a file, take what was read of the file out of this process's resident set."""
    if (mapping := find_mapping(array)) is not None:
        release_range(mapping, range(len(mapping)))


def release_range(mapping: mmap.mmap, span: range) -> None:
    if hasattr(mmap, "MADV_DONTNEED"):
        start = span.start - span.start % mmap.PAGESIZE
        with suppress(OSError):  # Locked pages stay.
            mapping.madvise(mmap.MADV_DONTNEED, start, span.stop - start)


def _view(name: str, entry: Mapping[str, Any], data: Array) -> Array:
    span, shape = entry["data_offsets"], entry["shape"]
    if not (_are_counts(span) and _are_counts(shape) and len(span) == 2 and span[0] <= span[1]):
        raise ValueError(f"the header of {name!r} is malformed")
    begin, end = span
    if end > len(data):
        raise ValueError(f"it ends before {name!r} does")
    try:
        tensor: Array = data[begin:end].view(DTYPES[_NAMES[entry["dtype"]]]).reshape(shape)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"the bytes of {name!r} do not fit its shape") from error
    return tensor


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and value >= 0 for value in values)
