"""`python -m benchmarks.chart` draws performance.svg from the table of targets in performance.md.

That is the table with the columns `Measured` and `Target`. The columns before `Measured` name a row, and a
target is a number after `≥` or `≤`.
"""

import math
import re
from dataclasses import dataclass
from html import escape
from itertools import takewhile
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "performance.md"

_ROW, _TOP, _PLOT, _LETTER, _MARGIN = 22, 46, 320, 6.6, 12
_COLOURS = {True: "#2a7ab0", False: "#d9541e"}
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


@dataclass(frozen=True)
class Row:
    name: str
    measured: str
    target: str

    @property
    def margin(self) -> float | None:
        """How many times better than its target it is. None if it lacks either figure."""
        measured, target = _NUMBER.search(self.measured), _NUMBER.search(self.target)
        if not (measured and target):
            return None
        ratio = max(float(measured[0]) / float(target[0]), 1 / 64)
        return 1 / ratio if "≤" in self.target else ratio


def read_rows(page: str) -> list[Row]:
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines()]
    for place, header in enumerate(lines):
        if {"Measured", "Target"} <= set(header):
            measured, target = header.index("Measured"), header.index("Target")
            return [
                Row(
                    re.sub("[`*]", "", ", ".join(filter(None, cells[:measured]))),
                    cells[measured],
                    cells[target],
                )
                for cells in takewhile(bool, lines[place + 2 :])
            ]
    raise SystemExit("there is no table with the columns Measured and Target")


def draw(rows: list[Row]) -> str:
    """Bars on a logarithmic axis, from the target: to the right if a row meets it, and else to the left."""
    powers = [math.log2(row.margin) for row in rows if row.margin]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    left = 2 * _MARGIN + _LETTER * max(len(row.name) for row in rows)
    notes = [f"{row.measured} (target {row.target})" for row in rows]
    width, bottom = left + _PLOT + 2 * _MARGIN + _LETTER * max(map(len, notes)), _TOP + _ROW * len(rows)

    def x(power: float) -> float:
        return left + _PLOT * (power - low) / (high - low)

    parts = [_text(left + _PLOT / 2, 16, "times better than the target", "middle")]
    for power in range(low, high + 1):
        parts.append(f'<path d="M{x(power):.0f} {_TOP}V{bottom}" stroke="{"#ddd" if power else "#222"}"/>')
        parts.append(_text(x(power), _TOP - 8, f"1/{2**-power}" if power < 0 else str(2**power), "middle"))
    for place, (row, note) in enumerate(zip(rows, notes, strict=True)):
        y = _TOP + _ROW * place
        parts += [_text(left - _MARGIN, y + 15, row.name, "end"), _text(left + _PLOT + _MARGIN, y + 15, note)]
        if row.margin:
            start, end = sorted((x(0), x(math.log2(row.margin))))
            box = f'x="{start:.1f}" y="{y + 4}" width="{max(end - start, 2):.1f}" height="{_ROW - 8}"'
            parts.append(f'<rect {box} fill="{_COLOURS[row.margin >= 1]}"/>')
    size = f'width="{width:.0f}" height="{bottom + _MARGIN}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(draw(read_rows(PAGE.read_text("utf-8"))), "utf-8")
