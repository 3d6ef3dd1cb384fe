"""The results of open batches, which are kept with the contents of files and not in rows.

A router appends results to a part of its own, and only then writes the rows that point into it.
So a row never points at bytes that are missing, and bytes that no row points at do no harm.
"""

import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from hotstage.store.backend import StoreBackend, rows_of
from hotstage.store.records import FILE_PREFIX

PART_BYTES = 32 << 20  # A part that has reached this takes no more.
POINTER = b"@"  # In format 1 a row held the result itself, which never starts so.
PAGE = 32


@dataclass(slots=True)
class _OpenPart:
    id: str
    size_bytes: int = 0


class Results:
    def __init__(self, backend: StoreBackend) -> None:
        self._backend = backend
        self._parts: dict[str, _OpenPart] = {}  # The one that this router appends to, by batch.

    async def write(self, batch_id: str, results: Sequence[bytes]) -> list[bytes]:
        """Stores the results, and returns a row for each."""
        part = await self._part_with_room(batch_id)
        start, rows = part.size_bytes, []
        for result in results:
            rows.append(b"%s%s %d %d" % (POINTER, part.id.encode(), part.size_bytes, len(result)))
            part.size_bytes += len(result)
        await self._backend.contents.write_at(part.id, start, b"".join(results))
        return rows

    async def read(self, table: str) -> AsyncIterator[bytes]:
        """Yields the result that each of the table's rows points to, in order."""
        async for row in rows_of(self._backend, table, PAGE):
            if row.startswith(POINTER):
                part_id, start, size_bytes = row.removeprefix(POINTER).decode().split()
                yield await self._backend.contents.read_at(part_id, int(start), int(size_bytes))
            else:
                yield row

    async def delete(self, batch_id: str) -> None:
        if own := self._parts.pop(batch_id, None):  # Another router may have dropped its row.
            await self._backend.contents.delete(own.id)
        async for part_id in rows_of(self._backend, _table(batch_id), PAGE):
            await self._backend.contents.delete(part_id.decode())
        await self._backend.drop(_table(batch_id))

    async def _part_with_room(self, batch_id: str) -> _OpenPart:
        part = self._parts.get(batch_id)
        if part is None or part.size_bytes >= PART_BYTES:
            part = _OpenPart(f"{FILE_PREFIX}part-{secrets.token_hex(8)}")
            await self._backend.commit({(_table(batch_id), part.id): part.id.encode()}, expected={})
            self._parts[batch_id] = part
        return part


def _table(batch_id: str) -> str:
    return f"parts/{batch_id}"
