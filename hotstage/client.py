"""Reads a streamed completion over HTTP, for `hotstage chat` and the load generator."""

from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import orjson

MAX_QUOTED = 200


class RefusedError(Exception):
    """The server answered with an error. One that came inside a stream has the status 200."""

    def __init__(self, body: bytes, status: int) -> None:
        try:
            error = orjson.loads(body)["error"]
            message, self.code = error["message"], error.get("code")
        except (LookupError, TypeError, ValueError):  # A proxy's page, say.
            text = " ".join(body.decode(errors="replace").split())
            message, self.code = f"HTTP {status}: {text[:MAX_QUOTED]}", None
        super().__init__(message)
        self.status = status


async def stream_events(
    http: aiohttp.ClientSession,
    url: str,
    body: dict[str, Any],
    headers: dict[str, str] | None = None,
) -> AsyncIterator[dict[str, Any]]:
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    async with http.post(url, json=streamed, headers=headers) as response:
        if response.status != 200:
            raise RefusedError(await response.read(), response.status)
        async for line in response.content:
            if line.startswith((b"data: {", b"data:{")):
                data = line.removeprefix(b"data:")
                event = orjson.loads(data)
                if event.get("error"):
                    raise RefusedError(data, response.status)
                yield event
