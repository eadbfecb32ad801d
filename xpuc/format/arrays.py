"""Tensors in NumPy's files, and in safetensors files."""

import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from xpuc.format.dtypes import DTYPES, Array, is_bfloat16
from xpuc.format.safetensors import read_tensors, write_tensors
from xpuc.support.errors import XpucError
from xpuc.support.files import reading, replacing

_UNNAMED = re.compile(r"arr_\d+")
"""What numpy.savez calls the arrays that it is given by position."""


def split_name(text: str) -> tuple[str | None, str]:
    """The parts of `[NAME=]REST`, unless all of it is a path."""
    name, equals, rest = text.partition("=")
    named = equals and os.sep not in name and not os.path.exists(text)
    return (name, rest) if named else (None, text)


def read_named_arrays(path: Path, name: str | None) -> list[tuple[str | None, Array]]:
    """Each array in the file with its name, if it has one. `name` is for a file of one array."""
    content = read_arrays(path)
    if not isinstance(content, dict):
        return [(name, content)]
    if name is None:
        return [(None if _UNNAMED.fullmatch(key) else key, array) for key, array in content.items()]
    if len(content) != 1:
        raise XpucError(f"{path} names its own arrays", f"leave out `{name}=`")
    return [(name, array) for array in content.values()]


def starts_safetensors(start: bytes) -> bool:
    """Whether a file's first bytes are a header's length, and then JSON."""
    return start[4:9] == b"\0\0\0\0{"


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array of an .npy file, or those of an .npz or safetensors file."""
    with reading(path) as file:
        if starts_safetensors(file.read(16)):
            return read_tensors(path).tensors
        file.seek(0)
        try:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return _restore_dtype(content)
            return {name: _restore_dtype(content[name]) for name in content.files}
        except MemoryError as error:
            raise XpucError(f"{path} is damaged, or too large for the host's memory: {error}") from error
        except Exception as error:  # NumPy lets through whatever zipfile, zlib and Python's parser raise.
            raise XpucError(
                f"{path} is not a whole .npy or .npz file of numbers",
                "write it with numpy.save, numpy.savez or safetensors",
            ) from error


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """As .npy or safetensors if the name says so, else as .npz."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        with replacing(path) as file:
            return write_tensors(file, arrays)
    # NumPy's formats have no bfloat16, and float32 holds it exactly.
    arrays = {name: a.astype(np.float32) if is_bfloat16(a.dtype) else a for name, a in arrays.items()}
    with replacing(path) as file:
        if suffix == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        # numpy.savez takes the names as keywords, and so cannot write one called `file`.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _restore_dtype(array: object) -> Array:
    if not isinstance(array, np.ndarray):
        raise ValueError("a member is not an array")
    # numpy.save records bfloat16 as two opaque bytes.
    restored: Array = array.view(DTYPES["bfloat16"]) if array.dtype == np.dtype("V2") else array
    return restored
