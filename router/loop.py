"""Connects the router's core to its callers and its workers: the one path of every request."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Mapping

from hotstage.net import Connection, PeerError, connect, deadline
from hotstage.protos.worker_pb2 import Report
from hotstage.router.core import RouterCore
from hotstage.router.events import (
    Abandoned,
    Event,
    Failed,
    Output,
    Reported,
    Send,
    Submitted,
    Warn,
    WorkerLost,
)
from hotstage.router.generation import Generation
from hotstage.router.intake import Body, Intake
from hotstage.router.metrics import Metrics
from hotstage.router.request import ApiError
from hotstage.settings import ClusterSettings

log = logging.getLogger(__name__)

MAX_OPEN_REQUESTS = 4096


class Router:
    def __init__(self, settings: ClusterSettings) -> None:
        self.settings = settings
        self.core = RouterCore(settings.placement)
        self.intake = Intake(settings)
        self.metrics = Metrics(self.core)
        self._link_tasks: dict[tuple[str, int], asyncio.Task[None]] = {}  # By address.
        self._links: dict[str, Connection] = {}  # By worker id.
        self._generations: dict[str, Generation] = {}
        self._open_requests = 0

    @contextlib.asynccontextmanager
    async def generate(self, body: Body, headers: Mapping[str, str]) -> AsyncIterator[Generation]:
        """Start a request. Leaving the block, for any reason, stops it and frees its KV."""
        if self._open_requests >= MAX_OPEN_REQUESTS:
            message = f"{MAX_OPEN_REQUESTS} requests are open already. Try again shortly."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        arrived_at = time.monotonic()
        with contextlib.ExitStack() as cleanup:
            self._open_requests += 1
            cleanup.callback(self._free_place)
            request = await self.intake.prepare(body, headers)
            generation = self._generations[request.id] = Generation(request, arrived_at)
            cleanup.callback(self._close, generation)
            self._dispatch(Submitted(request))
            if generation.error:
                raise generation.error
            yield generation

    def link_to(self, address: tuple[str, int]) -> None:
        if address not in self._link_tasks:
            self._link_tasks[address] = asyncio.create_task(self._keep_link(address))

    def _free_place(self) -> None:
        self._open_requests -= 1

    def _close(self, generation: Generation) -> None:
        self._dispatch(Abandoned(generation.request.id))
        del self._generations[generation.request.id]
        self.metrics.record(generation)

    async def _keep_link(self, address: tuple[str, int]) -> None:
        try:
            with contextlib.closing(await connect(*address)) as link:
                await self._listen(link)
        except PeerError as error:
            log.debug("The link to %s ended: %s", address, error)
        finally:
            del self._link_tasks[address]

    async def _listen(self, link: Connection) -> None:
        async with deadline():
            report = await link.receive(Report)
        worker_id = report.identity.id
        self._links[worker_id] = link
        try:
            while True:
                self._dispatch(Reported(worker_id, report))
                report = await link.receive(Report)
        finally:
            del self._links[worker_id]
            self._dispatch(WorkerLost(worker_id))

    def _dispatch(self, event: Event) -> None:
        now = time.monotonic()
        for action in self.core.handle(event, now):
            match action:
                case Output():
                    self._generations[action.request_id].deliver(action, now)
                case Send(worker_id, command):
                    self._links[worker_id].send(command)
                case Failed(request_id, error):
                    self._generations[request_id].fail(error)
                case Warn(message):
                    log.warning("%s", message)
