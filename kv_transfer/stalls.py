"""Calls that may stop a whole worker for seconds.

torch holds the GIL while it maps another process's GPU memory, so not even a thread lets the
worker send heartbeats meanwhile. The worker therefore tells its routers first that it will be
silent, and for how long at most. One that is still silent after that counts as lost.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

STALL_LIMIT_S = 20.0  # Ray Serve replaces a worker that answers no health check for 30 s.
MAX_REST_S = 0.5


class Stalls:
    """Runs such calls one at a time, and announces each to the routers."""

    def __init__(self, announce_silence: Callable[[float], Awaitable[None]]) -> None:
        self._announce_silence = announce_silence
        self._one_at_a_time = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def announced(self) -> AsyncIterator[None]:
        """The body of this context may stall the worker, but must not wait for another worker."""
        async with self._one_at_a_time:
            try:
                await self._announce_silence(STALL_LIMIT_S)
                began_at = time.monotonic()
                yield
            finally:
                await self._announce_silence(0)
            # Streams and pulls catch up before the next stall, so that no silence spans two.
            await asyncio.sleep(min(time.monotonic() - began_at, MAX_REST_S))
