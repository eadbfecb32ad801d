"""HTML and SVG from Python values. Every string is text, unless this module made it."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeAlias

from xpuc.support.wording import printable


@dataclass(frozen=True)
class Markup:
    """No `str`, so that formatting it into a string cannot pass text off as markup."""

    source: str


Content: TypeAlias = "Markup | str | int | Iterable[Content] | None"

_VOID = ("br", "input", "link", "meta")
_SHOWN = 4
"""Of a list that folds."""


def tag(element: str, /, *children: Content, **attributes: str | int | bool | None) -> Markup:
    """`class_` and `aria_label` spell `class` and `aria-label`. `None` and `False` leave an attribute out."""
    opening = element
    for key, value in attributes.items():
        if value is not None and value is not False:
            name = key.rstrip("_").replace("_", "-")
            opening += f" {name}" if value is True else f' {name}="{_source(value)}"'
    return Markup(f"<{opening}>" if element in _VOID else f"<{opening}>{_source(children)}</{element}>")


def _source(content: Content) -> str:
    if isinstance(content, Markup):
        return content.source
    if isinstance(content, str):
        return html.escape(printable(content))
    if isinstance(content, int):
        return str(content)
    return "" if content is None else "".join(map(_source, content))


@dataclass(frozen=True)
class Column:
    title: str
    style: str | None = None
    """The class of its cells."""


def table(columns: Sequence[Column], rows: Sequence[Sequence[Content]], ids: Iterable[str] = ()) -> Markup:
    """A column whose cells are all `None` is left out."""
    kept = [
        (place, each) for place, each in enumerate(columns) if any(row[place] is not None for row in rows)
    ]
    head = tag("tr", (tag("th", each.title, class_=each.style, scope="col") for _, each in kept))
    body = (
        tag("tr", (tag("td", row[place], class_=each.style) for place, each in kept), id=name)
        for row, name in zip_longest(rows, ids)
    )
    return tag("div", tag("table", tag("thead", head), tag("tbody", body)), class_="table")


def fold(title: Content, *children: Content, is_open: bool = False, **attributes: str) -> Markup:
    return tag("details", tag("summary", title), children, open=is_open, **attributes)


def lines(items: Sequence[Content]) -> Content:
    """One below another, with the tail of a long list folded."""
    rows = [tag("div", item) for item in items]
    if len(rows) <= _SHOWN + 1:
        return rows or None
    return [rows[:_SHOWN], fold(f"{len(rows) - _SHOWN} more", rows[_SHOWN:])]


def facts(*pairs: tuple[str, Content]) -> Markup:
    """Figures with their names, side by side. One that is `None` is left out."""
    items = (tag("div", tag("dt", name), tag("dd", value)) for name, value in pairs if value is not None)
    return tag("dl", items, class_="facts")


def aside(*children: Content) -> Markup:
    return tag("small", children)


def percent(share: float) -> str:
    """A length within a picture."""
    return f"{100 * share:.4f}".rstrip("0").rstrip(".") + "%"
