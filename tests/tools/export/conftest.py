import functools
from pathlib import Path

import pytest

from tests.helpers import level_zero
from tests.helpers.c_export import Library

RELEASED = Path(__file__).parents[2] / "released" / "format-2"


@pytest.fixture(scope="session")
def released():
    """Gives the library of a released artifact, by its stem."""
    level_zero.require_test_driver()
    return functools.cache(lambda name: Library(RELEASED / f"{name}.xpu"))
