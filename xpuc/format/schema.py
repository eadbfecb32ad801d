"""The manifest as JSON, derived from its dataclasses.

A dataclass is an object that leaves out the fields at their defaults, so those defaults are part of the
format. A reader skips the fields that it does not know.
"""

import math
import numbers
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, partial
from itertools import cycle
from types import UnionType
from typing import Any, Literal, TypeAlias, TypeVar, Union, cast, get_args, get_origin

from xpuc.format.manifest import Launch, Manifest, Tree
from xpuc.format.sizes import FLOAT_OPERATORS, OPERATORS, ROUNDED_BITS, ROUNDINGS, Size
from xpuc.support.errors import XpucError

_BINARY_OPERATORS = ("//", "%")
_NON_FINITE = ("inf", "-inf", "nan")
_INT64 = range(-(2**63), 2**63)
_SYMBOL_BITS, _MOST_BITS = 32, 960
"""Whatever its symbols are, a size stays quick to compute and within the range of a float."""

_Decoder: TypeAlias = Callable[[Any], Any]
_Record = TypeVar("_Record")


class ManifestError(XpucError, ValueError):
    """A manifest that is not well formed, or that contradicts itself."""


def encode(value: Any) -> Any:
    if is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: encode(item) for field, item in pairs if item != field.default}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    return value


def decode_manifest(data: Any) -> Manifest:
    return decode(Manifest, data, "manifest")


def decode(kind: type[_Record], data: Any, name: str) -> _Record:
    """The dataclass that `encode` gave `data` for. An error calls it `name`."""
    try:
        record: _Record = _decoder(cast(Any, kind))(data)
    except _Misfit as misfit:
        raise ManifestError(f"{name}{misfit.place} {misfit}") from None
    return record


class _Misfit(Exception):
    place = ""
    """It grows on the way out, so that a sound manifest does not pay for it."""


def _unexpected(data: Any) -> _Misfit:
    return _Misfit(f"cannot be {reprlib.repr(data)}")


@cache
def _decoder(hint: Any) -> _Decoder:
    """Each type is looked into once, since every load decodes tens of thousands of values."""
    # The two recursive types are annotated as strings.
    if hint == Size:
        return _decode_size
    if hint == "Tree":
        return lambda data: _decoder(Tree)(data)
    if is_dataclass(hint):
        members = [(field.name, _decoder(cast(Any, field.type))) for field in fields(hint)]
        required = [field.name for field in fields(hint) if field.default is MISSING]
        return partial(_decode_object, cast(type, hint), members, required)

    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return partial(_decode_union, arguments, list(map(_decoder, arguments)))
    if origin is tuple:
        return partial(
            _decode_tuple, [_decoder(each) for each in arguments if each is not ...], ... in arguments
        )
    if origin is dict:
        return partial(_decode_dict, _decoder(arguments[1]))
    if origin is Literal:
        return partial(_decode_literal, arguments)
    return partial(_decode_plain, hint)


def _decode_plain(kind: type, data: Any) -> Any:
    if type(data) is kind and (kind is not int or data in _INT64):
        return data
    if kind is float and isinstance(data, dict) and data.get("float") in _NON_FINITE:
        return float(data["float"])
    raise _unexpected(data)


def _decode_literal(choices: tuple[Any, ...], data: Any) -> Any:
    if type(data) is not type(choices[0]) or data not in choices:
        raise _unexpected(data)
    return data


def _decode_union(hints: tuple[Any, ...], decoders: list[_Decoder], data: Any) -> Any:
    """A plain value is taken as it is: a model's constant may be any integer."""
    if type(data) in hints:
        return data
    for decode in decoders:
        try:
            return decode(data)
        except _Misfit:
            continue
    raise _unexpected(data)


def _decode_tuple(decoders: list[_Decoder], any_length: bool, data: Any) -> Any:
    if not isinstance(data, list) or not (any_length or len(data) == len(decoders)):
        raise _unexpected(data)
    items = []
    try:
        for decode, item in zip(cycle(decoders), data):
            items.append(decode(item))
    except _Misfit as misfit:
        misfit.place = f"[{len(items)}]{misfit.place}"
        raise
    return tuple(items)


def _decode_dict(decode: _Decoder, data: Any) -> Any:
    if not isinstance(data, dict):
        raise _unexpected(data)
    return _decode_members(((key, decode) for key in data), data)


def _decode_object(kind: type, members: list[tuple[str, _Decoder]], required: list[str], data: Any) -> Any:
    if not isinstance(data, dict):
        raise _unexpected(data)
    for name in required:
        if name not in data:
            raise _Misfit(f"has no {name!r}")
    values = _decode_members(members, data)
    if kind is Launch and data.get("sliceable"):
        values["scalars"] += (0,)  # Files from xpuc 0.1.0 have this field in the place of the last scalar.
    return kind(**values)


def _decode_members(members: Iterable[tuple[str, _Decoder]], data: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for name, decode in members:
        try:
            if name in data:
                values[name] = decode(data[name])
        except _Misfit as misfit:
            misfit.place = f".{name}{misfit.place}"
            raise
    return values


def _decode_size(data: Any) -> Size:
    return _size_and_bits(data)[0]


def _decode_float(data: Any) -> Size:
    if _applies(data, FLOAT_OPERATORS, 2):
        return (data[0], *map(_decode_float, data[1:]))
    return _decode_size(data)


def _applies(data: Any, operators: Iterable[str], count: int) -> bool:
    return isinstance(data, list) and len(data) == count + 1 and type(data[0]) is str and data[0] in operators


def _size_and_bits(data: Any) -> tuple[Size, float]:
    """With a bound on the bits of its value."""
    if type(data) is str:
        return data, _SYMBOL_BITS
    if type(data) is int:
        size: Size = data
        bits: float = data.bit_length()
    elif _applies(data, ROUNDINGS, 1):
        size, bits = (data[0], _decode_float(data[1])), ROUNDED_BITS
    else:
        operator, *operands = data if isinstance(data, list) and len(data) > 1 else [None]
        is_known = isinstance(operator, str) and operator in OPERATORS
        if not is_known or (operator in _BINARY_OPERATORS and len(operands) != 2):
            raise _unexpected(data)
        sizes, widths = zip(*map(_size_and_bits, operands), strict=True)
        size = (str(operator), *sizes)
        bits = sum(widths) if operator == "*" else max(widths) + (operator == "+") * math.log2(len(widths))
    if bits > _MOST_BITS:
        raise _Misfit(f"could exceed 2**{_MOST_BITS}")
    return size, bits
