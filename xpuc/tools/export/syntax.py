"""Python's values as C. Text from a model only ever becomes an escaped literal, or is cut down to a name."""

import re
import textwrap
from collections.abc import Iterable

from xpuc.format.dtypes import DTYPES
from xpuc.format.sizes import INT64
from xpuc.support.errors import XpucError

NONE = "NONE"
"""An index that names nothing."""

_DTYPE_CODES = {
    "bfloat": "kDLBfloat",
    "bool": "kDLBool",
    "complex": "kDLComplex",
    "float": "kDLFloat",
    "int": "kDLInt",
    "uint": "kDLUInt",
}
_COLUMNS = 110


def identifier(text: str) -> str:
    """Only letters, digits and underscores. It may start with a digit, or be empty."""
    return re.sub(r"[^A-Za-z0-9_]+", "_", text)


def comment(text: str) -> str:
    """Text that can neither end a comment nor continue its line."""
    return re.sub(r"[^ -~]|[\\?]|(?<=\*)/|/(?=\*)", "_", text)


def text_bytes(text: str) -> bytes:
    """Without a zero, which would end it."""
    return text.replace("\0", " ").encode(errors="backslashreplace")


def string(text: str) -> str:
    """A string literal. Escapes are octal, which take no later digit in, and `?` could start a trigraph."""
    escaped = re.sub(rb'[^ -~\n]|["\\?]', lambda match: b"\\%03o" % ord(match[0]), text_bytes(text))
    return '"' + escaped.decode().replace("\n", "\\n") + '"'


def integer(value: int) -> str:
    return "LLONG_MIN" if value == INT64.start else str(value)


def dtype(name: str) -> str:
    """The initializer of a `DLDataType`."""
    return f"{{{_DTYPE_CODES[name.rstrip('0123456789')]}, {8 * DTYPES[name].itemsize}, 1}}"


def row(*members: object) -> str:
    """The initializer of a struct or an array."""
    return "{" + ", ".join(map(_value, members)) + "}"


def record(**members: object) -> str:
    """The initializer of a struct, with a line for each member."""
    return "{\n" + indented(f".{name} = {_value(value)}," for name, value in members.items()) + "\n}"


def _value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def filled(items: Iterable[str]) -> list[str]:
    """Items with commas, as many on a line as fit."""
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) + 6 > _COLUMNS:
            lines.append("")
        lines[-1] += f"{' ' if lines[-1] else ''}{item},"
    return lines


def past_limit(what: str, limit: int) -> XpucError:
    return XpucError(
        f"the model has too many {what} for the C export, whose limit is {limit:,}",
        "compile it as several smaller models",
    )


class Source:
    """A C file, written from the top down. Equal arrays are defined once."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self._arrays: dict[tuple[str, str], str] = {}

    def table(self, type: str, stem: str, rows: Iterable[str]) -> str:
        """The name of a constant array. C has no empty one."""
        if not (body := indented(filled(rows))):
            return "NULL"
        if (type, body) not in self._arrays:
            name = self._arrays[type, body] = f"{stem}_{len(self._arrays)}"
            self.parts.append(f"static {type} const {name}[] = {{\n{body}\n}};")
        return self._arrays[type, body]

    def unique(self, stem: str) -> str:
        """A name for the next definition."""
        return f"{stem}_{len(self.parts)}"

    def __str__(self) -> str:
        return "\n\n".join(self.parts) + "\n"
