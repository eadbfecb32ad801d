"""Work on several cores, for functions that drop the GIL.

The caller works too, so all gets done where no thread can be started. A `ThreadPoolExecutor` would fail
there, refuses any work once the main thread has returned, and is not safe from Ctrl-C.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from xpuc.support import interrupts


def run_together(jobs: Iterable[Callable[[], object]]) -> None:
    """After a failure no other job starts, and the earliest job's error is raised once none is running."""
    with running(jobs) as finish:
        finish()


@contextmanager
def running(
    jobs: Iterable[Callable[[], object]], most_threads: int | None = None
) -> Iterator[Callable[[], None]]:
    """Start the jobs on other threads, and give the function that completes them as `run_together` does.

    No thread outlives the block, and signals are held within it.
    """
    waiting = deque(enumerate(jobs))
    errors: dict[int, BaseException] = {}
    helpers: list[threading.Thread] = []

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

    def join() -> None:
        while helpers:
            helpers.pop().join()

    def finish() -> None:
        work()
        join()
        if errors:
            raise errors.pop(min(errors))

    with interrupts.held():
        try:
            with suppress(RuntimeError):
                for _ in range(min(most_threads or len(waiting), len(waiting), os.cpu_count() or 1) - 1):
                    helper = threading.Thread(target=work, name="xpuc")
                    helper.start()
                    helpers.append(helper)
            yield finish
        finally:
            waiting.clear()
            join()
