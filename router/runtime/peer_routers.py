"""Carries news between the routers of one store, several times a second, through Redis.

No request waits for any of it. Each router decides alone, on what it last heard, and goes on
alone while Redis is down. Quotas are settled here; the rest of the news is an event for the core.
"""

import asyncio
import json
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from pydantic import TypeAdapter, ValidationError

from hotstage.router import Json
from hotstage.router.control.core import RouterCore
from hotstage.router.control.events import Event, PeerLost, PeerNews, PeerReported
from hotstage.router.control.peers import NEWS_INTERVAL_S, PEER_TIMEOUT_S
from hotstage.router.runtime.quotas import TokenRates
from hotstage.store.backend import StoreError
from hotstage.store.redis import RedisBackend

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class News(PeerNews):
    """One message. Two releases overlap during an upgrade, so only add fields, with defaults."""

    about: Json  # The sender, as /status shows it.
    spent: dict[str, int]  # Tokens of each tenant's rate, since the last news.
    levels: dict[str, float]  # What is left of each rate, for a router that has just started.


decode_news = TypeAdapter(News).validate_json


class PeerRouters:
    """This router's end of the exchange, and the list of the peers that it hears from."""

    def __init__(self, core: RouterCore, rates: TokenRates, dispatch: Callable[[Event], None]):
        self._id = f"{socket.gethostname()}-{secrets.token_hex(2)}"
        self._core = core
        self._rates = rates
        self._dispatch = dispatch
        self._heard: dict[str, tuple[float, Json]] = {}  # Each peer's last news: when, and `about`.
        self._is_cut_off = False

    def describe(self) -> list[Json]:
        """Returns this router and then its peers, as /status shows them."""
        own = {"id": self._id, "pid": os.getpid(), "policy_hash": self._core.rules.policy_hash}
        return [own, *(about for _, about in self._heard.values())]

    async def keep_in_touch(self, redis: RedisBackend) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._tell(redis))
            group.create_task(self._listen(redis))

    async def _tell(self, redis: RedisBackend) -> None:
        while True:
            self._forget_silent_peers()
            news = self._news()
            try:
                await redis.tell_routers(json.dumps(asdict(news)).encode())
            except StoreError as error:
                if not self._is_cut_off:
                    log.warning("This router counts quotas alone until Redis is back. %s", error)
                self._is_cut_off = True
            else:
                self._rates.untold.subtract(news.spent)
                self._is_cut_off = False
            await asyncio.sleep(NEWS_INTERVAL_S)

    async def _listen(self, redis: RedisBackend) -> None:
        while True:
            try:
                async for encoded in redis.hear_routers():
                    self._learn(decode_news(encoded))
            except (StoreError, ValidationError) as error:
                log.debug("No news came from the peer routers: %r", error)
                await asyncio.sleep(NEWS_INTERVAL_S)

    def _news(self) -> News:
        return News(
            **asdict(self._core.peers.take_news()),
            about=self.describe()[0],
            spent={tenant: tokens for tenant, tokens in self._rates.untold.items() if tokens},
            levels=self._rates.levels(),
        )

    def _learn(self, news: News) -> None:
        router_id = news.about.get("id")
        if not isinstance(router_id, str) or router_id == self._id:
            return
        for tenant, tokens in news.spent.items():
            self._rates.deduct(tenant, tokens)
        if router_id not in self._heard:
            for tenant, level in news.levels.items():
                self._rates.lower_to(tenant, level)
        self._heard[router_id] = time.monotonic(), news.about
        self._dispatch(PeerReported(router_id, news))

    def _forget_silent_peers(self) -> None:
        for router_id, (heard_at, _) in list(self._heard.items()):
            if heard_at < time.monotonic() - PEER_TIMEOUT_S:
                del self._heard[router_id]
                self._dispatch(PeerLost(router_id))
