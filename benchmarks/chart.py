"""`python -m benchmarks.chart` draws performance.svg: a bar for each speed-up in performance.md's tables."""

import math
from dataclasses import dataclass
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "performance.md"

_ROW, _TOP, _LABELS, _PLOT, _MARGIN = 17, 46, 280, 420, 16
_WINS, _LOSES = "#2a7ab0", "#d9541e"


@dataclass(frozen=True)
class Bar:
    name: str
    speed_up: float


def read_bars(page: str) -> dict[str, list[Bar]]:
    """Under each heading, the rows of the tables with a column `Speed-up`. Of two, the first counts."""
    sections: dict[str, list[Bar]] = {}
    heading, header = "", []
    for line in page.splitlines():
        cells = [cell.strip().replace("`", "") for cell in line.split("|")[1:-1]]
        if line.startswith("#"):
            heading = line.lstrip("# ")
        if not cells or not header:
            header = cells
        elif "Speed-up" in header and cells[0] != "---":
            batch = cells[header.index("Batch")] if "Batch" in header else "1"
            name = cells[0] if batch == "1" else f"{cells[0]}, batch {batch}"
            sections.setdefault(heading, []).append(Bar(name, float(cells[header.index("Speed-up")])))
    return sections


def draw(sections: dict[str, list[Bar]]) -> str:
    """On a logarithmic axis, from 1: to the right where xpuc wins, and to the left where it loses."""
    powers = [math.log2(bar.speed_up) for bars in sections.values() for bar in bars]
    low, high = math.floor(min(-1, *powers)), math.ceil(max(1, *powers))
    bottom = _TOP + _ROW * (len(sections) + len(powers))

    def x(power: float) -> float:
        return _LABELS + _PLOT * (power - low) / (high - low)

    parts = [_text(_LABELS + _PLOT / 2, 16, "times as fast as the peer", 'text-anchor="middle"')]
    for power in range(low, high + 1):
        parts.append(f'<path d="M{x(power):.0f} {_TOP}V{bottom}" stroke="{"#ddd" if power else "#222"}"/>')
        label = f"1/{2**-power}" if power < 0 else str(2**power)
        parts.append(_text(x(power), _TOP - 8, label, 'text-anchor="middle"'))
    y = _TOP
    for heading, bars in sections.items():
        parts.append(_text(_MARGIN, y + 13, heading, 'font-weight="bold"'))
        y += _ROW
        for bar in bars:
            start, end = sorted((x(0), x(math.log2(bar.speed_up))))
            box = f'x="{start:.1f}" y="{y + 3}" width="{end - start:.1f}" height="{_ROW - 6}"'
            parts.append(_text(_LABELS - _MARGIN, y + 13, bar.name, 'text-anchor="end"'))
            parts.append(f'<rect {box} fill="{_WINS if bar.speed_up >= 1 else _LOSES}"/>')
            y += _ROW
    size = f'width="{_LABELS + _PLOT + _MARGIN}" height="{bottom + _MARGIN}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(draw(read_bars(PAGE.read_text("utf-8"))), "utf-8")
