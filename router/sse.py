"""Streams a reply as server-sent events.

Most events go straight to the socket as their token arrives. Waking the request's task and
passing through the ASGI layers would nearly double the cost of sending each one.
"""

import asyncio

from starlette.types import Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from hotstage.router.events import Output
from hotstage.router.generation import Generation
from hotstage.router.replies import Reply, as_event, error_reply
from hotstage.router.request import ApiError

HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "transfer-encoding": "chunked",
}
TRANSPORT = "hotstage.transport"


class StreamingProtocol(HttpToolsProtocol):
    """uvicorn's HTTP, with the connection's transport in each request's scope."""

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"][TRANSPORT] = self.transport


async def stream_reply(
    generation: Generation, reply: Reply, include_usage: bool, scope: Scope, send: Send
) -> None:
    transport: asyncio.Transport = scope["state"][TRANSPORT]

    def write_at_once(output: Output) -> bool:
        # A slow reader's events take the long way, where they wait for it.
        if transport.is_closing() or transport.get_write_buffer_size():
            return False
        if output.finish_reason:
            return False  # The task has to wake, to end the response.
        if event := reply.event(output):
            transport.write(b"%x\r\n%s\r\n" % (len(event), event))
        return True

    headers = [(k.encode(), v.encode()) for k, v in (HEADERS | generation.headers).items()]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    generation.shortcut = write_at_once
    try:
        while outputs := await generation.read():
            events = b"".join(map(reply.event, outputs))
            await send({"type": "http.response.body", "body": events, "more_body": True})
        ending = reply.usage_event() if include_usage else b""
    except ApiError as error:
        ending = as_event(error_reply(error))  # A stream that just ended would look like success.
    await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})
