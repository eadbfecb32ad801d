import subprocess
import sys
import textwrap

import pytest

from tests.helpers import level_zero
from xpuc.runtime.drivers.level_zero.driver import LevelZeroDriver

PRELUDE = """
import numpy as np
import pytest
import xpuc
from tests.runtime.drivers import kernels
from tests.runtime.drivers.conformance import *
from tests.runtime.drivers.level_zero.modules import square
from xpuc.runtime.drivers.level_zero.driver import LevelZeroDriver
from xpuc.runtime.drivers.opencl.driver import OpenCLDriver
"""


@pytest.fixture
def run(tmp_path):
    """Runs a script in a process of its own, because the loader picks its drivers once."""

    def run(script, environment, python=(sys.executable,)):
        result = subprocess.run(
            [*python, "-c", PRELUDE + textwrap.dedent(script)],
            env=environment | {"PYTHONPATH": str(level_zero.ROOT)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture
def controls():
    return level_zero.controls()


@pytest.fixture
def device(controls):
    """The test driver's GPU. Whatever a test does with it, closing it must leave nothing behind."""
    before = controls.test_driver_live_objects()
    driver = LevelZeroDriver()
    device = driver.open(driver.devices()[0])
    yield device
    device.close()
    assert controls.test_driver_live_objects() == before
