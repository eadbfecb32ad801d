import signal

import pytest


@pytest.fixture(autouse=True)
def _ordinary_ctrl_c():
    """A process that is started in the background ignores it, and a test that waits for it would hang."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
