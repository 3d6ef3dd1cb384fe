"""Reads a batch's input a line at a time. A bad line is a result, not the end of the file."""

import asyncio
import codecs
import functools
import hashlib
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass
from typing import Any

from hotstage.router.api.json_body import MAX_BODY_BYTES, decode_json
from hotstage.router.api.limits import in_parsers_turn
from hotstage.router.errors import ApiError, ErrorKind

MAX_ID_CHARACTERS = 512
# Reading yields to the event loop this often, so that streams go on.
LINES_BETWEEN_PAUSES = 64
LONG_LINE_BYTES = 2048  # A pause follows each line that is longer.
SHAPE = '{"custom_id": "...", "method": "POST", "url": "...", "body": {...}}'


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestLine:
    number: int  # As an editor counts, blank lines included.
    custom_id: str
    encoded: bytes  # It is parsed again when it runs, since parsed it may be several times larger.


@dataclass(frozen=True, slots=True)
class BadLine:
    number: int
    code: str
    cause: str
    custom_id: str | None = None  # None unless the line has a valid id that no earlier line has.

    def error(self) -> dict[str, Any]:
        message = f"Line {self.number}: {self.cause}"
        return {"code": self.code, "message": message, "line": self.number}


async def read_lines(
    content: AsyncIterable[bytes], url: str
) -> AsyncIterator[RequestLine | BadLine]:
    first_lines: dict[bytes, int] = {}  # By the hash of a custom_id.
    number = 0
    async for raw in _split(content):
        number += 1
        parse = functools.partial(_parse, raw, number, url, first_lines)
        if line := await in_parsers_turn(len(raw), parse):
            yield line
        if number % LINES_BETWEEN_PAUSES == 0 or len(raw) > LONG_LINE_BYTES:
            await asyncio.sleep(0)


async def _split(content: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yields each line. A line that is too long is cut to just over the limit."""
    unfinished = b""
    async for chunk in content:
        *lines, unfinished = (unfinished + chunk).splitlines(keepends=True) or [b""]
        for line in lines:
            yield line
        if len(unfinished) > MAX_BODY_BYTES:
            unfinished = unfinished[:MAX_BODY_BYTES] + unfinished[-1:]  # Keeps a line ending.
    if unfinished:
        yield unfinished


def _parse(
    raw: bytes, number: int, url: str, first_lines: dict[bytes, int]
) -> RequestLine | BadLine | None:
    if len(raw) > MAX_BODY_BYTES:
        return BadLine(number, "line_too_long", f"is over {MAX_BODY_BYTES >> 20} MiB. Shorten it.")
    try:
        encoded = raw.removeprefix(codecs.BOM_UTF8).decode().strip().encode()
    except UnicodeDecodeError:
        return BadLine(number, "invalid_encoding", "is not UTF-8. Save the file as UTF-8.")
    if not encoded:
        return None
    try:
        fields = decode_json(encoded)
    except ApiError as error:
        if error.kind is ErrorKind.TOO_LARGE:
            return BadLine(number, "line_too_long", str(error))
        fault = str(error.__context__).replace("line 1 ", "")
        cause = f"is not valid JSON ({fault}). Write one object on each line, in UTF-8."
        return BadLine(number, "invalid_json", cause)
    if not isinstance(fields, dict):
        return BadLine(number, "invalid_json", f"is not an object. Write each line as {SHAPE}.")

    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_ID_CHARACTERS:
        cause = f"needs a custom_id: a string in quotes, of 1 to {MAX_ID_CHARACTERS} characters."
        return BadLine(number, "invalid_custom_id", cause)
    id_hash = hashlib.blake2b(custom_id.encode(), digest_size=16).digest()
    if (first := first_lines.setdefault(id_hash, number)) != number:
        cause = f"line {first} has the custom_id {custom_id!r} too. Give each line its own."
        return BadLine(number, "duplicate_custom_id", cause)
    if fault_in_request := _fault(fields, url):
        return BadLine(number, "invalid_request", fault_in_request, custom_id)
    return RequestLine(number=number, custom_id=custom_id, encoded=encoded)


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
