"""Reads an upload's form. Its file passes through a temporary one, never through memory."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from fastapi import Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from hotstage.router.request import ApiError
from hotstage.store.backend import CHUNK_BYTES

MAX_UPLOAD_BYTES = 512 << 20
MAX_FIELDS = 16
MAX_UPLOADS = 16
SILENCE_LIMIT_S = 60.0
UPLOAD_TIMEOUT_S = 3600.0
CURE = "Send a form, as in: curl URL/v1/files -F purpose=batch -F file=@requests.jsonl"


class Uploads:
    def __init__(self) -> None:
        self._places = asyncio.Semaphore(MAX_UPLOADS)

    @contextlib.asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[tuple[FormData, UploadFile]]:
        if self._places.locked():
            message = f"{MAX_UPLOADS} uploads are under way. Try again in 1 s."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        async with self._places:
            form = await _read_form(request)
            try:
                file = form.get("file")
                if not isinstance(file, UploadFile):
                    raise ApiError(f"file: is missing, or has no file name. {CURE}", param="file")
                yield form, file
            finally:
                await form.close()


async def content_of(file: UploadFile) -> AsyncIterator[bytes]:
    while chunk := await file.read(CHUNK_BYTES):
        yield chunk


async def _read_form(request: Request) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(f"The body is not multipart/form-data. {CURE}")
    _check_size(int(request.headers.get("content-length", 0)))
    parser = MultiPartParser(request.headers, _body(request), max_files=1, max_fields=MAX_FIELDS)
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_S):
            return await parser.parse()
    except (TimeoutError, ClientDisconnect):
        raise ApiError("The file did not arrive whole. Send it again.", status=408) from None
    except (MultiPartException, ValueError) as error:
        raise ApiError(f"The form cannot be read ({error}). {CURE}") from None
    except OSError as error:
        message = f"The file cannot be held ({error.strerror}). Free space in the server's /tmp."
        raise ApiError(message, status=503, code="unavailable") from None


async def _body(request: Request) -> AsyncGenerator[bytes, None]:
    size_bytes, parts = 0, request.stream()
    while True:
        async with asyncio.timeout(SILENCE_LIMIT_S):
            part = await anext(parts, None)
        if part is None:
            return
        size_bytes += len(part)
        _check_size(size_bytes)
        yield part


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_UPLOAD_BYTES:
        raise ApiError(f"The upload is over {MAX_UPLOAD_BYTES >> 20} MiB. Split it.", status=413)
