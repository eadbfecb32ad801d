import pytest

from tests.runtime.drivers.conformance import Conformance
from xpuc.runtime.drivers.level_zero.driver import LevelZeroDriver


class TestLevelZero(Conformance):
    @pytest.fixture
    def driver(self, controls):
        """The test driver must see no broken rule and no leak."""
        before = (controls.test_driver_rejections(), controls.test_driver_live_objects())
        yield LevelZeroDriver()
        assert (controls.test_driver_rejections(), controls.test_driver_live_objects()) == before
