"""Work on several cores, for functions that drop the GIL."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from xpuc.runtime import interrupts


def run_together(jobs: Iterable[Callable[[], object]]) -> None:
    """After a failure no other job starts, and the earliest job's error is raised once none is running.

    The caller works too, so all gets done where no thread can be started. A `ThreadPoolExecutor` would fail
    there, and refuses any work once the main thread has returned.
    """
    waiting = deque(enumerate(jobs))
    errors: dict[int, BaseException] = {}

    def work() -> None:
        while not errors:
            try:
                place, job = waiting.popleft()
            except IndexError:
                return
            try:
                interrupts.allow()
                job()
            except BaseException as error:
                errors[place if isinstance(error, Exception) else -1] = error

    with interrupts.held():
        helpers = []
        with suppress(RuntimeError):
            for _ in range(min(len(waiting), os.cpu_count() or 1) - 1):
                helper = threading.Thread(target=work, name="xpuc")
                helper.start()
                helpers.append(helper)
        work()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors.pop(min(errors))
