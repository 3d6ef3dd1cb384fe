"""Each tenant's batches, and the results of those that are open.

Every change is conditional on the batch's row being as it was read, and a result is written
together with the count that includes it. So each line has one result, whoever crashes or races.
"""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field, replace

from hotstage.store.backend import (
    LostContentError,
    NoRoomError,
    Rows,
    StoreBackend,
    StoreError,
    StoreFullError,
    rows_of,
)
from hotstage.store.files import OUTPUT_PURPOSE, Files, files_table, rows_for
from hotstage.store.records import Claim, File, Status, StoredBatch, decode, encode
from hotstage.store.results import Results

OPEN = "open"
OUTPUT = "output"
ERRORS = "errors"
MAX_OPEN = 1024
MAX_LINES = 50_000
CLAIM_S = 10.0
PAGE = 128
TAKING_RESULTS = ("in_progress", "cancelling")
MAX_TRIES = 100
MAX_HISTORY_BYTES = 8_000_000  # Of one tenant's ended batches. Most take about 800.
HISTORY_PAGE = 32_768  # More records than fit in those bytes.


@dataclass(frozen=True, slots=True, kw_only=True)
class LineResult:
    """One row of a batch's output file or error file."""

    line: int
    is_error: bool
    json: bytes
    system_fingerprint: str | None = None  # Of the weights that answered, if any did.
    tokens: dict[str, int] = field(default_factory=dict)


class Batches:
    """The batches in a store. Any number of routers may change them at once."""

    def __init__(self, backend: StoreBackend, files: Files, clock: Callable[[], float]) -> None:
        self._backend = backend
        self._files = files
        self._results = Results(backend)
        self._clock = clock

    async def create(self, batch: StoredBatch) -> bool:
        """Stores a new batch. Returns False if its input file has been deleted meanwhile."""
        (await self._backend.room()).check(0)
        table = files_table(batch.tenant)
        (file,) = await self._backend.get(table, [batch.input_file_id])
        claim = Claim(tenant=batch.tenant)
        writes = {_address(batch): encode(batch), (OPEN, batch.id): encode(claim)}
        expected = {(table, batch.input_file_id): file}
        return file is not None and await self._backend.commit(writes, expected=expected)

    async def get(self, tenant: str, batch_id: str) -> StoredBatch | None:
        (row,) = await self._backend.get(_table(tenant), [batch_id])
        return decode(StoredBatch, row) if row else None

    async def of(self, tenant: str, after: str | None) -> AsyncIterator[StoredBatch]:
        """Yields the tenant's batches, the newest first."""
        async for row in rows_of(self._backend, _table(tenant), PAGE, after=after, descending=True):
            yield decode(StoredBatch, row)

    async def open(self) -> list[StoredBatch]:
        """Returns every tenant's batches that have not yet ended and been tidied."""
        ids = await self._backend.keys(OPEN, MAX_OPEN)
        by_tenant: dict[str, list[str]] = {}
        for batch_id, claim in zip(ids, await self._backend.get(OPEN, ids), strict=True):
            if claim:
                by_tenant.setdefault(decode(Claim, claim).tenant, []).append(batch_id)
        batches = []
        for tenant, its_ids in by_tenant.items():
            rows = await self._backend.get(_table(tenant), its_ids)
            batches += [decode(StoredBatch, row) for row in rows if row]
        return batches

    async def claim(self, batch: StoredBatch, runner: str) -> bool:
        """Takes or renews the lease on a batch. Returns False if another runner holds it."""
        (row,) = await self._backend.get(OPEN, [batch.id])
        if row is None:
            return False
        claim, now = decode(Claim, row), self._clock()
        if claim.runner != runner and now < claim.until:
            return False
        if now < claim.until - CLAIM_S / 2:
            return True
        renewed = encode(replace(claim, runner=runner, until=now + CLAIM_S))
        address = (OPEN, batch.id)
        return await self._backend.commit({address: renewed}, expected={address: row})

    async def is_claimed(self, batch: StoredBatch) -> bool:
        (row,) = await self._backend.get(OPEN, [batch.id])
        return row is not None and self._clock() < decode(Claim, row).until

    async def update(
        self, batch: StoredBatch, change: Callable[[StoredBatch], StoredBatch]
    ) -> StoredBatch:
        """Applies `change` to the batch as it is now."""
        for _ in range(MAX_TRIES):
            row = await self._row(batch)
            changed = change(decode(StoredBatch, row))
            if await self._swap(row, changed, {}):
                return changed
        raise _contended(batch)

    async def record(self, batch: StoredBatch, results: Sequence[LineResult]) -> StoredBatch:
        """Stores each result whose line has none yet, and returns the batch with its new counts."""
        batch = decode(StoredBatch, await self._row(batch))
        if batch.status not in TAKING_RESULTS or not results:
            return batch
        await self._check_room(batch, sum(len(result.json) for result in results))
        written = await self._results.write(batch.id, [result.json for result in results])
        pointers = {result.line: row for result, row in zip(results, written, strict=True)}
        for _ in range(MAX_TRIES):
            row = await self._row(batch)
            batch = decode(StoredBatch, row)
            if batch.has_ended:
                await self._results.delete(batch.id)
            if batch.status not in TAKING_RESULTS:
                return batch
            new = await self._unrecorded(batch, results)
            counted = replace(
                batch,
                system_fingerprint=_sole_fingerprint(batch, new),
                completed=batch.completed + sum(not result.is_error for result in new),
                failed=batch.failed + sum(result.is_error for result in new),
                result_bytes=batch.result_bytes + sum(len(result.json) for result in new),
                tokens=dict(sum((Counter(result.tokens) for result in new), Counter(batch.tokens))),
            )
            writes = {_result_address(batch, result): pointers[result.line] for result in new}
            if await self._swap(row, counted, writes):
                return counted
        raise _contended(batch)

    async def finished_lines(self, batch: StoredBatch) -> set[int]:
        lines: set[int] = set()
        for kind in (OUTPUT, ERRORS):
            lines.update(map(int, await self._backend.keys(f"{kind}/{batch.id}", MAX_LINES)))
        return lines

    async def conclude(self, batch: StoredBatch) -> None:
        """Turns the results into files and ends the batch, unless it changes meanwhile.

        With no room for those files it raises, so that it is tried again when some has been made.
        But a batch that is cancelled or past its window ends even then, without its results.
        """
        row = await self._row(batch)
        batch = decode(StoredBatch, row)
        if batch.has_ended:
            return
        is_cancelled = batch.status == "cancelling"
        try:
            files = await self._drafts(batch)
        except StoreFullError:
            if not is_cancelled and self._clock() < batch.expires_at:
                raise
            files, batch = {}, _without_results(batch, NoRoomError.code, "the store was full")
        except LostContentError:
            files, batch = {}, _without_results(batch, "lost_file", "they are not in the store")
        ids = {kind: file.id for kind, file in files.items()}
        ended = batch.moved_to(
            "cancelled" if is_cancelled else batch.ending,
            self._clock(),
            output_file_id=ids.get(OUTPUT),
            error_file_id=ids.get(ERRORS),
        )
        writes: dict[tuple[str, str], bytes | None] = {}
        for file in files.values():
            writes |= rows_for(file)
        if await self._swap(row, ended, writes):
            await self._results.delete(batch.id)

    async def tidy(self, ended: StoredBatch) -> None:
        """Frees what an ended batch no longer needs, and adds it to its tenant's history."""
        await self._results.delete(ended.id)
        for kind in (OUTPUT, ERRORS):
            await self._backend.drop(f"{kind}/{ended.id}")
        ended_at = max(ended.reached_at.values(), default=0)
        entry = _history_table(ended.tenant), f"{ended_at:012d}/{ended.id}/{len(encode(ended))}"
        await self._backend.commit({(OPEN, ended.id): None, entry: ended.id.encode()}, expected={})
        await self._trim_history(ended.tenant)

    async def _trim_history(self, tenant: str) -> None:
        """Deletes the batches that ended first. No API can, so they would fill the store."""
        history, total_bytes = _history_table(tenant), 0
        deletions: dict[tuple[str, str], None] = {}
        for key in await self._backend.keys(history, HISTORY_PAGE, descending=True):
            _, batch_id, size_bytes = key.split("/")
            total_bytes += int(size_bytes)
            if total_bytes > MAX_HISTORY_BYTES:
                deletions |= {(history, key): None, (_table(tenant), batch_id): None}
        if deletions:
            await self._backend.commit(deletions, expected={})

    async def _check_room(self, batch: StoredBatch, more_bytes: int) -> None:
        """Requires room for a second copy of all the results, which ending the batch makes."""
        (await self._backend.room()).check(0)
        (await self._backend.contents.room()).check(batch.result_bytes + 2 * more_bytes)

    async def _row(self, batch: StoredBatch) -> bytes:
        (row,) = await self._backend.get(_table(batch.tenant), [batch.id])
        if row is None:
            raise StoreError(f"{batch.id} is no longer in the store. Create it again.")
        return row

    async def _swap(self, row: bytes, changed: StoredBatch, others: Rows) -> bool:
        address = _address(changed)
        writes = {**others, address: encode(changed)}
        return await self._backend.commit(writes, expected={address: row})

    async def _unrecorded(
        self, batch: StoredBatch, results: Sequence[LineResult]
    ) -> list[LineResult]:
        by_key = {_line_key(result.line): result for result in results}
        for kind in (OUTPUT, ERRORS):
            rows = await self._backend.get(f"{kind}/{batch.id}", list(by_key))
            by_key = {key: by_key[key] for key, row in zip(by_key, rows, strict=True) if not row}
        return list(by_key.values())

    async def _drafts(self, batch: StoredBatch) -> dict[str, File]:
        """Writes the output and error files, by kind. If either fails, neither is left."""
        if batch.result_bytes:
            room = await self._backend.contents.room()
            room.check(batch.result_bytes, may_take_half_of_kept=True)
        files = {}
        try:
            for kind, count in ((OUTPUT, batch.completed), (ERRORS, batch.failed)):
                if count:
                    files[kind] = await self._draft(batch, kind)
        except StoreError:
            for file in files.values():
                await self._backend.contents.delete(file.id)
            raise
        return files

    async def _draft(self, batch: StoredBatch, kind: str) -> File:
        rows = self._results.read(f"{kind}/{batch.id}")
        return await self._files.draft(
            (row + b"\n" async for row in rows),
            tenant=batch.tenant,
            filename=f"{batch.id}_{kind}.jsonl",
            purpose=OUTPUT_PURPOSE,
            lifetime_s=batch.output_lifetime_s,
        )


def _sole_fingerprint(batch: StoredBatch, results: Sequence[LineResult]) -> str | None:
    """Returns the batch's one fingerprint. If routers with two race, the first result decides."""
    found = {batch.system_fingerprint, *(result.system_fingerprint for result in results)} - {None}
    if len(found) > 1:
        raise StoreError(f"Other weights have answered lines of {batch.id}, so it waits for them.")
    return found.pop() if found else None


def _without_results(batch: StoredBatch, code: str, cause: str) -> StoredBatch:
    if not batch.completed + batch.failed:
        return batch
    error = {"code": code, "message": f"The results were lost, because {cause}. Run it again."}
    ending: Status = "expired" if batch.ending == "expired" else "failed"
    return replace(batch, ending=ending, errors=[*batch.errors, error])


def _table(tenant: str) -> str:
    return f"batches/{tenant}"


def _history_table(tenant: str) -> str:
    return f"ended/{tenant}"


def _address(batch: StoredBatch) -> tuple[str, str]:
    return _table(batch.tenant), batch.id


def _result_address(batch: StoredBatch, result: LineResult) -> tuple[str, str]:
    return f"{ERRORS if result.is_error else OUTPUT}/{batch.id}", _line_key(result.line)


def _line_key(line: int) -> str:
    return f"{line:010d}"


def _contended(batch: StoredBatch) -> StoreError:
    return StoreError(f"Other routers keep changing {batch.id}. Try again.")
