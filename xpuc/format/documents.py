"""Parsing the JSON inside a file, within limits on what that can cost."""

import json
import math
from typing import Any

import numpy as np

MOST_BYTES = 128 * 2**20
MOST_PUNCTUATION = 16_000_000
"""Brackets and commas. Parsed, each stands for some tens of bytes."""
DEEPEST = 200
"""The code that walks a document recurses, with up to three frames a level."""

_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def parse_document(text: bytes, name: str) -> Any:
    """Raises `ValueError`, which calls the document `name`."""
    check_limits(text, name)
    try:
        return json.loads(text.decode("utf-8-sig"), parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON ({str(error).partition(';')[0]})") from error


def check_length(nbytes: int, name: str) -> None:
    if nbytes > MOST_BYTES:
        raise ValueError(f"{name} takes {nbytes:,} bytes, and the limit is {MOST_BYTES:,}")


def check_limits(text: bytes, name: str) -> None:
    check_length(len(text), name)
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_MARKS).replace(b'""', b""), np.uint8)
    if len(marks) > MOST_PUNCTUATION:
        raise ValueError(f"{name} has more than {MOST_PUNCTUATION:,} brackets and commas")
    in_strings = np.logical_xor.accumulate(marks == ord('"'))
    if _STEPS[marks[~in_strings]].cumsum(dtype=np.int32).max(initial=0) > DEEPEST:
        raise ValueError(f"{name} is nested more than {DEEPEST} deep")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
