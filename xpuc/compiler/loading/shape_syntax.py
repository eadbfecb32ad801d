"""What `--input` takes: a shape as people type it, or a file of arrays."""

import os
import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xpuc.compiler.frontend.sizes.ranges import Range
from xpuc.format.arrays import read_named_arrays, split_name
from xpuc.format.dtypes import DTYPES, Array
from xpuc.support.errors import XpucError
from xpuc.support.files import PathLike, as_path

_DTYPES = {
    **{name: name for name in DTYPES},
    **{re.sub(r"(b?f|i|u)[a-z]+(?=\d)", r"\1", name): name for name in DTYPES},
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "byte": "uint8",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
}
_DTYPE = r"(?:(?:torch|numpy|np)\.)?(?P<dtype>\w+)"
_TYPED = [
    rf"(?P<shape>.*[:@])\s*{_DTYPE}",
    rf"{_DTYPE}\s*(?P<shape>[\[(].*)",
    rf"(?P<shape>.*(?:\dx|[\])\s])){_DTYPE}",
]
# An `x` parts two extents where it cannot be a letter of a name.
_TIMES = re.compile(
    r"\s*[*\N{MULTIPLICATION SIGN}]\s*|\s+[xX]\s+|\s+|(?<=[\d.?])[xX]|[xX](?=[\d?-])|(?<=[A-Z])x"
)
_RANGE = re.compile(r"(?:(?P<name>[A-Za-z_]\w*)[:=])?(?P<lower>\d*)\.\.(?P<upper>\d*)", re.ASCII)
_FILE = re.compile(r".*(\.(npy|npz|safetensors|pt|pth|png|jpe?g)|/.*)", re.IGNORECASE)
_LONGEST, _MOST_AXES = 4096, 64
_HINT = "write it as 1x3x224x224, ids=1x128:int64 or x=batch:1..32,3,224,224, or name an .npy or .npz file"


@dataclass(frozen=True)
class Input:
    name: str | None
    shape: tuple[int | Range, ...]
    dtype: str | None = None
    values: Array | None = None

    def __str__(self) -> str:
        static = all(isinstance(extent, int) for extent in self.shape)
        shape = ("x" if static else ",").join(map(str, self.shape)) or "[]"
        return f"{self.name + '=' if self.name else ''}{shape}{':' + self.dtype if self.dtype else ''}"


def parse_inputs(texts: Sequence[PathLike] | PathLike) -> list[Input]:
    listed = [texts] if isinstance(texts, str | os.PathLike) else texts
    if not isinstance(listed, Sequence) or not all(isinstance(text, str | os.PathLike) for text in listed):
        raise XpucError("inputs must be shapes as text, or paths", "give example tensors in args instead")
    inputs = [each for text in listed for each in _parse(os.fspath(text))]
    names = [each.name for each in inputs if each.name]
    if twice := [name for name in names if names.count(name) > 1]:
        raise XpucError(f"the input {twice[0]!r} is given twice")
    return _with_shared_bounds(inputs)


def _parse(text: str) -> list[Input]:
    name, rest = split_name(text)
    if os.path.isfile(rest) or _FILE.fullmatch(rest):
        arrays = read_named_arrays(as_path(rest), name)
        return [Input(key, array.shape, _dtype_of(array, rest), array) for key, array in arrays]
    if len(text) > _LONGEST:
        raise XpucError(f"cannot read the input {reprlib.repr(text)}: it is too long for a shape", _HINT)
    try:
        shape, dtype = _split_dtype(" ".join(rest.split()))
        if len(extents := _split_extents(shape)) > _MOST_AXES:
            raise ValueError(f"it has {len(extents)} axes, and a tensor can have {_MOST_AXES}")
        return [Input(name and name.strip(), tuple(map(_extent, extents)), dtype)]
    except ValueError as error:
        raise XpucError(f"cannot read the input {text!r}: {error}", _HINT) from None


def _dtype_of(array: Array, file: str) -> str:
    if array.dtype.name not in DTYPES:
        raise XpucError(f"{file} holds {array.dtype.name}", f"save it as one of {', '.join(DTYPES)}")
    return array.dtype.name


def _split_dtype(text: str) -> tuple[str, str | None]:
    for pattern in _TYPED:
        match = re.fullmatch(pattern, text, re.IGNORECASE)
        if match and (dtype := _DTYPES.get(match["dtype"].lower())):
            return match["shape"].removesuffix("x").rstrip(":@, "), dtype
    if match := re.search(r":\s*([A-Za-z][\w.]*)$", text):
        raise ValueError(f"{match[1]!r} is not one of the dtypes {', '.join(DTYPES)}")
    return text, None


def _split_extents(text: str) -> list[str]:
    if not text:
        raise ValueError("it has no shape; that of a scalar is []")
    text = re.sub(r"\s*(:|\.\.)\s*(?=[\d.])", r"\1", text.removeprefix("torch.Size").strip("[]() "))
    if not text:
        return []
    return [part.strip() for part in text.removesuffix(",").split(",")] if "," in text else _TIMES.split(text)


def _extent(text: str) -> int | Range:
    if text.isdecimal():
        return _number(text)
    if text.lower() in ("?", "-1", "none"):
        return Range()
    if text.isascii() and text.isidentifier():
        return Range(text)
    match = _RANGE.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a size, a name or a range")
    lower, upper = (_number(bound) if bound else None for bound in (match["lower"], match["upper"]))
    if upper is not None and upper < (lower or 1):
        raise ValueError(f"the range {text!r} is empty")
    if (lower, upper) == (0, 1):
        raise ValueError(f"the range {text!r} must reach 2, since export fixes a size of 0 or 1")
    return upper if upper is not None and upper == (lower or 1) else Range(match["name"], lower, upper)


def _number(digits: str) -> int:
    if (number := int(digits)) >= 2**63:
        raise ValueError(f"{digits} is too large for a size")
    return number


def _with_shared_bounds(inputs: list[Input]) -> list[Input]:
    """A name needs its range only once."""
    bounded: dict[str | None, Range] = {}
    for extent in (extent for each in inputs for extent in each.shape):
        if isinstance(extent, Range) and extent.name and extent.is_bounded:
            first = bounded.setdefault(extent.name, extent)
            if first != extent:
                raise XpucError(f"one name has two ranges, {first} and {extent}", "give its range once")

    def shared(extent: int | Range) -> int | Range:
        return bounded.get(extent.name, extent) if isinstance(extent, Range) else extent

    return [replace(each, shape=tuple(map(shared, each.shape))) for each in inputs]
