"""Reads a streamed completion over HTTP, for `hotstage chat` and the benchmarks."""

from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import orjson


class RefusedError(Exception):
    """The server answered with an error, whose message this carries."""


async def stream_events(
    http: aiohttp.ClientSession, url: str, body: dict[str, Any]
) -> AsyncIterator[dict[str, Any]]:
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    async with http.post(url, json=streamed) as response:
        if response.status != 200:
            raise RefusedError((await response.json())["error"]["message"])
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = orjson.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise RefusedError(event["error"]["message"])
                yield event
