import pytest

from tests.runtime.fake import FakeMachine
from xpuc.runtime import drivers
from xpuc.support.errors import warn_once


@pytest.fixture
def machine(monkeypatch):
    """A machine with one fake GPU, and no real driver."""
    fake = FakeMachine()
    monkeypatch.setattr(drivers, "load_driver", fake.load_driver)
    monkeypatch.delenv("XPUC_DEVICE", raising=False)
    warn_once.cache_clear()
    return fake
