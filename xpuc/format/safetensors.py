"""The safetensors format: written and read one tensor at a time.

A file is the header's length as a little-endian uint64, the header in JSON, and the tensors with no gaps.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from xpuc.format.dtypes import DTYPES, Array, as_bytes
from xpuc.format.schema import check_length, parse_document
from xpuc.format.weight_store import FileTensor, Tensor
from xpuc.support.errors import XpucError
from xpuc.support.files import reading_download
from xpuc.support.open_files import OpenFile, WatchedFile

ALIGNMENT = 64
"""The tensors start at a multiple of this."""

_KINDS = {"bfloat": "BF", "float": "F", "uint": "U", "int": "I", "complex": "C", "bool": "BOOL"}
_CODES = {name: re.sub("[a-z]+", lambda kind: _KINDS[kind[0]], name) for name in DTYPES}
"""The format has no code of its own for complex128, so other readers do not know `C128`."""
_FLOAT8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
"""A checkpoint may have them, though no artifact does."""
_NAMES = {code: name for name, code in _CODES.items()} | _FLOAT8


class Loaded(NamedTuple):
    """A file's tensors, read into memory."""

    tensors: dict[str, Array]
    metadata: dict[str, str]


class Header(NamedTuple):
    """A file's tensors, still in the file."""

    tensors: dict[str, FileTensor]
    metadata: dict[str, str]


def write_tensors(
    file: IO[bytes], tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    for piece in serialize(tensors, metadata):
        file.write(piece)


def serialize(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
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
        yield as_bytes(np.asarray(tensors[name])).data


def read_tensors(path: Path) -> Loaded:
    tensors, metadata = open_tensors(path)
    return Loaded({name: np.asarray(each) for name, each in tensors.items()}, metadata)


def open_tensors(path: Path) -> Header:
    """The tensors stay in the file. Reading one later gives its values of now, or an error."""
    with reading_download(path) as stream:
        file = WatchedFile(stream, path)
    try:
        header = read_header(file, range(file.nbytes))
    except ValueError as error:
        raise XpucError(
            f"{path} is not a whole safetensors file: {error}",
            "if it is from torch.save, write it with safetensors.torch.save_model; else copy it again",
        ) from error
    with file.scanning(range(file.nbytes), (each.span for each in header.tensors.values())) as wait:
        wait()
    return header


def read_header(file: OpenFile, whole: range) -> Header:
    """The header of the safetensors file that takes this part of `file`. Raises `ValueError`."""
    start = file.read(whole[:9]).tobytes()
    header_bytes = int.from_bytes(start[:8], "little")
    if 8 + header_bytes > len(whole) or start[8:] != b"{":
        raise ValueError("it has no header")
    check_length(header_bytes, "its header")
    header = parse_document(file.read(whole[8:][:header_bytes]).tobytes(), "its header")
    data, metadata = whole[8 + header_bytes :], header.pop("__metadata__", None)
    try:
        # A checkpoint may hold types that no model of ours can use, beside those that one does.
        known = {name: entry for name, entry in header.items() if entry["dtype"] in _NAMES}
        tensors = {name: _locate(name, entry, file, data) for name, entry in known.items()}
    except (KeyError, TypeError) as error:
        raise ValueError("its header is malformed") from error
    spans = sorted((*entry["data_offsets"], name) for name, entry in known.items() if tensors[name].nbytes)
    for (_, end, first), (begin, _, second) in pairwise(spans):
        if begin < end:
            raise ValueError(f"{first!r} and {second!r} overlap")
    pairs = metadata.items() if isinstance(metadata, dict) else ()
    return Header(tensors, {key: value for key, value in pairs if isinstance(value, str)})


def _locate(name: str, entry: Mapping[str, Any], file: OpenFile, data: range) -> FileTensor:
    span, shape = entry["data_offsets"], entry["shape"]
    if not (_are_counts(span) and _are_counts(shape) and len(span) == 2 and span[0] <= span[1]):
        raise ValueError(f"the header of {name!r} is malformed")
    begin, end = span
    if end > len(data):
        raise ValueError(f"it ends before {name!r} does")
    dtype = _dtype_of(entry["dtype"])
    try:
        nbytes = np.broadcast_to(np.empty((), dtype), shape).nbytes  # NumPy has limits on shapes.
    except (ValueError, OverflowError):
        nbytes = None
    if nbytes != end - begin:
        raise ValueError(f"the bytes of {name!r} do not fit its shape")
    return FileTensor(file, data[begin:end], dtype, tuple(shape))


def _dtype_of(code: str) -> np.dtype[Any]:
    if code not in _FLOAT8:
        return DTYPES[_NAMES[code]]
    import ml_dtypes  # It can take longer to load than a model.

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _FLOAT8[code]))
    return dtype


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and value >= 0 for value in values)
