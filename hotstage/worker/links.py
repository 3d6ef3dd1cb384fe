"""A worker's connections to its routers.

They open before the model is loaded. That is how a router knows that a worker is starting, and
learns at once if the start fails.
"""

import asyncio
import contextlib
import itertools
import os
import secrets
from collections.abc import Callable
from typing import Self

from hotstage.net import SILENCE_LIMIT_S, Connection, Network, PeerError, port_of
from hotstage.protos.worker_pb2 import Command, Identity, Report
from hotstage.worker.events import Commanded, Event, RouterJoined, RouterLeft, Tell

LOADING_SILENCE_S = 120.0  # Imports, compilers and the GPU's driver all hold the GIL at times.


class RouterLinks:
    """Listens for routers, and turns their commands into events for the core."""

    def __init__(self, network: Network, role: str, host: str) -> None:
        worker_id = f"{role}-{secrets.token_hex(4)}"
        self.identity = Identity(id=worker_id, role=role, host=host, pid=os.getpid())
        self.network = network
        self._links: dict[int, Connection] = {}
        self._router_ids = itertools.count()
        self._silence_s = LOADING_SILENCE_S
        self._dispatch: Callable[[Event], None] | None = None  # Set once the worker has a core.

    @property
    def routers(self) -> int:
        return len(self._links)

    @property
    def is_listening(self) -> bool:
        return self._server.is_serving()

    async def listen(self) -> Self:
        self._server = await self.network.listen(self.identity.host, self._keep)
        self.address = (self.identity.host, port_of(self._server))
        return self

    async def deliver_to(self, dispatch: Callable[[Event], None]) -> None:
        self._dispatch = dispatch
        for router in list(self._links):
            dispatch(RouterJoined(router))
        await self.announce_silence(0)

    async def announce_silence(self, seconds: float) -> None:
        """Tells the routers to tolerate a silence this long, until the next call."""
        self._silence_s = seconds
        for link in self._links.values():
            link.send(Report(silence_s=seconds))
        if seconds:
            await asyncio.gather(*(link.flush() for link in self._links.values()))

    def send(self, order: Tell) -> None:
        self._links[order.router].send(order.report)

    def show_life(self) -> None:
        for link in self._links.values():
            link.show_life()

    def close(self) -> None:
        self._server.close()
        for link in self._links.values():
            link.close()

    async def _keep(self, link: Connection) -> None:
        router = next(self._router_ids)
        self._links[router] = link
        if self._dispatch:
            self._dispatch(RouterJoined(router))
        else:
            link.send(Report(starting=self.identity))
        link.send(Report(silence_s=self._silence_s))
        link.keep_alive(Report(), SILENCE_LIMIT_S)
        with contextlib.suppress(PeerError):
            while True:
                command = await link.receive(Command)
                if self._dispatch and command.WhichOneof("kind"):
                    self._dispatch(Commanded(router, command))
        self._links.pop(router).close()
        if self._dispatch:
            self._dispatch(RouterLeft(router))
