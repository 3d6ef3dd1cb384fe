"""Reads a streamed completion over HTTP, for `hotstage chat` and the benchmarks."""

from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import orjson


class RefusedError(Exception):
    """The server answered with an error."""

    def __init__(self, reply: dict[str, Any]) -> None:
        super().__init__(reply["error"]["message"])
        self.code = reply["error"]["code"]


async def stream_events(
    http: aiohttp.ClientSession,
    url: str,
    body: dict[str, Any],
    headers: dict[str, str] | None = None,
) -> AsyncIterator[dict[str, Any]]:
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    async with http.post(url, json=streamed, headers=headers) as response:
        if response.status != 200:
            raise RefusedError(await response.json())
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = orjson.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise RefusedError(event)
                yield event
