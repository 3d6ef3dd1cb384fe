"""A worker as a Ray Serve replica. Ray starts, watches and restarts it; no token passes Ray."""

import asyncio
import gc
import tempfile
from dataclasses import replace
from typing import Any, ClassVar

import ray
from ray.util import get_node_ip_address

from hotstage.engine.grammar import Grammars
from hotstage.engine.interface import Engine
from hotstage.engine.load import run_follower
from hotstage.settings import ClusterSettings, Pool
from hotstage.worker.loop import Worker


def deployment_options(pool: Pool) -> dict[str, Any]:
    options = {
        "num_replicas": pool.workers,
        "ray_actor_options": _rank_options(pool),
        "health_check_period_s": 2,
    }
    if pool.engine.ranks > 1:
        # The replica takes the first bundle, and the tasks that it starts take the others.
        bundle = {"CPU": pool.engine.threads, "GPU": pool.gpus_each}
        options["placement_group_bundles"] = [bundle] * pool.engine.ranks
        options["placement_group_strategy"] = "STRICT_PACK"  # The ranks share memory.
    return options


def _rank_options(pool: Pool) -> dict[str, Any]:
    return {"num_cpus": pool.engine.threads, "num_gpus": pool.gpus_each}


class WorkerActor:
    role: ClassVar[str]

    async def __init__(self, settings: ClusterSettings) -> None:  # type: ignore[misc]
        ranks = settings.pools[self.role].engine.ranks
        self._worker = Worker(await self._load(settings), Grammars(settings.checkpoint), ranks)
        host, transport = get_node_ip_address(), settings.policy.workers.kv_transport
        await self._worker.start(self.role, host, settings.max_context, transport)
        gc.freeze()  # A full collection would walk all of torch, and stall every stream.

    async def address(self) -> tuple[str, int]:
        return self._worker.link_address

    async def check_health(self) -> None:
        self._check_followers()
        if self._worker.failure:
            raise RuntimeError("The worker failed.") from self._worker.failure

    async def _load(self, settings: ClusterSettings) -> Engine:
        pool, checkpoint = settings.pools[self.role], settings.checkpoint
        self._meeting_place = tempfile.TemporaryDirectory(prefix="hotstage-ranks-")
        engine = replace(pool.engine, meeting_place=self._meeting_place.name)
        follower = ray.remote(max_retries=0, max_calls=1, **_rank_options(pool))(run_follower)
        self._followers = [
            asyncio.wrap_future(follower.remote(checkpoint, engine, rank).future())
            for rank in range(1, engine.ranks)
        ]
        loading = asyncio.create_task(asyncio.to_thread(settings.load_engine, checkpoint, engine))
        ranks: list[asyncio.Future[Any]] = [loading, *self._followers]
        await asyncio.wait(ranks, return_when=asyncio.FIRST_COMPLETED)
        self._check_followers()
        return loading.result()

    def _check_followers(self) -> None:
        """The leader alone might never notice: NCCL waits for a dead rank."""
        for rank, follower in enumerate(self._followers, start=1):
            if follower.done():
                cause = str(follower.exception()).strip().rpartition("\n")[2]
                raise RuntimeError(f"Rank {rank} of this worker has ended: {cause}")
