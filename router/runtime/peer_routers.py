"""What the routers of one store tell each other, several times a second, through Redis.

No request waits for any of it. Each router decides alone, on what it last heard, and goes on
alone while Redis is down.
"""

import asyncio
import json
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass
from typing import Any, Self

from hotstage.router import Json
from hotstage.router.control.core import RouterCore
from hotstage.router.control.events import Event, Paused
from hotstage.router.runtime.quotas import TokenRates
from hotstage.router.scheduling.ledger import Amount, Group, Tally
from hotstage.router.scheduling.outcome import Outcome
from hotstage.store.backend import StoreError
from hotstage.store.redis import RedisBackend

log = logging.getLogger(__name__)

INTERVAL_S = 0.2
FORGET_AFTER_S = 3.0
MAX_SERVED = 4096  # In one piece of news.

Placed = list[list[Any]]  # A group and its amount, for each group.


@dataclass(frozen=True, slots=True, kw_only=True)
class News:
    """Two releases overlap during an upgrade. A field may be added, with a default, but no more."""

    about: Json  # The router that tells it, as /status shows that.
    paused: tuple[float, list[str]]  # When the classes were last set. The latest holds.
    spent: dict[str, int]  # Tokens of each tenant's rate, since the last news.
    levels: dict[str, float]  # What is left of each, for a router that has just started.
    served: list[tuple[str, str, int]]  # Class, tenant and tokens, since the last news.
    placed: dict[str, tuple[Placed, Placed]]  # Prompts and decodes, by worker.

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        told = json.loads(encoded)
        return cls(**{name: told[name] for name in cls.__slots__ if name in told})


class PeerRouters:
    def __init__(self, core: RouterCore, rates: TokenRates, dispatch: Callable[[Event], None]):
        self._id = f"{socket.gethostname()}-{secrets.token_hex(2)}"
        self.others: dict[str, Json] = {}
        self._core = core
        self._rates = rates
        self._dispatch = dispatch
        self._heard_at: dict[str, float] = {}
        self._paused_at = 0.0
        self._served: list[tuple[str, str, int]] = []
        self._is_cut_off = False

    def own(self) -> Json:
        policy_hash = self._core.dispatcher.rules.policy_hash
        return {"id": self._id, "pid": os.getpid(), "policy_hash": policy_hash}

    def pause(self, classes: frozenset[str]) -> None:
        self._paused_at = max(time.time(), self._paused_at + 0.001)
        self._dispatch(Paused(classes))

    def note(self, outcome: Outcome) -> None:
        if self._heard_at and outcome.workers and len(self._served) < MAX_SERVED:
            tokens = len(outcome.request.prompt_ids) + outcome.output_tokens
            self._served.append((outcome.traffic_class, outcome.request.tenant, tokens))

    async def keep_in_touch(self, redis: RedisBackend) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._tell(redis))
            group.create_task(self._listen(redis))

    async def _tell(self, redis: RedisBackend) -> None:
        while True:
            self._forget_the_silent()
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
            await asyncio.sleep(INTERVAL_S)

    async def _listen(self, redis: RedisBackend) -> None:
        while True:
            try:
                async for encoded in redis.hear_routers():
                    self._learn(News.decode(encoded))
            except (StoreError, ValueError, LookupError, TypeError) as error:
                log.debug("No news came from the other routers: %r", error)
                await asyncio.sleep(INTERVAL_S)

    def _news(self) -> News:
        served, self._served = self._served, []
        dispatcher = self._core.dispatcher
        return News(
            about=self.own(),
            paused=(self._paused_at, sorted(dispatcher.paused)),
            spent={tenant: tokens for tenant, tokens in self._rates.untold.items() if tokens},
            levels=self._rates.levels(),
            served=served,
            placed={
                worker_id: (_encode(worker.prompts), _encode(worker.decodes))
                for worker_id, worker in self._core.workers.items()
                if worker.prompts or worker.decodes
            },
        )

    def _learn(self, news: News) -> None:
        router = news.about["id"]
        if router == self._id:
            return
        for tenant, tokens in news.spent.items():
            self._rates.deduct(tenant, tokens)
        if router not in self._heard_at:
            for tenant, level in news.levels.items():
                self._rates.lower_to(tenant, level)
        self._heard_at[router] = time.monotonic()
        self.others[router] = news.about

        for traffic_class, tenant, tokens in news.served:
            self._core.dispatcher.charge(traffic_class, tenant, tokens)
        for worker_id, worker in self._core.workers.items():
            prompts, decodes = news.placed.get(worker_id, ([], []))
            worker.prompts.of_other_routers[router] = _decode(prompts)
            worker.decodes.of_other_routers[router] = _decode(decodes)
        paused_at, classes = news.paused
        if paused_at > self._paused_at:
            self._paused_at = paused_at
            self._dispatch(Paused(frozenset(classes)))

    def _forget_the_silent(self) -> None:
        for router, heard_at in list(self._heard_at.items()):
            if heard_at < time.monotonic() - FORGET_AFTER_S:
                del self._heard_at[router], self.others[router]
                for worker in self._core.workers.values():
                    worker.prompts.of_other_routers.pop(router, None)
                    worker.decodes.of_other_routers.pop(router, None)


def _encode(tally: Tally) -> Placed:
    return [[list(group), astuple(amount)] for group, amount in tally.groups.items()]


def _decode(placed: Placed) -> dict[Group, Amount]:
    """A forecast tells tenants apart only among its own router's requests."""
    groups: dict[Group, Amount] = {}
    for group, amount in placed:
        pooled = Group(*group)._replace(tenant=None, weight=1.0)
        groups.setdefault(pooled, Amount()).add(Amount(*amount), 1)
    return groups
