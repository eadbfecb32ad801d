"""The JSON inside xpuc's files: parsed within limits on what that can cost, and converted to dataclasses.

A dataclass is an object that leaves out the fields at their defaults, so those defaults are part of the
format. A reader skips the fields that it does not know. msgspec checks the rest against their annotations.
"""

import json
import math
import numbers
import reprlib
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar

import msgspec
import numpy as np

from xpuc.support.errors import XpucError

MOST_BYTES = 128 * 2**20
MOST_PUNCTUATION = 16_000_000
"""Brackets and commas. Parsed, each stands for some tens of bytes."""
DEEPEST = 200
"""The code that walks a document recurses, with up to three frames a level."""

_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)

_Record = TypeVar("_Record")


class ManifestError(XpucError, ValueError):
    """A manifest that is not well formed, or that contradicts itself."""


def parse_document(text: bytes, name: str) -> Any:
    """Raises `ValueError`, which calls the document `name`.

    msgspec's own parser would refuse the lone surrogates that stand for undecodable bytes in a file's name.
    """
    check_limits(text, name)
    try:
        return json.loads(text.decode("utf-8-sig"), parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON ({str(error).partition(';')[0]})") from error


def check_limits(text: bytes, name: str) -> None:
    check_length(len(text), name)
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_MARKS).replace(b'""', b""), np.uint8)
    if len(marks) > MOST_PUNCTUATION:
        raise ValueError(f"{name} has more than {MOST_PUNCTUATION:,} brackets and commas")
    in_strings = np.logical_xor.accumulate(marks == ord('"'))
    if _STEPS[marks[~in_strings]].cumsum(dtype=np.int32).max(initial=0) > DEEPEST:
        raise ValueError(f"{name} is nested more than {DEEPEST} deep")


def check_length(nbytes: int, name: str) -> None:
    if nbytes > MOST_BYTES:
        raise ValueError(f"{name} takes {nbytes:,} bytes, and the limit is {MOST_BYTES:,}")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def to_bytes(document: Any) -> bytes:
    """Equal documents give equal bytes."""
    return json.dumps(document, separators=(",", ":"), sort_keys=True, allow_nan=False).encode()


def encode(value: Any) -> Any:
    """`value` in JSON's types. `msgspec.to_builtins` would keep the defaults of a dataclass."""
    if is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in fields(value))
        tag = {"op": value.op} if hasattr(value, "op") else {}
        return tag | {field.name: encode(item) for field, item in pairs if item != field.default}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    return value


def decode(kind: type[_Record], data: Any, name: str) -> _Record:
    """The dataclass that `encode` gave `data` for. An error gives the field's path, starting with `name`."""
    try:
        return _convert(data, kind)
    except msgspec.ValidationError as error:
        # Each tagged union on the way adds a part of the path.
        problem, *parts = str(error).split(" - at `$")
        path = "".join(part.rstrip("`") for part in reversed(parts))
        raise ManifestError(f"{name}{path}: {problem[:1].lower()}{problem[1:]}") from None


def _convert(data: Any, kind: type[_Record]) -> _Record:
    return msgspec.convert(data, kind, dec_hook=lambda custom, item: custom.decode(item))


class _Custom(type):
    def __instancecheck__(cls, value: object) -> bool:
        """msgspec asks this of what `decode` has returned."""
        return True


def custom_type(name: str, decode: Callable[[Any], Any]) -> Any:
    """The annotation, at run time, for a type that msgspec cannot describe. `decode` raises `ValueError`."""
    return _Custom(name, (), {"decode": staticmethod(decode)})


def tagged_union(name: str, *kinds: Any) -> Any:
    """The annotation for one of several dataclasses, which their class attribute `op` tells apart."""
    by_tag = {kind.op: kind for kind in kinds}

    def decode(data: Any) -> Any:
        match data:
            case {"op": str(tag)} if tag in by_tag:
                try:
                    return _convert(data, by_tag[tag])
                except msgspec.ValidationError as error:
                    raise ValueError(str(error)) from None
        raise ValueError(f"expected an object whose `op` is one of {', '.join(by_tag)}")

    return custom_type(name, decode)


def _decode_float(data: Any) -> float:
    match data:
        case float():
            return data
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
    raise ValueError(f"it cannot be {reprlib.repr(data)}")


def _decode_constant(data: Any) -> Any:
    return data if isinstance(data, int | str | None) else _decode_float(data)


Int: TypeAlias = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

if TYPE_CHECKING:
    Float: TypeAlias = float
    """JSON has no infinity or NaN, so these are stored as in `{"float": "-inf"}`."""
    Constant: TypeAlias = bool | int | Float | str | None
else:
    Float = custom_type("Float", _decode_float)
    Constant = custom_type("Constant", _decode_constant)
