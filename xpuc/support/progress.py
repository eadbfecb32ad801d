"""Showing on standard error what long work is doing: its stage, a count of things done, and the time.

Whoever starts the work opens `showing`. Code anywhere below reports with `stage` and `add_kernels`, which do
nothing while no status is shown. A process has one status, as it has one standard error.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xpuc.support.wording import count

if TYPE_CHECKING:
    from rich.live import Live

QUIET_SECONDS = 1.0
"""A library call that ends sooner shows nothing, and never imports rich."""
_REDRAW_SECONDS = 0.1
_REPRINT_SECONDS = 10.0


@dataclass
class _Stage:
    name: str
    is_timed: bool = False
    done: int = 0
    total: int | None = None
    noun: str = "kernel"

    def __str__(self) -> str:
        if self.total is not None:
            return f"{self.name}, {self.done} of {count(self.total, self.noun)}"
        return f"{self.name}, {count(self.done, self.noun)}" if self.done else self.name


class _Status:
    """Off a terminal, it prints a line as each stage starts, and now and then while it counts."""

    def __init__(self) -> None:
        self.stage, self._start = _Stage("start"), time.perf_counter()
        self._printed = self._start

    def __str__(self) -> str:
        return f"[{time.perf_counter() - self._start:5.1f} s] {self.stage}"

    def begin(self, stage: _Stage) -> None:
        self.stage, self._printed = stage, time.perf_counter()
        print(self, file=sys.stderr, flush=True)

    def refresh(self) -> None:
        if time.perf_counter() - self._printed >= _REPRINT_SECONDS:
            self.begin(self.stage)

    def close(self) -> None:
        pass


class _LiveStatus(_Status):
    """On a terminal, a thread redraws one line, and erases it at the end."""

    def __init__(self, is_command: bool) -> None:
        super().__init__()
        self._terminal, self._is_command, self._closed = sys.stderr, is_command, threading.Event()
        self._line = self._open_line() if is_command else None
        self._thread = threading.Thread(target=self._draw, name="xpuc progress", daemon=True)
        with suppress(RuntimeError):  # The work must not fail where no thread can be started.
            self._thread.start()

    def begin(self, stage: _Stage) -> None:
        self.stage = stage

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._line is not None:
            with suppress(OSError):
                self._line.stop()

    def _draw(self) -> None:
        if self._closed.wait(0 if self._is_command else QUIET_SECONDS):
            return
        prefix, drawn = "" if self._is_command else "xpuc: ", None
        with suppress(OSError):  # The terminal may have been closed.
            self._line = self._line or self._open_line()
            while not self._closed.is_set():
                if not (drawn is self.stage and self.stage.is_timed):
                    drawn = self.stage
                    self._line.update(f"{prefix}{self}", refresh=True)
                self._closed.wait(_REDRAW_SECONDS)

    def _open_line(self) -> "Live":
        from rich.console import Console
        from rich.live import Live

        console = Console(file=self._terminal, markup=False, emoji=False, highlight=False, soft_wrap=True)
        # A command's warnings go above the line. A library leaves its caller's streams alone.
        line = Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=self._is_command,
        )
        line.start()
        console.show_cursor()  # If a driver ends the process, the shell must not be left without one.
        return line


class _HiddenStatus(_Status):
    def begin(self, stage: _Stage) -> None:
        pass


_status: _Status | None = None
_lock = threading.Lock()


@contextmanager
def showing(*, is_command: bool = False) -> Iterator[None]:
    """Show the block's progress, unless a block around it does already.

    A command shows it from the start, and in plain lines off a terminal. A library call shows it only on a
    terminal, and only once it has taken `QUIET_SECONDS`.
    """
    global _status
    is_terminal = _is_terminal()
    if _status is not None or not (is_terminal or is_command):
        yield
        return
    status = _LiveStatus(is_command) if is_terminal else _Status()
    try:
        _status = status
        yield
    finally:
        _status = None
        status.close()


@contextmanager
def hiding() -> Iterator[None]:
    """Show no progress within the block, as in a server, where the calls of many threads overlap."""
    global _status
    shown, _status = _status, _HiddenStatus()
    try:
        yield
    finally:
        _status = shown


@contextmanager
def counting(name: str, total: int | None, noun: str) -> Iterator[Callable[[int], None]]:
    """A stage like `embed, 3 of 8 texts`, and a function that adds to its count.

    It may interrupt another stage, which then goes on.
    """
    with showing():
        status, own = _status, _Stage(name, total=total, noun=noun)
        if status is None:
            yield lambda number: None
            return

        def advance(number: int) -> None:
            own.done += number
            status.refresh()

        interrupted = status.stage
        status.begin(own)
        try:
            yield advance
        finally:
            status.stage = interrupted


def building_kernels(total: int) -> AbstractContextManager[object]:
    """The stage in which a driver builds kernels."""
    return counting("build", total, "kernel")


def stage(name: str, *, is_timed: bool = False) -> None:
    """A stage starts. One that `is_timed` is drawn only once, since drawing would disturb its timings."""
    if status := _status:
        status.begin(_Stage(name, is_timed))


def expect_kernels(total: int) -> None:
    """Say how many kernels the running stage has in all."""
    if status := _status:
        status.stage.total = total


def add_kernels(number: int = 1) -> None:
    """Count kernels that the running stage has finished. Any thread may call it."""
    if status := _status:
        with _lock:
            status.stage.done += number


def _is_terminal() -> bool:
    """A program may have no standard error, have closed it, or have put a bare writer in its place."""
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False
