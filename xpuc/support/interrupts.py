"""Keeping Ctrl-C out of work that it would leave half done.

Python runs a signal's handler between almost any two steps of the main thread, and a handler may raise. Code
that makes or releases native objects cannot be right at every such step, so it runs inside `held`, and calls
`allow` where an error of the driver could come as well. A call with known shapes needs neither, and
so makes no system call for them.
"""

# The wrappers in `signal` try to make an enum of each handler, which would be most of a hold's cost.
import _signal  # type: ignore[import-not-found]
import inspect
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGBREAK", "SIGTERM", "SIGALRM")]
"""Those whose handlers commonly raise: Ctrl-C, Windows' Ctrl-Break, a request to end, and a timeout."""


class _Hold:
    def __init__(self) -> None:
        self.handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self.caught: list[int] = []
        self.finishing = ""
        self.has_explained = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _hold is self:
            self.caught.append(number)
        else:
            self.handlers[number](number, frame)

    def install(self) -> None:
        try:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self.handlers[number] = handler
                    _signal.signal(number, self)
        except ValueError:
            # Where Python is embedded, `threading` may take a thread that gets no signals for the main one.
            return

    def remove(self) -> None:
        for number, handler in reversed(self.handlers.items()):
            # A handler that has run may have put another in its place.
            if _signal.getsignal(number) is self:
                _signal.signal(number, handler)

    def deliver(self) -> None:
        caught, self.caught = self.caught, []
        with ExitStack() as handlers:
            for number in reversed(dict.fromkeys(caught)):
                handlers.callback(self.handlers[number], number, inspect.currentframe())


_hold: _Hold | None = None


@contextmanager
def held() -> Iterator[None]:
    """Signals wait for the end of the block, or for an `allow` within it."""
    global _hold
    if not _gets_signals() or _hold is not None:
        yield
        return
    hold = _hold = _Hold()
    try:
        hold.install()
        yield
    finally:
        try:
            hold.remove()
        finally:
            _hold = None
            if hold.caught:
                hold.deliver()


@contextmanager
def finishing(work: str) -> Iterator[None]:
    """As `held`, for work that loses something if it stops: `allow` gives way only to a second Ctrl-C."""
    with held():
        hold = _hold if _hold and _gets_signals() else _Hold()
        outer, hold.finishing = hold.finishing, work
        try:
            yield
        finally:
            hold.finishing = outer


def allow() -> None:
    """Run the handlers of the signals that wait. They may raise."""
    hold = _hold
    if hold is None or not hold.caught or not _gets_signals():
        return
    presses = hold.caught.count(signal.SIGINT)
    if not hold.finishing or presses > 1:
        hold.deliver()
    elif presses and not hold.has_explained:
        hold.has_explained = True
        logging.getLogger("xpuc").warning(
            "xpuc: finishing %s to keep the model's state whole; a second Ctrl-C stops it", hold.finishing
        )


def _gets_signals() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _end_hold() -> None:
    """The thread that would have ended it is not in the child of a fork."""
    global _hold
    _hold = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_hold)
