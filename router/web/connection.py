"""One HTTP connection, and the deadlines that keep a stalled caller from holding it."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

TRANSPORT = "hotstage.transport"
PATIENCE_S = 60.0


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP, with the connection's transport in each request's scope."""

    _headers_deadline: asyncio.TimerHandle
    _reading_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._headers_deadline = self.loop.call_later(PATIENCE_S, transport.abort)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"][TRANSPORT] = self.transport
        if self._headers_deadline.cancelled():
            self._headers_deadline = self.loop.call_later(PATIENCE_S, self.transport.abort)

    def on_headers_complete(self) -> None:
        self._headers_deadline.cancel()
        super().on_headers_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reader()

    def resume_writing(self) -> None:
        self._stop_awaiting_reader()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._headers_deadline.cancel()
        self._stop_awaiting_reader()
        super().connection_lost(exc)

    def _await_reader(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._reading_deadline = self.loop.call_later(PATIENCE_S, self._check_reader, unsent)

    def _check_reader(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._await_reader()
        else:
            self.transport.abort()

    def _stop_awaiting_reader(self) -> None:
        if self._reading_deadline:
            self._reading_deadline.cancel()
