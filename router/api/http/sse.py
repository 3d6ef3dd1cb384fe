"""Streams a reply as server-sent events.

Most events go straight to the socket as their token arrives. Waking the request's task and
passing through the ASGI layers would nearly double the cost of sending each one.
"""

import asyncio

from starlette.types import Scope, Send

from hotstage.router.api.errors import receipt_headers
from hotstage.router.api.http.connection import TRANSPORT
from hotstage.router.api.http.reply import HttpReply
from hotstage.router.control.events import Output
from hotstage.router.errors import ApiError
from hotstage.router.runtime.generation import Generation

HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "transfer-encoding": "chunked",
}
KEEP_ALIVE = b": keep-alive\n\n"
KEEP_ALIVE_S = 5.0
OUTPUTS_PER_SEND = 64  # A slow reader's backlog is encoded only as fast as it reads.


async def stream_reply(generation: Generation, reply: HttpReply, scope: Scope, send: Send) -> None:
    async def send_more(events: bytes) -> None:
        if events:
            await send({"type": "http.response.body", "body": events, "more_body": True})

    named = HEADERS | receipt_headers(generation.receipt)
    headers = [(name.encode(), value.encode()) for name, value in named.items()]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send_more(reply.first_events())
    socket = _Socket(scope["state"][TRANSPORT], reply)
    generation.shortcut = socket.write_at_once
    try:
        while events := await generation.read(reply.events, OUTPUTS_PER_SEND):
            await send_more(b"".join(events))
        for event in reply.closing_events():
            await send_more(event)
        ending = reply.last_events()
    except ApiError as error:
        ending = reply.error_events(error)
    finally:
        socket.keep_alive.cancel()
    await send({"type": "http.response.body", "body": ending})


class _Socket:
    """Writes whole chunks of the response, past the ASGI layers."""

    def __init__(self, transport: asyncio.Transport, reply: HttpReply) -> None:
        self._transport = transport
        self._reply = reply
        self._watch_for_silence()

    def write_at_once(self, output: Output) -> bool:
        # A slow reader's tokens queue in the generation, which bounds them.
        if not self._is_clear():
            return False
        if output.finish_reason:
            return False  # The task has to wake, to end the response.
        if events := self._reply.events(output):
            self._write(events)
        return True

    def _watch_for_silence(self) -> None:
        self._is_silent = True
        self.keep_alive = asyncio.get_running_loop().call_later(KEEP_ALIVE_S, self._break_silence)

    def _break_silence(self) -> None:
        """Sends a comment, since proxies and clients give up on a stream that says nothing."""
        if self._is_silent and self._is_clear():
            self._write(KEEP_ALIVE)
        self._watch_for_silence()

    def _is_clear(self) -> bool:
        return not (self._transport.is_closing() or self._transport.get_write_buffer_size())

    def _write(self, events: bytes) -> None:
        self._is_silent = False
        self._transport.write(b"%x\r\n%s\r\n" % (len(events), events))
