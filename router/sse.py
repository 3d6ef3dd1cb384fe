"""Streams a reply as server-sent events."""

from collections.abc import Coroutine
from typing import Any, cast

from starlette.types import Message, Send

from hotstage.router.events import Output
from hotstage.router.generation import Generation
from hotstage.router.replies import Reply, as_event, error_reply
from hotstage.router.request import ApiError

HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}


async def stream_reply(
    generation: Generation, reply: Reply, include_usage: bool, send: Send
) -> None:
    def send_at_once(output: Output) -> bool:
        return reply.is_plain(output) and _try_now(send, _part(reply.event(output)))

    headers = [(k.encode(), v.encode()) for k, v in (HEADERS | generation.headers).items()]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    generation.shortcut = send_at_once
    try:
        while outputs := await generation.read():
            await send(_part(b"".join(map(reply.event, outputs))))
        ending = reply.usage_event() if include_usage else b""
    except ApiError as error:
        ending = as_event(error_reply(error))  # A stream that just ended would look like success.
    await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})


def _part(body: bytes) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": True}


def _try_now(send: Send, message: Message) -> bool:
    """Send without a task switch, which would be a fifth of the router's cost for a token.

    uvicorn suspends only for a slow reader, and before it writes anything, so a send that is
    given up has had no effect.
    """
    sending = cast(Coroutine[Any, None, None], send(message))
    try:
        sending.send(None)
    except StopIteration:
        return True
    except (OSError, RuntimeError):
        return False  # The connection is closing. Its own task meets that, and nobody else's.
    sending.close()
    return False
