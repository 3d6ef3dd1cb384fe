"""One HTTP connection, and the limits that keep a caller from holding it or filling memory."""

import asyncio
from http import HTTPStatus

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from hotstage.router.api.errors import status_of
from hotstage.router.api.openai.errors import error_body
from hotstage.router.errors import ApiError, ErrorKind

TRANSPORT = "hotstage.transport"
TIMEOUT_S = 60.0
MAX_HEAD_BYTES = 32 << 10  # The URL and the headers; and, apart, the trailers.
MAX_HEADERS = 128
MAX_PIPELINED = 16
MAX_CHUNKS_DISCARDED = 4096  # Of a body that is still coming after its request was answered.
LINGER_S = 2.0


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP, with the connection's transport in each request's scope."""

    _deadline: asyncio.TimerHandle
    _reading_deadline: asyncio.TimerHandle | None = None
    _head_bytes = 0  # What the parser has taken since it last handed anything over.
    _discarded_chunks = 0
    _is_in_body = False
    _is_closing = False
    _refusal: ApiError | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._chunks: list[bytes] = []
        self._deadline = self.loop.call_later(TIMEOUT_S, transport.abort)

    def data_received(self, data: bytes) -> None:
        """The parser keeps a header until it ends, so it gets no more than one may take."""
        while data and not self._is_closing:
            room = MAX_HEAD_BYTES - self._head_bytes
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            self._pass_on_chunks()
            if self._head_bytes == MAX_HEAD_BYTES:
                self._close_with(_too_many_headers())

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"][TRANSPORT] = self.transport
        if self._deadline.cancelled():
            self._abort_after(TIMEOUT_S)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == MAX_HEADERS:
            self._stop_parser(_too_many_headers())
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self.pipeline) == MAX_PIPELINED:
            message = f"Over {MAX_PIPELINED} requests are pipelined. Read each reply first."
            self._stop_parser(ApiError(message))
        self._deadline.cancel()
        self._head_bytes, self._discarded_chunks, self._is_in_body = 0, 0, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)

    def on_message_complete(self) -> None:
        self._pass_on_chunks()
        self._deadline.cancel()
        self._head_bytes, self._is_in_body = 0, False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._is_in_body and self.cycle.response_complete and not self._is_closing:
            self._abort_after(TIMEOUT_S)  # No handler is left to time the rest of the body.

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this when the parser fails, or is stopped."""
        self._close_with(self._refusal or ApiError("This is not valid HTTP/1.1."))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reader()

    def resume_writing(self) -> None:
        self._stop_awaiting_reader()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        self._stop_awaiting_reader()
        super().connection_lost(exc)

    def _pass_on_chunks(self) -> None:
        """Joins them first, because uvicorn copies the whole body so far for each one."""
        if not self._chunks:
            return
        chunks, self._chunks, self._head_bytes = self._chunks, [], 0
        super().on_body(b"".join(chunks))
        if self.cycle.response_complete:
            self._discarded_chunks += len(chunks) - 1
            if self._discarded_chunks > MAX_CHUNKS_DISCARDED:
                self._close_with(ApiError("The request has been answered."))

    def _stop_parser(self, refusal: ApiError) -> None:
        self._refusal = refusal
        raise refusal

    def _close_with(self, refusal: ApiError) -> None:
        """Discards what still comes for a while, since a reset could overtake the refusal."""
        if self._is_closing:
            return
        self._is_closing = True
        if self.cycle and not self.cycle.response_complete:
            self.transport.close()  # A refusal would be taken for that request's reply.
            return
        if not self._is_in_body:
            self.transport.write(_encoded(refusal))
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self._abort_after(LINGER_S)

    def _abort_after(self, seconds: float) -> None:
        self._deadline.cancel()
        self._deadline = self.loop.call_later(seconds, self.transport.abort)

    def _await_reader(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._reading_deadline = self.loop.call_later(TIMEOUT_S, self._check_reader, unsent)

    def _check_reader(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._await_reader()
        else:
            self.transport.abort()

    def _stop_awaiting_reader(self) -> None:
        if self._reading_deadline:
            self._reading_deadline.cancel()


def _too_many_headers() -> ApiError:
    message = (
        f"The URL and headers are over {MAX_HEAD_BYTES >> 10} KiB, or there are over "
        f"{MAX_HEADERS} headers. Send fewer, or clear this host's cookies."
    )
    return ApiError(message, ErrorKind.HEADERS_TOO_LARGE)


def _encoded(refusal: ApiError) -> bytes:
    status, body = status_of(refusal), orjson.dumps(error_body(refusal))
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
        "connection: close\r\n\r\n"
    )
    return head.encode() + body
