"""A program that was written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.released.surface import public_surface

CHANGED = {"LanguageModel.generate": ["max_new_tokens=256"]}
"""On purpose: the limit is the checkpoint's where that sets one, and otherwise still 256."""


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parent.glob("*/surface.json")), ids=lambda f: f.parent.name
)
def test_nothing_is_taken_away_and_nothing_new_is_required(file):
    present = public_surface()
    for name, released in json.loads(file.read_text()).items():
        assert name in present
        assert [each for each in released if each not in present[name] + CHANGED.get(name, [])] == [], name
        assert [each for each in present[name] if each.endswith(" required") and each not in released] == []
