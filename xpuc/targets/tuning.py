"""Tuning files, which say what tile a GEMM should get on a target."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from xpuc.support.errors import XpucError
from xpuc.support.files import reading, replacing

Tuning: TypeAlias = Mapping[str, Mapping[str, str]]
"""By problem and then by target, the name of a tile. One that the compiler does not offer is passed over."""

_VERSION = 2
_VERSION_1_WORDS = {
    r"for (\d+) workers": r"in \1 patches",
    r"depth split (\d+) ways": r"split-K \1",
    r"(\d+) rounds ahead": r"prefetching \1 rounds",
    r"two pages": "double-buffered",
}
"""Version 1 had the same tiles under other names."""


def read_tuning(path: Path) -> Tuning:
    with reading(path) as file:
        try:
            document = json.load(file)
        except (ValueError, RecursionError):
            document = None
    version = document.get("tuning_version") if isinstance(document, dict) else None
    if type(version) is int and version > _VERSION:
        raise XpucError(f"{path} was written by a newer xpuc", "install that one, or tune again")
    tiles = document.get("tiles") if version in (1, _VERSION) else None
    if not isinstance(tiles, dict) or not all(map(_names_tiles, tiles.values())):
        raise XpucError(f"{path} is not a tuning file", "`xpuc tune model.xpu` writes one")
    if version == 1:
        return {problem: {key: _renamed(tile) for key, tile in row.items()} for problem, row in tiles.items()}
    return tiles


def _renamed(tile: str) -> str:
    for old, new in _VERSION_1_WORDS.items():
        tile = re.sub(old, new, tile)
    return tile


def _names_tiles(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(tile, str) for tile in entry.values())


def write_tuning(path: Path, tuning: Tuning) -> None:
    with replacing(path) as file:
        file.write(
            json.dumps({"tuning_version": _VERSION, "tiles": tuning}, indent=1, sort_keys=True).encode()
        )
        file.write(b"\n")


def merged(older: Tuning, newer: Tuning) -> Tuning:
    return {problem: {**older.get(problem, {}), **newer.get(problem, {})} for problem in (*older, *newer)}
