"""Watches the other ranks of a tensor-parallel worker, and says why a worker could not start."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from hotstage.errors import SetupError, last_line

Result = TypeVar("Result")

# One rank's failure breaks the others' connections to it, and they may be the first to end.
CAUSE_TIMEOUT_S = 5.0


class Followers:
    """The ranks from 1 up, each as a future that ends when its process does."""

    def __init__(self, ranks: list[asyncio.Future[None]]) -> None:
        self._ranks = ranks

    def check(self) -> None:
        """Raises if a rank has ended. The leader might never notice, since NCCL just waits."""
        for rank, follower in enumerate(self._ranks, start=1):
            if follower.done():
                cause = last_line(follower.exception())
                raise RuntimeError(f"Rank {rank} of this worker has ended: {cause}")

    async def beside(self, work: Awaitable[Result]) -> Result:
        """Awaits part of the leader's start, and raises the SetupError of any rank that fails."""
        leader = asyncio.ensure_future(work)
        ranks: list[asyncio.Future[Any]] = [leader, *self._ranks]
        ended, _ = await asyncio.wait(ranks, return_when=asyncio.FIRST_COMPLETED)
        if ended == {leader} and not leader.exception():
            return leader.result()
        if cause := await _setup_error_of(ranks):
            raise cause
        if ended != {leader}:
            self.check()
        return leader.result()


async def _setup_error_of(ranks: list[asyncio.Future[Any]]) -> SetupError | None:
    for ending in asyncio.as_completed(ranks, timeout=CAUSE_TIMEOUT_S):
        try:
            await ending
        except SetupError as error:
            return error
        except Exception:  # The time is up, or this rank only suffered from another's failure.
            continue
    return None
