"""Two routers' news, through a real Redis."""

import asyncio
import time

from hotstage.router.control.core import RouterCore
from hotstage.router.control.events import Paused
from hotstage.router.runtime import peer_routers
from hotstage.router.runtime.quotas import TokenRates
from hotstage.store.redis import RedisBackend
from tests.support.local import until
from tests.support.stores import redis_server
from tests.support.timed import policy

POLICY = policy("tenants: {a: {tokens_per_minute: 60}}")


class BareRouter:
    def __init__(self, redis):
        self.core, self.rates = RouterCore(POLICY, "split"), TokenRates(POLICY)
        self.peers = peer_routers.PeerRouters(self.core, self.rates, self.dispatch)
        self.task = asyncio.create_task(self.peers.keep_in_touch(redis))

    def dispatch(self, event):
        self.core.handle(event, time.monotonic())

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])


async def test_routers_share_pauses_and_quotas_and_forget_one_that_stops(tmp_path, monkeypatch):
    with redis_server(tmp_path) as url:
        redis = RedisBackend(url)
        first, second = BareRouter(redis), BareRouter(redis)
        await until(lambda: len(second.peers.describe()) == 2)
        first.rates.admit("a", 10_000)
        await until(lambda: second.rates.levels()["a"] < 0)

        await redis.tell_routers(b'{"about": "damaged"}')
        first.dispatch(Paused(frozenset(["batch"]), time.time()))
        await until(lambda: second.core.paused)
        assert second.core.paused == {"batch"}

        await first.stop()
        monkeypatch.setattr(peer_routers, "PEER_TIMEOUT_S", 0.1)
        await until(lambda: len(second.peers.describe()) == 1)
        assert not second.task.done()
        await second.stop()
        await redis.aclose()
