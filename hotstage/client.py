"""What every command that calls a server needs: its URL, a key, and its streams and errors."""

import os
import urllib.error
import urllib.request
from collections.abc import AsyncIterator, Collection
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import orjson

from hotstage.config.policy.access import ADMIN_KEY_VARIABLE, KEY_VARIABLE
from hotstage.errors import SetupError

MAX_QUOTED = 200
ADMIN_TIMEOUT_S = 10.0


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


def base_url(typed: str, more_schemes: Collection[str] = ()) -> str:
    """The server's URL, checked, and without the /v1 that OpenAI's clients want."""
    url = typed if "://" in typed else f"http://{typed}"
    try:
        parts = urlsplit(url)
        has_scheme = parts.scheme in ("http", "https", *more_schemes)
        is_valid = has_scheme and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if "@" in url:  # It would be written to the report.
        raise SetupError(f"A URL must hold no password. Set {KEY_VARIABLE} instead.")
    if not is_valid:
        raise SetupError(f"{typed!r} is no URL. Write it as http://127.0.0.1:8000.")
    return url.rstrip("/").removesuffix("/v1")


def key_headers(variable: str = KEY_VARIABLE) -> dict[str, str]:
    key = os.environ.get(variable, "").strip()
    return {"authorization": f"Bearer {key}"} if key else {}


def needs_a_key(url: str) -> SetupError:
    return SetupError(f"{url} needs a valid API key. Set {KEY_VARIABLE} to one.")


def admin_call(typed_url: str, path: str, method: str = "GET") -> Any:
    """An operator's call to a running cluster. It returns the JSON of the reply."""
    url = base_url(typed_url)
    headers = key_headers(ADMIN_KEY_VARIABLE) or key_headers()
    request = urllib.request.Request(url + path, headers=headers, method=method)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=ADMIN_TIMEOUT_S) as response:
            return orjson.loads(response.read())
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise needs_a_key(url) from None
        raise SetupError(str(RefusedError(error.read(), error.code))) from None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        raise SetupError(
            f"No answer from {url} ({cause}). Start `hotstage serve`, or give its --url."
        ) from None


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
