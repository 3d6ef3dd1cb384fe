"""What every HTTP handler needs: who calls, the body, and a way to reply."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import orjson
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from hotstage.router.request import ApiError, Json
from hotstage.router.schemas.base import MAX_BODY_BYTES, Schema, decode_json

BODY_TIMEOUT_S = 60.0
INLINE_BYTES = 64 << 10  # A larger body is checked on a thread, which lets streams go on.

AnyBody = TypeVar("AnyBody", bound=Schema)


def tenant_of(request: Request) -> str:
    """Found from its key before any handler runs."""
    return str(request.state.tenant)


async def read_json(request: Request) -> object:
    return decode_json(await _read(request))


async def read_body(request: Request, body_type: type[AnyBody]) -> AnyBody:
    encoded = await _read(request)
    if len(encoded) <= INLINE_BYTES:
        return body_type.parse(decode_json(encoded))
    return await asyncio.to_thread(lambda: body_type.parse(decode_json(encoded)))


async def _read(request: Request) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    message = f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send a shorter prompt."
                    raise ApiError(message, status=413)
    except (TimeoutError, ClientDisconnect):
        raise ApiError("The body did not arrive whole. Send it again.", status=408) from None
    return body


def json_response(
    content: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, media_type="application/json")


class WhileConnected(Response):
    """Does the work while it responds, so that the work lasts exactly as long as the connection."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.ensure_future(self._respond(scope, receive, send))
        # The body has been read, so the next message says that the exchange is over.
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([responding, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()
        finally:
            responding.cancel()
            hang_up.cancel()
