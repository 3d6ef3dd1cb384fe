"""Rows in SQLite, and contents in a folder beside it. Several processes may share them."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterable, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, TypeVar

from hotstage.store.backend import (
    CHUNK_BYTES,
    FORMAT_VERSION,
    TIMEOUT_S,
    LostContentError,
    Rows,
    StoreError,
    check_version,
)

T = TypeVar("T")

SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS rows (
    tbl TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (tbl, key)
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class SqliteBackend:
    _database: sqlite3.Connection

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._contents = folder / "contents"
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="store")

    async def prepare(self) -> None:
        await self._call(self._connect)

    async def get(self, table: str, keys: list[str]) -> list[bytes | None]:
        return await self._call(lambda: [self._row(table, key) for key in keys])

    async def keys(
        self, table: str, limit: int, *, after: str | None = None, descending: bool = False
    ) -> list[str]:
        beyond, direction = ("<", "DESC") if descending else (">", "ASC")
        bound = "" if after is None else f"AND key {beyond} :after"
        query = f"SELECT key FROM rows WHERE tbl = :tbl {bound} ORDER BY key {direction} LIMIT :n"
        values = {"tbl": table, "after": after, "n": limit}
        return await self._call(lambda: [key for (key,) in self._database.execute(query, values)])

    async def commit(self, writes: Rows, *, expected: Rows) -> bool:
        return await self._call(self._commit, writes, expected)

    async def drop(self, table: str) -> None:
        await self._call(self._database.execute, "DELETE FROM rows WHERE tbl = ?", [table])

    async def write_content(self, file_id: str, chunks: AsyncIterable[bytes]) -> None:
        with await self._call((self._contents / file_id).open, "wb") as file:
            async for chunk in chunks:
                await self._call(file.write, chunk)
            await self._call(self._make_durable, file)

    async def read_content(self, file_id: str) -> AsyncIterator[bytes]:
        with await self._call(self._open_content, file_id) as file:
            while chunk := await self._call(file.read, CHUNK_BYTES):
                yield chunk

    async def delete_content(self, file_id: str) -> None:
        await self._call(lambda: (self._contents / file_id).unlink(missing_ok=True))

    async def aclose(self) -> None:
        if hasattr(self, "_database"):
            await self._call(self._database.close)
        self._thread.shutdown()

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._thread, function, *arguments)
        except (OSError, sqlite3.Error) as error:
            cure = "Check its disk's free space and permissions, or give another --state-dir."
            raise StoreError(f"The store at {self._folder} failed ({error}). {cure}") from error

    def _connect(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds users' prompts.
        path = self._folder / "store.sqlite"
        self._database = sqlite3.connect(path, timeout=TIMEOUT_S, isolation_level=None)
        (version,) = self._database.execute("PRAGMA user_version").fetchone()
        check_version(version, str(self._folder))
        if version == 0:
            self._database.executescript(SCHEMA)
        self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        self._contents.mkdir(exist_ok=True)

    def _row(self, table: str, key: str) -> bytes | None:
        query = "SELECT value FROM rows WHERE tbl = ? AND key = ?"
        found = self._database.execute(query, (table, key)).fetchone()
        return found[0] if found else None

    def _commit(self, writes: Rows, expected: Rows) -> bool:
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")
            if any(self._row(*address) != value for address, value in expected.items()):
                return False
            for address, value in writes.items():
                if value is None:
                    database.execute("DELETE FROM rows WHERE tbl = ? AND key = ?", address)
                else:
                    database.execute("REPLACE INTO rows VALUES (?, ?, ?)", (*address, value))
        return True

    def _open_content(self, file_id: str) -> IO[bytes]:
        try:
            return (self._contents / file_id).open("rb")
        except FileNotFoundError:
            raise LostContentError(file_id) from None

    def _make_durable(self, file: IO[bytes]) -> None:
        """So that not even a power cut leaves a row that names a missing content."""
        file.flush()
        os.fsync(file.fileno())
        folder = os.open(self._contents, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
