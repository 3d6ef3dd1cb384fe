"""The router as a Ray Serve replica."""

import asyncio
import contextlib
import gc
import itertools
import logging
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from hotstage.policy.types import Policy
from hotstage.settings import ClusterSettings

log = logging.getLogger(__name__)

DISCOVERY_INTERVAL_S = 0.25
DISCOVERY_TIMEOUT_S = 5.0


@serve.deployment(name="router")
class RouterActor:
    async def __init__(  # type: ignore[misc]
        self,
        settings: ClusterSettings,
        pools: dict[str, DeploymentHandle[Any]],
        embedder: DeploymentHandle[Any] | None,
    ) -> None:
        # Imported here, since the launcher imports this file but needs no tokenizer or server.
        from hotstage.router.front_ends import open_front_ends
        from hotstage.router.loop import Router
        from hotstage.router.reload import follow_policy

        self._router = Router(settings)
        self._front_ends = contextlib.AsyncExitStack()
        encode: Any = embedder.encode.remote if embedder else None
        serving = await self._front_ends.enter_async_context(open_front_ends(self._router, encode))
        watchers = [asyncio.create_task(self._watch(*pool)) for pool in pools.items()]
        self._tasks = [*serving, *watchers]
        if file := settings.policy_file:
            edits = follow_policy(file.path, file.policy, self._apply, self._router.refuse_edit)
            self._tasks.append(asyncio.create_task(edits))
        gc.freeze()  # A full collection would walk every library, and stall every stream.

    async def until_complete(self) -> None:
        """Returns once every worker is linked."""
        while not all(map(self._is_complete, self._router.settings.pools)):
            await asyncio.sleep(0.02)

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                raise RuntimeError("A part of the router has stopped.") from task.exception()

    def _apply(self, policy: Policy) -> None:
        self._router.apply_policy(self._router.settings.access.applied_to(policy))

    async def _watch(self, role: str, pool: DeploymentHandle[Any]) -> None:
        """While a pool is short of workers, ask its replicas where they listen."""
        for losses in itertools.count():
            while not self._is_complete(role):
                for address in await _addresses(pool):
                    self._router.links.open(address)
                await asyncio.sleep(DISCOVERY_INTERVAL_S)
            if losses:
                log.warning("The %s pool is whole again.", role)
            while self._is_complete(role):
                await asyncio.sleep(DISCOVERY_INTERVAL_S)

    def _is_complete(self, role: str) -> bool:
        return len(self._router.core.pool(role)) >= self._router.settings.pools[role].workers


async def _addresses(pool: DeploymentHandle[Any]) -> list[tuple[str, int]]:
    try:
        async with asyncio.timeout(DISCOVERY_TIMEOUT_S):
            answers = await pool.broadcast("address").results_async(return_exceptions=True)
    except (TimeoutError, RayError, RayServeException) as error:
        log.debug("The pool did not answer: %r", error)
        return []
    return [answer for answer in answers if isinstance(answer, tuple)]
