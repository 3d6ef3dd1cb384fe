"""The contents of files, in a folder that several processes or hosts may share."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable
from pathlib import Path
from typing import IO, Any, TypeVar

from hotstage.store.backend import CHUNK_BYTES, LostContentError, StoreError

T = TypeVar("T")


def disk_error(folder: Path, error: Exception) -> StoreError:
    cure = "Check its disk's free space and permissions, or give another folder."
    return StoreError(f"The store at {folder} failed ({error}). {cure}")


class FolderContents:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def write(self, file_id: str, chunks: AsyncIterable[bytes]) -> None:
        file = await self._call(self._create, file_id)
        try:
            async for chunk in chunks:
                await self._call(file.write, chunk)
            await self._call(self._make_durable, file)
        finally:
            await self._call(file.close)  # On a full disk this fails too.

    async def read(self, file_id: str) -> AsyncIterator[bytes]:
        with await self._call(self._open, file_id) as file:
            while chunk := await self._call(file.read, CHUNK_BYTES):
                yield chunk

    async def delete(self, file_id: str) -> None:
        await self._call(lambda: (self._folder / file_id).unlink(missing_ok=True))

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.to_thread(function, *arguments)
        except OSError as error:
            raise disk_error(self._folder, error) from error

    def _create(self, file_id: str) -> IO[bytes]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds users' prompts.
        return (self._folder / file_id).open("wb")

    def _open(self, file_id: str) -> IO[bytes]:
        try:
            return (self._folder / file_id).open("rb")
        except FileNotFoundError:
            raise LostContentError(file_id) from None

    def _make_durable(self, file: IO[bytes]) -> None:
        """So that not even a power cut leaves a row that names a missing content."""
        file.flush()
        os.fsync(file.fileno())
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
