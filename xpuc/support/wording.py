"""Small pieces of messages for people."""

import re
import sys
from collections.abc import Iterable, Sequence

# Controls, line separators, overrides of the writing direction, and surrogates, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With Python's escapes for the characters that a terminal or a browser would act on, or drop."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def per_system(*, linux: str, windows: str) -> str:
    return windows if sys.platform == "win32" else linux


def command_line(words: Iterable[str]) -> str:
    """As it is typed in this system's shell."""
    import shlex
    import subprocess  # It is slow to import, and few processes get here.

    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def list_some(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, and how many follow."""
    words = [str(item) for item in items]
    shown = ", ".join(words[:limit])
    return f"{shown} and {len(words) - limit} more" if len(words) > limit else shown


def format_bytes(nbytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} B"


def format_table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    """Cells hold the model's names, which must not steer the terminal."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(indent + line for line in lines)


def format_time(microseconds: float) -> str:
    return f"{microseconds:.1f} us" if microseconds < 1000 else f"{microseconds / 1000:.2f} ms"
