"""Reads a batch's input a line at a time. A bad line is a result, not the end of the file."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass
from typing import Any

import pydantic_core

from hotstage.router.schemas.base import MAX_BODY_BYTES

MAX_ID_CHARACTERS = 512
LINES_BETWEEN_PAUSES = 64  # Streams share this event loop.
SHAPE = '{"custom_id": "...", "method": "POST", "url": "...", "body": {...}}'


@dataclass(frozen=True, slots=True, kw_only=True)
class Line:
    number: int  # As an editor counts, blank lines included.
    custom_id: str
    body: dict[str, Any]
    size_bytes: int


@dataclass(frozen=True, slots=True)
class BadLine:
    number: int
    code: str
    cause: str
    custom_id: str | None = None  # Only if it is this line's alone to answer.

    def error(self) -> dict[str, Any]:
        message = f"Line {self.number}: {self.cause}"
        return {"code": self.code, "message": message, "line": self.number}


async def read_lines(content: AsyncIterable[bytes], url: str) -> AsyncIterator[Line | BadLine]:
    first_lines: dict[str, int] = {}  # By custom_id.
    number = 0
    async for raw in _split(content):
        number += 1
        if line := _parse(raw, number, url, first_lines):
            yield line
        if number % LINES_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)


async def _split(content: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Of a line that is too long, only enough is kept to tell so."""
    unfinished = b""
    async for chunk in content:
        *lines, unfinished = (unfinished + chunk).splitlines(keepends=True) or [b""]
        for line in lines:
            yield line
        if len(unfinished) > MAX_BODY_BYTES:
            unfinished = unfinished[:MAX_BODY_BYTES] + unfinished[-1:]  # That may be its end.
    if unfinished:
        yield unfinished


def _parse(raw: bytes, number: int, url: str, first_lines: dict[str, int]) -> Line | BadLine | None:
    if len(raw) > MAX_BODY_BYTES:
        return BadLine(number, "line_too_long", f"is over {MAX_BODY_BYTES >> 20} MiB. Shorten it.")
    try:
        text = raw.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        return BadLine(number, "invalid_encoding", "is not UTF-8. Save the file as UTF-8.")
    if not text:
        return None
    try:
        fields = pydantic_core.from_json(text)
    except ValueError as error:
        fault = str(error).replace("line 1 ", "")
        cause = f"is not valid JSON ({fault}). Write one object on each line, in UTF-8."
        return BadLine(number, "invalid_json", cause)
    if not isinstance(fields, dict):
        return BadLine(number, "invalid_json", f"is not an object. Write each line as {SHAPE}.")

    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_ID_CHARACTERS:
        cause = f"needs a custom_id: a string in quotes, of 1 to {MAX_ID_CHARACTERS} characters."
        return BadLine(number, "invalid_custom_id", cause)
    if (first := first_lines.setdefault(custom_id, number)) != number:
        cause = f"line {first} has the custom_id {custom_id!r} too. Give each line its own."
        return BadLine(number, "duplicate_custom_id", cause)
    if fault_in_request := _fault(fields, url):
        return BadLine(number, "invalid_request", fault_in_request, custom_id)
    return Line(number=number, custom_id=custom_id, body=fields["body"], size_bytes=len(raw))


def _fault(fields: dict[str, Any], url: str) -> str | None:
    if fields.get("method") not in (None, "POST", "post"):
        return "its method must be POST."
    if fields.get("url") not in (None, url):
        return f"its url must be {url}, which is the batch's endpoint."
    if not isinstance(fields.get("body"), dict):
        return f"its body must be an object. Write each line as {SHAPE}."
    if fields["body"].get("stream"):
        return "a batch cannot stream. Leave `stream` out."
    return None
