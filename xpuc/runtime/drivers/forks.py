"""Drivers do not survive a fork: their threads are gone, and their handles are still the parent's."""

import os

from xpuc.support.errors import XpucError

_HINT = (
    "start workers with multiprocessing.get_context('spawn'), or fork before the first load_compiled, "
    "and load the model in each worker"
)

_started_in: dict[str, int] = {}
"""For each driver that has found a device, the process in which it did."""


def note_start(driver: str) -> None:
    _started_in.setdefault(driver, os.getpid())


def check_driver(driver: str) -> None:
    if _started_in.get(driver, os.getpid()) != os.getpid():
        raise XpucError(
            f"the {driver} driver was started before this process was forked, and cannot be used here",
            _HINT,
        )


def check_opened_here(pid: int) -> None:
    if pid != os.getpid():
        raise XpucError(
            "the device was opened before this process was forked, and cannot be used after a fork", _HINT
        )
