import gc
import os
import tempfile
from itertools import groupby
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.helpers import level_zero
from tests.runtime.fixtures import machine
from xpuc.cli import main

__all__ = ["machine"]

_TESTS = Path(__file__).parent

# `--fast` runs these folders whole, since they compile nothing or little, and the first test of other files.
_FAST_FOLDERS = ("ir", "passes", "support", "targets")
# It leaves these out: even their first tests take whole models or new processes.
_LONG_FOLDERS = ("compiler/reproducible", "conformance", "deployment", "models", "runtime/endurance")

# Windows does not delete a library that is loaded.
_SCRATCH = tempfile.TemporaryDirectory(prefix="xpuc-test-", ignore_cleanup_errors=True)
# A cache for each test process and its children, so that no test reads or fills the user's own.
os.environ["XPUC_CACHE_DIR"] = os.path.join(_SCRATCH.name, "cache")
# xdist's workers inherit this from the process that starts them.
os.environ.setdefault("XPUC_TEST_RUN_DIR", _SCRATCH.name)

level_zero.activate()


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="run a sample of every layer's tests")


def pytest_ignore_collect(collection_path, config):
    return True if config.getoption("fast") and _is_in(collection_path, _LONG_FOLDERS) else None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for _, cases in groupby(items, lambda item: item.nodeid.partition("[")[0]):
        for number, case in enumerate(cases):
            if (sweep := case.get_closest_marker("sweep")) and number % sweep.kwargs["every"]:
                case.add_marker(pytest.mark.slow)
    yield  # `-m` takes the slow tests out here.
    if config.getoption("fast"):
        first = {item.path: item for item in reversed(items)}
        sample = {item for item in items if item is first[item.path] or _is_in(item.path, _FAST_FOLDERS)}
        config.hook.pytest_deselected(items=[item for item in items if item not in sample])
        items[:] = [item for item in items if item in sample]


def pytest_collection_finish():
    # Each full collection would else visit all of PyTorch and transformers.
    gc.freeze()


def pytest_unconfigure():
    _SCRATCH.cleanup()


def _is_in(path, folders):
    return any(path.is_relative_to(_TESTS / folder) for folder in folders)


@pytest.fixture(scope="session")
def run_folder():
    """A folder that all workers of this run share. It is removed at the end."""
    return Path(os.environ["XPUC_TEST_RUN_DIR"])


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
