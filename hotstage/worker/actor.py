"""A worker as a Ray Serve replica. Ray starts, watches and restarts it; no token passes Ray."""

import asyncio
import gc
from typing import Any, ClassVar

from ray.util import get_node_ip_address

from hotstage.engine.grammar import Grammars
from hotstage.settings import ClusterSettings, Pool
from hotstage.worker.loop import Worker


def deployment_options(pool: Pool) -> dict[str, Any]:
    return {
        "num_replicas": pool.workers,
        "ray_actor_options": {"num_cpus": pool.engine.threads, "num_gpus": pool.gpus_each},
        "health_check_period_s": 2,
    }


class WorkerActor:
    role: ClassVar[str]

    async def __init__(self, settings: ClusterSettings) -> None:  # type: ignore[misc]
        pool = settings.pools[self.role]
        engine = await asyncio.to_thread(settings.load_engine, settings.checkpoint, pool.engine)
        self._worker = Worker(engine, Grammars(settings.checkpoint))
        host, transport = get_node_ip_address(), settings.policy.workers.kv_transport
        await self._worker.start(self.role, host, settings.max_context, transport)
        gc.freeze()  # A full collection would walk all of torch, and stall every stream.

    async def address(self) -> tuple[str, int]:
        return self._worker.link_address

    async def check_health(self) -> None:
        if self._worker.failure:
            raise RuntimeError("The worker failed.") from self._worker.failure
