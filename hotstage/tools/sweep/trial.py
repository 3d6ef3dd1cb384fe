"""Holds one load on a server, and records what happens.

A warm-up comes first. The requests that are due in the window after it are the ones that count.
The load stays on until they have ended, so that the last of them do not have the server to
themselves; any that are still open at the deadline are cut off.
"""

import asyncio
import itertools
import random
from collections.abc import Coroutine
from dataclasses import dataclass, replace
from typing import Any

from hotstage.tools.load.calls import Reply
from hotstage.tools.load.generator import Run
from hotstage.tools.load.server import ServerClient
from hotstage.tools.sweep.result import Axis
from hotstage.tools.sweep.workload import Workload

WARM_UP, DRAIN = 0.25, 0.5  # Fractions of the window's length.
LONGEST = WARM_UP + 1 + DRAIN
STATUS_SAMPLES = 10  # At least this many in a window, and at least one a second.
POLL_S = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class Recording:
    start_s: float
    end_s: float
    replies: list[Reply]
    backlog: list[Reply]
    statuses: list[dict[str, Any]]
    generator_delay_s: float

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s

    @property
    def counted(self) -> list[Reply]:
        return [reply for reply in self.replies if self.holds(reply.call.at_s)]

    def holds(self, time: float) -> bool:
        return self.start_s <= time < self.end_s


class Trial:
    """One load on one server, from the warm-up to the deadline."""

    def __init__(self, server: ServerClient, workload: Workload, seconds: float) -> None:
        self._server = server
        self._workload = workload
        self._start_s = WARM_UP * seconds
        self._end_s = self._start_s + seconds
        self._deadline_s = LONGEST * seconds
        self._run, self._backlog_run = Run(server), Run(server)
        self._statuses: list[dict[str, Any]] = []

    async def record(self, axis: Axis, load: float, backlog: int) -> Recording:
        documents = itertools.cycle(self._workload.backlog)
        work = self._callers(int(load)) if axis == "concurrency" else [self._arrivals(load)]
        work += [self._backlog_run.send_in_turn(documents) for _ in range(backlog)]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in (*work, self._watch_status())]
            await self._until_the_counted_end()
            for task in tasks:
                task.cancel()
        return Recording(
            start_s=self._start_s,
            end_s=self._end_s,
            replies=self._run.replies,
            backlog=self._backlog_run.replies,
            statuses=self._statuses,
            generator_delay_s=self._run.worst_delay_s,
        )

    def _callers(self, count: int) -> list[Coroutine[Any, Any, None]]:
        """Closed-loop callers. They start apart, with short first answers, to avoid waves."""
        calls, rng = itertools.cycle(self._workload.calls), random.Random(0)
        callers = []
        for index, call in enumerate(itertools.islice(calls, count)):
            first = replace(call, output_tokens=rng.randint(1, call.output_tokens))
            start_s = index / count * self._start_s / 2
            callers.append(self._run.send_in_turn(itertools.chain([first], calls), start_s))
        return callers

    async def _arrivals(self, rate: float) -> None:
        phases_s = [self._start_s, self._end_s - self._start_s, self._deadline_s - self._end_s]
        await self._run.send_on_time(self._workload.arrivals(rate, phases_s))

    async def _watch_status(self) -> None:
        await asyncio.sleep(self._start_s)
        while self._run.now_s <= self._end_s and (status := await self._server.status()):
            self._statuses.append(status)
            await asyncio.sleep(min((self._end_s - self._start_s) / STATUS_SAMPLES, 1.0))

    async def _until_the_counted_end(self) -> None:
        run = self._run
        await asyncio.sleep(self._end_s + POLL_S - run.now_s)
        while run.now_s < self._deadline_s and any(call.at_s < self._end_s for call in run.open):
            await asyncio.sleep(POLL_S)
