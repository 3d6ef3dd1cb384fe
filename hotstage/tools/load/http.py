"""A client for any server that has OpenAI's chat completions."""

from collections.abc import AsyncGenerator, AsyncIterator, Collection
from typing import Any, Self

import aiohttp

from hotstage.client import RefusedError, base_url, key_headers, stream_events
from hotstage.config.policy.types import BATCH
from hotstage.tools.load.calls import Call
from hotstage.tools.load.server import (
    REPLY_TIMEOUT_S,
    STATUS_TIMEOUT_S,
    StreamEvent,
    UnreachableError,
    Usage,
    messages_of,
)

TEXT_FIELDS = ("content", "reasoning_content", "reasoning")
BROKEN_REPLY = (aiohttp.ClientError, TimeoutError, ValueError)


class HttpServer:
    def __init__(self, url: str) -> None:
        self.url = base_url(url)
        self.model = ""
        self.routes: Collection[str] = ()  # The routes that the server has a base URL for.
        self.batch_fields: dict[str, Any] = {}  # What marks a call as background work.
        self.template_tokens = 0
        self._http = aiohttp.ClientSession(
            # Reusing a connection that the server is just closing would fail the call.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(REPLY_TIMEOUT_S),
            headers=key_headers(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def first_model(self) -> str:
        listed = await self._get("/v1/models")
        try:
            return str(listed["data"][0]["id"])
        except (LookupError, TypeError):
            raise UnreachableError("its /v1/models lists no model") from None

    async def status(self) -> dict[str, Any] | None:
        try:
            status = await self._get("/status")
        except (RefusedError, UnreachableError):
            return None
        return status if isinstance(status, dict) and "kv_transfers" in status else None

    def request(self, call: Call, salt: str) -> tuple[str, dict[str, Any]]:
        """The path under the base URL, and the body."""
        body = {
            "model": self.model,
            "messages": messages_of(call, self.template_tokens, salt),
            "max_tokens": call.output_tokens,
            "ignore_eos": True,
            "temperature": 0,
        }
        return "chat/completions", body | (self.batch_fields if call.route == BATCH else {})

    def events(self, call: Call, salt: str) -> AsyncIterator[dict[str, Any]]:
        path, body = self.request(call, salt)
        base = f"{self.url}/routes/{call.route}" if call.route in self.routes else self.url
        headers = {} if call.tenant == "anonymous" else {"x-tenant": call.tenant}
        return stream_events(self._http, f"{base}/v1/{path}", body, headers)

    async def stream(self, call: Call, salt: str) -> AsyncGenerator[StreamEvent | Usage]:
        try:
            async for event in self.events(call, salt):
                for choice in event.get("choices") or ():
                    yield StreamEvent(_has_text(choice), is_last=bool(choice.get("finish_reason")))
                if usage := event.get("usage"):
                    yield Usage(usage["prompt_tokens"], usage["completion_tokens"])
        except BROKEN_REPLY as error:
            raise UnreachableError(str(error) or type(error).__name__) from None

    async def _get(self, path: str) -> Any:
        timeout = aiohttp.ClientTimeout(STATUS_TIMEOUT_S)
        try:
            async with self._http.get(self.url + path, timeout=timeout) as response:
                if response.status != 200:
                    raise RefusedError(await response.read(), response.status)
                return await response.json(content_type=None)
        except BROKEN_REPLY as error:
            raise UnreachableError(str(error) or type(error).__name__) from None


def _has_text(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(delta.get(name) for name in TEXT_FIELDS)
