"""A request's work on a model: it waits for a slot, runs in a thread there, and stops if the client leaves.

The thread never waits for the client. It puts what it has into a queue, from which the event loop sends.
"""

import asyncio
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from xpuc.pipelines.base import InferenceError, Pipeline
from xpuc.runtime.drivers.native import DEVICE_LOST_HINT
from xpuc.serving.metrics import LEFT, OUTCOME, Metrics, log
from xpuc.serving.protocol import ApiError
from xpuc.support.errors import XpucError

_Pipeline = TypeVar("_Pipeline", bound=Pipeline)

Work: TypeAlias = Callable[["Job"], Response | Iterator[object]]
"""It gives the whole answer, or the events of a stream. Until it returns, an error has its own status."""

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


class ClientLeft(Exception):
    """Ends the work for a client that is gone."""


class ServedModel(Generic[_Pipeline]):
    """A loaded pipeline with its slots, which are threads, and its queue. Only the event loop admits jobs."""

    def __init__(self, name: str, pipeline: _Pipeline, slots: int, queue: int, metrics: Metrics) -> None:
        self.name, self.pipeline, self.metrics = name, pipeline, metrics
        self.has_lost_device = False
        self._slots, self._queue = slots, queue
        self._threads = ThreadPoolExecutor(slots, f"xpuc {name}")
        self._running: set[Job] = set()
        self._waiting: dict[Job, None] = {}
        metrics.running.labels(name).set_function(lambda: len(self._running))
        metrics.waiting.labels(name).set_function(lambda: len(self._waiting))

    @property
    def room(self) -> int:
        """How many more jobs it would admit."""
        return self._slots + self._queue - len(self._running) - len(self._waiting)

    def busy_error(self) -> ApiError:
        return ApiError(
            f"the model {self.name!r} is busy, and its queue of {self._queue} is full",
            "try again shortly",
            status=429,
            code="rate_limit_exceeded",
            headers={"Retry-After": "1"},
        )

    def admit(self, job: "Job") -> None:
        if self.room <= 0:
            raise self.busy_error()
        self._waiting[job] = None
        self._fill_slots()

    def withdraw(self, job: "Job") -> bool:
        """False for one that is running, which keeps its slot until its thread has stopped."""
        self._waiting.pop(job, None)
        return job not in self._running

    def release(self, job: "Job") -> None:
        self._running.remove(job)
        self._fill_slots()

    def count_tokens(self, kind: str, number: int) -> None:
        self.metrics.tokens.labels(self.name, kind).inc(number)

    def wait_for_threads(self) -> None:
        self._threads.shutdown()

    def _fill_slots(self) -> None:
        while self._waiting and len(self._running) < self._slots:
            job = next(iter(self._waiting))
            del self._waiting[job]
            self._running.add(job)
            self._threads.submit(job.run)


class Job:
    """It is the ASGI application that answers its request."""

    def __init__(self, model: ServedModel[Any], work: Work) -> None:
        self._model, self._work = model, work
        self._loop, self._start = asyncio.get_running_loop(), time.perf_counter()
        self._results: asyncio.Queue[Response | ApiError | bytes | None] = asyncio.Queue()
        self._has_left, self._is_done = False, asyncio.Event()
        self._stop: Callable[[], object] | None = None

    # For the work, in its thread.

    @property
    def age(self) -> float:
        return time.perf_counter() - self._start

    def check(self) -> None:
        if self._has_left:
            raise ClientLeft

    def on_leaving(self, stop: Callable[[], object]) -> None:
        """For work that may go long without a `check`. The event loop calls `stop`."""
        self._stop = stop
        self.check()

    def run(self) -> None:
        last: Response | ApiError | None = None
        try:
            self.check()
            answer = self._work(self)
            if isinstance(answer, Response):
                last = answer
            else:
                for event in answer:
                    self._in_loop(self._results.put_nowait, _as_event(event))
        except ClientLeft:
            pass
        except BaseException as error:  # A panic in a library's Rust is no Exception.
            last = self._explain(error)
        self._in_loop(self._finish, last)

    def _in_loop(self, function: Callable[[Any], None], argument: object) -> None:
        with suppress(RuntimeError):  # A second Ctrl-C closes the loop without waiting.
            self._loop.call_soon_threadsafe(function, argument)

    def _explain(self, error: BaseException) -> ApiError:
        """A new error, since a traceback would keep the request alive."""
        if isinstance(error, ApiError):
            return error.with_traceback(None)
        if isinstance(error, MemoryError):
            return ApiError("the server is out of memory", "try again shortly", status=503)
        if isinstance(error, XpucError) and error.hint == DEVICE_LOST_HINT:
            self._model.has_lost_device = True
            log.error("%s: %s", self._model.name, error)
            return ApiError("the model's device is lost", "the server must be restarted", status=503)
        if isinstance(error, InferenceError):
            log.error("%s: %s", self._model.name, error)
            return ApiError("the model has failed", "the server's log says why", status=500)
        if isinstance(error, XpucError):
            return ApiError(error.message, error.hint)
        # The error's own text may quote the prompt.
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        log.error("%s failed with %s at\n%s", self._model.name, type(error).__name__, frames)
        return ApiError(f"xpuc failed with {type(error).__name__}", "its log shows where", status=500)

    # In the event loop.

    def _finish(self, last: Response | ApiError | None) -> None:
        """The slot is free before the client has its answer, and so before its next request."""
        self._model.release(self)
        self._is_done.set()
        self._results.put_nowait(last)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._model.admit(self)
        sending = asyncio.create_task(self._send(scope, receive, send))

        async def notice_leaving() -> None:
            # The body has been read, so the next message is the disconnection.
            await receive()
            # At once, or `send` would drop the rest without a word, and the answer would seem whole.
            sending.cancel()

        leaving = asyncio.create_task(notice_leaving())
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done() and not sending.cancelled():
                sending.result()
            else:
                scope[OUTCOME] = LEFT
        finally:
            sending.cancel()
            leaving.cancel()
            self._has_left = True
            if self._stop:
                self._stop()
            is_over = self._model.withdraw(self)
        if not is_over:
            # The thread may still be reading the request's upload.
            await self._is_done.wait()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        result = await self._results.get()
        if isinstance(result, Response | ApiError):
            return await (result.response() if isinstance(result, ApiError) else result)(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while isinstance(result, bytes):
            await send({"type": "http.response.body", "body": result, "more_body": True})
            result = await self._results.get()
        end = b"data: [DONE]\n\n"
        if isinstance(result, ApiError):
            scope[OUTCOME], end = result.status, _as_event(result.document())
        await send({"type": "http.response.body", "body": end})


def _as_event(document: object) -> bytes:
    """Some clients cut a stream into lines at Unicode's line ends too, which JSON leaves as they are."""
    content = msgspec.json.encode(document)
    for end in "\x85\u2028\u2029":
        content = content.replace(end.encode(), b"\\u%04x" % ord(end))
    return b"data: %b\n\n" % content
