"""A worker as a Ray Serve replica. Ray starts, watches and restarts it; no token passes Ray."""

import asyncio
import gc
from typing import ClassVar

from ray.util import get_node_ip_address

from hotstage.settings import ClusterSettings
from hotstage.worker.loop import Worker


class WorkerActor:
    role: ClassVar[str]

    async def __init__(self, settings: ClusterSettings) -> None:  # type: ignore[misc]
        pool = settings.pools[self.role]
        engine = await asyncio.to_thread(settings.load_engine, settings.checkpoint, pool.engine)
        self._worker = Worker(engine)
        await self._worker.start(self.role, get_node_ip_address(), settings.max_context)
        gc.freeze()  # A full collection would walk all of torch, and stall every stream.

    async def address(self) -> tuple[str, int]:
        return self._worker.link_address

    async def check_health(self) -> None:
        if self._worker.failure:
            raise RuntimeError("The worker failed.") from self._worker.failure
