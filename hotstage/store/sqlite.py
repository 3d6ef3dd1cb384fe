"""Rows in SQLite, and contents in a folder beside it. Several processes may share them.

The database has a rollback journal. A write-ahead log needs memory that its users share, so it is
unsafe in a folder that several hosts mount, and it keeps committed rows out of the main file.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from hotstage.private import FOLDER_MODE, close_to_others
from hotstage.store.backend import (
    FORMAT_VERSION,
    TIMEOUT_S,
    Contents,
    FreeSpace,
    Rows,
    check_version,
)
from hotstage.store.folder import FolderContents, disk_error, room_in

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
        self.contents: Contents = FolderContents(folder / "contents")
        self._is_prepared = False
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="store")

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
        return await self._call(lambda: self._commit(writes, expected))

    async def drop(self, table: str) -> None:
        await self._call(lambda: self._database.execute("DELETE FROM rows WHERE tbl = ?", [table]))

    async def room(self) -> FreeSpace:
        return await self._call(lambda: room_in(self._folder))

    async def aclose(self) -> None:
        if hasattr(self, "_database"):
            await asyncio.wrap_future(self._thread.submit(self._database.close))
        self._thread.shutdown()

    async def _call(self, function: Callable[[], T]) -> T:
        def on_thread() -> T:
            if not self._is_prepared:
                self._connect()
            return function()

        try:
            return await asyncio.wrap_future(self._thread.submit(on_thread))
        except (OSError, sqlite3.Error) as error:
            raise disk_error(self._folder, error) from error

    def _connect(self) -> None:
        self._folder.mkdir(mode=FOLDER_MODE, parents=True, exist_ok=True)
        path = self._folder / "store.sqlite"
        self._database = sqlite3.connect(path, timeout=TIMEOUT_S, isolation_level=None)
        (version,) = self._database.execute("PRAGMA user_version").fetchone()
        check_version(version, str(self._folder))
        close_to_others([self._folder, path])
        if version < FORMAT_VERSION:  # An earlier format's rows are read as they are.
            self._database.executescript(SCHEMA)
        self._database.executescript("PRAGMA journal_mode = DELETE; PRAGMA synchronous = EXTRA")
        self._is_prepared = True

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
