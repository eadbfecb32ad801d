"""Who may ask, and how much they may send."""

import asyncio
import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xpuc.serving import limits
from xpuc.serving.protocol import ApiError
from xpuc.support.wording import format_bytes

HEALTH = "/health"
"""It needs no key, since probes have none."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Gate:
    """Middleware. With a key, a request must have it. Without, it must not be from a page on the web.

    A browser lets any page post to loopback, and says which in `Origin`. A page whose own name has been made
    to resolve to loopback could read the answers too, and shows that name in `Host`.
    """

    def __init__(self, app: ASGIApp, key: str | None, own_names: Collection[str]) -> None:
        self._app, self._key, self._own_names = app, key, own_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._key is None:
                self._require_local(Headers(scope=scope))
            elif scope["path"] != HEALTH:
                self._require_key(Headers(scope=scope), self._key)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        await self._app(scope, receive, send)

    def _require_key(self, headers: Headers, key: str) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
            raise ApiError(
                "the API key is wrong or missing",
                "send the header `Authorization: Bearer KEY`",
                status=401,
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    def _require_local(self, headers: Headers) -> None:
        for header, prefix in ("Host", "//"), ("Origin", ""):
            if not all(self._is_local(prefix + value) for value in headers.getlist(header)):
                raise ApiError(
                    f"the header {header} names another machine, and the server has no API key",
                    "address it as localhost, or start it with --api-key",
                    status=403,
                    code=f"foreign_{header.lower()}",
                )

    def _is_local(self, url: str) -> bool:
        try:
            parts = urlsplit(url)
        except ValueError:
            return False
        name = parts.hostname or ""
        return "@" not in url and (is_loopback(name) or name in self._own_names)


def limited(request: Request, most: int) -> Request:
    """The same request, whose body may have `most` bytes. Starlette's own limit answers in plain text."""
    received = 0

    def check(count: int) -> None:
        if count > most:
            problem = f"the request's body has more than {format_bytes(most)}"
            raise ApiError(problem, "send it in parts", status=413, code="request_too_large")

    async def receive() -> Message:
        nonlocal received
        try:
            message = await asyncio.wait_for(request.receive(), limits.BODY_PAUSE_SECONDS)
        except asyncio.TimeoutError:
            problem = f"the request's body has paused for {limits.BODY_PAUSE_SECONDS:g} seconds"
            raise ApiError(problem, status=408, headers={"Connection": "close"}) from None
        received += len(message.get("body", b""))
        check(received)
        return message

    check(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive)
