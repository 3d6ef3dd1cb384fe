"""What every HTTP handler needs: who calls, the body, and a way to reply."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

import orjson
import pydantic_core
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from hotstage.router.replies import Json
from hotstage.router.request import ApiError
from hotstage.router.schemas.base import MAX_BODY_BYTES

BODY_TIMEOUT_S = 60.0


def tenant_of(request: Request) -> str:
    """Found from its key before any handler runs."""
    return str(request.state.tenant)


async def read_json(request: Request) -> object:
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
    try:
        return pydantic_core.from_json(body)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.", code="invalid_json") from None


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
