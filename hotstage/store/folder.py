"""The contents of files, in a folder that several processes or hosts may share."""

import asyncio
import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable
from pathlib import Path
from typing import IO, Any, TypeVar

from hotstage.private import FOLDER_MODE, OTHERS, close_to_others, open_private
from hotstage.store.backend import (
    CHUNK_BYTES,
    FreeSpace,
    LostContentError,
    StoreError,
    StoreFullError,
)
from hotstage.store.records import FILE_PREFIX

T = TypeVar("T")

FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
KEPT_FRACTION = 0.05
MAX_KEPT_BYTES = 1 << 30


def disk_error(folder: Path, error: Exception) -> StoreError:
    cure = "Check its disk's free space and permissions, or give another folder."
    kind = StoreFullError if getattr(error, "errno", None) in FULL_DISK else StoreError
    return kind(f"The store at {folder} failed ({error}). {cure}")


def room_in(folder: Path) -> FreeSpace:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    disk = shutil.disk_usage(existing)
    if not disk.total:  # Some network volumes do not tell.
        return FreeSpace(sys.maxsize, 0)
    return FreeSpace(disk.free, min(int(KEPT_FRACTION * disk.total), MAX_KEPT_BYTES))


def close_folder(folder: Path) -> None:
    """Closes the contents to other users, and the folder too unless it serves other purposes."""
    with contextlib.suppress(OSError):  # A missing folder is created closed.
        mode = folder.stat().st_mode
        if not mode & OTHERS:
            return
        entries = list(folder.iterdir())
        ours = [path for path in entries if path.name.startswith(FILE_PREFIX)]
        is_all_ours = len(ours) == len(entries) and not mode & stat.S_ISVTX
        close_to_others([*ours, folder] if is_all_ours else ours)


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

    async def write_at(self, part_id: str, start: int, content: bytes) -> None:
        def write() -> None:
            self._folder.mkdir(mode=FOLDER_MODE, parents=True, exist_ok=True)
            with open(open_private(self._folder / part_id, os.O_WRONLY | os.O_CREAT), "wb") as file:
                file.seek(start)
                file.write(content)
                self._make_durable(file)

        await self._call(write)

    async def read_at(self, part_id: str, start: int, size_bytes: int) -> bytes:
        def read() -> bytes:
            with self._open(part_id) as file:
                file.seek(start)
                return file.read(size_bytes)

        content = await self._call(read)
        if len(content) < size_bytes:
            raise LostContentError(part_id)
        return content

    async def room(self) -> FreeSpace:
        return await self._call(room_in, self._folder)

    async def delete(self, file_id: str) -> None:
        await self._call(lambda: (self._folder / file_id).unlink(missing_ok=True))

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.to_thread(function, *arguments)
        except OSError as error:
            raise disk_error(self._folder, error) from error

    def _create(self, file_id: str) -> IO[bytes]:
        self._folder.mkdir(mode=FOLDER_MODE, parents=True, exist_ok=True)
        return open(self._folder / file_id, "wb", opener=open_private)

    def _open(self, file_id: str) -> IO[bytes]:
        try:
            return (self._folder / file_id).open("rb")
        except FileNotFoundError:
            raise LostContentError(file_id) from None

    def _make_durable(self, file: IO[bytes]) -> None:
        """Syncs the file and its folder, so that no power cut leaves a row without its content."""
        file.flush()
        os.fsync(file.fileno())
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
