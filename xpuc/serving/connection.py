"""HTTP connections that give up on a client that has stopped reading."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from xpuc.serving import limits


class Connection(H11Protocol):
    """A timeout around ASGI's `send` would not do. uvicorn buffers what it is given, and closing a connection
    waits for that buffer to empty, as the end of the server does for the connection.
    """

    _watch: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # So writing is paused whenever anything is unsent, even the last few bytes.
        transport.set_write_buffer_limits(0)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._require_progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_watching()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_watching()

    def _require_progress(self, unsent_before: int | None = None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(limits.SEND_PAUSE_SECONDS, self._require_progress, unsent)

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()
