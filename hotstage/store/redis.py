"""Rows and contents in Redis, under the prefix `hotstage:`.

A table is a hash of its rows and a sorted set of their keys. A content is a hash of its chunks,
and a part is a string.

Ray may keep its own state in the same server, and exits if a write fails. So a quarter of
`maxmemory` is left free.
"""

import asyncio
import contextlib
import itertools
import sys
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import OutOfMemoryError, RedisError, ResponseError

from hotstage.config.policy.names import without_secrets
from hotstage.store.backend import (
    FORMAT_VERSION,
    TIMEOUT_S,
    Contents,
    FreeSpace,
    LostContentError,
    Rows,
    StoreError,
    StoreFullError,
    check_version,
)

VERSION = "hotstage:version"
ROWS = "hotstage:rows:"
KEYS = "hotstage:keys:"
CONTENT = "hotstage:content:"
ROUTERS = "hotstage:routers:"
PROBE = "hotstage:probe"
MAX_CONNECTIONS = 32
KEPT_FRACTION = 0.25

# Each row takes two KEYS (its table's hash and set) and two ARGV (its key, and its value or '').
# The last of ARGV is how many rows are conditions; the rest are writes.
# A full Redis finishes a script whose first write frees memory. The first HDEL is for that:
# a batch must be able to end, and a file to be deleted, however full the server is.
COMMIT = """
local conditions = 2 * tonumber(ARGV[#ARGV])
for i = 1, conditions, 2 do
    if (redis.call('HGET', KEYS[i], ARGV[i]) or '') ~= ARGV[i + 1] then return 0 end
end
redis.call('HDEL', KEYS[1], '')
for i = conditions + 1, #KEYS, 2 do
    if ARGV[i + 1] == '' then
        redis.call('HDEL', KEYS[i], ARGV[i])
        redis.call('ZREM', KEYS[i + 1], ARGV[i])
    else
        redis.call('HSET', KEYS[i], ARGV[i], ARGV[i + 1])
        redis.call('ZADD', KEYS[i + 1], 0, ARGV[i])
    end
end
return 1
"""
SET_VERSION = "redis.call('DEL', KEYS[1]); redis.call('SET', KEYS[1], ARGV[1])"


class RedisBackend:
    def __init__(self, url: str) -> None:
        self._place = without_secrets(url)
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=MAX_CONNECTIONS,
                timeout=TIMEOUT_S,
                socket_timeout=TIMEOUT_S,
                socket_connect_timeout=TIMEOUT_S,
            )
            # It connects to nothing, but checks the URL's options.
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (TypeError, ValueError, RedisError) as error:
            message = f"The URL of the store at {self._place} has a bad option ({error})."
            raise StoreError(f"{message} Correct `store` in the policy.") from None
        self._redis = Redis.from_pool(pool)
        self._is_prepared = False
        self.contents: Contents = _RedisContents(self)
        # Redis has one set of channels for all its databases.
        self._channel = f"{ROUTERS}{pool.connection_kwargs.get('db', 0)}"

    async def get(self, table: str, keys: list[str]) -> list[bytes | None]:
        return list(await self.call("HMGET", ROWS + table, *keys)) if keys else []

    async def keys(
        self, table: str, limit: int, *, after: str | None = None, descending: bool = False
    ) -> list[str]:
        command, start, end = (
            ("ZREVRANGEBYLEX", "+", "-") if descending else ("ZRANGEBYLEX", "-", "+")
        )
        if after is not None:
            start = f"({after}"
        keys = await self.call(command, KEYS + table, start, end, "LIMIT", 0, limit)
        return [key.decode() for key in keys]

    async def commit(self, writes: Rows, *, expected: Rows) -> bool:
        names: list[str] = []
        values: list[str | bytes] = []
        for (table, key), value in itertools.chain(expected.items(), writes.items()):
            names += [ROWS + table, KEYS + table]
            values += [key, value or b""]
        return bool(await self.call("EVAL", COMMIT, len(names), *names, *values, len(expected)))

    async def drop(self, table: str) -> None:
        await self.call("UNLINK", ROWS + table, KEYS + table)

    async def room(self) -> FreeSpace:
        with _keeping_cancellation(), self._explaining_errors():
            memory = await self._info("memory")
            limit_bytes = memory.get("maxmemory") or memory.get("total_system_memory")
            if limit_bytes:
                return FreeSpace(
                    limit_bytes - memory["used_memory"], int(KEPT_FRACTION * limit_bytes)
                )
            await self._redis.set(PROBE, "")  # This server tells only by refusing a write.
            return FreeSpace(sys.maxsize, 0)

    async def tell_routers(self, news: bytes) -> None:
        with _keeping_cancellation(), self._explaining_errors():
            await self._redis.publish(self._channel, news)

    async def hear_routers(self) -> AsyncIterator[bytes]:
        """Yields every router's messages. They include this one's, so silence is a failure."""
        with self._explaining_errors():
            async with self._redis.pubsub() as subscription:
                with _keeping_cancellation():
                    await subscription.subscribe(self._channel)
                while message := await subscription.get_message(timeout=TIMEOUT_S):
                    if message["type"] == "message":
                        yield message["data"]
                raise TimeoutError("it has fallen silent")

    async def aclose(self) -> None:
        await self._redis.aclose()

    async def call(self, *command: str | bytes | int) -> Any:
        with _keeping_cancellation(), self._explaining_errors():
            if not self._is_prepared:
                await self._prepare()
            return await self._redis.execute_command(*command)  # type: ignore[no-untyped-call]

    async def _prepare(self) -> None:
        version = int(await self._redis.get(VERSION) or 0)
        check_version(version, self._place)
        _check_keeps_data(await self._info("default"), self._place)
        if version < FORMAT_VERSION:  # An earlier format's rows are read as they are.
            await self._redis.eval(SET_VERSION, 1, VERSION, FORMAT_VERSION)
        self._is_prepared = True

    async def _info(self, section: str) -> dict[str, Any]:
        """Returns a section of INFO, which is empty if the server forbids that command."""
        try:
            return dict(await self._redis.info(section))
        except ResponseError:
            return {}

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (RedisError, OSError) as error:
            cause = str(error).rstrip(".")
            cure = "Check that Redis runs there, its password, and its free memory."
            kind = StoreFullError if isinstance(error, OutOfMemoryError) else StoreError
            raise kind(f"The store at {self._place} failed ({cause}). {cure}") from error


def _check_keeps_data(info: dict[str, Any], place: str) -> None:
    """Refuses a Redis that may lose data. A volatile policy is safe: no key of ours expires."""
    if info.get("maxmemory_policy", "").startswith("allkeys"):
        raise StoreError(
            f"The Redis at {place} evicts keys ({info['maxmemory_policy']}), so files and batches "
            "could vanish. Set its maxmemory-policy to noeviction."
        )
    if info.get("aof_enabled") == 0 and not info.get("connected_slaves"):
        raise StoreError(
            f"The Redis at {place} has no append-only file and no replica, so a restart would "
            "lose files and batches. Set its appendonly to yes."
        )


@contextlib.contextmanager
def _keeping_cancellation() -> Iterator[None]:
    """Raises a cancel that redis-py's `asyncio.wait_for` has swallowed, as it can on 3.11."""
    task = asyncio.current_task()
    assert task is not None
    earlier_cancels = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > earlier_cancels:
            raise asyncio.CancelledError


class _RedisContents:
    def __init__(self, backend: RedisBackend) -> None:
        self._call = backend.call
        self.room = backend.room

    async def write(self, file_id: str, chunks: AsyncIterable[bytes]) -> None:
        count = 0
        async for chunk in chunks:
            await self._call("HSET", CONTENT + file_id, count, chunk)
            count += 1
        await self._call("HSET", CONTENT + file_id, "chunks", count)

    async def read(self, file_id: str) -> AsyncIterator[bytes]:
        for number in range(int(await self._field(file_id, "chunks"))):
            yield await self._field(file_id, str(number))

    async def write_at(self, part_id: str, start: int, content: bytes) -> None:
        await self._call("SETRANGE", CONTENT + part_id, start, content)

    async def read_at(self, part_id: str, start: int, size_bytes: int) -> bytes:
        last = start + size_bytes - 1
        content: bytes = await self._call("GETRANGE", CONTENT + part_id, start, last)
        if len(content) < size_bytes:
            raise LostContentError(part_id)
        return content

    async def delete(self, file_id: str) -> None:
        await self._call("DEL", CONTENT + file_id)

    async def _field(self, file_id: str, field: str) -> bytes:
        value: bytes | None = await self._call("HGET", CONTENT + file_id, field)
        if value is None:
            raise LostContentError(file_id)
        return value
