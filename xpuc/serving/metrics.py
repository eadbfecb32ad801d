"""What the server tells of its work: Prometheus metrics, and a log line a request. Neither has any text."""

import logging
import time
from collections.abc import Collection

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger("xpuc.serving")

LEFT = 499
"""The status of a request whose client left before its answer was whole, as in nginx."""
OUTCOME = "xpuc.outcome"
"""The key in a request's scope for a status that could not be sent, as in the middle of a stream."""

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def seconds(name: str, text: str, label: str) -> Histogram:
            return Histogram(name, text, [label], registry=registry, buckets=_SECONDS)

        self.requests = Counter("xpuc_requests", "Finished requests.", ["route", "status"], registry=registry)
        self.duration = seconds("xpuc_request_seconds", "From a request's start to its end.", "route")
        self.first_token = seconds("xpuc_first_token_seconds", "From a request to its first text.", "model")
        self.running = Gauge("xpuc_requests_running", "Requests in a slot.", ["model"], registry=registry)
        self.waiting = Gauge("xpuc_requests_waiting", "Requests in the queue.", ["model"], registry=registry)
        self.tokens = Counter("xpuc_tokens", "Tokens read and written.", ["model", "kind"], registry=registry)


class Observer:
    """Middleware. A path that is not among `routes` is the client's own text, and is not recorded."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self._app, self._metrics, self._routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            route, status = (
                scope["path"] if scope["path"] in self._routes else "other",
                scope.get(OUTCOME, status),
            )
            seconds = time.perf_counter() - start
            self._metrics.requests.labels(route, status).inc()
            self._metrics.duration.labels(route).observe(seconds)
            if scope["method"] == "POST" or status >= 400:
                log.info("%s %d %.3f s", route, status, seconds)
