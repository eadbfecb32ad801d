import os
import tempfile

import pytest
from click.testing import CliRunner

from tests.helpers import level_zero
from tests.runtime.fixtures import machine
from xpuc.cli import main

__all__ = ["machine"]

# One for each test process and its children, so that no test reads or fills the user's own.
_CACHE = tempfile.TemporaryDirectory(prefix="xpuc-test-cache-")
os.environ["XPUC_CACHE_DIR"] = _CACHE.name

level_zero.activate()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The folder of a disk cache that is the test's own."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("XPUC_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def invoke(line, status=0, stdin=None):
        result = CliRunner().invoke(main, line, input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


def pytest_unconfigure():
    _CACHE.cleanup()
